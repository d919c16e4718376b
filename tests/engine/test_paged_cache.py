"""Paging, prefix caching, forking and preemption change when a token is computed, never which."""

import random
from collections import defaultdict

import pytest
import torch

from fastdecode import DecodingParams, Engine
from tests import tiny, tracing
from tests.engine.helpers import (
    NAN_TOKEN,
    assert_no_block_is_held,
    build_prompt,
    choose_method,
    collect_tokens,
    collect_updates,
    join_tokens,
    run_alone,
    run_transformers,
)

# 16 tokens of the tiny Llama: keys and values of 2 layers and 2 heads of 8, a hidden state of 32 and its norm.
BLOCK_BYTES = 16 * 4 * (2 * 2 * 2 * 8 + 32 + 1)


@pytest.fixture
def model():
    return tiny.get_cached_model("llama")


@pytest.fixture
def computed_token_counts(monkeypatch):
    """The tokens of each forward pass."""
    from fastdecode.models.causal_lm import CausalLM

    counts, forward = [], CausalLM.forward
    monkeypatch.setattr(
        CausalLM, "forward", lambda self, ids, *args: counts.append(len(ids)) or forward(self, ids, *args)
    )
    return counts


def run_request(engine, prompt, **settings):
    (updates,) = collect_updates(engine, [(prompt, DecodingParams(**{"max_new_tokens": 6} | settings))])
    return updates


@pytest.mark.parametrize("seed", range(8))
def test_adds_aborts_forks_and_shared_prefixes_in_a_small_pool_give_each_request_its_own_tokens(seed, monkeypatch):
    rng = random.Random(seed)
    model = tiny.get_cached_model(["llama", "gemma2", "mistral", "gpt2"][seed % 4])
    if seed % 3 == 0:
        tracing.enable_overlapped_steps(model, monkeypatch)
    prefixes = [build_prompt(60, seed=100 + index) for index in range(3)]
    options = {"max_batch": rng.randint(5, 8), "prefill_chunk": rng.choice([5, 16, 40]), "prefix_caching": seed != 5}
    block_bytes = sum(Engine(model, max_graphs=0)._budget.block_bytes)
    engine = Engine(model, cache_bytes=9 * block_bytes, **options)
    requests, updates, aborted_ids = {}, defaultdict(list), set()
    while len(requests) < 20 or engine.has_work:
        if len(requests) < 20 and rng.random() < 0.5:
            prompt = rng.choice(prefixes)[: rng.randint(0, 40)] + build_prompt(rng.randint(1, 8), len(requests))
            method, parent = choose_method(rng), None
            for index in range(rng.choice([1, 1, 3])):
                params = DecodingParams(max_new_tokens=rng.choice([1, 7, 30, 70, 80]), **method | {"seed": index})
                request = engine.create_request(prompt, params, parent)
                requests[engine.enqueue_request(request)], parent = (prompt, params), parent or request
        if requests and rng.random() < 0.03 and engine.abort(request_id := rng.choice(list(requests)[-6:])):
            aborted_ids.add(request_id)
        for update in engine.step():
            assert update.request_id not in aborted_ids and update.error is None
            updates[update.request_id].append(update)
    for request_id, expected in zip(requests, run_alone(model, requests.values()), strict=True):
        actual = join_tokens(updates[request_id])
        assert actual == (expected[: len(actual)] if request_id in aborted_ids else expected)
    assert_no_block_is_held(engine)
    assert bool(engine.stats.prefix_cache_hit_token_count) == options["prefix_caching"]
    assert engine.stats.preemption_count or model.config.model_type == "mistral"  # whose windows free most blocks


def test_memory_follows_the_tokens_that_requests_hold():
    engine = Engine(tiny.build_model("llama"), prefill_chunk=1000)
    for seed, length in enumerate([20] * 16 + [600]):
        engine.add(build_prompt(length, seed), DecodingParams(max_new_tokens=30))
    engine.step()
    assert engine.load == (17, 0, (16 * 2 + 38) * BLOCK_BYTES)


def test_sliding_window_layers_free_the_blocks_behind_the_window():
    model = tiny.get_cached_model("gemma2")
    engine, prompt, peak_counts = Engine(model, prefill_chunk=16, speculate=False), build_prompt(200), [0, 0]
    engine.add(prompt, DecodingParams(max_new_tokens=100))
    token_ids = []
    while engine.has_work:
        token_ids += join_tokens(engine.step())
        peak_counts = list(map(max, peak_counts, (pool.used_count for pool in engine._scheduler.cache.pools)))
    assert token_ids == run_transformers(model, prompt, max_new_tokens=100)
    assert peak_counts[0] == 19 and peak_counts[1] <= 3


def test_a_short_request_behind_a_long_prompt_starts_in_the_next_step_and_the_long_one_is_not_starved():
    engine, params = Engine(tiny.build_model("llama"), prefill_chunk=10), DecodingParams(max_new_tokens=1)
    long_id = engine.add(build_prompt(95), params)
    engine.step()
    short_id = engine.add(build_prompt(10, seed=1), params)
    assert [update.request_id for update in engine.step()] == [short_id]
    finished_ids = []
    for seed in range(100):  # each fills a whole step
        engine.add(build_prompt(10, seed), params)
        finished_ids += [update.request_id for update in engine.step()]
    assert long_id in finished_ids


def test_prefill_chunks_share_a_pass_with_ragged_decode_rows(computed_token_counts):
    engine = Engine(tiny.build_model("llama"), prefill_chunk=10, speculate=False)
    engine.add(build_prompt(3), DecodingParams())
    engine.add(build_prompt(4), DecodingParams(penalty_alpha=0.6, top_k=8))
    engine.step()
    engine.add(build_prompt(15), DecodingParams())
    for _ in range(3):
        engine.step()
    assert computed_token_counts == [3 + 4, 1 + 8 + 10, 1 + 8 + 5, 1 + 8 + 1]


def test_a_request_that_never_fits_is_refused_and_the_longest_that_fits_runs(model):
    engine = Engine(model, cache_bytes=7 * BLOCK_BYTES)  # one block is reserved
    with pytest.raises(ValueError, match="10 tokens and 87 new ones exceed the memory limit of 96"):
        engine.add(build_prompt(10), DecodingParams(max_new_tokens=87))
    with pytest.raises(ValueError, match="memory limit of 93"):
        engine.add(build_prompt(10), DecodingParams(max_new_tokens=84, penalty_alpha=0.6))
    requests = [(build_prompt(10), DecodingParams(max_new_tokens=86))]
    requests += [(build_prompt(10), DecodingParams(max_new_tokens=83, penalty_alpha=0.6))]
    assert collect_tokens(engine, requests) == run_alone(model, requests)
    with pytest.raises(ValueError, match=f"cache_bytes must be at least {2 * BLOCK_BYTES}"):
        Engine(model, cache_bytes=BLOCK_BYTES)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("method", [{}, {"penalty_alpha": 0.6}], ids=["greedy", "contrastive"])
def test_a_cached_prompt_computes_only_its_last_block_and_the_next_turn_reuses_the_output(family, method):
    model = tiny.get_cached_model(family)
    engine, prompt = Engine(model), build_prompt(64)
    cold, warm = (run_request(engine, prompt, max_new_tokens=20, **method) for _ in range(2))
    next_prompt = [*prompt, *join_tokens(cold), 7, 8]
    next_turn = run_request(engine, next_prompt, **method)
    assert [updates[0].cached_token_count for updates in (cold, warm, next_turn)] == [0, 48, 80]
    assert all(update.cached_token_count is None for update in warm[1:])
    assert join_tokens(warm) == join_tokens(cold)
    assert [join_tokens(next_turn)] == run_alone(model, [(next_prompt, DecodingParams(max_new_tokens=6, **method))])
    assert (engine.stats.prefix_cache_hit_token_count, engine.stats.prefix_cache_query_token_count) == (128, 214)


def test_another_salt_or_an_earlier_different_token_is_a_miss(model):
    engine, prompt = Engine(model), build_prompt(50)
    calls = [(prompt, "a"), (prompt, "b"), (prompt, None), (prompt, "None"), ([2, *prompt[1:]], "a"), (prompt, "a")]
    counts = [run_request(engine, ids, cache_salt=salt)[0].cached_token_count for ids, salt in calls]
    assert counts == [0, 0, 0, 0, 0, 48]


def test_a_contrastive_request_after_a_greedy_one_gets_the_tokens_of_a_cold_run(model):
    engine, request = Engine(model), (build_prompt(50), DecodingParams(max_new_tokens=20, penalty_alpha=0.9))
    run_request(engine, request[0])
    assert collect_tokens(engine, [request]) == run_alone(model, [request])


def test_prompt_logprobs_after_a_hit_are_those_of_a_cold_run(model):
    engine = Engine(model)
    cold, warm = (run_request(engine, build_prompt(50), prompt_logprobs=2)[0].prompt_logprobs for _ in range(2))
    assert len(cold) == 49 and warm == cold


def test_a_prefix_that_is_evicted_while_its_request_waits_is_a_miss(model):
    engine, prompt = Engine(model, max_batch=1, cache_bytes=6 * BLOCK_BYTES), build_prompt(40)
    expected = join_tokens(run_request(engine, prompt))
    engine.add(build_prompt(4, seed=1), DecodingParams(max_new_tokens=75))
    updates = run_request(engine, prompt)
    assert (updates[0].cached_token_count, join_tokens(updates)) == (0, expected)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_outputs_of_one_prompt_fork_its_blocks(prefix_caching, computed_token_counts):
    model, prompt = tiny.build_model("llama"), build_prompt(70)
    engine, parent = Engine(model, prefill_chunk=32, prefix_caching=prefix_caching), None
    all_params = [DecodingParams(max_new_tokens=5, do_sample=True, seed=seed) for seed in range(8)]
    for params in all_params:
        request = engine.create_request(prompt, params, parent)
        parent = parent or request
        engine.enqueue_request(request)
    updates = [update for _ in range(4) for update in engine.step()]
    assert engine.load == (8, 0, (4 + 8) * BLOCK_BYTES) and computed_token_counts == [32, 32, 6, 8]
    updates += [update for later in collect_updates(engine) for update in later]
    token_ids = [join_tokens(update for update in updates if update.request_id == index) for index in range(8)]
    assert token_ids == run_alone(model, [(prompt, params) for params in all_params])
    with pytest.raises(ValueError, match="same prompt"):
        engine.create_request(prompt[1:], all_params[0], parent)


def test_nan_in_one_request_reaches_no_other_through_shared_or_reused_blocks(device):
    model = tiny.build_model("phi").to(device)  # its LM head is not tied to its embeddings
    model.get_input_embeddings().weight.data[NAN_TOKEN] = torch.nan
    engine, prefix = Engine(model, prefill_chunk=40, cache_bytes=100_000), build_prompt(36)
    params = DecodingParams(max_new_tokens=30, logit_bias={NAN_TOKEN: -100})
    requests = [([*prefix, NAN_TOKEN, *build_prompt(60)], params), ([*prefix, 5], params), (build_prompt(3), params)]
    engine.add(*requests[0])
    engine.step()  # masked attention can spread NaN to the prefix's blocks in this chunk
    engine.add(*requests[1])
    failed, sharing = collect_updates(engine)
    assert failed[-1].finish_reason == "error"
    assert [join_tokens(sharing), *collect_tokens(engine, requests[2:])] == run_alone(model, requests[1:])
    assert_no_block_is_held(engine)
