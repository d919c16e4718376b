"""The operators under `make_fx`, `torch.compile`, CUDA graphs and inference mode."""

import re
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fastdecode import ops
from fastdecode.ops import device_penalty, device_sampling, operators, step
from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import NoiseSource
from tests.ops.reference import sample_normal

OPERATOR_NAMES = {
    "apply_penalties",
    "compute_logprobs",
    "filter_logits",
    "sample_tokens",
    "select_top_candidates",
    "max_cosine_similarity",
    "contrastive_select",
    "select_and_append",
}


def build_inputs(device, row_count=2, seed=0):
    context = sample_normal(row_count, 16, 16, seed=seed)
    tensors = (
        sample_normal(row_count, 48, seed=seed),
        sample_normal(row_count, 3, 16, seed=seed + 1),
        context,
        step.compute_inverse_norms(context),
    )
    return [tensor.to(device) for tensor in (*tensors, torch.arange(row_count) + seed, torch.full((row_count,), 0.6))]


def build_cache(context, norms, lengths):
    block_tables = torch.arange(context.shape[0], dtype=torch.int32, device=context.device)[:, None]
    return context.flatten(0, 1), norms.flatten(), block_tables, lengths.int()


def run_operators(logits, candidates, context, norms, ids, fractions):
    probs, tokens, is_invalid = step.select_top_candidates(logits, 3)
    return (
        tokens,
        is_invalid,
        step.apply_penalties(logits, ids % 2 - 1, logits.abs().int(), logits, fractions, fractions, fractions),
        ops.filter_logits(logits, temperature=0.5, top_k=ids + 5, top_p=0.9, typical_p=0.9),
        ops.sample(logits, top_p=fractions, seeds=ids, offsets=ids),
        *ops.compute_logprobs(logits, ids, 2),
        ops.max_cosine_similarity(candidates, context),
        ops.contrastive_select(probs, candidates, context, 0.6),
        step.select_and_append(probs, candidates, *build_cache(context, norms, ids), fractions),
    )


def assert_matches_eager(function, device, **sizes):
    actual_inputs, expected_inputs = build_inputs(device, **sizes), build_inputs(device, **sizes)
    torch.testing.assert_close(
        (*function(*actual_inputs), *actual_inputs),
        (*run_operators(*expected_inputs), *expected_inputs),
        rtol=0,
        atol=0,
    )


def test_trace_has_one_node_per_operator_and_replays_on_new_data(device):
    graph = make_fx(run_operators, tracing_mode="fake")(*build_inputs(device))
    called = [str(node.target).split(".")[1] for node in graph.graph.nodes if str(node.target).startswith("fastdecode")]
    assert sorted(called) == sorted(OPERATOR_NAMES)
    assert_matches_eager(graph, device, seed=3)


def test_operators_compile_into_a_full_graph_of_any_batch_size(device):
    compiled = torch.compile(run_operators, fullgraph=True, dynamic=True, backend="aot_eager")
    for row_count in (2, 5):
        assert_matches_eager(compiled, device, row_count=row_count)


def test_sampling_from_the_default_generator_compiles(device):
    logits, tokens = sample_normal(8, 48).to(device), []
    for sample in (ops.sample, torch.compile(ops.sample, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        tokens.append(sample(logits, top_p=0.9))
    assert torch.equal(*tokens)


def test_schemas_and_fakes_describe_the_operators(device):
    logits, candidates, context, norms, ids, fractions = build_inputs(device)
    logits, probs, filters = (
        logits.T.contiguous().T,
        logits[:, :3].abs(),
        operators.flatten_parameters(0.5, ids, fractions, 0.0, 1.0, 0.0, 0.0, 0.0),
    )
    tokens = ids.repeat(3, 1).T
    calls = {
        "apply_penalties": (logits, ids, logits.abs().int(), None, fractions, fractions, fractions),
        "compute_logprobs": (logits, tokens, 2, "auto"),
        "filter_logits": (logits, None, "auto", *filters),
        "sample_tokens": (logits, None, None, ids, ids, "auto", *filters),
        "select_top_candidates": (logits, 3, None),
        "max_cosine_similarity": (candidates, context, None, "auto"),
        "contrastive_select": (probs, candidates, context, None, "auto", 0.6, None),
        "select_and_append": (probs, candidates, *build_cache(context, norms, ids), fractions, None, None),
    }
    for name in OPERATOR_NAMES:
        results = torch.library.opcheck(
            getattr(operators, name), calls[name], test_utils=["test_schema", "test_faketensor"]
        )
        assert set(results.values()) == {"SUCCESS"}


def test_operators_run_on_meta_tensors_and_in_inference_mode(backend, device):
    expected = run_operators(*build_inputs(device))
    with torch.inference_mode():
        torch.testing.assert_close(run_operators(*build_inputs(device)), expected)
    shapes = [(result.shape, result.dtype) for result in run_operators(*build_inputs("meta"))]
    assert shapes == [(result.shape, result.dtype) for result in expected]


def test_the_pytorch_backend_does_not_synchronize():
    logits, candidates, context, norms, ids, fractions = build_inputs("meta")  # reading a meta tensor raises
    filters = SamplingFilters(fractions, ids, 0.9, 0.1, 0.5, fractions, 0.1, 1.0)
    probs, tokens, _ = device_sampling.select_top_candidates(logits, 3)
    results = [
        device_sampling.compute_logprobs(logits, tokens, 2)[0],
        device_sampling.filter_logits(logits, filters),
        device_sampling.sample_tokens(logits, filters, NoiseSource(None, ids, ids))[0],
        device_sampling.sample_tokens(
            logits, SamplingFilters(), NoiseSource(step.generate_sampling_noise(2, 48, logits.device))
        )[0],
        device_penalty.select_and_append(probs, candidates, *build_cache(context, norms, ids), fractions, None, None),
        device_penalty.apply_penalties(logits, ids, logits.int(), logits, fractions, fractions, fractions),
    ]
    assert [tuple(result.shape) for result in results] == [(2, 3), (2, 48), (2,), (2,), (2,), (2, 48)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replays_the_operators(backend, device):
    static, graph = build_inputs(device), torch.cuda.CUDAGraph()
    run_operators(*static)
    with torch.cuda.graph(graph):
        results = run_operators(*static)

    def replay_graph(*tensors):
        for target, source in zip(static, tensors, strict=True):
            target.copy_(source)
        graph.replay()
        for target, source in zip(tensors, static, strict=True):
            target.copy_(source)
        return results

    assert_matches_eager(replay_graph, device, seed=3)


def test_the_example_in_the_docs_runs():
    source = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/ops.md").read_text(), re.S)[1]
    names = {}
    exec(source, names)
    assert names["tokens"].shape == (3, 9)
