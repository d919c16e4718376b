"""A packed `token_bitmask` against the float64 reference on logits that were masked beforehand."""

import math
from functools import partial

import pytest
import torch

from fastdecode import ops
from fastdecode.ops import step
from fastdecode.ops.filters import SamplingFilters
from fastdecode.sampling.metadata import SamplingParams, build_sampling_metadata
from fastdecode.sampling.sampler import Sampler
from tests.ops import reference
from tests.ops.reference import assert_filtered, pack_bitmask, sample_normal


def build_masked_rows(vocab_size, dtype, device):
    """Logits, a strided bitmask that allows half, a few and all of the tokens, and the masked logits."""
    logits = (sample_normal(3, vocab_size) * 3).to(dtype)
    is_allowed = sample_normal(3, vocab_size, seed=1) > torch.tensor([[0.0], [2.5], [-math.inf]])
    is_allowed[:, -1], is_allowed[:2, :2] = True, False
    logits[:2, 0], logits[:2, 1] = math.nan, math.inf
    token_bitmask = pack_bitmask(is_allowed).to(device).T.contiguous().T
    return logits.to(device), token_bitmask, logits.masked_fill(~is_allowed, -math.inf)


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "filters"),
    [
        (8225, torch.float32, {"top_k": 20, "top_p": 0.9}),
        (1024, torch.bfloat16, {"top_p": 0.8, "temperature": 0.7}),
        (37, torch.float32, {"temperature": 0.0}),
    ],
)
def test_filters_apply_to_the_allowed_tokens(backend, device, vocab_size, dtype, filters):
    logits, token_bitmask, masked = build_masked_rows(vocab_size, dtype, device)
    seeds = torch.arange(3, device=device)
    filtered = ops.filter_logits(logits, token_bitmask=token_bitmask, **filters)
    tokens = ops.sample(logits, token_bitmask=token_bitmask, seeds=seeds, offsets=seeds, **filters)
    for index, row in enumerate(masked):
        assert_filtered(filtered[index], row, **filters)
        noise = partial(reference.compute_seeded_noise, index, index)
        assert tokens[index] == reference.compute_gumbel_argmax(row, noise, **filters)


def test_candidates_have_the_probabilities_of_the_masked_logits(backend, device):
    logits, token_bitmask, masked = build_masked_rows(301, torch.float32, device)
    probs, tokens, is_invalid = step.select_top_candidates(logits, 8, token_bitmask)
    values, expected = (part[:, :8] for part in masked.double().sort(dim=1, descending=True, stable=True))
    assert tokens.tolist() == expected.tolist() and values.isneginf().any() and not is_invalid.any()
    expected_probs = masked.double().softmax(1).gather(1, expected).masked_fill(values.isneginf(), -1)
    torch.testing.assert_close(probs.cpu(), expected_probs.float(), rtol=2e-5, atol=0)


def test_row_that_allows_only_bits_past_the_vocabulary_is_invalid(backend, device):
    logits = sample_normal(2, 37).to(device)
    token_bitmask = torch.tensor([[0, -32], [4, -32]], dtype=torch.int32, device=device)
    tokens, is_invalid = step.sample_tokens(logits, temperature=0.0, token_bitmask=token_bitmask)
    assert (tokens.tolist(), is_invalid.tolist()) == ([0, 2], [True, False])
    assert ops.filter_logits(logits, token_bitmask=token_bitmask).isfinite().nonzero().tolist() == [[1, 2]]
    assert ops.sample(logits[:0], token_bitmask=token_bitmask[:0]).shape == (0,)


@pytest.mark.parametrize("function", [ops.sample, ops.filter_logits])
def test_unpacked_or_misshapen_bitmask_is_refused(function):
    with pytest.raises(TypeError, match=r"token_bitmask must be torch\.int32, got torch\.bool\. Pack it"):
        function(torch.zeros(2, 33), token_bitmask=torch.ones(2, 33, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"token_bitmask must have shape \[B=2, ceil\(V / 32\)=2\], got \[2, 1\]"):
        function(torch.zeros(2, 33), token_bitmask=torch.ones(2, 1, dtype=torch.int32))


@pytest.mark.parametrize("options", [{}, {"filters": SamplingFilters(), "seed": 1}, {"candidate_count": 3}])
def test_sampler_applies_the_bitmask_and_reports_unmasked_logprobs(options):
    logits, token_bitmask = sample_normal(1, 40), torch.tensor([[1 << 7, 0]], dtype=torch.int32)
    metadata = build_sampling_metadata([SamplingParams(logprob_count=2, **options)], [0], [0])
    output = Sampler(1, 3, 40, logits.device).sample(logits.clone(), metadata._replace(token_bitmask=token_bitmask))
    assert output.token_ids.tolist() == [7]
    assert output.logprobs.token_ids[0, -2:].tolist() == logits[0].topk(2).indices.tolist()
    torch.testing.assert_close(output.logprobs.logprobs, logits.log_softmax(1).gather(1, output.logprobs.token_ids))
