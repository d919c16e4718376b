"""Beam search with its scoring in the graph, against transformers. Without a GPU, a trace replaces the graph."""

import pytest
import torch
import transformers

import fastdecode
from fastdecode.dropin import generation_run
from fastdecode.runtime import cuda_graph
from tests import tiny, tracing


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.delattr(generation_run, "SessionBeamSearch")  # so that no case passes on transformers' scoring
    return tracing.GraphCounter(monkeypatch)


def assert_same_output(model, generate=None, **arguments):
    output = generate(**arguments) if generate else fastdecode.generate(model, **arguments)
    assert output.tolist() == model.generate(**arguments).tolist()
    return output


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
def test_beams_cross_blocks_and_windows_in_one_graph(graphs, family):
    model = tiny.get_cached_model(family)
    arguments = {**tiny.build_batch(model, (16, 7)), "max_new_tokens": 40, "num_beams": 3, "num_return_sequences": 3}
    assert_same_output(model, **arguments)
    assert (graphs.capture_count, graphs.replay_count) == (1, 39 - cuda_graph.EAGER_RUN_COUNT)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_hypotheses_finish_and_searches_stop_as_in_transformers(graphs, early_stopping):
    model, widths = tiny.get_cached_model("llama"), set()
    graphs.capture = None if model.device.type == "cuda" else lambda function: function  # a trace takes a second
    decoder = fastdecode.Decoder(model)
    for seed, length_penalty in enumerate([1.0, 0.0, 2.0, -1.0, 0.7, 1.0]):
        arguments = {**tiny.build_batch(model, (5, 9), seed=seed), "max_new_tokens": 14, "num_beams": 2 + seed % 2}
        frequent_tokens = model.generate(**arguments)[:, 9:].cpu().flatten().bincount().topk(1 + 2 * seed).indices
        arguments |= {"eos_token_id": frequent_tokens.tolist(), "pad_token_id": seed % 3, "min_new_tokens": seed % 4}
        arguments |= {"length_penalty": length_penalty, "early_stopping": early_stopping, "num_return_sequences": 2}
        widths.add(assert_same_output(model, decoder.generate, **arguments).shape[1])
    assert len(widths) > 2


def test_a_later_call_reuses_the_graph_with_reset_beams(graphs):
    model = tiny.get_cached_model("llama")
    for lengths in ((14, 3), (4, 30)):
        assert_same_output(model, **tiny.build_batch(model, lengths), max_new_tokens=20, num_beams=4)
    assert graphs.capture_count == 1


def test_beams_keep_their_history_when_the_cache_grows(graphs, monkeypatch):
    tiny.use_small_caches(monkeypatch)
    model = tiny.get_cached_model("llama")
    assert_same_output(model, **tiny.build_batch(model), max_new_tokens=30, num_beams=2)
    assert graphs.capture_count > 1


def test_a_search_that_outgrows_the_context_raises(graphs):
    model = tiny.get_cached_model("gpt2")
    arguments = tiny.build_batch(model, (model.config.n_positions - 2,))
    with pytest.raises(ValueError, match="context"):
        fastdecode.generate(model, **arguments, max_new_tokens=9, min_new_tokens=8, num_beams=2, eos_token_id=1)


@pytest.mark.parametrize(
    "extra",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"stopping_criteria": [transformers.MaxLengthCriteria(12)]},
        {"stopping_criteria": [transformers.EosTokenCriteria(list(range(40)))]},
        {"eos_token_id": list(range(40))},
        {"do_sample": True},
    ],
    ids=["penalty", "processor", "length criterion", "EOS criterion", "small vocabulary", "sampling"],
)
def test_other_searches_replay_only_the_forward_pass(monkeypatch, extra):
    model, graphs = tiny.get_cached_model("llama"), tracing.GraphCounter(monkeypatch)
    graphs.capture = None if model.device.type == "cuda" else lambda function: function
    arguments, outputs = {**tiny.build_batch(model), "max_new_tokens": 8, "num_beams": 3, **extra}, []
    for generate in (fastdecode.Decoder(model).generate, model.generate):
        torch.manual_seed(0)
        outputs.append(generate(**arguments).tolist())
    assert outputs[0] == outputs[1]


def test_recurrent_states_follow_their_beams(monkeypatch):
    model, graphs = tiny.get_cached_model("lfm2"), tracing.GraphCounter(monkeypatch)
    graphs.capture = None if model.device.type == "cuda" else lambda function: function
    assert_same_output(model, **tiny.build_batch(model, (6,)), max_new_tokens=12, num_beams=3)
