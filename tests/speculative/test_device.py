"""Speculation on the device. Without a GPU its kernels are interpreted, and all other operators stay on PyTorch."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.runtime import cuda_graph
from fastdecode.runtime.device_speculator import DeviceSpeculator
from fastdecode.speculative import ngram_table
from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.device_drafter import DeviceDrafter, build_draft_inputs
from fastdecode.speculative.drafter import NgramDrafter
from fastdecode.speculative.ngram_table import TOP_COUNT, NgramTable
from fastdecode.speculative.self_test import check_speculation_kernels
from fastdecode.speculative.tree import DraftTree
from tests import tiny, tracing
from tests.engine.helpers import (
    NAN_TOKEN,
    assert_no_block_is_held,
    build_prompt,
    collect_tokens,
    collect_updates,
    join_tokens,
    run_alone,
)
from tests.speculative.helpers import assert_same_results, build_requests_that_stop

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def use_device_speculation(monkeypatch):
    monkeypatch.setattr("fastdecode.runtime.speculators.verify_kernel", lambda *arguments: True)


def test_the_kernels_pass_their_first_use_check(device):
    assert check_speculation_kernels(device)


def fill_table(table, rng, salt):
    suffixes = rng.integers(0, 12, (300, 4))
    token_ids = np.array([rng.permutation(14)[:TOP_COUNT] for _ in suffixes])  # some are outside the vocabulary
    probs = rng.dirichlet([0.5] * TOP_COUNT, len(suffixes))
    table.store_rows(ngram_table.compute_keys(suffixes) + np.uint64(salt), rng.integers(0, 3, 300), token_ids, probs)
    return table


@pytest.mark.parametrize(("node_count", "max_depth"), [(2, 9), (13, 2), (16, 9), (32, 9)])
def test_the_kernels_build_and_recycle_the_trees_of_the_hosts_drafter(node_count, max_depth, device):
    rng, salt, width = np.random.default_rng(node_count), 2**64 - 12345, 1 << (node_count - 1).bit_length()
    host = NgramDrafter(
        12, fill_table(NgramTable.create_empty(), rng, salt), fill_table(NgramTable.create_empty(512), rng, 0)
    )
    drafter = DeviceDrafter(3, 12, device)
    drafter.recycled_table.copy_(torch.from_numpy(host.recycled_table.rows))
    drafter.set_warm_table(host.warm_table)
    contexts = [DraftContext(rng.integers(0, 12, length).tolist(), 999, 0.8, salt, 1) for length in (3, 200)]
    drafter.upload_rows([2, 0], contexts, [0, 0])
    inputs = build_draft_inputs([(2, 1), (0, 1)], contexts, [999, 999], max_depth, node_count)
    inputs = inputs._make(tensor.to(device) for tensor in inputs)
    trees = drafter.build_trees(inputs, torch.zeros(1, 2, 16, dtype=torch.int32, device=device), width)
    expected_trees = []
    for row, context in enumerate(contexts):
        nodes = list(itertools.islice(host.generate_nodes(context, max_depth), node_count - 1))
        tree = DraftTree([context.token_ids[-1], *(n.token_id for n in nodes)], [-1, *(n.parent for n in nodes)])
        tokens = slice(row * width, row * width + node_count)
        assert trees.node_columns[0, tokens].tolist() == tree.token_ids
        assert trees.subtree_ends[tokens].tolist() == tree.subtree_ends
        assert (trees.node_columns[1, tokens] + 1 - len(context.token_ids)).tolist() == tree.depths
        expected_trees.append(tree)

    logits = 3 * torch.from_numpy(rng.normal(size=(2 * width, 12))).float()
    token_ids = logits.argmax(1).to(device)
    results, _ = drafter.accept_paths(inputs, trees, token_ids.new_zeros(4, 1), token_ids, token_ids < 0)
    drafter.recycle_outputs(inputs, trees, results, logits.to(device))
    for row in (1, 0):  # the kernel prefers the earlier row
        probs, top_token_ids = logits[row * width :][:node_count].softmax(1).topk(TOP_COUNT)
        host.recycle_outputs(contexts[row], expected_trees[row], top_token_ids.numpy(), probs.numpy())
    assert np.abs(drafter.recycled_table.cpu().numpy() - host.recycled_table.rows).max() <= 1  # rounding


@pytest.mark.parametrize(("model_type", "speculate"), [("llama", None), ("mistral", 3), ("gpt2", 8)])
def test_the_engine_gives_the_tokens_logprobs_and_finish_reason_of_plain_decoding(model_type, speculate, monkeypatch):
    rng, model = random.Random(0), tiny.get_cached_model(model_type)
    bias = dict.fromkeys(range(3, 9), 30)  # with so few tokens, trees branch and drafts are accepted
    requests = build_requests_that_stop(model, 5, len(model_type), bias)
    sampling = {"do_sample": True, "temperature": 0.3, "presence_penalty": 0.1, "logit_bias": bias, "logprobs": 1}
    requests.insert(2, (build_prompt(9), DecodingParams(max_new_tokens=30, seed=1, **sampling)))
    expected = collect_updates(Engine(model, max_batch=1, prefix_caching=False, speculate=False), requests)
    tracing.enable_overlapped_steps(model, monkeypatch)
    engine = Engine(model, max_batch=3, speculate=speculate)
    assert_same_results(collect_updates(engine, requests, lambda: rng.random() < 0.2), expected)
    assert 0 < engine.stats.accepted_draft_token_count < engine.stats.draft_token_count
    assert_no_block_is_held(engine)


@pytest.mark.parametrize(
    ("model_type", "lengths", "method"),
    [
        ("gpt2", (9,), {"return_dict_in_generate": True}),
        ("llama", (9, 4, 7), {"repetition_penalty": 1.05, "min_new_tokens": 12}),
        ("mistral", (9, 4, 7), {"do_sample": True, "top_k": 3, "min_new_tokens": 20}),
    ],
)
def test_generate_replays_drafted_steps_and_gives_transformers_tokens(model_type, lengths, method, monkeypatch):
    model, graphs = tiny.build_model(model_type, vocab_size=8).to(tiny.DEVICE), tracing.GraphCounter(monkeypatch)
    settings = tiny.build_batch(model, lengths) | method | {"max_new_tokens": 36, "pad_token_id": 0}
    settings["input_ids"] %= 8

    def run_generate(generate):
        torch.manual_seed(0)
        output = generate(**settings)
        return getattr(output, "sequences", output).tolist(), torch.rand(4, device=model.device).tolist()

    output = run_generate(model.generate)[0][0][-36:]
    settings["eos_token_id"] = output[-8] if "min_new_tokens" in method else min({*range(9)} - {*output})
    decoder = fastdecode.Decoder(model, speculate=4)
    assert run_generate(decoder.generate) == run_generate(model.generate)
    assert decoder.stats.accepted_draft_token_count > 0 and graphs.replay_count > 0
    drafter = decoder.runner_pool._idle_runners[0][1].device_drafter
    assert not any(tensor.any() for tensor in drafter.get_mutable_state())  # no text outlives the call


def test_a_drafted_step_never_waits_for_the_host(monkeypatch):
    sync_ops, compute_step = [], DeviceSpeculator._compute_step

    def detect_syncs(*arguments):
        with cuda_graph.HostSyncDetector() as detector:
            outputs = compute_step(*arguments)
        sync_ops.append(detector.sync_op)
        return outputs

    monkeypatch.setattr(DeviceSpeculator, "_compute_step", detect_syncs)
    tracing.GraphCounter(monkeypatch).capture = lambda function: function
    engine = Engine(tiny.get_cached_model("llama"), speculate=4)
    settings = {"frequency_penalty": 0.1, "logit_bias": {3: 1}, "min_new_tokens": 2, "logprobs": 2, "do_sample": True}
    engine.add(build_prompt(5), DecodingParams(max_new_tokens=9, eos_token_id=1, seed=0, **settings))
    steps = [engine.step() for _ in range(2)]
    assert [sum(len(update.token_ids) for update in updates) for updates in steps] == [0, 1]  # a step stays in flight
    assert sync_ops == [None]


def test_a_draft_that_overflows_fails_no_request():
    model = copy.deepcopy(tiny.get_cached_model("llama"))
    model.model.embed_tokens.weight = torch.nn.Parameter(model.model.embed_tokens.weight.clone())
    model.model.embed_tokens.weight.data[NAN_TOKEN] = torch.nan
    requests = [
        (build_prompt(7), DecodingParams(max_new_tokens=8, logit_bias={NAN_TOKEN: -100}, frequency_penalty=0.3))
    ]
    engine, table = Engine(model, speculate=4), NgramTable.create_empty(4096)
    keys = ngram_table.compute_keys(np.arange(tiny.VOCAB_SIZE)[:, None])
    probs = np.full((len(keys), TOP_COUNT), 0.1)
    table.store_rows(keys, np.zeros(len(keys), int), np.full(probs.shape, NAN_TOKEN), probs)
    engine._runner.device_drafter.set_warm_table(table)
    assert collect_tokens(engine, requests) == run_alone(model, requests)
    assert engine.stats.decode_pass_count > 8


def test_an_abort_and_a_weight_update_while_a_drafted_step_is_in_flight_harm_no_other_request(monkeypatch):
    model = tiny.get_cached_model("llama")
    tracing.enable_overlapped_steps(model, monkeypatch)
    params = DecodingParams(max_new_tokens=16, logit_bias=dict.fromkeys(range(3, 6), 30), frequency_penalty=0.1)
    engine, requests = Engine(model, speculate=4), [(build_prompt(9, seed), params) for seed in range(2)]
    aborted_id, _ = (engine.add(*request) for request in requests)
    updates = []
    for interrupt in (lambda: engine.abort(aborted_id), lambda: engine.update_weights(model)):
        updates += [update for _ in range(3) for update in engine.step() if update.request_id != aborted_id]
        interrupt()
    assert join_tokens(updates) + collect_tokens(engine)[0] == run_alone(model, requests[1:])[0]
    assert engine.stats.accepted_draft_token_count > 0
    assert_no_block_is_held(engine)
