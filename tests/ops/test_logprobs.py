"""`compute_logprobs` against a float64 log-softmax and a stable sort."""

import math

import pytest
import torch

from fastdecode import ops
from tests.ops.reference import sample_normal


@pytest.mark.parametrize(
    ("vocab_size", "top_n", "id_shape", "dtype"),
    [
        (1, 1, (2,), torch.float32),
        (300, 0, (2, 70), torch.float16),
        (8200, 20, (2,), torch.bfloat16),
        (500, 5, (2, 3), torch.float32),
    ],
)
def test_logprobs_match_the_log_softmax(backend, device, vocab_size, top_n, id_shape, dtype):
    logits = (sample_normal(2, 2, vocab_size) * 3 - 100).to(device, dtype)[:, -1]
    token_ids = torch.randint(vocab_size, id_shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    actual = [part.cpu() for part in ops.compute_logprobs(logits, token_ids.to(device), top_n)]
    logprobs = logits.double().cpu().log_softmax(1)
    values, order = logprobs.sort(dim=1, descending=True, stable=True)
    expected = logprobs.gather(1, token_ids.long().view(2, -1)).view(id_shape).float(), values[:, :top_n].float()
    torch.testing.assert_close(actual, [*expected, order[:, :top_n]], rtol=1e-6, atol=2e-6)


def test_undefined_logprobs_are_nan_and_masked_ones_are_negative_infinity(backend, device):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[-inf, 5.0, -inf], [0.0, nan, 0.0], [0.0, inf, 0.0], [-inf] * 3], device=device)
    token_ids = torch.tensor([1, 0, -100, 3, 2**32], device=device).expand(4, -1)
    actual = [part.cpu() for part in ops.compute_logprobs(logits, token_ids, top_n=2)]
    expected = [[0, -inf, nan, nan, nan], *[[nan] * 5] * 3], [[0, -inf], *[[nan] * 2] * 3], [[1, 0], *[[0, 0]] * 3]
    torch.testing.assert_close(actual, [torch.tensor(part) for part in expected], equal_nan=True)
    assert [part.shape for part in ops.compute_logprobs(logits[:0], token_ids[:0, 0], 2)] == [(0,), (0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("token_ids", "top_n", "message"),
    [
        (torch.zeros(3, dtype=torch.int64), 0, r"token_ids must have shape \[B=2\], got \[3\]"),
        (torch.zeros(2), 0, r"token_ids must be torch\.int64"),
        ([0, 0], 0, "token_ids must be a tensor"),
        (torch.zeros(2, dtype=torch.int64), 6, r"top_n must be in \[0, 5\], got 6"),
    ],
)
def test_invalid_argument_is_named(token_ids, top_n, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.compute_logprobs(torch.zeros(2, 5), token_ids, top_n)
