"""Typical, epsilon and eta sampling against transformers' warpers in float64, and top-n-sigma against its formula."""

import math
import statistics
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastdecode import ops
from tests.ops import reference
from tests.ops.reference import DTYPES, limit_examples, pack_bitmask, sample_normal
from tests.ops.test_filtering import DISTRIBUTIONS, build_seeds

FILTERS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 0.7, 0.1, 2.5]),
        "top_k": st.sampled_from([0, 0, 50, 400, 1]),
        "top_p": st.sampled_from([1.0, 1.0, 0.9]),
        "min_p": st.sampled_from([0.0, 0.0, 0.01]),
        "typical_p": st.sampled_from([0.9, 1.0, 0.2, 0.01, 0.999]),
        "epsilon_cutoff": st.sampled_from([0.0, 0.0, 3e-4, 0.02, 0.9]),
        "eta_cutoff": st.sampled_from([0.0, 0.0, 1e-3, 0.3]),
        "top_n_sigma": st.sampled_from([0.0, 0.0, 1.0, 3.5]),
    }
)
WARPERS = {
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


def compute_expected_scores(row, tolerance=0.0, temperature=1.0, top_n_sigma=0.0, **filters):
    """One row's filtered logits in float64. `tolerance` widens each new filter by that fraction of its parameter."""
    row = row.double().cpu()
    if top_n_sigma:
        deviation = statistics.pstdev(row[row.isfinite()].tolist())
        row = row.masked_fill(row < row.max() - top_n_sigma * (1 + tolerance) * deviation, -math.inf)
    basic_filters = {name: value for name, value in filters.items() if name not in WARPERS}
    keep_mask = reference.compute_keep_mask(row, temperature, **basic_filters, tolerance=tolerance)
    scores = (row / temperature).masked_fill(~keep_mask, -math.inf)[None]
    for name, warper in WARPERS.items():
        if 0 < filters.get(name, 0) < 1:
            scores = warper(filters[name] * (1 + tolerance if name == "typical_p" else 1 - tolerance))(None, scores)
    return scores[0]


def assert_rows(logits, rows, masked=None, **filters):
    """Both functions, called with `filters`, treat each row as the reference does with its entry of `rows`."""
    filtered = ops.filter_logits(logits, **filters).cpu()
    tokens = ops.sample(logits, **filters, **build_seeds(logits))
    for index, (row, row_filters) in enumerate(zip(logits if masked is None else masked, rows, strict=True)):
        variants = [compute_expected_scores(row, tolerance, **row_filters) for tolerance in (0, -1e-5, 1e-5)]
        keep_masks, keep_mask = torch.stack(variants).isfinite(), filtered[index].isfinite()
        assert not (keep_masks.all(0) & ~keep_mask).any() and not (keep_mask & ~keep_masks.any(0)).any(), row_filters
        is_shared = keep_mask & keep_masks[0]
        torch.testing.assert_close(filtered[index, is_shared], variants[0][is_shared].float(), rtol=1e-6, atol=0)
        noise = partial(reference.compute_seeded_noise, index, index * 3)
        assert tokens[index] == reference.compute_gumbel_argmax(filtered[index], noise)
    return filtered


def test_per_row_parameters_match_the_reference(backend, device):
    is_interpreted = backend == "triton" and device.type == "cpu"

    @limit_examples(4 if is_interpreted else 40)
    @given(
        rows=st.lists(st.tuples(st.sampled_from(list(DISTRIBUTIONS)), FILTERS), min_size=2, max_size=2),
        vocab_size=st.sampled_from([300, 37] if is_interpreted else [300, 37, 1024, 4500]),
        dtype=st.sampled_from([torch.float32] if is_interpreted else DTYPES),
        seed=st.integers(0, 10**6),
    )
    def check_rows(rows, vocab_size, dtype, seed):
        shapes, settings = zip(*rows, strict=True)
        normals = sample_normal(len(rows), vocab_size, seed=seed)
        logits = torch.stack([DISTRIBUTIONS[shape](row) for shape, row in zip(shapes, normals, strict=True)])
        tensors = {name: torch.tensor([filters[name] for filters in settings], device=device) for name in settings[0]}
        assert_rows(logits.to(device, dtype), settings, **tensors)

    check_rows()


@pytest.mark.parametrize(
    "filters",
    [{"typical_p": 0.3}, {"epsilon_cutoff": 1e-3}, {"eta_cutoff": 0.01}, {"top_n_sigma": 2.0, "top_p": 0.8}],
    ids=lambda filters: next(iter(filters)),
)
def test_scalar_parameters_apply_to_the_allowed_tokens(backend, device, filters):
    logits, is_allowed = sample_normal(1, 2001) * 2 - 100, sample_normal(1, 2001, seed=1) > 0
    masked, token_bitmask = logits.masked_fill(~is_allowed, -math.inf), pack_bitmask(is_allowed).to(device)
    filtered = assert_rows(logits.to(device), [filters], masked, token_bitmask=token_bitmask, **filters)
    assert 1 < filtered.isfinite().sum() < 500


def test_cutoff_keeps_the_best_ties_that_typical_sampling_left(backend, device):
    logits = torch.tensor([[0.2, 0.1, 0.1, 0.099, 0.099, *[0.402 / 12] * 12]], device=device).log()
    filters = {"typical_p": 0.3, "epsilon_cutoff": 0.9}
    assert assert_rows(logits, [filters], **filters)[0].isfinite().nonzero().flatten().tolist() == [1, 2]


def test_out_of_range_tensor_values_are_clamped_or_disabled(backend, device):
    logits, nan = sample_normal(5, 50).to(device), math.nan
    logits[4, 7] = nan
    table = torch.tensor([[nan] * 4, [2, -1, -1, -1], [-1, 0, 0, math.inf], [1, 7, 7, 0], [0.5] * 4], device=device)
    filters = dict(zip(["typical_p", "epsilon_cutoff", "eta_cutoff", "top_n_sigma"], table.T, strict=True))
    rows = [{}, {}, {"typical_p": 1e-9}, {"top_k": 1}]
    expected = [compute_expected_scores(row, **row_filters) for row, row_filters in zip(logits, rows, strict=False)]
    expected = torch.stack([*expected, logits[4].cpu()]).float()
    torch.testing.assert_close(ops.filter_logits(logits, **filters).cpu(), expected, equal_nan=True)
    assert ops.sample(logits, **filters, **build_seeds(logits))[3:].tolist() == [logits[3].argmax(), 0]


def test_equal_and_very_negative_logits_are_filtered(backend, device):
    logits = torch.zeros(2, 40, device=device)
    logits[1, 3:] = torch.finfo(torch.float32).min
    filtered = ops.filter_logits(logits, temperature=0.5, typical_p=0.5, eta_cutoff=0.5, top_n_sigma=1.0)
    assert filtered.isfinite().sum(1).tolist() == [40, 3]


def test_generator_draws_the_tokens_of_multinomial(backend, device):
    logits, filters = (sample_normal(3, 200) * 2).to(device), {"typical_p": 0.5, "eta_cutoff": 0.02}
    scores = torch.stack([compute_expected_scores(row, **filters) for row in logits]).to(logits)
    expected = scores.softmax(1).multinomial(1, generator=torch.Generator(device).manual_seed(1))[:, 0]
    assert ops.sample(logits, **filters, generator=torch.Generator(device).manual_seed(1)).equal(expected)
