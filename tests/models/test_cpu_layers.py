"""The Numba layer kernel against transformers."""

import pytest
import torch

import fastdecode
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.layers import cpu_norms, layouts, matmul
from fastdecode.models.layers.fused_cpu import CpuFusedLayers
from fastdecode.models.layers.stacks import TunedStack
from fastdecode.ops.backend import import_cpu_kernels
from fastdecode.runtime.attention import HostPagedAttention
from tests import reference, tiny
from tests.engine.helpers import collect_tokens, run_transformers
from tests.models.assertions import CONTRASTIVE, assert_shared_cache_matches, run_engine

pytestmark = [
    pytest.mark.skipif(import_cpu_kernels("matmul") is None, reason="the Numba kernels need Linux and AVX2"),
    pytest.mark.filterwarnings("error:.*failed its check"),
]


@pytest.fixture(autouse=True)
def use_kernel_for_tiny_models(monkeypatch):
    monkeypatch.setattr(matmul, "_KERNEL_MIN_ELEMENTS", 1)
    monkeypatch.setattr(matmul, "_DEFAULT_KERNEL_ROW_LIMIT", 1024)
    monkeypatch.setattr(matmul, "_KERNEL_ROW_LIMITS", {})
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def without_fallback(monkeypatch):
    monkeypatch.setattr(HostPagedAttention, "__call__", None)


def forbid_fallback_for_decode_passes(monkeypatch):
    """The kernel leaves a hybrid's prefill to transformers' layers."""
    run_layers = CausalLM.run_layers

    def run_prefill_layers(self, layers, inputs, positions, attention):
        assert not isinstance(attention, HostPagedAttention) or not attention.recurrent_pass.has_uniform_trees
        return run_layers(self, layers, inputs, positions, attention)

    monkeypatch.setattr(CausalLM, "run_layers", run_prefill_layers)


@pytest.mark.parametrize(("index", "model_type"), list(enumerate(layouts.LAYOUTS)))
def test_contrastive_logits_match_transformers(request, monkeypatch, index, model_type):
    if layouts.LAYOUTS[model_type].delta_rule:
        forbid_fallback_for_decode_passes(monkeypatch)
    else:
        request.getfixturevalue("without_fallback")
    torch.set_num_threads(1 + index % 3)
    overrides = tiny.FUSED_LAYER_OVERRIDES | {"olmo": {}}  # the kernel does not implement `clip_qkv`
    model = tiny.build_model(model_type, **overrides.get(model_type, {}))
    inputs = tiny.build_batch(model, (37, 4, 15))
    token_ids, logits = reference.run_batch_search(model, inputs, 5, k=3)
    settings = CONTRASTIVE | {"top_k": 3, "max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    output = fastdecode.generate(model, **inputs, **settings)
    assert output.sequences[:, 37:].equal(token_ids)
    torch.testing.assert_close(torch.stack(output.logits, 1), logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_decoder_and_engine_use_the_kernel(without_fallback, model_type):
    model = tiny.get_cached_model(model_type)
    assert_shared_cache_matches(model, model)


def test_beams_share_their_blocks(without_fallback):
    model = tiny.get_cached_model("mistral")
    settings = tiny.build_batch(model, (21, 4)) | {"num_beams": 3, "max_new_tokens": 14}
    assert fastdecode.generate(model, **settings).equal(model.generate(**settings))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_nan_in_one_request_does_not_reach_another(without_fallback, model_type):
    model = tiny.build_model(model_type, tie_word_embeddings=False)
    prompt, settings = [5, 6, 7], {"max_new_tokens": 1}
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=1)[0, 3:].tolist()
    with torch.no_grad():
        model.get_input_embeddings().weight[9] = torch.nan
    engine = fastdecode.Engine(model)
    engine.add([9, 9], fastdecode.DecodingParams(**settings))
    assert run_engine(engine, prompt, **settings) == expected


def test_a_wrong_kernel_warns_and_is_not_used(monkeypatch):
    monkeypatch.setitem(layouts.ACTIVATIONS, "GELUActivation", "silu")
    model = tiny.build_model("olmo2", hidden_act="gelu")
    with pytest.warns(RuntimeWarning, match=r"Numba fused layers \(olmo2 .* differs from PyTorch's"):
        assert_shared_cache_matches(model, model)


def test_other_models_and_the_torch_backend_use_pytorch(monkeypatch):
    assert CausalLM(tiny.build_model("olmo", clip_qkv=1.0)).fused_layers is None
    assert CausalLM(tiny.build_model("llama").bfloat16()).fused_layers is None
    monkeypatch.setenv("FASTDECODE_BACKEND", "torch")
    causal_lm = CausalLM(tiny.get_cached_model("llama"))
    assert causal_lm.fused_layers is None and isinstance(causal_lm.layers, TunedStack)


def test_a_head_of_whole_vectors_and_a_remainder_verifies_draft_trees(without_fallback):
    model = tiny.build_model("mistral", head_dim=42, sliding_window=21)
    settings = tiny.build_batch(model, (37,)) | {"max_new_tokens": 30, "return_dict_in_generate": True}
    actual = fastdecode.generate(model, **settings, output_logits=True, speculate=11)
    torch.testing.assert_close(
        actual.logits, model.generate(**settings, output_logits=True).logits, atol=1e-4, rtol=1e-4
    )


@pytest.fixture(params=[4, 3], ids="kernel size {}".format)
def hybrid_model(request, monkeypatch):
    """Two value heads share a key head, the key and value sizes differ, and the state decays slowly."""
    forbid_fallback_for_decode_passes(monkeypatch)
    monkeypatch.setattr(cpu_norms, "MIN_KERNEL_SIZE", 1)
    torch.set_num_threads(request.param - 1)
    layer_types = ["linear_attention", "full_attention", "linear_attention", "linear_attention", "full_attention"]
    model = tiny.build_model(
        "qwen3_5_text",
        layer_types=layer_types,
        num_hidden_layers=len(layer_types),
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=12,
        linear_value_head_dim=10,
        linear_conv_kernel_dim=request.param,
    )
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-2, 0, generator=torch.Generator().manual_seed(len(name)))
    return model


@pytest.mark.parametrize("settings", [{"speculate": False}, {"speculate": 9}, {"num_beams": 3}], ids=str)
def test_a_hybrid_gives_transformers_logits(hybrid_model, settings):
    arguments = tiny.build_batch(hybrid_model, (21,)) | {"max_new_tokens": 24, "return_dict_in_generate": True}
    arguments |= {"output_logits": True, "num_beams": settings.get("num_beams", 1)}
    actual = fastdecode.generate(hybrid_model, **arguments | settings)
    torch.testing.assert_close(actual.logits, hybrid_model.generate(**arguments).logits, atol=1e-4, rtol=1e-4)


def test_a_decoder_keeps_narrow_gates_in_the_layout_of_the_kernel(monkeypatch):
    forbid_fallback_for_decode_passes(monkeypatch)
    model = tiny.build_model("qwen3_5_moe_text")
    monkeypatch.setattr(matmul, "_KERNEL_MIN_ELEMENTS", 4 * model.config.hidden_size)  # above a gate's size
    settings = tiny.build_batch(model, (9,)) | {"max_new_tokens": 6}
    assert fastdecode.Decoder(model, speculate=False).generate(**settings).equal(model.generate(**settings))


def test_a_multimodal_hybrid_decodes_in_the_kernel_after_an_image(monkeypatch):
    model, launches = tiny.build_multimodal_model("qwen3_5"), []
    run_kernel = CpuFusedLayers.__call__
    monkeypatch.setattr(CpuFusedLayers, "__call__", lambda *arguments: launches.append(1) or run_kernel(*arguments))
    settings = tiny.build_image_batch(model) | {
        "max_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    actual = fastdecode.generate(model, **settings, speculate=False)
    assert len(launches) >= 5
    torch.testing.assert_close(actual.logits, model.generate(**settings).logits, atol=1e-4, rtol=1e-4)


def test_a_hybrid_reads_each_request_from_its_own_slot(hybrid_model):
    lengths = {(5, 6, 7): 12, (8, 9): 2, (10, 11, 12, 13, 14, 15): 15, (16,): 7}  # finished requests leave gaps
    requests = [(list(prompt), fastdecode.DecodingParams(max_new_tokens=n)) for prompt, n in lengths.items()]
    expected = [run_transformers(hybrid_model, list(prompt), max_new_tokens=n) for prompt, n in lengths.items()]
    assert collect_tokens(fastdecode.Engine(hybrid_model, speculate=False), requests) == expected
