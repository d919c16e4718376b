"""DRY, `no_repeat_ngram_size` and the truncation filters in the engine, against decoding without a cache."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdecode import DecodingParams, Engine
from fastdecode.engine.host_inputs import RepeatTrackerFactory
from fastdecode.sampling.repeats import RepeatSettings, RepeatTracker
from tests import tiny, tiny_text, tracing
from tests.engine.helpers import build_prompt, collect_tokens, collect_updates, compute_logits, run_transformers
from tests.ops import reference
from tests.ops.reference import limit_examples
from tests.ops.test_truncation import compute_expected_scores


def compute_expected_biases(tokens, ngram_size=0, multiplier=0.0, base=1.75, allowed_length=2, breakers=()):
    biases = {}
    for index, token in enumerate(tokens):
        for length in range(index + 1):
            if tokens[index - length : index] != (suffix := tokens[len(tokens) - length :]):
                break
            if multiplier and length >= allowed_length and not {*suffix, token} & set(breakers):
                biases[token] = min(biases.get(token, 0), -multiplier * base ** (length - allowed_length))
            if length == ngram_size - 1:
                biases[token] = -math.inf
    return biases


@torch.no_grad()
def decode_without_cache(model, prompt, params):
    tokens = list(prompt)
    dry_settings = params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_sequence_breakers or ()
    for offset in range(params.max_new_tokens):
        output = model(torch.tensor([tokens], device=model.device), output_hidden_states=True)
        logits = output.logits[0, -1].double().cpu()
        for token, bias in compute_expected_biases(tokens, params.no_repeat_ngram_size, *dry_settings).items():
            logits[token] += bias
        if params.do_sample:
            scores = compute_expected_scores(logits, **params.filters._asdict())
            noise = [reference.compute_seeded_noise(params.seed, offset, token) for token in range(len(scores))]
            tokens.append(reference.compute_gumbel_argmax(scores, noise.__getitem__))
        elif alpha := params.penalty_alpha:
            probs, candidates = logits.softmax(0).topk(params.top_k)
            continuations = torch.tensor([[*tokens, token] for token in candidates], device=model.device)
            states = model(continuations, output_hidden_states=True).hidden_states[-1][None, :, -1]
            penalties = reference.compute_penalties(states, output.hidden_states[-1])[0]
            tokens.append(int(candidates[((1 - alpha) * probs - alpha * penalties).argmax()]))
        else:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@limit_examples(100)
@given(
    tokens=st.lists(st.integers(0, 2), min_size=1, max_size=30),
    prompt_length=st.integers(1, 30),
    settings=st.builds(
        RepeatSettings,
        st.integers(0, 5),
        st.sampled_from([0.8, 0.0]),
        st.sampled_from([1.75, 1.0]),
        st.integers(1, 3),
        st.sampled_from([frozenset(), frozenset([2])]),
    ),
)
def test_biases_match_a_search_of_all_suffixes(tokens, prompt_length, settings):
    tracker = RepeatTracker(settings, tokens[:prompt_length])
    for token in tokens[prompt_length:]:
        tracker.append_token(token)
    assert tracker.compute_biases() == pytest.approx(compute_expected_biases(tokens, *settings))


def test_penalty_of_a_very_long_repeat_is_finite():
    assert RepeatTracker(RepeatSettings(dry_multiplier=1.0), [7] * 5000).compute_biases() == {7: -1e30}


@pytest.fixture(scope="module")
def mixed_requests():
    """Requests with their expected tokens. Each prompt repeats itself, so that the penalties apply at once."""
    model, dry = tiny.get_cached_model("llama"), {"dry_multiplier": 0.8, "dry_sequence_breakers": []}
    methods = [
        dry | {"dry_allowed_length": 1},
        {"no_repeat_ngram_size": 2},
        {},
        dry | {"penalty_alpha": 0.1, "top_k": 3, "dry_allowed_length": 1, "no_repeat_ngram_size": 3},
        dry | {"do_sample": True, "seed": 1, "top_n_sigma": 0.5, "dry_base": 3.0, "dry_sequence_breakers": [5, 9]},
        {"do_sample": True, "seed": 2, "typical_p": 0.3, "eta_cutoff": 0.05, "no_repeat_ngram_size": 1},
        {"do_sample": True, "seed": 3, "epsilon_cutoff": 0.03},
    ]
    requests = [
        (build_prompt(5, seed) * 3, DecodingParams(max_new_tokens=36, ignore_eos=True, **method))
        for seed, method in enumerate(methods)
    ]
    return model, requests, [decode_without_cache(model, *request) for request in requests]


@pytest.mark.parametrize("speculate", [False, 6])
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_tokens_survive_preemption_speculation_and_overlap(mixed_requests, is_overlapped, speculate, monkeypatch):
    model, requests, expected = mixed_requests
    if is_overlapped:
        tracing.enable_overlapped_steps(model, monkeypatch)
    block_bytes = sum(Engine(model, max_graphs=0, speculate=False)._budget.block_bytes)
    engine, rng = Engine(model, cache_bytes=12 * block_bytes, prefill_chunk=16, speculate=speculate), random.Random(0)
    assert collect_tokens(engine, requests, should_add=lambda: rng.random() < 0.6) == expected
    assert engine.stats.preemption_count and bool(engine.stats.accepted_draft_token_count) == bool(speculate)


def test_ngram_ban_matches_transformers_and_leaves_logprobs_unchanged():
    model, prompt = tiny.get_cached_model("gpt2"), build_prompt(4) * 2
    params = DecodingParams(max_new_tokens=30, no_repeat_ngram_size=2, logprobs=3)
    (updates,) = collect_updates(Engine(model), [(prompt, params)])
    tokens = [token for update in updates for token in update.token_ids]
    assert tokens == run_transformers(model, prompt, max_new_tokens=30, no_repeat_ngram_size=2)
    assert tokens != run_transformers(model, prompt, max_new_tokens=30)
    expected = compute_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1).topk(3).values
    actual = [list(logprob.top.values()) for update in updates for logprob in update.logprobs]
    torch.testing.assert_close(torch.tensor(actual), expected.cpu(), rtol=0, atol=1e-4)


def test_string_breaks_a_repeat_at_every_token_that_contains_it():
    tokenizer = tiny_text.build_byte_tokenizer()
    factory, prompt = RepeatTrackerFactory(tokenizer, len(tokenizer)), tokenizer.encode("q:zx q:z")

    def compute_biases(**settings):
        params = DecodingParams(dry_multiplier=1.0, dry_base=2.0, dry_allowed_length=1, **settings)
        biases = factory.create_tracker(params, prompt).compute_biases()
        return {tokenizer.decode([token]): bias for token, bias in biases.items()}

    assert compute_biases() == {"x": -1}
    assert compute_biases(dry_sequence_breakers=["q"]) == {"x": -2}
    assert compute_biases(dry_sequence_breakers=["x"]) == {}
    with pytest.raises(ValueError, match="dry_sequence_breakers has 'q:zx', which no token contains"):
        compute_biases(dry_sequence_breakers=["q:zx"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dry_multiplier": 1}, r"dry_sequence_breakers need Engine\(model, tokenizer=tokenizer\)"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": [10**6]}, r"dry_sequence_breakers must be in \[0, "),
        ({"dry_sequence_breakers": "\n"}, "dry_sequence_breakers must be a list"),
        ({"dry_sequence_breakers": ["a"] * 33}, "dry_sequence_breakers may have 32 strings"),
        ({"dry_base": 0.5}, "dry_base must be finite and at least 1"),
        ({"no_repeat_ngram_size": -1}, r"no_repeat_ngram_size must be in \[0, "),
        ({"do_sample": True, "typical_p": 90}, r"typical_p must be in \(0, 1\], got 90\. For 90%, pass 0\.9"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Engine(tiny.get_cached_model("llama"), speculate=False).add([3], DecodingParams(**settings))


def test_dry_setting_without_a_multiplier_warns():
    with pytest.warns(UserWarning, match="dry_multiplier is 0, which disables dry_base"):
        DecodingParams(dry_base=2.0)
