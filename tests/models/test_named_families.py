"""Hybrids, experts, latent attention and multimodal wrappers, against transformers and the uncached search."""

import functools

import pytest

import fastdecode
from fastdecode import DecodingParams, Engine
from tests import reference, tiny, tracing
from tests.engine.helpers import join_tokens

STEP_COUNT = 10
CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 3}
FAMILIES = """qwen3_5_text qwen3_5_moe qwen3_next gemma4_text gemma4 gemma3 llama4_text deepseek_v3 glm4_moe_lite
    ministral3 granitemoehybrid lfm2 olmo_hybrid kimi_linear jamba""".split()


@functools.cache
def compute_expected_tokens(family):
    """The prompts, transformers' greedy tokens for each alone, and the uncached contrastive search's."""
    model = tiny.get_cached_model(family)
    inputs = tiny.build_batch(model, (19, 4))
    prompts = [ids[mask.bool()] for ids, mask in zip(*inputs.values(), strict=True)]
    greedy = [model.generate(prompt[None], max_new_tokens=STEP_COUNT)[0, len(prompt) :].tolist() for prompt in prompts]
    contrastive = reference.run_batch_search(model, inputs, STEP_COUNT // 2, k=3)[0].tolist()
    return inputs, [prompt.tolist() for prompt in prompts], greedy, contrastive


@pytest.mark.filterwarnings("ignore:This call decodes without drafts")
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches_transformers_and_the_uncached_search(family, monkeypatch):
    model, (inputs, _, greedy, contrastive) = tiny.get_cached_model(family), compute_expected_tokens(family)
    tiny.use_small_caches(monkeypatch, prefill_token_budget=8)
    assert fastdecode.explain(model, **inputs, **CONTRASTIVE).path == "shared cache"
    if family == "llama4_text":  # transformers' attention temperature counts padding, so this call is not shared
        greedy = model.generate(**inputs, max_new_tokens=STEP_COUNT)[:, 19:].tolist()
    assert fastdecode.generate(model, **inputs, max_new_tokens=STEP_COUNT, speculate=8)[:, 19:].tolist() == greedy
    output = fastdecode.generate(model, **inputs, **CONTRASTIVE, max_new_tokens=STEP_COUNT // 2)
    assert output[:, 19:].tolist() == contrastive


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_engine_batch_with_preemption_and_speculation_matches(family, monkeypatch):
    model, (_, prompts, greedy, contrastive) = tiny.get_cached_model(family), compute_expected_tokens(family)
    if FAMILIES.index(family) % 2:
        tracing.enable_overlapped_steps(model, monkeypatch)
    engine = Engine(model, prefill_chunk=12, speculate=6)
    methods = {"max_new_tokens": STEP_COUNT}, {"max_new_tokens": STEP_COUNT // 2, **CONTRASTIVE}
    for preemption_steps in ((), (4, 7)):  # the second round has prefix hits, and drafts from the first one's output
        outputs = {engine.add(prompt, DecodingParams(**method)): [] for prompt in prompts for method in methods}
        for step_index in range(50):
            if step_index in preemption_steps and engine.load.running:
                engine._scheduler.preempt_newest_request()
            for update in engine.step():
                outputs[update.request_id].append(update)
        assert list(map(join_tokens, outputs.values())) == [greedy[0], contrastive[0], greedy[1], contrastive[1]]
    stats = engine.stats
    assert stats.preemption_count and stats.prefix_cache_hit_token_count
    if model.device.type == "cpu":  # a GPU drafts only after the contrastive rows have finished
        assert 0 < stats.accepted_draft_token_count < stats.draft_token_count
