"""The prefill of one short prompt is padded, and replayed from a graph."""

import pytest
import torch

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.dropin import paged_session, runner_cache
from fastdecode.runtime.cuda_graph import EAGER_RUN_COUNT
from tests import tiny, tracing
from tests.engine import helpers


@pytest.fixture
def graphs(monkeypatch):
    return tracing.GraphCounter(monkeypatch)


def assert_first_logits_match(model, generate, batch):
    output = generate(**batch, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        torch.testing.assert_close(output.logits[0], model(**batch).logits[:, -1], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_neox"])
def test_one_graph_serves_all_prompts_of_a_padded_length(graphs, family):
    model = tiny.get_cached_model(family)
    decoder, lengths = fastdecode.Decoder(model, speculate=False), (70, 128, 100, 65, 128)
    for seed, length in enumerate(lengths):
        assert_first_logits_match(model, decoder.generate, tiny.build_batch(model, (length,), seed))
    assert (graphs.capture_count, graphs.replay_count) == (1, len(lengths) - EAGER_RUN_COUNT)


def test_the_logits_of_a_prefill_pass_survive_the_replays_of_later_passes(graphs, monkeypatch):
    monkeypatch.setitem(paged_session.PREFILL_TOKEN_BUDGETS, "cpu", 16)
    monkeypatch.setitem(paged_session.PREFILL_TOKEN_BUDGETS, "accelerator", 16)
    model = tiny.get_cached_model("llama")
    batch = tiny.build_batch(model, (9, 12, 10, 40, 11, 14))
    assert_first_logits_match(model, fastdecode.Decoder(model, speculate=False).generate, batch)
    assert graphs.replay_count >= 4


def test_prompts_of_many_lengths_do_not_evict_the_decode_graph(graphs):
    model = tiny.get_cached_model("llama")
    decoder = fastdecode.Decoder(model, max_graphs=1, speculate=False)
    for length in (3, 20, 40):
        arguments = {**tiny.build_batch(model, (length,)), "max_new_tokens": 5}
        assert decoder.generate(**arguments).equal(model.generate(**arguments))
    assert graphs.capture_count == 1


def test_a_replay_caches_the_hidden_states_with_and_without_hidden_stats(graphs):
    model = tiny.get_cached_model("llama")
    size, generator = model.config.hidden_size, torch.Generator().manual_seed(0)
    stats = fastdecode.HiddenStats(torch.randn(size, generator=generator), torch.rand(size, generator=generator) + 0.1)
    decoder, eager_decoder = fastdecode.Decoder(model), fastdecode.Decoder(model, max_graphs=0)
    for hidden_stats in (None, stats):
        for length in (9, 16, 12, 5):
            arguments = {**tiny.build_batch(model, (length,), length), "max_new_tokens": 4, "penalty_alpha": 0.6}
            arguments |= {"top_k": 4, "hidden_stats": hidden_stats}
            assert decoder.generate(**arguments).equal(eager_decoder.generate(**arguments))
    assert graphs.capture_count == 4


def test_the_prompt_logprobs_of_a_chunk_survive_the_next_chunks_replay(graphs):
    model, prompt = tiny.get_cached_model("llama"), helpers.build_prompt(60)
    engine = Engine(model, prefill_chunk=9, speculate=False)
    (updates,) = helpers.collect_updates(engine, [(prompt, DecodingParams(max_new_tokens=1, prompt_logprobs=0))])
    logprobs = helpers.compute_logits(model, prompt).log_softmax(1)
    expected = [logprobs[index, token_id].item() for index, token_id in enumerate(prompt[1:])]
    assert [entry.logprob for entry in updates[0].prompt_logprobs] == pytest.approx(expected, abs=1e-4)
    assert graphs.replay_count >= 4


def test_generate_leaves_no_prompt_in_a_graphs_inputs(graphs, device):
    model = tiny.build_model("llama").to(device)
    fastdecode.generate(model, **tiny.build_batch(model, (9,)), max_new_tokens=1, speculate=False)
    ((_, runner),) = runner_cache._pools[model][1]._idle_runners
    (graph,) = runner._prefill_graph_runner.graphs.values()
    assert graph.inputs.batches[0].prefill_inputs.tolist() == [0] * 16
    assert not graph.inputs._staging.any()
