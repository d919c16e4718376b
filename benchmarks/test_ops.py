"""The ops against the code that they replace: `pytest benchmarks/test_ops.py`."""

import pytest
import torch
import torch.nn.functional as F

from fastdecode import ops
from fastdecode.bench.sampler import FILTERS, build_transformers_sampler, compute_corpus_logits


@pytest.mark.parametrize("implementation", ["fastdecode", "transformers"])
@pytest.mark.parametrize("row_count", [1, 32])
@pytest.mark.parametrize("filters", FILTERS)
def test_sample(benchmark, gpt2, filters, row_count, implementation):
    logits, arguments = compute_corpus_logits(gpt2, row_count), FILTERS[filters]
    baseline = build_transformers_sampler(**arguments)
    sample = baseline if implementation == "transformers" else lambda logits: ops.sample(logits, **arguments)
    benchmark.group = f"sample, {filters}, {row_count} rows"
    benchmark(lambda: sample(logits).tolist())
    torch.manual_seed(0)
    tokens = sample(logits)
    torch.manual_seed(0)
    assert tokens.equal(baseline(logits))


def compute_reference_penalty(candidates, context):
    """Copies and normalises the context once for each candidate."""
    row_count, k, size = candidates.shape
    normalized = F.normalize(context.repeat_interleave(k, 0), dim=2)
    return (normalized @ F.normalize(candidates.reshape(-1, size, 1), dim=1)).amax(1).view(row_count, k)


@pytest.mark.parametrize(
    "penalty", [ops.max_cosine_similarity, compute_reference_penalty], ids=["fastdecode", "4.55.4"]
)
@pytest.mark.parametrize(("row_count", "k", "length"), [(1, 4, 512), (8, 8, 1024)])
def test_penalty(benchmark, device, row_count, k, length, penalty):
    candidates, context = (
        torch.randn(row_count, k, 768, device=device),
        torch.randn(row_count, length, 768, device=device),
    )
    benchmark.group = f"penalty, {row_count} rows, k {k}, {length} states"
    result = benchmark(lambda: penalty(candidates, context).cpu())
    torch.testing.assert_close(result, compute_reference_penalty(candidates, context).cpu())
