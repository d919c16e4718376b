"""A model takes the shared cache because of what its layers do, and only if that gives transformers' results."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.models import probe, structure
from fastdecode.models.causal_lm import CausalLM
from tests import reference, tiny
from tests.engine.helpers import build_prompt, collect_tokens, run_transformers
from tests.models.assertions import CONTRASTIVE, STEP_COUNT, assert_shared_cache_matches


@pytest.fixture
def patch_attention(monkeypatch):
    """Makes Llama's attention transform its input, as a new family in transformers might."""
    monkeypatch.setattr(probe, "_results", {})
    monkeypatch.setattr(structure, "_results", {})
    forward = modeling_llama.LlamaAttention.forward

    def apply_patch(transform):
        def run_attention(self, hidden_states, **kwargs):
            cache = kwargs.get("cache", kwargs.get("past_key_values"))
            return forward(self, transform(hidden_states, cache), **kwargs)

        run_attention.__module__ = forward.__module__
        monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", run_attention)

    return apply_patch


def build_new_family():
    module_name = {"__module__": "transformers.models.new_family"}
    config_class = type("NewConfig", (LlamaConfig,), {"model_type": "new_family"} | module_name)
    source = tiny.get_cached_model("llama")
    config = config_class(**{name: value for name, value in source.config.to_dict().items() if name != "model_type"})
    model = type("NewForCausalLM", (LlamaForCausalLM,), module_name)(config).eval().to(source.device)
    model.load_state_dict(source.state_dict())
    model.generation_config = source.generation_config
    return model


def test_a_new_family_takes_the_shared_cache(patch_attention):
    patch_attention(lambda hidden_states, _: hidden_states.tanh())
    model = build_new_family()
    assert_shared_cache_matches(model, model)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda x, _: x + torch.arange(x.shape[1], device=x.device)[:, None], "logits on the shared cache differ"),
        (lambda x, _: x.cumsum(1), "logits on the shared cache differ"),
        # No probe is long enough to see this in the logits.
        (lambda x, cache: x * (1 + (cache.get_seq_length() // 10**5 if cache else 0)), "calls the cache's get_seq_len"),
    ],
    ids=["positions", "mixing", "length"],
)
def test_a_model_that_would_be_wrong_falls_back_and_is_refused(patch_attention, transform, reason):
    patch_attention(transform)
    model = build_new_family()
    inputs, route = tiny.build_batch(model, (9,)), fastdecode.explain(model)
    assert route.path == "copied cache" and reason in route.reason
    assert fastdecode.generate(model, **inputs, max_new_tokens=6).equal(model.generate(**inputs, max_new_tokens=6))
    with pytest.raises(ValueError, match=f"cannot serve this model: .*{reason}"):
        Engine(model)


def test_the_probe_changes_neither_the_model_nor_the_generator(monkeypatch):
    monkeypatch.setattr(probe, "_results", {})
    monkeypatch.setattr(structure, "_results", {})
    model = tiny.build_model("qwen3_5_text")
    expected = [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    generator_state = torch.get_rng_state()
    assert fastdecode.explain(model).path == "shared cache"
    assert [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()] == expected
    assert torch.get_rng_state().equal(generator_state)


def test_weights_that_give_nan_prove_nothing_about_their_config(monkeypatch):
    monkeypatch.setattr(probe, "_results", {})
    model = tiny.build_model("llama")
    model.model.norm.weight.data.fill_(torch.nan)
    assert "not finite" in fastdecode.explain(model).reason
    assert fastdecode.explain(tiny.build_model("llama")).path == "shared cache"


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3_5_text", torch.bfloat16), ("granitemoehybrid", torch.float16), ("deepseek_v3", torch.bfloat16)],
)
def test_16_bit_logits_are_as_close_to_float32_as_transformers(family, dtype, device):
    model = tiny.build_model(family).to(device, dtype)
    token_ids = torch.randint(3, tiny.VOCAB_SIZE, (24, 14), generator=torch.Generator().manual_seed(0)).to(device)
    assert fastdecode.explain(model).path == "shared cache"

    def compute_logits(generate):
        """After each of the last 8 tokens, which are forced."""
        forced = [lambda ids, scores: scores.scatter(1, token_ids[:, ids.shape[1], None], 1e4)]
        options = {"logits_processor": forced, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(generate(token_ids[:, :6], max_new_tokens=8, **options).logits)

    actual = compute_logits(lambda *args, **kwargs: fastdecode.generate(model, *args, **kwargs))
    baseline, expected = compute_logits(model.generate), compute_logits(model.float().generate)
    errors = [(logits - expected).norm(dim=2).median() for logits in (actual, baseline)]  # a router may flip
    assert errors[0] < 1.15 * errors[1]


def test_latent_attention_caches_only_the_latent_and_shared_layers_cache_nothing():
    model = tiny.get_cached_model("deepseek_v3")
    token_bytes = 4 * model.config.num_hidden_layers * (model.config.kv_lora_rank + model.config.qk_rope_head_dim)
    assert CausalLM(model).cache_spec.group_block_bytes == [16 * token_bytes]
    # One full layer with a head of 16, and one sliding layer with two heads of 8. Two more layers read theirs.
    assert CausalLM(tiny.get_cached_model("gemma4_text")).cache_spec.group_block_bytes == [16 * 4 * 2 * 16] * 2


def test_an_adapter_on_the_latent_projection_is_applied():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.build_model("deepseek_v3"), config).eval()
    assert_shared_cache_matches(model, model)


@pytest.mark.parametrize(("family", "field"), [("glm_moe_dsa", "index_topk"), ("qwen4_text", "indexer_budget")])
def test_sparse_attention_takes_the_shared_cache_only_within_its_budget(family, field):
    if not hasattr(pytest.importorskip("transformers.masking_utils"), "create_compression_mask"):
        pytest.skip("needs transformers 5.27")
    model, prompt = tiny.build_model(family, **{field: 16}), build_prompt(10)
    inputs, engine = tiny.build_batch(model, (10,)), Engine(model, speculate=False)
    assert fastdecode.explain(model, **inputs, **CONTRASTIVE).path == "shared cache"
    expected, _ = reference.run_batch_search(model, inputs, STEP_COUNT)
    assert fastdecode.generate(model, **inputs, **CONTRASTIVE)[:, 10:].equal(expected)
    assert "sparse above 16 tokens" in fastdecode.explain(model, **inputs, max_new_tokens=20).reason
    assert fastdecode.generate(model, **inputs, max_new_tokens=20).equal(model.generate(**inputs, max_new_tokens=20))
    (output,) = collect_tokens(engine, [(prompt, DecodingParams(max_new_tokens=6))])
    assert output == run_transformers(model, prompt, max_new_tokens=6)
    with pytest.raises(ValueError, match="context limit of 16 tokens"):
        engine.add(prompt, DecodingParams(max_new_tokens=7))
