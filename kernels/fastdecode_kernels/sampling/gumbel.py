"""Gumbel-max sampling in its exponential form: the sampled token is the argmax of weight / exponential noise.

A group's maximum logit and minimum noise bound all of its scores, so most groups are never read. The first pass finds
the minimum of a generator's noise. Seeded noise is generated per group, minimum first: the minimum of 128 exponentials
is an exponential / 128 at a uniform slot, and each of the others exceeds it by an independent exponential.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastdecode_kernels import constants
from fastdecode_kernels.sampling.groups import (
    BLOCK_GROUPS,
    GROUP_SIZE,
    TILE_GROUPS,
    RowState,
    append_groups,
    compute_weights,
    get_group_and_slot,
    load_group_maxima,
    load_logits,
    load_tile,
)
from fastdecode_kernels.sampling.threshold import measure_partition
from fastdecode_kernels.sort_keys import INF, MAX_INDEX, pack_key, unpack_value

GAMMA = tl.constexpr(constants.GAMMA)
FIRST_MULTIPLIER = tl.constexpr(constants.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(constants.SECOND_MULTIPLIER)
MIN_NOISE = tl.constexpr(constants.MIN_NOISE)


class RowNoise(NamedTuple):
    """`source` is the int64 key of the row's stream if SEEDED, and otherwise a pointer to its exponentials."""

    source: tl.tensor
    stride: tl.tensor


@triton.jit
def _shift_right(bits: tl.tensor, amount: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64, bitcast=True) >> amount).to(tl.int64, bitcast=True)


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ _shift_right(bits, 30)) * FIRST_MULTIPLIER
    bits = (bits ^ _shift_right(bits, 27)) * SECOND_MULTIPLIER
    return bits ^ _shift_right(bits, 31)


@triton.jit
def load_row_noise(
    noise: tl.tensor,
    noise_stride: tl.tensor,
    offsets: tl.tensor,
    offset_stride: tl.tensor,
    row_index: tl.tensor,
    SEEDED: tl.constexpr,
) -> RowNoise:
    """`noise` holds each row's seed, or else its exponentials with token stride `offset_stride`."""
    source = noise + row_index * noise_stride
    if SEEDED:
        source = _mix_bits(_mix_bits(tl.load(source) + GAMMA) + tl.load(offsets + row_index * offset_stride) * GAMMA)
    return RowNoise(source, offset_stride)


@triton.jit
def _convert_to_exponential(bits: tl.tensor) -> tl.tensor:
    """-log(1 - u) of the uniform in the top 53 bits. Small values decide the argmax, so they keep full precision."""
    mantissa = _shift_right(bits, 11)
    u = mantissa.to(tl.float32) * 2.0**-53
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 0.05, series, -tl.log((2**53 - mantissa).to(tl.float32) * 2.0**-53))


@triton.jit
def _compute_min_noise(stream_key: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each group's minimum noise, and the slot that has it."""
    bits = _mix_bits(stream_key + (-1 - groups).to(tl.int64) * GAMMA)
    return _convert_to_exponential(bits) * (1 / GROUP_SIZE), (bits & (GROUP_SIZE - 1)).to(tl.int32)


@triton.jit
def _compute_score_keys(
    row: RowState,
    noise: RowNoise,
    keep_mask: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    SEEDED: tl.constexpr,
) -> tl.tensor:
    """Keys that order the tokens in `keep_mask` by score and then by descending id; -1 for the others."""
    if SEEDED:
        min_noise, min_slot = _compute_min_noise(noise.source, groups)
        excess = _convert_to_exponential(_mix_bits(noise.source + tokens.to(tl.int64) * GAMMA))
        exponentials = min_noise + tl.where(slots == min_slot, 0.0, excess)
    else:
        exponentials = tl.load(noise.source + tokens.to(tl.int64) * noise.stride, mask=keep_mask, other=1.0)
    scores = compute_weights(row, values) / tl.where(exponentials > MIN_NOISE, exponentials, MIN_NOISE)
    return tl.where(keep_mask, pack_key(scores, tokens ^ MAX_INDEX), -1)


@triton.jit
def sample_shortlist(
    row: RowState, noise: RowNoise, keys: tl.tensor, keep_mask: tl.tensor, SEEDED: tl.constexpr
) -> tl.tensor:
    tokens = keys.to(tl.int32)
    groups, slots = get_group_and_slot(tokens)
    score_keys = _compute_score_keys(row, noise, keep_mask, unpack_value(keys), tokens, groups, slots, SEEDED)
    return tl.max(score_keys).to(tl.int32) ^ MAX_INDEX


@triton.jit
def _list_candidate_groups(
    row: RowState, noise: RowNoise, min_key: tl.tensor, score_bound: tl.tensor, SEEDED: tl.constexpr
) -> tl.tensor:
    """Lists the groups in which a token from `min_key` up might score at least `score_bound`."""
    count = tl.zeros([], tl.int32)
    for start in range(0, row.group_count, BLOCK_GROUPS):
        groups, maxima = load_group_maxima(row, start)
        if SEEDED:
            min_noise, _ = _compute_min_noise(noise.source, groups)
        else:
            min_noise = tl.load(row.group_maxima + 2 * row.group_count + groups, groups < row.group_count, 0.0)
        can_reach_bound = compute_weights(row, maxima) >= 0.999 * score_bound * min_noise  # margin for rounding
        count = append_groups(row, count, groups, (maxima >= unpack_value(min_key)) & can_reach_bound)
    return count


@triton.jit
def compute_gumbel_argmax(
    row: RowState, noise: RowNoise, min_key: tl.tensor, upper_key: tl.tensor, mass: tl.tensor, SEEDED: tl.constexpr
) -> tl.tensor:
    """The best-scoring token with a key from `min_key` up, and below `upper_key` unless that is None.

    `mass`, an estimate of those tokens' mass, affects only the speed.
    """
    # The best score is mass / an exponential, which exceeds this bound with probability 0.98.
    # If it does not, the best score found is the bound of a second iteration.
    score_bound = 0.25 * mass
    best_key = tl.full([], -1, tl.int64)
    is_below_bound = tl.full([], 1, tl.int1)
    while is_below_bound:
        count = _list_candidate_groups(row, noise, min_key, score_bound, SEEDED)
        for start in range(0, count, TILE_GROUPS):
            groups, tokens, values, keys = load_tile(row, start, count)
            slots = tl.arange(0, GROUP_SIZE)[None, :]
            keep_mask = keys >= min_key
            if upper_key is not None:
                keep_mask &= keys < upper_key
            score_keys = _compute_score_keys(row, noise, keep_mask, values, tokens, groups[:, None], slots, SEEDED)
            best_key = tl.maximum(best_key, tl.max(score_keys))
        best_score = unpack_value(tl.maximum(best_key, 0))
        is_below_bound = best_score < score_bound
        score_bound = best_score
    return best_key.to(tl.int32) ^ MAX_INDEX


@triton.jit
def sample_nucleus(
    row: RowState, noise: RowNoise, min_key: tl.tensor, mass: tl.tensor, target_mass: tl.tensor, SEEDED: tl.constexpr
) -> tl.tensor:
    """The best-scoring token from `min_key` up that has less than `target_mass` above it, by rejection.

    The nucleus's threshold is never computed. If the argmax over a superset is in the nucleus, it is the nucleus's
    argmax. Otherwise its key raises `min_key`, which halves the mass on average, and the same noise is used again.
    """
    token = tl.zeros([], tl.int32)
    is_rejected = tl.full([], 1, tl.int1)
    while is_rejected:
        token = compute_gumbel_argmax(row, noise, min_key, None, mass, SEEDED)
        is_rejected = target_mass < INF
        if is_rejected:
            min_key = pack_key(load_logits(row, token), token) + 1
            _count, mass, _min_above, _max_below = measure_partition(row, min_key)
            is_rejected = mass >= target_mass
    return token
