"""`select_top_candidates` against a stable sort."""

import math

import pytest
import torch

from fastdecode.ops import step
from tests.ops.reference import sample_normal


def assert_candidates(logits, k):
    probs, tokens, is_invalid = step.select_top_candidates(logits, k)
    values, expected = (part[:, :k] for part in logits.double().cpu().sort(dim=1, descending=True, stable=True))
    assert tokens.tolist() == expected.tolist()
    expected_probs = logits.double().cpu().softmax(1).gather(1, expected).masked_fill(values == -math.inf, -1)
    torch.testing.assert_close(probs.cpu(), expected_probs.float(), rtol=2e-5, atol=1e-30)
    assert not is_invalid.any()


@pytest.mark.parametrize(
    ("vocab_size", "k", "dtype"),
    [(1, 1, torch.float32), (40, 40, torch.float16), (9001, 4, torch.float32), (5008, 1024, torch.bfloat16)],
)
def test_candidates_are_sorted_by_descending_logit(backend, device, vocab_size, k, dtype):
    assert_candidates((sample_normal(2, 2, vocab_size) * 3).to(device, dtype)[:, -1], k)


def test_ties_at_the_threshold_select_the_lower_ids(backend, device):
    logits = torch.stack([torch.zeros(5000), sample_normal(5000).round().clamp(max=1)])
    logits[0, ::2], logits[0, 4000] = -0.0, 1
    assert_candidates(logits.to(device), 70)


def test_masked_tokens_come_last_with_a_negative_probability(backend, device):
    logits = torch.full((1, 5000), -math.inf)
    logits[0, [1, 4999]] = torch.tensor([-200.0, 0.0])  # the first has a probability of 0, and is not masked
    probs, tokens, _ = step.select_top_candidates(logits.to(device), 4)
    assert (tokens.tolist(), probs.tolist()) == ([[4999, 1, 0, 2]], [[1, 0, -1, -1]])


def test_invalid_row_is_flagged_and_does_not_affect_other_rows(backend, device):
    logits = sample_normal(4, 100).to(device)
    logits[0, 99], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    probs, tokens, is_invalid = step.select_top_candidates(logits, 3)
    assert is_invalid.tolist() == [True, True, True, False]
    assert tokens.tolist() == [[0, 0, 0]] * 3 + [logits[3].topk(3).indices.tolist()]
    assert probs[:3].eq(-1).all()
