"""Models as users load and configure them: hub kernels, attention implementations, device maps, custom_generate."""

import types

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.flash_attention import flash_attention_forward

import fastdecode
from tests import reference, tiny
from tests.models.assertions import CONTRASTIVE, STEP_COUNT, assert_shared_cache_matches
from tests.models.hub_kernels import SwiGLUKernel, load_with_kernels


@pytest.mark.parametrize("family", ["llama", "granite"])  # with and without tuned layers
def test_hub_kernels_keep_the_shared_cache(family, tmp_path, monkeypatch):
    original = tiny.build_model(family)
    original.save_pretrained(tmp_path)
    monkeypatch.setattr(type(original.model.layers[0].mlp), "kernel_layer_name", "TestSwiGLU", raising=False)
    model = load_with_kernels(tmp_path)
    assert_shared_cache_matches(model, original)
    assert model.model.layers[0].mlp.forward.__func__ is SwiGLUKernel.forward
    assert fastdecode.explain(model).tuned_layers == (family == "llama")

    # The snapshot uses its own weights, also where transformers' loop calls its modules.
    decoder, inputs = fastdecode.Decoder(model), tiny.build_batch(model) | {"max_new_tokens": 4}
    for parameter in model.parameters():
        parameter.data.neg_()
    for use_cache in (True, False):
        assert decoder.generate(**inputs, use_cache=use_cache).equal(original.generate(**inputs))


def test_a_forward_assigned_over_a_hub_kernel_is_not_bypassed(tmp_path):
    tiny.build_model("llama").save_pretrained(tmp_path)
    model = load_with_kernels(tmp_path)
    norm, inputs = model.model.layers[0].input_layernorm, tiny.build_batch(model)
    norm.forward = types.MethodType(lambda self, hidden_states: -hidden_states, norm)
    assert "LlamaRMSNorm is replaced" in fastdecode.explain(model, **CONTRASTIVE).reason
    expected, _ = reference.run_batch_search(model, inputs, STEP_COUNT)
    assert fastdecode.generate(model, **inputs, **CONTRASTIVE)[:, 9:].equal(expected)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("name", ["flash_attention_4", "kernels-community/flash-attn3", "example/flash-attn@v1"])
def test_flash_attention_variants_keep_the_shared_cache(name, family, monkeypatch):
    # transformers registers a Hub flash attention kernel under its repository name.
    monkeypatch.setitem(AttentionInterface._global_mapping, name, flash_attention_forward)
    model = tiny.build_model(family)
    model.config._attn_implementation_internal = name  # the public setter needs a GPU
    assert_shared_cache_matches(model, tiny.build_model(family, attn_implementation="eager"))


@pytest.mark.parametrize("name", ["custom", "sdpa"])
def test_a_custom_attention_function_is_not_bypassed(name, monkeypatch):
    def return_query(module, query, *args, **kwargs):
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, name, return_query)
    model = tiny.build_model("llama", attn_implementation=name)
    inputs = tiny.build_batch(model) | {"max_new_tokens": 4}
    assert fastdecode.generate(model, **inputs).equal(model.generate(**inputs))
    assert fastdecode.explain(model).reason == f"it uses the attention function {name!r}"


@pytest.mark.filterwarnings("ignore::FutureWarning")  # transformers 5.27 renames these methods
@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("state", ["enabled", "disabled", "training"])
def test_gradient_checkpointing_keeps_the_shared_cache(state, family):
    model = tiny.build_model(family).train(state == "training")
    model.gradient_checkpointing_enable()
    if state == "disabled":
        model.gradient_checkpointing_disable()
    assert_shared_cache_matches(model, tiny.build_model(family))
    assert model.model.layers[0].gradient_checkpointing == (state != "disabled")


@pytest.mark.parametrize("device_map", ["auto", "device", "dict"])
def test_a_device_map_of_one_device_keeps_the_shared_cache(device_map, device, tmp_path):
    if device_map == "auto" and torch.cuda.device_count() > 1:
        pytest.skip("device_map='auto' would use several GPUs")
    original = tiny.build_model("llama").to(device)
    original.save_pretrained(tmp_path)
    device_map = {"auto": "auto", "device": device.type, "dict": {"": device}}[device_map]
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, use_kernels=False)
    assert_shared_cache_matches(model, original)


def test_removing_accelerates_hooks_restores_the_shared_cache():
    model = tiny.build_model("olmo2")
    for module in (model, *model.model.layers):
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    assert fastdecode.explain(model).path == "transformers"
    remove_hook_from_module(model, recurse=True)
    assert_shared_cache_matches(model, tiny.build_model("olmo2"))


@pytest.fixture
def custom_generate_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    checkpoint = tmp_path / "checkpoint"
    tiny.build_model("llama").save_pretrained(checkpoint)
    (checkpoint / "custom_generate").mkdir()
    source = "def generate(model, input_ids, **kwargs):\n    return model.lm_head.weight[input_ids], kwargs\n"
    (checkpoint / "custom_generate" / "generate.py").write_text(source)
    return AutoModelForCausalLM.from_pretrained(checkpoint, trust_remote_code=True)


@pytest.mark.parametrize("settings", [{"max_new_tokens": 3}, CONTRASTIVE])
def test_a_checkpoints_custom_generate_runs(custom_generate_model, settings):
    model, input_ids = custom_generate_model, torch.tensor([[4, 5]])
    for weights, kwargs in (
        fastdecode.generate(model, input_ids=input_ids, **settings),
        fastdecode.Decoder(model).generate(input_ids=input_ids, **settings),
    ):
        assert weights.equal(model.lm_head.weight[input_ids])
        assert kwargs == settings
    assert str(fastdecode.explain(model, **settings)).endswith(
        "transformers, because its checkpoint defines a custom_generate function"
    )


def test_features_that_would_skip_custom_generate_are_rejected(custom_generate_model):
    with pytest.raises(ValueError, match="custom_generate"):
        fastdecode.Engine(custom_generate_model)
    with pytest.raises(ValueError, match=r"sample_steps .* custom_generate"):
        fastdecode.generate(custom_generate_model, input_ids=torch.tensor([[4]]), **CONTRASTIVE, sample_steps=2)
