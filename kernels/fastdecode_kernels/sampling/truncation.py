"""The filters that depend on a row's statistics: top-n-sigma, typical, epsilon and eta.

Every filter keeps an interval of keys, so their composition narrows one interval [low, high).
"""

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
from fastdecode_kernels.sampling.shortlist import bound_kth_logit
from fastdecode_kernels.sampling.threshold import compute_min_key, find_top_k_key, find_top_p_key, get_upper_key
from fastdecode_kernels.sort_keys import FLOAT32_MIN, INF, pack_key, unpack_value


@triton.jit
def _measure_interval(row: RowState, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The mass of the tokens with keys in [low, high), and their expected `logit - row_max`."""
    group_count, _excluded_max = list_groups(row, unpack_value(low))
    masses = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
    moments = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
    for start in tl.range(0, group_count, TILE_GROUPS, num_stages=get_stage_count(row.vector)):
        _groups, _tokens, values, keys = load_tile(row, start, group_count)
        weights = tl.where((keys >= low) & (keys < high), compute_weights(row, values), 0.0)
        masses += weights
        moments += weights * tl.maximum(values - row.row_max, FLOAT32_MIN)
    mass = tl.sum(masses)
    return mass, tl.sum(moments) / mass


@triton.jit
def _compute_standard_deviation(row: RowState) -> tl.tensor:
    """Of the finite logits. The first iteration finds their mean, so that the second has no cancellation."""
    group_count, _excluded_max = list_groups(row, tl.full([], FLOAT32_MIN, tl.float32))
    mean, variance = row.row_max, tl.zeros([], tl.float32)
    for _iteration in range(2):
        counts = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.int32)
        sums = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
        squares = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
        for start in tl.range(0, group_count, TILE_GROUPS, num_stages=get_stage_count(row.vector)):
            _groups, _tokens, values, _keys = load_tile(row, start, group_count)
            deviations = tl.where(values > -INF, values - mean, 0.0)
            counts += (values > -INF).to(tl.int32)
            sums += deviations
            squares += deviations * deviations
        count = tl.sum(counts)
        mean += tl.sum(sums) / count
        variance = tl.sum(squares) / count
    return tl.sqrt(variance)


@triton.jit
def _measure_radius(
    row: RowState, low: tl.tensor, center: tl.tensor, radius: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the tokens from `low` up whose `logit - row_max` is within `radius` of `center`: the mass, and the minimum
    and maximum logit. Last, a lower bound above `radius` on the distance of the other tokens."""
    margin = 1e-6 * (tl.abs(row.row_max) - center + radius)  # for rounding
    group_count, excluded_max = list_groups(row, tl.maximum(unpack_value(low), row.row_max + center - radius - margin))
    masses = tl.zeros([TILE_GROUPS, GROUP_SIZE], tl.float32)
    minima = tl.full([TILE_GROUPS, GROUP_SIZE], INF, tl.float32)
    maxima = tl.full([TILE_GROUPS, GROUP_SIZE], -INF, tl.float32)
    outer_distances = tl.full([TILE_GROUPS, GROUP_SIZE], INF, tl.float32)
    for start in range(0, group_count, TILE_GROUPS):
        _groups, _tokens, values, keys = load_tile(row, start, group_count)
        distances = tl.where(keys >= low, tl.abs(values - row.row_max - center), INF)
        is_inside = distances <= radius
        masses += tl.where(is_inside, compute_weights(row, values), 0.0)
        minima = tl.where(is_inside, tl.minimum(minima, values), minima)
        maxima = tl.where(is_inside, tl.maximum(maxima, values), maxima)
        outer_distances = tl.where(is_inside, outer_distances, tl.minimum(outer_distances, distances))
    excluded_distance = tl.where(excluded_max >= unpack_value(low), tl.abs(excluded_max - row.row_max - center), INF)
    return tl.sum(masses), tl.min(minima), tl.max(maxima), tl.minimum(tl.min(outer_distances), excluded_distance)


@triton.jit
def _find_typical_interval(
    row: RowState, low: tl.tensor, typical_p: tl.tensor, mass: tl.tensor, center: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bisects for the smallest radius around `center` that holds `typical_p` of `mass`. Returns low, high and mass.

    A token's surprisal differs from the entropy by its logit's distance from the expected logit, over the temperature.
    """
    target_mass = tl.maximum(typical_p * mass, 1e-30)
    tail_offset = tl.log(0.5 * (1 - typical_p) / row.vocab_size) / row.inverse_temperature  # lower tokens are dropped
    min_radius, max_radius = tl.zeros([], tl.float32), tl.maximum(-center, center - tail_offset)
    min_value, max_value = row.row_max, row.row_max
    is_searching = tl.full([], 1, tl.int1)
    while is_searching:  # each iteration moves a bound to a distance that occurs, and the last one measures the result
        is_searching = min_radius < max_radius
        radius = 0.5 * min_radius + 0.5 * max_radius
        radius = tl.where(radius < max_radius, radius, tl.minimum(min_radius, max_radius))
        mass, min_value, max_value, next_radius = _measure_radius(row, low, center, radius)
        if mass >= target_mass:
            max_radius = tl.maximum(tl.abs(min_value - row.row_max - center), tl.abs(max_value - row.row_max - center))
        else:
            min_radius = next_radius
    return tl.maximum(low, pack_key(min_value, 0)), pack_key(max_value, row.vocab_size), mass


@triton.jit
def _apply_cutoff(row: RowState, low: tl.tensor, high: tl.tensor, min_weight: tl.tensor) -> tl.tensor:
    """The new `low`. The highest logit of the interval is kept whatever its weight."""
    return tl.maximum(low, tl.minimum(compute_min_key(row, min_weight), pack_key(unpack_value(high), 0)))


@triton.jit
def find_kept_interval(
    row: RowState, set_maxima: tl.tensor, filters: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys [low, high) that all `filters` keep, and an estimate of their mass."""
    top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_n_sigma = filters
    low, high = pack_key(tl.full([], FLOAT32_MIN, tl.float32), 0), get_upper_key(row)
    if top_n_sigma > 0:
        min_value = row.row_max - top_n_sigma * _compute_standard_deviation(row)
        low = pack_key(tl.where(min_value > FLOAT32_MIN, min_value, FLOAT32_MIN), 0)  # an overflow gives NaN or -inf
    if top_k > 0:
        low = find_top_k_key(row, tl.maximum(unpack_value(low), bound_kth_logit(set_maxima, top_k)), top_k)
    eta = tl.where(eta_cutoff > 1, 1.0, eta_cutoff)
    mass, center = tl.full([], 1.0, tl.float32), tl.zeros([], tl.float32)
    # Each of these filters measures what the earlier ones keep. In a loop, that code is compiled once.
    for stage in tl.range(4, disable_licm=True):
        is_active = tl.where(stage == 0, top_p < 1, typical_p < 1)
        if tl.where(stage < 2, is_active, tl.where(stage == 2, epsilon_cutoff, eta_cutoff) > 0):
            mass, center = _measure_interval(row, low, high)
            if stage == 0:
                low = find_top_p_key(row, low, top_p, mass)
            elif stage == 1:
                low, high, mass = _find_typical_interval(row, low, tl.maximum(typical_p, 0.0), mass, center)
            else:  # mass * exp(-entropy) is the weight of the expected logit
                center_weight = tl.exp(center * row.inverse_temperature)
                eta_weight = tl.minimum(eta * mass, tl.sqrt(eta) * center_weight)
                low = _apply_cutoff(row, low, high, tl.where(stage == 2, epsilon_cutoff * mass, eta_weight))
        if (stage == 0) & (min_p > 0):
            low = _apply_cutoff(row, low, high, min_p)
    return low, high, mass
