"""Drafts change when a token is computed, never which."""

import copy
import dataclasses
import random

import pytest
import torch
import transformers

import fastdecode
from fastdecode import DecodingParams, Engine
from tests import tiny, tracing
from tests.engine.helpers import (
    NAN_TOKEN,
    assert_no_block_is_held,
    build_mixed_requests,
    build_prompt,
    collect_tokens,
    collect_updates,
    join_tokens,
    run_alone,
    run_transformers,
)
from tests.speculative.helpers import assert_same_results, build_requests_that_stop, use_arbitrary_drafts

MODEL_TYPES = ["llama", "gemma2", "mistral", "gpt2", "gpt_neox"]


@pytest.fixture(autouse=True)
def use_host_speculation(monkeypatch):
    monkeypatch.setattr("fastdecode.runtime.speculators.verify_kernel", lambda *arguments: False)


@pytest.mark.parametrize("seed", range(10))
def test_arbitrary_drafts_give_the_tokens_logprobs_and_finish_reason_of_plain_decoding(seed, monkeypatch):
    rng, model = random.Random(seed), tiny.get_cached_model(MODEL_TYPES[seed % 5])
    requests = build_requests_that_stop(model, 12, seed)
    expected = collect_updates(Engine(model, max_batch=1, prefix_caching=False, speculate=False), requests)
    sequences = [prompt + join_tokens(updates) for (prompt, _), updates in zip(requests, expected, strict=True)]
    use_arbitrary_drafts(monkeypatch, rng, sequences)
    if seed % 3 == 0:
        tracing.enable_overlapped_steps(model, monkeypatch)
    cache_bytes = (block_count := rng.choice([7, 100])) * sum(Engine(model, max_graphs=0)._budget.block_bytes)
    engine = Engine(model, max_batch=rng.choice([1, 3, 6]), cache_bytes=cache_bytes, speculate=[None, 5, 40][seed % 3])
    assert_same_results(collect_updates(engine, requests, lambda: rng.random() < 0.3), expected)
    if model.device.type == "cpu" or block_count == 100:  # a GPU does not draft while a request waits for memory
        assert 0 < engine.stats.accepted_draft_token_count < engine.stats.draft_token_count
    assert_no_block_is_held(engine)


GENERATE_SETTINGS = [
    {},
    {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
    {"repetition_penalty": 1.4, "min_new_tokens": 12},
    {"no_repeat_ngram_size": 2, "do_sample": True, "top_k": 3},
    {"output_scores": True, "return_dict_in_generate": True},
]


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 7)])
@pytest.mark.parametrize("index", range(len(GENERATE_SETTINGS)))
def test_generate_with_arbitrary_drafts_gives_transformers_tokens_and_generator_state(index, lengths, monkeypatch):
    model = tiny.get_cached_model(MODEL_TYPES[index])
    settings = tiny.build_batch(model, lengths) | GENERATE_SETTINGS[index] | {"max_new_tokens": 30, "pad_token_id": 0}

    def run_generate(generate, **arguments):
        torch.manual_seed(index)
        output = generate(**settings, **arguments)
        return output, getattr(output, "sequences", output), torch.rand(4, device=model.device)

    first_output = run_generate(model.generate)[1][0, -30:].tolist()
    settings["eos_token_id"] = max(first_output[:25], key=first_output.index)
    expected_output, expected, expected_draw = run_generate(model.generate)
    sequences = [row[max(lengths) - length :] for row, length in zip(expected.tolist(), lengths, strict=True)]
    use_arbitrary_drafts(monkeypatch, random.Random(index), sequences)
    decoder = fastdecode.Decoder(model)
    for _ in range(3):
        output, actual, draw = run_generate(decoder.generate, speculate=12)
        assert torch.equal(actual, expected) and torch.equal(draw, expected_draw)
        if "output_scores" in settings:
            torch.testing.assert_close(output.scores, expected_output.scores, atol=1e-4, rtol=1e-4)
    assert decoder.stats.accepted_draft_token_count > 0


def test_the_returned_cache_ends_with_the_output_when_eos_is_inside_an_accepted_run(monkeypatch):
    model, prompt = tiny.get_cached_model("llama"), build_prompt(10)
    output = run_transformers(model, prompt, max_new_tokens=20, min_new_tokens=20)
    eos_token_id = next(token for token in reversed(output[:12]) if output.index(token) > 1)
    use_arbitrary_drafts(monkeypatch, random.Random(3), [prompt + output])
    settings = {"max_new_tokens": 20, "eos_token_id": eos_token_id, "return_dict_in_generate": True}
    inputs = torch.tensor([prompt], device=model.device)
    expected, actual = model.generate(inputs, **settings), fastdecode.generate(model, inputs, speculate=30, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    for layer, expected_layer in zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True):
        torch.testing.assert_close(layer.keys, expected_layer.keys, atol=1e-4, rtol=1e-4)


def test_a_callers_processor_and_criterion_run_once_per_token():
    model, lengths = tiny.get_cached_model("llama"), []

    def bias_scores(input_ids, scores):
        lengths.append(input_ids.shape[1])
        return scores + 100 * (torch.arange(scores.shape[1], device=scores.device) == 5 + input_ids.shape[1] % 3)

    def has_ended(input_ids, scores):
        return input_ids.new_full((1,), input_ids.shape[1] == 30, dtype=torch.bool)

    decoder = fastdecode.Decoder(model)
    output = decoder.generate(
        torch.tensor([build_prompt(6)], device=model.device),
        max_new_tokens=40,
        logits_processor=transformers.LogitsProcessorList([bias_scores]),
        stopping_criteria=transformers.StoppingCriteriaList([has_ended]),
    )
    assert output[0, 6:].tolist() == [5, 6, 7] * 8 and lengths == list(range(6, 30))
    assert decoder.stats.tokens_per_pass > 1.5


def test_drafts_stop_at_the_context_limit():
    model = tiny.get_cached_model("gpt2")  # a position past its limit would raise
    prompt = (build_prompt(5) * 200)[: model.config.n_positions - 10]
    expected = run_transformers(model, prompt, max_new_tokens=10, min_new_tokens=10)
    params = DecodingParams(max_new_tokens=10, min_new_tokens=10)
    assert collect_tokens(Engine(model, speculate=64), [(prompt, params)]) == [expected]
    inputs = torch.tensor([prompt], device=model.device)
    output = fastdecode.generate(model, inputs, max_new_tokens=10, min_new_tokens=10, speculate=64)
    assert output[0, -10:].tolist() == expected


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_draft_that_overflows_fails_no_request(monkeypatch, has_graphs):
    model = copy.deepcopy(tiny.get_cached_model("llama"))
    model.model.embed_tokens.weight = torch.nn.Parameter(model.model.embed_tokens.weight.clone())
    model.model.embed_tokens.weight.data[NAN_TOKEN] = torch.nan
    params = DecodingParams(max_new_tokens=20, logit_bias={NAN_TOKEN: -100}, frequency_penalty=0.3)
    requests = [(build_prompt(7, seed), params) for seed in range(3)]
    requests.append((build_prompt(7, 3), dataclasses.replace(params, penalty_alpha=0.6, top_k=4)))
    expected = run_alone(model, requests)
    if has_graphs:
        tracing.enable_overlapped_steps(model, monkeypatch)
    sequences = [prompt + output for (prompt, _), output in zip(requests, expected, strict=True)]
    use_arbitrary_drafts(monkeypatch, random.Random(0), sequences, wrong_tokens=[NAN_TOKEN])
    assert collect_tokens(Engine(model, speculate=6), requests) == expected


@pytest.mark.parametrize("speculate", [None, 8])
@pytest.mark.parametrize("assistant_type", ["llama", "gemma2"])
def test_an_assistant_changes_no_token_and_an_exact_one_has_its_drafts_accepted(assistant_type, speculate):
    model, assistant = tiny.get_cached_model("llama"), tiny.get_cached_model(assistant_type)
    params = DecodingParams(max_new_tokens=30, ignore_eos=True)
    requests = [*build_mixed_requests(6), (build_prompt(9), params)]
    engine = Engine(model, max_batch=3, assistant_model=assistant, speculate=speculate)
    assert collect_tokens(engine, requests) == run_alone(model, requests)

    decoder, batch = fastdecode.Decoder(model, speculate=speculate), tiny.build_batch(model, (9, 4))
    settings = {"max_new_tokens": 30, "min_new_tokens": 30, "pad_token_id": 0}
    actual = decoder.generate(**batch, assistant_model=assistant, **settings)
    assert torch.equal(actual, model.generate(**batch, **settings))
    if assistant is model:
        assert decoder.stats.tokens_per_pass > 1.8
