"""`select_and_append` on a paged cache, against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdecode.ops import device_penalty, step
from tests.ops.reference import DTYPES, assert_winners, compute_penalties, limit_examples, sample_normal


def assert_selection(device, candidates, lengths, block_tables, dtype, statistics=()):
    """Fills the rows' contexts, and every other slot with NaN. Checks the winners and the whole cache afterwards."""
    row_count, candidate_count, hidden_size = candidates.shape
    slots = (block_tables[:, :, None] * 16 + torch.arange(16)).flatten(1)
    mask = torch.arange(slots.shape[1]) < torch.tensor(lengths)[:, None]
    context = sample_normal(*slots.shape, hidden_size, seed=1).to(dtype)
    expected_states = torch.full((slots.numel(), hidden_size), math.nan, dtype=dtype)
    expected_states[slots[mask]] = context[mask]
    expected_norms = 1 / expected_states.float().norm(dim=1)
    probs, alpha = sample_normal(row_count, candidate_count, seed=2).softmax(1), torch.linspace(0.6, 2, row_count)
    states = ((candidates.float() - statistics[0]) * statistics[1] if statistics else candidates).to(dtype)
    is_unused = torch.arange(block_tables.shape[1]) * 16 > torch.tensor(lengths)[:, None]
    stale_tables = block_tables.masked_fill(is_unused, 2**30).int()
    inputs = probs, candidates, expected_states, expected_norms, stale_tables, torch.tensor(lengths).int(), alpha
    arguments = [tensor.to(device, copy=True) for tensor in (*inputs, *statistics)]

    winners = step.select_and_append(*arguments).cpu()

    is_active = torch.tensor(lengths) >= 0
    expected_penalties = compute_penalties(states, context, mask)
    assert_winners(winners[is_active], probs[is_active], expected_penalties[is_active], alpha[is_active])
    assert not winners[~is_active].any()
    for row, length in enumerate(lengths):
        if 0 <= length < slots.shape[1]:
            expected_states[slots[row, length]] = states[row, winners[row]]
            expected_norms[slots[row, length]] = 1 / states[row, winners[row]].double().norm()
    torch.testing.assert_close(arguments[2].cpu(), expected_states, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(arguments[3].cpu(), expected_norms, equal_nan=True)
    assert arguments[5].tolist() == lengths


@limit_examples(8)
@given(
    candidate_count=st.sampled_from([4, 1, 17]),
    length=st.sampled_from([70, 1, 64, 127]),
    hidden_size=st.sampled_from([48, 3, 272, 100]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 10**6),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_winner_is_appended_and_no_other_slot_changes(
    backend, device, candidate_count, length, hidden_size, dtype, seed, flags
):
    is_standardized, is_shuffled, has_float32_cache = flags
    blocks = torch.randperm(32, generator=torch.Generator().manual_seed(seed)) if is_shuffled else torch.arange(32)
    candidates = sample_normal(4, candidate_count, hidden_size, seed=seed).to(dtype)
    statistics = tuple(sample_normal(2, hidden_size, seed=3)) if is_standardized else ()
    cache_dtype = torch.float32 if has_float32_cache else dtype
    assert_selection(device, candidates, [-1, length, 0, length // 2], blocks.view(4, 8), cache_dtype, statistics)


@pytest.mark.parametrize("lengths", [[-1, -1], [32, 5], [32, -1]])
def test_skipped_rows_and_full_tables_write_nothing(backend, device, lengths):
    assert_selection(device, sample_normal(2, 3, 16), lengths, torch.tensor([[1, 0], [2, 3]]), torch.float32)


def test_context_is_processed_in_several_chunks(backend, device, monkeypatch):
    monkeypatch.setattr(device_penalty, "_MAX_GATHERED_ELEMENTS", 1000)
    if backend == "triton":
        monkeypatch.setattr("fastdecode_kernels.penalty.similarity.MAX_SPLITS", 2)
    assert_selection(device, sample_normal(2, 8, 16), [300, 20], torch.arange(40).flip(0).view(2, 20), torch.float32)
