"""`filter_logits` and `sample` against the float64 reference, on every backend."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdecode import ops
from fastdecode.ops import step
from tests.ops import reference
from tests.ops.reference import DTYPES, assert_filtered, limit_examples, sample_normal

FILTERS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 0.7, 0.05, 2.5, 40.0, 0.0]),
        "top_k": st.sampled_from([0, 50, 2, 0, 129, 700, 1, 10**6]),
        "top_p": st.sampled_from([0.9, 1.0, 0.5, 0.999, 0.02]),
        "min_p": st.sampled_from([0.0, 0.0, 0.03, 1.0]),
    }
)
DISTRIBUTIONS = {
    "peaked": lambda x: x * 4,
    "flat": lambda x: x / 4,
    "far from zero": lambda x: x * 3 - 110,
    "tied": lambda x: (x * 2).round(),
    "masked": lambda x: x.masked_fill((x.roll(1) < 0.5) & (x < x.max()), -math.inf),
    "ordered": lambda x: x.sort().values * 2,
}


def build_seeds(logits, seed=0):
    rows = torch.arange(len(logits), device=logits.device)
    return {"seeds": rows + seed, "offsets": rows * 3}


def assert_rows(logits, rows, **filters):
    """Both functions, called with `filters`, treat each row as the reference does with its entry of `rows`."""
    filtered = ops.filter_logits(logits, **filters)
    tokens = ops.sample(logits, **filters, **build_seeds(logits, 7))
    assert (filtered.dtype, tokens.dtype) == (torch.float32, torch.int64)
    for index, row_filters in enumerate(rows):
        assert_filtered(filtered[index], logits[index], **row_filters)
        noise = partial(reference.compute_seeded_noise, index + 7, index * 3)
        assert any(
            tokens[index] == reference.compute_gumbel_argmax(logits[index], noise, tolerance, **row_filters)
            for tolerance in (0, -1e-5, 1e-5)
        )
    return filtered


def get_kept_tokens(logits, **filters):
    """The kept tokens of a single row. Also asserts that both functions match the reference."""
    return (assert_rows(logits[None], [filters], **filters)[0] > -math.inf).nonzero().flatten().tolist()


@limit_examples(8)
@given(
    rows=st.lists(st.tuples(st.sampled_from(list(DISTRIBUTIONS)), FILTERS), min_size=2, max_size=2),
    vocab_size=st.sampled_from([4500, 37, 1024, 8192, 300]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 10**6),
)
def test_per_row_parameters_match_the_reference(backend, device, rows, vocab_size, dtype, seed):
    logits = torch.stack(
        [DISTRIBUTIONS[shape](sample_normal(vocab_size, seed=seed + index)) for index, (shape, _) in enumerate(rows)]
    )
    settings = [filters for _, filters in rows]
    tensors = {
        name: torch.tensor([row_filters[name] for row_filters in settings], device=device) for name in settings[0]
    }
    assert_rows(logits.to(device, dtype), settings, **tensors)


@pytest.mark.parametrize(
    ("shape", "filters"),
    [
        ("peaked", {"top_k": 50, "top_p": 0.9, "temperature": 0.7}),
        ("flat", {"top_p": 0.3}),
        ("tied", {"top_k": 600, "top_p": 0.6}),
        ("far from zero", {"top_p": 0.99, "min_p": 1e-4}),
    ],
)
def test_scalar_parameters_match_the_reference_over_several_spans(backend, device, shape, filters):
    assert get_kept_tokens(DISTRIBUTIONS[shape](sample_normal(9001)).to(device), **filters)


def test_invalid_row_is_flagged_and_does_not_affect_other_rows(backend, device):
    logits = sample_normal(4, 4100).to(device)
    logits[0, 4099], logits[1, 5], logits[2] = math.nan, math.inf, -math.inf
    filters = {"top_k": 9, "top_p": 0.8}
    tokens, is_invalid = step.sample_tokens(logits, **filters, **build_seeds(logits))
    assert is_invalid.tolist() == [True, True, True, False]
    assert tokens.tolist() == [
        0,
        0,
        0,
        reference.compute_gumbel_argmax(logits[3], partial(reference.compute_seeded_noise, 3, 9), **filters),
    ]
    assert [part.tolist() for part in step.sample_tokens(logits, temperature=0.0)] == [
        [0, 0, 0, logits[3].argmax()],
        is_invalid.tolist(),
    ]
    filtered = ops.filter_logits(logits, **filters)
    torch.testing.assert_close(filtered[:3], logits[:3], equal_nan=True)
    assert_filtered(filtered[3], logits[3], **filters)


@pytest.mark.parametrize("mask_value", [-math.inf, torch.finfo(torch.float32).min])
def test_top_p_applies_to_fewer_than_k_tokens_left_by_a_long_mask(backend, device, mask_value):
    logits = torch.full((9000,), mask_value, device=device)
    logits[[3, 8500, 8999]] = torch.tensor([0.1, 0.6, 0.3], device=device).log()
    assert get_kept_tokens(logits, top_k=50, top_p=0.8) == [8500, 8999]


@pytest.mark.parametrize("vocab_size", [8, 5000])
def test_top_k_keeps_all_ties_and_top_p_the_higher_ids(backend, device, vocab_size):
    logits = torch.zeros(vocab_size, dtype=torch.bfloat16, device=device)
    logits[::2] = -0.0
    assert get_kept_tokens(logits, top_k=2) == list(range(vocab_size))
    assert get_kept_tokens(logits, top_k=2, top_p=0.25 - 0.5 / vocab_size) == list(
        range(vocab_size - vocab_size // 4, vocab_size)
    )
    assert get_kept_tokens(logits, top_p=1e-9) == [vocab_size - 1]
    assert get_kept_tokens(logits, top_k=1) == get_kept_tokens(logits, temperature=9e-6) == [0]


def test_top_p_keeps_the_token_that_crosses_p_and_no_more(backend, device):
    logits = torch.full((5000,), -30.0, device=device)
    logits[[40, 4200]] = torch.tensor([0.999, 0.001], device=device).log()
    assert get_kept_tokens(logits, top_p=0.998) == [40]
    assert get_kept_tokens(logits, top_p=0.9995) == [40, 4200]


def test_top_p_stops_at_a_mass_of_exactly_p(backend, device):
    assert ops.filter_logits(torch.zeros(1, 4, device=device), top_p=0.5).isfinite().tolist() == [[0, 0, 1, 1]]


def test_boundary_values_of_each_parameter(backend, device):
    logits = (sample_normal(300) * 30).to(device)
    argmax = [int(logits.argmax())]
    assert (
        get_kept_tokens(logits, top_p=1e-9)
        == get_kept_tokens(logits, top_k=1)
        == get_kept_tokens(logits, min_p=1.0)
        == argmax
    )
    assert get_kept_tokens(logits, top_p=1.0, top_k=10**30) == list(range(300))
    assert get_kept_tokens(logits[:1], top_k=5, top_p=0.5) == [0]
    assert ops.sample(logits.expand(0, 300), top_p=0.5).shape == (0,)
    assert ops.filter_logits(logits.expand(0, 300), top_k=5).shape == (0, 300)
    disabled_filters = dict.fromkeys(["temperature", "top_k", "top_p", "min_p"])
    assert torch.equal(ops.filter_logits(logits[None], **disabled_filters)[0], logits)


@pytest.mark.parametrize("integer", [torch.int32, torch.int64])
def test_out_of_range_tensor_values_are_clamped_or_disabled(backend, device, integer):
    logits, nan = sample_normal(4, 200).to(device), math.nan
    table = torch.tensor([[nan, nan, nan], [-1, 2, 0], [1, -3, -1], [math.inf, 1, 0]], device=device)
    top_k = torch.tensor([-1, 0, torch.iinfo(integer).max - 2**31 + 5 if integer == torch.int64 else 0, 4])
    rows = [{}, {"temperature": 0}, {"top_p": 1e-9}, {"temperature": 1e30, "top_k": 4}]
    columns = dict(zip(["temperature", "top_p", "min_p"], table.T, strict=True))
    assert_rows(logits, rows, top_k=top_k.to(device, integer), **columns)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, -1], lambda x: x[:, 0, :301], lambda x: x[:, 1, 1::2], lambda x: x[0, :1].expand(2, -1)]
)
def test_views_are_read_through_their_strides_and_not_written(backend, device, view):
    storage = sample_normal(2, 3, 320).to(device)
    storage[:, 0, 301:] = 100
    original, filters = storage.clone(), {"top_k": 20, "top_p": 0.9, "temperature": 0.5}
    assert_rows(view(storage), [filters] * 2, **filters).fill_(0)
    assert torch.equal(storage, original)


def test_offsets_past_31_bits(backend, device):
    stride = 2**30 + 8  # on a CPU, only the pages that are touched take memory
    logits = torch.empty(2 * stride + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (stride, 1))
    logits.copy_(sample_normal(3, 64))
    assert_rows(logits, [{"top_p": 0.7}] * 3, top_p=0.7)


def test_last_token_of_an_unaligned_vocabulary_is_kept(backend, device):
    logits = (sample_normal(50257) - 50).to(device)
    logits[-1] = -45
    assert get_kept_tokens(logits, top_k=5)[-1] == 50256


def test_vocabulary_larger_than_one_block_of_summaries(backend, device):
    logits = (sample_normal(1, 262144 + 16) * 5).to(device, torch.bfloat16)
    logits[0, -3], filters = logits.max(), {"top_p": 0.6, "temperature": 0.6}
    for seed in range(1 if backend == "triton" else 5):
        expected = reference.compute_gumbel_argmax(
            logits[0], partial(reference.compute_seeded_noise, seed, 0), **filters
        )
        assert ops.sample(logits, **filters, **build_seeds(logits, seed)).item() == expected


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.5}])
def test_dropped_token_is_never_sampled_at_extreme_noise(backend, device, filters):
    logits = torch.tensor([[-math.inf, 0.0, 2.0, 2.0, 1.0]] * 2, device=device)
    uniforms = torch.tensor([[0, 0, 1, 1, 0], [0, 0, 0, 0, 0]], dtype=torch.float64, device=device)
    assert set(step.sample_tokens(logits, **filters, noise=uniforms)[0].tolist()) <= {2, 3}


def test_results_are_deterministic(backend, device):
    logits = sample_normal(2, 700).to(device)
    calls = [
        (ops.filter_logits(logits, top_p=0.9), ops.sample(logits, top_p=0.9, **build_seeds(logits))) for _ in range(2)
    ]
    assert all(map(torch.equal, *calls))
