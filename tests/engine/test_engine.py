import gc
import random

import pytest
import torch

import fastdecode
from fastdecode import DecodingParams, Engine, HiddenStats, ops
from tests import reference, tiny, tracing
from tests.engine.helpers import (
    NAN_TOKEN,
    assert_no_block_is_held,
    build_mixed_requests,
    build_prompt,
    collect_tokens,
    collect_updates,
    compute_logits,
    join_tokens,
    run_alone,
    run_transformers,
)


@pytest.fixture
def model():
    return tiny.get_cached_model("llama")


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma2", "qwen3", "mixtral"])
def test_each_method_in_one_batch_matches_its_reference(family):
    model, prompt = tiny.get_cached_model(family), build_prompt(11)
    filters = {"temperature": 1.3, "top_k": 30, "top_p": 0.9}
    methods = {}, {"penalty_alpha": 0.6, "top_k": 5}, {"do_sample": True, "seed": 7, **filters}
    requests = [(prompt, DecodingParams(max_new_tokens=12, **method)) for method in methods]
    greedy, contrastive, sampled = collect_tokens(Engine(model, prefill_chunk=4), requests)
    assert greedy == run_transformers(model, prompt, max_new_tokens=12)
    ids = torch.tensor([prompt], device=model.device)
    expected, _ = reference.run_batch_search(model, {"input_ids": ids, "attention_mask": ids > 0}, 12, k=5)
    assert contrastive == expected[0].tolist()
    steps = torch.arange(12, device=model.device)
    logits = compute_logits(model, prompt + sampled)[10:-1]
    assert sampled == ops.sample(logits, seeds=steps * 0 + 7, offsets=steps, **filters).tolist()


@pytest.mark.parametrize("limits", [{}, {"max_batch": 5, "prefill_chunk": 7, "cache_bytes": 60_000}])
def test_64_mixed_requests_at_random_times_get_the_tokens_they_get_alone(model, limits):
    requests, rng = list(build_mixed_requests(64)), random.Random(1)
    assert collect_tokens(Engine(model, **limits), requests, should_add=lambda: rng.random() < 0.6) == run_alone(
        model, requests
    )


def test_after_1000_requests_with_cancellations_memory_is_flat_and_every_row_is_free(model):
    def tensor_bytes():
        gc.collect()
        return sum(item.numel() * item.itemsize for item in gc.get_objects() if type(item) is torch.Tensor)

    engine = Engine(model, max_batch=16, max_graphs=0)  # each graph's input buffer has another size
    sizes, ended, cancelled = [], 0, 0
    for wave in range(4):
        ids = [engine.add(prompt, params) for prompt, params in build_mixed_requests(250, seed=wave, max_length=8)]
        aborted_ids = set()
        while engine.has_work:
            for update in engine.step():
                assert update.request_id not in aborted_ids and update.error is None
                if update.finish_reason is not None:
                    ended += 1
                elif len(aborted_ids) < 25 and update.request_id % 4 == 0:
                    aborted_ids.add(update.request_id)
                    cancelled += engine.abort(update.request_id)
        assert not any(map(engine.abort, ids))
        sizes.append((tensor_bytes(), engine.load))
    assert (ended, cancelled) == (900, 100)
    assert sizes[1] == sizes[2] == sizes[3] and sizes[3][1][:2] == (0, 0)
    assert_no_block_is_held(engine)


def test_wide_searches_do_not_all_run_at_once():
    engine = Engine(tiny.build_model("llama", vocab_size=2000))
    for _ in range(3):
        engine.add([5], DecodingParams(max_new_tokens=2, penalty_alpha=0.6, top_k=1024))
    engine.step()
    assert engine.load[:2] == (2, 1)
    with pytest.raises(ValueError, match=r"top_k must be in \[0, 1024\]"):
        engine.add([5], DecodingParams(penalty_alpha=0.6, top_k=50_000))


def test_the_last_position_of_the_context_is_usable():
    model = tiny.build_model("gpt2", n_positions=16)
    engine = Engine(model)
    requests = [(build_prompt(n), DecodingParams(max_new_tokens=16 - n)) for n in (3, 15)]
    assert collect_tokens(engine, requests) == [
        run_transformers(model, prompt, max_length=16) for prompt, _ in requests
    ]
    with pytest.raises(ValueError, match="context limit of 16"):
        engine.add(build_prompt(16), DecodingParams(max_new_tokens=1))


def test_eos_stops_unless_it_is_ignored_or_too_early(model):
    unstopped = run_transformers(model, build_prompt(5), max_new_tokens=10)
    eos, settings = unstopped[3], {"max_new_tokens": 10, "eos_token_id": [unstopped[3]]}
    extras = {}, {"ignore_eos": True}, {"min_new_tokens": 6}
    requests = [(build_prompt(5), DecodingParams(**settings, **extra)) for extra in extras]
    assert collect_tokens(Engine(model), requests) == [
        unstopped[: unstopped.index(eos) + 1],
        unstopped,
        run_transformers(model, build_prompt(5), min_new_tokens=6, **settings),
    ]
    assert [updates[-1].finish_reason for updates in collect_updates(Engine(model), requests[:2])] == ["stop", "length"]


def test_penalties_and_bias_follow_their_formulas(model):
    prompt, output, bias = build_prompt(6), [], {7: 2.5, 9: -100}
    for _ in range(30):
        logits = compute_logits(model, prompt + output)[-1].tolist()
        scores = [x + bias.get(t, 0) - 0.3 * output.count(t) - 0.7 * (t in output) for t, x in enumerate(logits)]
        output.append(scores.index(max(scores)))
    penalized = DecodingParams(max_new_tokens=30, logit_bias=bias, frequency_penalty=0.3, presence_penalty=0.7)
    requests = [(prompt, penalized), (prompt, DecodingParams(max_new_tokens=30, repetition_penalty=1.4))]
    assert collect_tokens(Engine(model), requests) == [
        output,
        run_transformers(model, prompt, max_new_tokens=30, repetition_penalty=1.4),
    ]


@pytest.mark.parametrize("output_length", [0, 5])
def test_logprobs_are_the_models_own(model, output_length):
    prompt = build_prompt(150)
    params = DecodingParams(
        max_new_tokens=output_length, logprobs=3, prompt_logprobs=3, logit_bias={4: 5}, penalty_alpha=0.6
    )
    (updates,) = collect_updates(Engine(model, prefill_chunk=100), [(prompt, params)])
    ids = prompt + [token for update in updates for token in update.token_ids]
    reported = updates[0].prompt_logprobs + [entry for update in updates for entry in update.logprobs or []]
    assert len(ids) == 150 + output_length and all(update.prompt_logprobs is None for update in updates[1:])
    for entry, token, row in zip(reported, ids[1:], compute_logits(model, ids).log_softmax(1)[:-1], strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert list(entry.top) == row.topk(3).indices.tolist()


def test_hidden_stats_give_the_tokens_of_generate(model):
    generator = torch.Generator().manual_seed(0)
    stats = HiddenStats(torch.randn(32, generator=generator), torch.rand(32, generator=generator) + 0.1)
    settings = {"max_new_tokens": 20, "penalty_alpha": 0.6, "top_k": 4}
    ids, request = torch.tensor([build_prompt(8)], device=model.device), [(build_prompt(8), DecodingParams(**settings))]
    expected = fastdecode.generate(model, ids, hidden_stats=stats, **settings)[:, 8:].tolist()
    assert (
        collect_tokens(Engine(model, hidden_stats=stats), request) == expected != collect_tokens(Engine(model), request)
    )


def test_requests_without_a_seed_differ_and_leave_torchs_generator_alone(model):
    state = torch.get_rng_state()
    first, second = collect_tokens(
        Engine(model), [(build_prompt(4), DecodingParams(max_new_tokens=30, do_sample=True))] * 2
    )
    assert first != second and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("failure", ["nan", "raise"])
@pytest.mark.parametrize("location", ["prompt", "output"])
@pytest.mark.parametrize("alpha", [None, 0.1])
def test_a_request_that_breaks_fails_alone_and_its_row_is_reused(model, failure, location, alpha):
    healthy = [
        (prompt, DecodingParams(**vars(p) | {"logit_bias": {NAN_TOKEN: -100}}))
        for prompt, p in build_mixed_requests(8, seed=2)
    ]
    engine = Engine(model, max_batch=3, max_graphs=0)
    embed = engine._runner.model.embed_tokens

    def embed_with_failure(ids):
        if failure == "raise" and (ids == NAN_TOKEN).any():
            raise RuntimeError("poisoned")
        return embed(ids).masked_fill((ids == NAN_TOKEN)[..., None], torch.nan)

    engine._runner.model.embed_tokens = embed_with_failure
    prompt, bias = (
        ([*build_prompt(20), NAN_TOKEN, 5], None) if location == "prompt" else (build_prompt(20), {NAN_TOKEN: 100})
    )
    updates = collect_updates(
        engine, [healthy[0], (prompt, DecodingParams(logit_bias=bias, penalty_alpha=alpha)), *healthy[1:]]
    )
    failed = updates.pop(1)[-1]
    assert failed.finish_reason == "error" and ("NaN" if failure == "nan" else "poisoned") in failed.error
    assert list(map(join_tokens, updates)) == run_alone(model, healthy)


@pytest.mark.parametrize(("family", "seq2seq"), [("bloom", False), ("t5", True)])
def test_a_model_that_cannot_share_a_cache_is_refused_with_the_reason(family, seq2seq):
    with pytest.raises(ValueError, match=r"cannot serve this model: .*(attention interface|is an encoder-decoder)"):
        Engine(tiny.get_cached_model(family, seq2seq))


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "no tokens"),
        ("text", {}, "Tokenize"),
        ([[1, 2]], {}, "must be an integer"),
        ([1, tiny.VOCAB_SIZE], {}, r"in the prompt must be in \[0, 95\], got 96"),
        ([-1], {}, "got -1"),
        ([1], {"logit_bias": {500: 1}}, "in logit_bias"),
        ([1], {"logit_bias": {5: 101}}, r"logit_bias\[5\]"),
        ([1], {"eos_token_id": 500}, "in eos_token_id"),
        ([1], {"do_sample": True, "top_p": 95}, "For 95%, pass 0.95"),
        ([1], {"do_sample": True, "temperature": float("nan")}, "temperature"),
        ([1], {"do_sample": "yes"}, "do_sample"),
        ([1], {"penalty_alpha": -1}, "penalty_alpha"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"logprobs": 21}, "logprobs"),
        ([1], {"seed": 1.5}, "seed"),
    ],
)
def test_a_bad_request_is_refused_at_once(model, ids, settings, message):
    engine = Engine(model)
    with pytest.raises((ValueError, TypeError), match=message):
        engine.add(ids, DecodingParams(**settings))
    assert not engine.has_work


@pytest.mark.parametrize("settings", [{"temperature": 0.5}, {"penalty_alpha": 0.6, "do_sample": True}])
def test_an_unused_parameter_gives_a_warning(settings):
    with pytest.warns(UserWarning, match=f"doesn't use {list(settings)[-1]}"):
        DecodingParams(**settings)


def test_replayed_steps_give_the_same_tokens_and_logprobs_from_max_graphs(model, monkeypatch):
    requests, rng = build_mixed_requests(7, seed=3, max_length=14), random.Random(0)
    requests = [(prompt, DecodingParams(**vars(params) | {"logprobs": 1})) for prompt, params in requests]
    expected = [collect_updates(Engine(model, max_graphs=0, speculate=False), [request])[0] for request in requests]
    graphs = tracing.GraphCounter(monkeypatch)
    engine = Engine(model, max_batch=3, prefill_chunk=9, max_graphs=3, speculate=False)
    actual = collect_updates(engine, requests, should_add=lambda: rng.random() < 0.7)
    for update, expected_update in zip(sum(actual, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert update.token_ids == expected_update.token_ids
        assert update.logprobs[0].logprob == pytest.approx(expected_update.logprobs[0].logprob, abs=1e-4)
    assert graphs.replay_count > graphs.capture_count > 1
    assert len(engine._runner.graph_runner.graphs) <= 3


def test_a_step_is_launched_before_the_previous_one_is_read(model, monkeypatch):
    tracing.GraphCounter(monkeypatch).capture = lambda function: function
    engine = Engine(model, speculate=False)
    engine.add(build_prompt(4), DecodingParams(max_new_tokens=3))
    expected = run_transformers(model, build_prompt(4), max_new_tokens=3)
    steps = [[update.token_ids for update in engine.step()] for _ in range(4)]
    assert steps == [[], *([[token]] for token in expected)] and not engine.has_work


def test_abort_works_while_waiting_prefilling_and_decoding(model):
    engine, params = Engine(model, max_batch=3, prefill_chunk=8), DecodingParams(max_new_tokens=9, penalty_alpha=0.6)
    decoding, _, prefilling, waiting = (engine.add(build_prompt(length), params) for length in (2, 3, 40, 50))
    assert engine.step() == []
    assert all(map(engine.abort, (decoding, prefilling, waiting))) and engine.load[:2] == (1, 0)
    assert collect_tokens(engine) == run_alone(model, [(build_prompt(3), params)])
    assert_no_block_is_held(engine)
