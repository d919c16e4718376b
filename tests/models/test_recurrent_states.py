"""The state slots of recurrent layers: forks, prefix hits, returned caches, failures and graphs."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.cache.recurrent_states import RecurrentStateCache
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from fastdecode.models.layers.adapted import AdaptedHead
from fastdecode.ops import tree_scan
from tests import tiny, tracing
from tests.engine import helpers
from tests.engine.helpers import build_prompt, collect_tokens, collect_updates, join_tokens, run_transformers
from tests.kernels.attention_reference import make_tree

CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 3}


@pytest.mark.parametrize(("decay_size", "has_delta_rule"), [(1, True), (5, True), (1, False)])
def test_a_tree_scan_equals_the_recurrence_along_each_path(decay_size, has_delta_rule):
    generator, paths = torch.Generator().manual_seed(0), make_tree(0, 40, seed=3).paths
    query, key, value, states = (torch.randn(1, 2, *shape, generator=generator) for shape in [(40, 5)] * 3 + [(5, 5)])
    key, log_decay = F.normalize(key, dim=3), -torch.rand(1, 2, 40, decay_size, generator=generator)
    beta = 2 * torch.rand(1, 2, 40, 1, generator=generator) if has_delta_rule else None
    ancestors = torch.tensor([[[node in path for node in range(40)] for path in paths]])
    outputs, _ = tree_scan.scan_trees(query, key, value, log_decay, beta, states, ancestors)
    for path in paths:
        state = states.double()
        for node in path:
            state, node_key = state * log_decay[:, :, node, :, None].exp(), key[:, :, node, :, None]
            written = (
                value[:, :, node]
                if beta is None
                else beta[:, :, node] * (value[:, :, node] - (node_key * state).sum(2))
            )
            state = state + node_key * written[:, :, None]
        torch.testing.assert_close(outputs[:, :, node], (query[:, :, node, :, None] * state).sum(2).float())


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
@pytest.mark.parametrize("method", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_beams_and_samples_fork_the_state(family, method):
    model, outputs = tiny.get_cached_model(family), []
    for generate in (functools.partial(fastdecode.generate, model), model.generate):
        torch.manual_seed(0)
        outputs.append(generate(**tiny.build_batch(model), max_new_tokens=6, **method))
    assert outputs[0].equal(outputs[1])


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "deepseek_v3", "gemma4_text"])
@pytest.mark.parametrize("method", [{"speculate": 4}, CONTRASTIVE], ids=["drafts", "contrastive"])
def test_both_libraries_continue_from_the_returned_cache(family, method):
    model = tiny.get_cached_model(family)
    inputs, options = tiny.build_batch(model, (9, 4)), {"return_dict_in_generate": True, "output_logits": True}
    for generate in (functools.partial(fastdecode.generate, model), model.generate):
        first = fastdecode.generate(model, **inputs, **method, **options, max_new_tokens=5)
        mask = F.pad(inputs["attention_mask"], (0, 7), value=1)
        turn = {"input_ids": F.pad(first.sequences, (0, 2), value=5), "attention_mask": mask, "max_new_tokens": 2}
        actual, expected = generate(**turn, **options, **{CACHE_KEYWORD: first[-1]}), model.generate(**turn, **options)
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)


def test_a_prefix_is_reused_only_where_its_state_was_saved():
    model, prompt = tiny.get_cached_model("qwen3_5_text"), build_prompt(75)
    engine = Engine(model, prefill_chunk=40, speculate=False)  # saves the states after 32 and 64 tokens
    for token_ids, expected_count in ((prompt, 0), (prompt, 64), ([*prompt[:60], 5], 32), (prompt[:30], 0)):
        (updates,) = collect_updates(engine, [(token_ids, DecodingParams(max_new_tokens=4))])
        assert updates[0].cached_token_count == expected_count
        assert join_tokens(updates) == run_transformers(model, token_ids, max_new_tokens=4)
    (updates,) = collect_updates(engine, [(prompt, DecodingParams(max_new_tokens=1, cache_salt="other"))])
    assert updates[0].cached_token_count == 0


def test_a_weight_update_discards_the_saved_states():
    model, prompt = tiny.build_model("lfm2"), build_prompt(33)
    engine, request = Engine(model, speculate=False), (prompt, DecodingParams(max_new_tokens=4))
    collect_updates(engine, [request])
    model.model.layers[0].conv.in_proj.weight.data.neg_()[:32].mul_(3)
    engine.update_weights(model)
    (cold,), (warm,) = (collect_updates(engine, [request]) for _ in range(2))
    assert warm[0].cached_token_count == 32
    assert join_tokens(cold) == join_tokens(warm) == run_transformers(model, prompt, max_new_tokens=4)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_a_small_budget_preempts_requests_and_evicts_snapshots(family):
    model, requests = tiny.get_cached_model(family), helpers.build_mixed_requests(10, max_length=30) * 2
    engine = Engine(model, cache_bytes=56_000, prefill_chunk=20, speculate=4)
    assert collect_tokens(engine, requests) == helpers.run_alone(model, requests[:10]) * 2
    assert engine.stats.preemption_count
    helpers.assert_no_block_is_held(engine)


def test_a_step_that_raises_leaves_the_states_unchanged(monkeypatch):
    model, requests = tiny.get_cached_model("qwen3_5_text"), helpers.build_mixed_requests(3, seed=1)
    expected, compute_logits, call_indices = helpers.run_alone(model, requests), AdaptedHead.__call__, iter(range(999))

    def fail_in_two_steps(self, hidden_states):
        if next(call_indices) in (0, 6):
            raise RuntimeError("out of memory")
        return compute_logits(self, hidden_states)

    engine = Engine(model, speculate=False)
    monkeypatch.setattr(AdaptedHead, "__call__", fail_in_two_steps)
    assert collect_tokens(engine, requests) == expected


def test_a_state_update_that_raises_fails_its_request(monkeypatch):
    engine, append_tokens = Engine(tiny.get_cached_model("lfm2"), speculate=False), RecurrentStateCache.append_tokens

    def fail_once(*arguments):
        append_tokens(*arguments)
        monkeypatch.undo()
        raise RuntimeError("out of memory")

    monkeypatch.setattr(RecurrentStateCache, "append_tokens", fail_once)
    (updates,) = collect_updates(engine, [(build_prompt(5), DecodingParams(max_new_tokens=4))])
    assert updates[-1].finish_reason == "error"


def test_nan_in_a_request_or_in_a_draft_reaches_no_other_state():
    model = tiny.build_model("qwen3_5_text", tie_word_embeddings=False)
    requests = [(build_prompt(9, seed), DecodingParams(max_new_tokens=12)) for seed in range(2)]
    expected = [run_transformers(model, prompt, max_new_tokens=12) for prompt, _ in requests]
    used_tokens = {token for (prompt, _), output in zip(requests, expected, strict=True) for token in prompt + output}
    engine, unused_tokens = Engine(model, speculate=8), sorted(set(range(tiny.VOCAB_SIZE)) - used_tokens)
    engine._runner.model.embed_tokens.weight[unused_tokens] = torch.nan
    (failed,) = collect_updates(engine, [([5, unused_tokens[0]], DecodingParams(max_new_tokens=2))])
    assert failed[-1].finish_reason == "error"
    assert collect_tokens(engine, requests) == expected
    assert engine.stats.draft_token_count


def test_the_returned_state_excludes_a_step_that_ran_ahead(monkeypatch):
    tracing.GraphCounter(monkeypatch).capture = lambda function: function
    model = tiny.get_cached_model("lfm2")
    arguments = tiny.build_batch(model, (9,)) | {"max_new_tokens": 12, "return_dict_in_generate": True}
    arguments["eos_token_id"] = int(model.generate(**arguments).sequences[0, 13])
    actual, expected = fastdecode.generate(model, **arguments, speculate=False), model.generate(**arguments)
    assert actual.sequences.equal(expected.sequences)
    torch.testing.assert_close(actual[-1].layers[0].conv_states, expected[-1].layers[0].conv_states)


def test_a_recurrent_assistant_is_refused():
    with pytest.raises(ValueError, match="the assistant has recurrent layers"):
        Engine(tiny.get_cached_model("llama"), assistant_model=tiny.get_cached_model("lfm2"))
