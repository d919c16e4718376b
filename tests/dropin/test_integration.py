"""`patch`, wrappers, threads, and the guarantee that the user's model is not modified."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

import fastdecode
from tests import reference, tiny

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 6}


def assert_matches_reference(generate, model, inputs=None):
    inputs = inputs or tiny.build_batch(model)
    assert generate(**inputs, **CONTRASTIVE)[:, -6:].equal(reference.run_batch_search(model, inputs, 6)[0])


def bind_generate(model):
    return lambda **arguments: fastdecode.generate(model, **arguments)


def test_patch_changes_one_model_and_unpatch_restores_it():
    model, other = tiny.build_model("gpt2"), tiny.build_model("gpt2")
    attributes = set(vars(model))
    fastdecode.patch(fastdecode.patch(model))
    assert_matches_reference(model.generate, model)
    assert_matches_reference(bind_generate(model), model)
    assert model.generate(**tiny.build_batch(model), max_new_tokens=3, use_cache=False).shape == (3, 12)
    assert other.generate.__func__ is type(other).generate
    assert set(vars(fastdecode.unpatch(fastdecode.unpatch(model)))) == attributes


def test_a_patched_model_can_be_copied_pickled_saved_and_trained(tmp_path):
    model = fastdecode.patch(tiny.build_model("llama"))
    inputs = tiny.build_batch(model)
    model.generate(**inputs, **CONTRASTIVE)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.lm_head.weight.data.neg_()
        assert_matches_reference(clone.generate, clone)
    model.save_pretrained(tmp_path)
    assert_matches_reference(model.generate, AutoModelForCausalLM.from_pretrained(tmp_path))
    sequences = model.generate(**inputs, **CONTRASTIVE)
    model(sequences, labels=sequences).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert not model.generate(**inputs, **CONTRASTIVE).equal(sequences)
    assert_matches_reference(model.generate, model)


@pytest.mark.filterwarnings("ignore:penalty_alpha")
@pytest.mark.parametrize("source", ["call", "constructor", "config"])
def test_penalty_alpha_works_in_a_pipeline(source):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = fastdecode.patch(tiny.build_model("gpt2", vocab_size=len(tokenizer)))
    inputs = tokenizer("One two three", return_tensors="pt")
    pipe = pipeline(
        "text-generation", model, tokenizer=tokenizer, device="cpu", **(CONTRASTIVE if source == "constructor" else {})
    )
    arguments = {
        "call": CONTRASTIVE,
        "constructor": {},
        "config": {"generation_config": GenerationConfig(**CONTRASTIVE)},
    }[source]
    tokens = pipe("One two three", return_tensors=True, **arguments)[0]["generated_token_ids"]
    assert tokens[3:] == reference.run_batch_search(model, inputs, 6)[0][0].tolist()


@pytest.mark.parametrize(("family", "dora"), [("gpt2", False), ("llama", False), ("llama", True), ("opt", False)])
def test_lora_gives_the_tokens_of_its_merged_weights(family, dora):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, use_dora=dora, fan_in_fan_out=family == "gpt2"
    )
    wrapped = peft.get_peft_model(tiny.build_model(family), config).eval()
    merged = copy.deepcopy(wrapped).merge_and_unload()
    assert fastdecode.explain(wrapped, **CONTRASTIVE).path == "shared cache"
    assert_matches_reference(bind_generate(wrapped), merged)
    assert_matches_reference(fastdecode.Decoder(wrapped).generate, merged)
    assert_matches_reference(fastdecode.patch(wrapped).generate, merged)
    with wrapped.disable_adapter():
        assert_matches_reference(wrapped.generate, tiny.build_model(family))


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_soft_prompt_is_applied(config_class):
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(
        tiny.build_model("llama"), config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    inputs = tiny.build_batch(wrapped, (7, 7))
    greedy = wrapped.generate(**inputs, max_new_tokens=6)
    assert_matches_reference(bind_generate(wrapped), wrapped, inputs)
    assert_matches_reference(fastdecode.Decoder(wrapped).generate, wrapped, inputs)
    assert_matches_reference(fastdecode.patch(wrapped).generate, wrapped, inputs)
    assert wrapped.generate(**inputs, max_new_tokens=6).equal(greedy)


def test_a_forward_hook_is_applied():
    model = tiny.build_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 1)
    assert "hook" in fastdecode.explain(model, **CONTRASTIVE).reason
    assert_matches_reference(bind_generate(model), model)


def test_a_model_offloaded_by_accelerate_matches_the_reference():
    model, unmodified = tiny.build_model("llama"), tiny.build_model("llama")
    for layer in model.model.layers:
        add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True, place_submodules=True))
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    assert_matches_reference(bind_generate(model), unmodified)


def test_a_forward_that_is_replaced_on_the_class_is_not_bypassed(monkeypatch):
    model = tiny.build_model("llama")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x.tanh())
    assert_matches_reference(bind_generate(model), model)


def test_a_vision_language_model_uses_its_image():
    text_config = tiny.build_model("llama").config
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text_config, image_token_index=95, image_seq_length=4
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    ids, images = torch.tensor([[5, 95, 95, 95, 95, 6]] * 2), torch.randn(2, 3, 8, 8)
    suppress = transformers.SuppressTokensLogitsProcessor([95])
    tokens = fastdecode.generate(
        model, ids, pixel_values=images, suppress_tokens=[95], eos_token_id=None, **CONTRASTIVE
    )
    for row, image in enumerate(images):

        def forward(sequences, image=image):
            out = model(sequences, pixel_values=image.expand(len(sequences), -1, -1, -1), output_hidden_states=True)
            return out.logits, out.hidden_states[-1]

        assert tokens[row, 6:].equal(reference.run_search(forward, ids[row], 6, process=suppress)[0])


def get_model_state(model):
    """Each module's attributes, hooks and buffers, and the config."""
    modules = [
        (
            set(vars(m)),
            len(m._forward_hooks),
            [b.tolist() for b in m.buffers(False)],
            getattr(m, "max_seq_len_cached", 0),
        )
        for m in model.modules()
    ]
    return modules, model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()


DYNAMIC_ROPE = {
    "max_position_embeddings": 10,
    "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
}


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("gemma2", {}), ("bloom", {}), ("t5", {"seq2seq": True}), ("llama", DYNAMIC_ROPE)],
)
def test_the_model_is_unmodified_even_after_an_interrupt(family, options):
    model = tiny.build_model(family, **options)
    before, inputs = get_model_state(model), tiny.build_batch(model)

    def raise_interrupt(ids, scores, **_):
        raise KeyboardInterrupt

    fastdecode.generate(model, **inputs, **CONTRASTIVE)
    fastdecode.generate(model, **inputs, max_new_tokens=6, output_hidden_states=True, return_dict_in_generate=True)
    with pytest.raises(KeyboardInterrupt):
        fastdecode.generate(model, **inputs, **CONTRASTIVE, stopping_criteria=[raise_interrupt])
    assert get_model_state(model) == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("steps", [2, 9], ids=["below the limit", "above the limit"])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_length_dependent_rope_matches_transformers(family, steps):
    factors = {
        "short_factor": [1.0, 1.5, 2.0, 3.0],
        "long_factor": [4.0] * 4,
        "rope_type": "longrope",
        "rope_theta": 1e4,
    }
    options = (
        DYNAMIC_ROPE if family == "llama" else {"original_max_position_embeddings": 10, "rope_parameters": factors}
    )
    model = tiny.build_model(family, **options)
    arguments = {**tiny.build_batch(model, (6,)), "max_new_tokens": steps}
    assert fastdecode.explain(model, **arguments).path == ("shared cache" if steps == 2 else "copied cache")
    actual = fastdecode.generate(model, **arguments, return_dict_in_generate=True, output_logits=True)
    expected = model.generate(**arguments, return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_threads_share_a_model_and_a_decoder(family):
    model = tiny.get_cached_model(family)
    batches = [tiny.build_batch(model, (3 + seed, 5), seed) for seed in range(6)]
    expected = [fastdecode.generate(model, **inputs, **CONTRASTIVE).tolist() for inputs in batches]
    for generate in (bind_generate(model), fastdecode.Decoder(model).generate):
        with ThreadPoolExecutor(3) as pool:
            assert (
                list(pool.map(lambda inputs, run=generate: run(**inputs, **CONTRASTIVE).tolist(), batches)) == expected
            )


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_generate_uses_updated_weights_and_a_decoder_uses_its_snapshot(family):
    model, original = tiny.build_model(family), tiny.build_model(family)
    decoder = fastdecode.Decoder(model)
    assert_matches_reference(bind_generate(model), model)
    for parameter in model.parameters():
        parameter.data.neg_()
    assert_matches_reference(bind_generate(model), model)
    assert_matches_reference(decoder.generate, original)


def test_importing_changes_no_global_setting():
    program = """
import os, warnings, torch, transformers, transformers.generation.utils, transformers.modeling_utils
def get_settings():
    return (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled, dict(os.environ),
            list(warnings.filters), transformers.logging.get_verbosity(), list(transformers.AttentionInterface()))
before = get_settings()
import fastdecode
[getattr(fastdecode, name) for name in fastdecode.__all__]
assert get_settings() == before
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""
