"""Bisection for the key at which top-k or top-p truncates a row, for rows whose shortlist would overflow."""

import triton
import triton.language as tl

from fastdecode_kernels.sampling.groups import (
    GROUP_SIZE,
    TILE_GROUPS,
    RowState,
    compute_weights,
    get_stage_count,
    list_groups,
    load_tile,
)
from fastdecode_kernels.sampling.shortlist import SHORTLIST_SIZE, collect_shortlist, rank_shortlist
from fastdecode_kernels.sort_keys import FLOAT32_MIN, INF, pack_key, unpack_value

MAX_VALUE_STEPS = tl.constexpr(16)


@triton.jit
def get_upper_key(row: RowState) -> tl.tensor:
    """A key above that of every token."""
    return pack_key(row.row_max, row.vocab_size)


@triton.jit
def compute_min_key(row: RowState, min_weight: tl.tensor) -> tl.tensor:
    """The lowest key of a finite logit whose weight is at least `min_weight`."""
    difference = tl.log(min_weight) / row.inverse_temperature
    value = tl.maximum(row.row_max + difference, FLOAT32_MIN)
    return pack_key(value, 0) + ((value - row.row_max < difference).to(tl.int64) << 32)  # one ulp up if rounded down


@triton.jit
def measure_partition(row: RowState, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The count, mass and minimum logit of the tokens with keys from `pivot` up, and the maximum logit of the rest."""
    group_count, excluded_max = list_groups(row, unpack_value(pivot))
    counts = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.int32)
    masses = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
    minima_above = tl.full([TILE_GROUPS, GROUP_SIZE], INF, tl.float32)
    maxima_below = tl.full([TILE_GROUPS, GROUP_SIZE], -INF, tl.float32)
    for start in tl.range(0, group_count, TILE_GROUPS, num_stages=get_stage_count(row.vector)):
        _groups, _tokens, values, keys = load_tile(row, start, group_count)
        is_above = keys >= pivot
        counts += is_above.to(tl.int32)
        masses += tl.where(is_above, compute_weights(row, values), 0.0)
        minima_above = tl.where(is_above, tl.minimum(minima_above, values), minima_above)
        maxima_below = tl.where(is_above, maxima_below, tl.maximum(maxima_below, values))
    return tl.sum(counts), tl.sum(masses), tl.min(minima_above), tl.maximum(tl.max(maxima_below), excluded_max)


@triton.jit
def bisect_keys(
    row: RowState, low: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Bisects until [low, high) fits the shortlist and contains the token at which the count or mass reaches `target`.

    Returns low, high, and the count and mass of the tokens from high up.
    """
    high = get_upper_key(row)
    low_count = tl.zeros([], tl.int32) + row.vocab_size
    high_count = tl.zeros([], tl.int32)
    high_mass = tl.zeros([], tl.float32)
    step_count = tl.zeros([], tl.int32)
    while (low_count - high_count > SHORTLIST_SIZE) & (high > low + SHORTLIST_SIZE):
        # The midpoint of the values converges faster on real logits. That of the keys splits ties, within 64 steps.
        pivot = pack_key(0.5 * unpack_value(low) + 0.5 * unpack_value(high - 1), 0)
        pivot = tl.where(
            (low < pivot) & (pivot < high) & (step_count < MAX_VALUE_STEPS), pivot, (low >> 1) + (high >> 1)
        )
        count, mass, min_above, max_below = measure_partition(row, pivot)
        if (mass if BY_MASS else count) >= target:
            low = tl.maximum(pivot, pack_key(min_above, 0))
            low_count = count
        else:
            high = tl.minimum(pivot, pack_key(max_below, row.vocab_size))
            high_count = count
            high_mass = mass
        step_count += 1
    return low, high, high_count, high_mass


@triton.jit
def find_threshold(row: RowState, min_key: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The key, at least `min_key`, of the token at which the descending cumulative count or mass reaches `target`."""
    low, high, high_count, high_mass = bisect_keys(row, min_key, target, BY_MASS)
    size = collect_shortlist(row, low, high, SHORTLIST_SIZE)
    is_valid, keys, counts, masses = rank_shortlist(row, 0, size, SHORTLIST_SIZE)
    keep_mask = is_valid & ((high_mass + masses if BY_MASS else high_count + counts) < target)
    return tl.maximum(tl.min(tl.where(keep_mask, keys, high)), low)


@triton.jit
def find_top_k_key(row: RowState, min_value: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """The lowest key that top-k keeps of the logits from `min_value` up. Ties with the k-th are kept."""
    return pack_key(unpack_value(find_threshold(row, pack_key(min_value, 0), top_k, False)), 0)


@triton.jit
def compute_target_mass(top_p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """Top-p keeps a token if the mass above it is less than this. It is positive, so the first token is kept."""
    return tl.where(top_p < 1, tl.maximum(top_p * mass, 0.5), INF)


@triton.jit
def find_top_p_key(row: RowState, min_key: tl.tensor, top_p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The lowest key, at least `min_key`, that a `top_p` below 1 keeps of a distribution whose total is `mass`."""
    # The tokens below this key sum to less than the mass that top-p drops.
    tail_key = compute_min_key(row, 0.999 * (1 - tl.maximum(top_p, 0.0)) * mass / row.vocab_size)
    return find_threshold(row, tl.maximum(min_key, tail_key), compute_target_mass(top_p, mass), True)
