"""The shortlist: the few tokens above a bound, compacted into scratch memory and ranked by comparing all pairs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.sampling.groups import (
    BLOCK_GROUPS,
    BLOCK_RANK,
    RUN_SIZE,
    RUNS_PER_GROUP,
    RowState,
    compute_weights,
    get_collect_group_count,
    get_run_start,
    list_groups,
    load_logits,
    load_runs,
    pack_token_key,
)
from fastdecode_kernels.sort_keys import FLOAT32_MIN, INF, MIN_KEY, decode_ordinal, encode_ordinal, unpack_value

SHORTLIST_SIZE = tl.constexpr(256)
BOUND_SETS = tl.constexpr(128)


def allocate_scratch(summaries: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's group list, and the keys and weights of a shortlist of `capacity` tokens plus padding."""
    row_count, _, group_count = summaries.shape
    shape = row_count, capacity + BLOCK_RANK.value
    group_lists = summaries.new_empty((row_count, group_count), dtype=torch.int32)
    return group_lists, summaries.new_empty(shape, dtype=torch.int64), summaries.new_empty(shape)


@triton.jit
def bound_kth_logit(set_maxima: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A finite lower bound on the k-th logit, if that is finite: the k-th of the maxima of BOUND_SETS disjoint sets."""
    ordinals = tl.max(tl.reshape(set_maxima, [BLOCK_GROUPS // BOUND_SETS, BOUND_SETS]), 0)
    counts = tl.sum((ordinals[:, None] >= ordinals[None, :]).to(tl.int32), 0)
    bound = tl.max(tl.where(counts >= k, ordinals, encode_ordinal(tl.full([], -INF, tl.float32))))
    return tl.maximum(decode_ordinal(bound), FLOAT32_MIN)


@triton.jit
def collect_shortlist(row: RowState, low: tl.tensor, high: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Writes the tokens with keys in [low, high) to the shortlist. If `high` is None, `low` is a finite minimum logit.

    Returns their count, or some value above `capacity` if they do not fit.
    """
    COLLECT_GROUPS: tl.constexpr = get_collect_group_count(row.vector)
    # The barriers in `list_groups` also end all reads of the previous shortlist.
    group_count, _excluded_max = list_groups(row, low if high is None else unpack_value(low))
    size = tl.zeros([], tl.int32)
    start = tl.zeros([], tl.int32)
    while (start < group_count) & (size <= capacity):
        runs = tl.arange(0, COLLECT_GROUPS * RUNS_PER_GROUP)
        list_indices = start + runs // RUNS_PER_GROUP
        groups = tl.load(row.group_list + list_indices, mask=list_indices < group_count, other=row.group_count)
        run_starts = get_run_start(groups, runs % RUNS_PER_GROUP)
        lanes = tl.arange(0, RUN_SIZE)[None, :]
        values = load_runs(row, run_starts[:, None] + lanes, run_starts, RUN_SIZE)
        if high is None:
            mask = values >= low
        else:
            keys = pack_token_key(row, values, run_starts[:, None] + lanes)
            mask = (keys >= low) & (keys < high)
        # Few tokens match, so a run is reduced to a count and a bitmask, and only the set bits are visited.
        packed = tl.sum(tl.where(mask, 0x10000 + (tl.full([1, RUN_SIZE], 1, tl.int32) << lanes), 0), 1)
        counts, bitmasks = packed >> 16, packed & 0xFFFF
        offsets = size + tl.cumsum(counts, 0) - counts
        for _iteration in range(tl.max(counts)):
            lowest_bits = bitmasks & -bitmasks
            tokens = run_starts + (lowest_bits.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            is_stored = (bitmasks != 0) & (offsets < capacity)
            matches = load_logits(row, tl.where(is_stored, tokens, row.vocab_size))
            tl.store(row.shortlist_keys + offsets, pack_token_key(row, matches, tokens), mask=is_stored)
            tl.store(row.shortlist_weights + offsets, compute_weights(row, matches), mask=is_stored)
            bitmasks ^= lowest_bits
            offsets += 1
        size += tl.sum(counts)
        start += COLLECT_GROUPS
    if size <= capacity:  # the padding lets `rank_shortlist` load without a mask
        tl.store(row.shortlist_keys + size + tl.arange(0, BLOCK_RANK), MIN_KEY)
        tl.store(row.shortlist_weights + size + tl.arange(0, BLOCK_RANK), 0.0)
    tl.debug_barrier()
    return size


@triton.jit
def rank_shortlist(
    row: RowState, start: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """WIDTH entries from `start`: their validity mask, their keys, and the count and mass above each."""
    indices = start + tl.arange(0, WIDTH)
    keys = tl.load(row.shortlist_keys + indices, mask=indices < size, other=MIN_KEY)
    counts = tl.zeros([BLOCK_RANK, WIDTH], tl.int32)
    masses = tl.zeros([BLOCK_RANK, WIDTH], tl.float32)
    for block_start in range(0, size, BLOCK_RANK):
        is_above = tl.load(row.shortlist_keys + block_start + tl.arange(0, BLOCK_RANK))[:, None] > keys[None, :]
        weights = tl.load(row.shortlist_weights + block_start + tl.arange(0, BLOCK_RANK))
        counts = tl.where(is_above, counts + 1, counts)
        masses = tl.where(is_above, masses + weights[:, None], masses)
    return indices < size, keys, tl.sum(counts, 0), tl.sum(masses, 0)
