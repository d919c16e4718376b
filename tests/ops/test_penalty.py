"""The degeneration penalty and the candidate selection against float64, on both backends."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdecode import ops
from tests.ops.reference import DTYPES, assert_winners, compute_penalties, limit_examples, sample_normal

pytestmark = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)

SIZES = {
    "k": st.sampled_from([4, 1, 17, 70]),
    "length": st.sampled_from([70, 1, 64, 150]),
    "hidden_size": st.sampled_from([48, 3, 144, 100]),
    "dtype": st.sampled_from(DTYPES),
    "seed": st.integers(0, 10**6),
}


@limit_examples(12)
@given(**SIZES, has_mask=st.booleans(), candidate_dtype=st.sampled_from([None, *DTYPES]))
def test_penalties_and_winners_match_float64(
    backend, device, k, length, hidden_size, dtype, seed, has_mask, candidate_dtype
):
    candidates = sample_normal(2, hidden_size, k, seed=seed).to(device, candidate_dtype or dtype).mT
    context = sample_normal(2, length + 3, hidden_size, seed=seed + 1).to(device, dtype)[:, 3:]
    mask = (sample_normal(length, 2, seed=seed + 2) > 0).to(device).T if has_mask else None
    probs, alpha = sample_normal(2, k, seed=seed + 3).softmax(1).to(device), torch.tensor([0.6, 1.5], device=device)
    expected = compute_penalties(candidates, context, mask)
    actual = ops.max_cosine_similarity(candidates, context, mask)
    torch.testing.assert_close(actual.cpu(), expected.float(), rtol=0, atol=2e-6)
    assert_winners(ops.contrastive_select(probs, candidates, context, alpha, mask), probs, expected, alpha)


@pytest.mark.parametrize("pad_value", [0.0, math.nan, math.inf])
def test_left_padding_does_not_change_the_penalty(backend, device, pad_value):
    candidates, context = sample_normal(2, 4, 32).to(device).half(), sample_normal(2, 80, 32, seed=1).to(device).half()
    mask = torch.ones(2, 80, dtype=torch.bool, device=device)
    context[0, :70], mask[0, :70] = pad_value, False
    expected = torch.cat(
        [compute_penalties(candidates[:1], context[:1, 70:]), compute_penalties(candidates[1:], context[1:])]
    )
    torch.testing.assert_close(ops.max_cosine_similarity(candidates, context, mask).cpu(), expected.float())


def test_opposite_states_are_negative_and_zero_states_or_none_are_zero(backend, device):
    state = sample_normal(1, 1, 8).to(device)
    empty_mask = torch.zeros(1, 1, dtype=torch.bool, device=device)
    assert ops.max_cosine_similarity(state, -state).item() == pytest.approx(-1)
    for arguments in ((state, state * 0), (state * 0, state), (state, state[:, :0]), (state, state, empty_mask)):
        assert ops.max_cosine_similarity(*arguments).item() == 0
    assert ops.contrastive_select(state[:0, :, 0], state[:0], state[:0], 0.6).shape == (0,)


def test_large_half_precision_states_do_not_overflow(backend, device):
    candidates, context = ((sample_normal(1, 3, 64, seed=seed) * 9000).to(device).half() for seed in (0, 1))
    expected = compute_penalties(candidates, context).float()
    with torch.autocast(device.type, dtype=torch.bfloat16):
        torch.testing.assert_close(ops.max_cosine_similarity(candidates, context).cpu(), expected)


def test_nan_in_an_unmasked_state_propagates_only_to_its_row(backend, device):
    candidates, context = sample_normal(3, 2, 8).to(device), sample_normal(3, 5, 8, seed=1).to(device)
    candidates[0, 1, 0], context[1, 2, 3] = math.nan, math.nan
    assert ops.max_cosine_similarity(candidates, context).isnan().tolist() == [[0, 1], [1, 1], [0, 0]]


def test_first_maximum_is_selected_and_never_a_masked_or_nan_candidate(backend, device):
    context = torch.ones(4, 1, 8, device=device)
    candidates = context.repeat(1, 20, 1)
    probs = torch.full((4, 20), 0.05, device=device)
    probs[0, [2, 18]] = 0.01  # with alpha above 1, the least likely score best
    probs[1, 0], candidates[1, 0] = -1, -1
    candidates[2, :17] = math.nan
    probs[3] = -1
    assert ops.contrastive_select(probs, candidates, context, 1.5).tolist() == [2, 1, 17, 0]


def test_alpha_of_zero_none_or_nan_selects_the_most_likely_candidate(backend, device):
    candidates, probs = sample_normal(1, 3, 8).to(device), torch.tensor([[0.3, 0.4, 0.3]], device=device)
    for alpha in (0, None, torch.tensor([math.nan], device=device)):
        assert ops.contrastive_select(probs, candidates, candidates[:, 1:2], alpha).item() == 1


def test_context_with_more_splits_than_one_reduction_block(backend, device):
    candidates, context = sample_normal(1, 2, 16).to(device), sample_normal(1, 4200, 16, seed=1).to(device)
    context[0, -1] = candidates[0, 1]
    expected = compute_penalties(candidates, context).float()
    torch.testing.assert_close(ops.max_cosine_similarity(candidates, context).cpu(), expected)
