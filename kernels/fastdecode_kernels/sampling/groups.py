"""A row of logits as groups of 128 tokens, and access to the groups that the summaries do not rule out."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastdecode_kernels import constants
from fastdecode_kernels.row_access import get_row_pointer
from fastdecode_kernels.sampling.bitmask import apply_bitmask
from fastdecode_kernels.sort_keys import INF, MAX_INDEX, decode_ordinal, encode_ordinal, pack_key

RUN_SIZE = tl.constexpr(constants.RUN_SIZE)
GROUP_SIZE = tl.constexpr(constants.GROUP_SIZE)
RUNS_PER_GROUP = tl.constexpr(constants.GROUP_SIZE // constants.RUN_SIZE)
GROUPS_PER_SPAN = tl.constexpr(constants.GROUPS_PER_SPAN)
SPAN_SIZE = tl.constexpr(constants.SPAN_SIZE)

SUMMARY_COUNT = tl.constexpr(3)  # of a group: its maximum, its sum and its minimum noise
BLOCK_GROUPS = tl.constexpr(1024)  # summaries per load
TILE_GROUPS = tl.constexpr(32)  # groups of logits per load
BLOCK_RANK = tl.constexpr(32)  # tokens that each entry of a shortlist is compared with per iteration


class RowState(NamedTuple):
    """Per-row kernel state: the logits pointer, group statistics and scratch buffers."""

    logits: tl.tensor
    token_stride: tl.tensor
    vocab_size: tl.tensor
    vector: tl.tensor  # only its length, the logits per load instruction, is read: Triton 3.6 returns no constexpr
    is_masked: tl.tensor  # a constant, so a kernel without a token bitmask has no code for one
    bitmask: tl.tensor
    word_stride: tl.tensor
    group_count: tl.tensor
    group_maxima: tl.tensor  # [group_count], followed by the other summaries
    group_list: tl.tensor  # [group_count] scratch
    shortlist_keys: tl.tensor  # scratch
    shortlist_weights: tl.tensor  # scratch
    row_max: tl.tensor
    inverse_temperature: tl.tensor
    tie_offset: tl.tensor  # the index in a token's key is tie_offset + tie_sign * id
    tie_sign: tl.tensor


@triton.constexpr_function
def get_stage_count(vector: tl.tensor) -> int:
    """The pipeline depth of a loop over `load_tile`. Each vector in flight needs registers for its address."""
    return 3 if vector.shape[0] == 8 else 2 if vector.shape[0] == 4 else 1


@triton.constexpr_function
def get_collect_group_count(vector: tl.tensor) -> int:
    """The groups of logits per load of `collect_shortlist`. Scalar loads of 64 groups would spill."""
    return 64 if vector.shape[0] > 1 else 32


@triton.jit
def pack_token_key(row: RowState, values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return pack_key(values, row.tie_offset + row.tie_sign * tokens)


@triton.jit
def unpack_token(row: RowState, keys: tl.tensor) -> tl.tensor:
    return (keys.to(tl.int32) - row.tie_offset) * row.tie_sign


@triton.jit
def compute_weights(row: RowState, values: tl.tensor) -> tl.tensor:
    """Unnormalized probabilities: the row's maximum has weight 1."""
    return tl.exp((values - row.row_max) * row.inverse_temperature)


@triton.jit
def get_run_start(groups: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The first token of run number `runs` of `groups`."""
    return groups // GROUPS_PER_SPAN * SPAN_SIZE + (groups % GROUPS_PER_SPAN + runs * GROUPS_PER_SPAN) * RUN_SIZE


@triton.jit
def get_group_and_slot(tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    runs = tokens % SPAN_SIZE // RUN_SIZE
    groups = tokens // SPAN_SIZE * GROUPS_PER_SPAN + runs % GROUPS_PER_SPAN
    return groups, runs // GROUPS_PER_SPAN * RUN_SIZE + tokens % RUN_SIZE


@triton.jit
def load_runs(row: RowState, tokens: tl.tensor, run_starts: tl.tensor, RUN_LENGTH: tl.constexpr) -> tl.tensor:
    """`load_logits` for `tokens` that are runs from `run_starts`, so that a run costs one load of the bitmask."""
    pointers = row.logits + tokens.to(tl.int64) * row.token_stride
    values = tl.load(pointers, mask=tokens < row.vocab_size, other=-INF).to(tl.float32)
    if row.is_masked:
        values = apply_bitmask(values, run_starts, row.bitmask, row.word_stride, row.vocab_size, RUN_LENGTH)
    return values


@triton.jit
def load_logits(row: RowState, tokens: tl.tensor) -> tl.tensor:
    """Float32 logits, and -inf for masked tokens and past the vocabulary."""
    return load_runs(row, tokens, tokens, 1)


@triton.jit
def load_group_maxima(row: RowState, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """BLOCK_GROUPS groups from `start`, and their maxima, which are -inf past the last group."""
    groups = start + tl.arange(0, BLOCK_GROUPS)
    return groups, tl.load(row.group_maxima + groups, mask=groups < row.group_count, other=-INF)


@triton.jit
def _reduce_group_maxima(group_maxima: tl.tensor, group_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row's maximum, and the ordinals [BLOCK_GROUPS] of the maxima of disjoint sets of its tokens."""
    maxima = tl.full([BLOCK_GROUPS], -INF, tl.float32)
    for start in range(0, group_count, BLOCK_GROUPS):
        groups = start + tl.arange(0, BLOCK_GROUPS)
        maxima = tl.maximum(maxima, tl.load(group_maxima + groups, mask=groups < group_count, other=-INF))
    ordinals = encode_ordinal(maxima)
    return decode_ordinal(tl.max(ordinals)), ordinals


@triton.jit
def load_row_state(
    source: tl.tuple,
    row_index: tl.tensor,
    scratch: tl.tuple,
    capacity: tl.tensor,
    temperature: tl.tensor,
    PREFERS_LOW_IDS: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[RowState, tl.tensor]:
    """A row's state after the first pass, and the ordinals of `_reduce_group_maxima`.

    `source` has the first pass's arguments up to `group_count`, and `scratch` the buffers of `allocate_scratch`.
    """
    logits, row_stride, token_stride, vocab_size, bitmask, bitmask_stride, word_stride, summaries, group_count = source
    group_lists, shortlist_keys, shortlist_weights = scratch
    group_maxima = summaries + row_index * SUMMARY_COUNT * group_count
    row_max, set_maxima = _reduce_group_maxima(group_maxima, group_count)
    row = RowState(
        get_row_pointer(logits, row_index, row_stride, ALIGNED),
        token_stride,
        vocab_size,
        tl.zeros([128 // logits.dtype.element_ty.primitive_bitwidth if ALIGNED else 1], tl.int1),
        MASKED,
        bitmask + row_index * bitmask_stride,
        word_stride,
        group_count,
        group_maxima,
        group_lists + row_index * group_count,
        shortlist_keys + row_index * (capacity + BLOCK_RANK),
        shortlist_weights + row_index * (capacity + BLOCK_RANK),
        row_max,
        1 / temperature,
        vocab_size - 1 if PREFERS_LOW_IDS else 0,
        -1 if PREFERS_LOW_IDS else 1,
    )
    return row, set_maxima


@triton.jit
def compute_total_mass(row: RowState) -> tl.tensor:
    """The sum of all weights. The first pass writes the groups' sums only for a row without top-k."""
    masses = tl.zeros([BLOCK_GROUPS], tl.float32)
    for start in range(0, row.group_count, BLOCK_GROUPS):
        groups, maxima = load_group_maxima(row, start)
        sums = tl.load(row.group_maxima + row.group_count + groups, mask=groups < row.group_count, other=0.0)
        masses += sums * compute_weights(row, maxima)
    return tl.sum(masses)


@triton.jit
def find_argmax(row: RowState) -> tl.tensor:
    """The lowest token whose logit is the row's maximum. It reads only the first span that contains one."""
    first_groups = tl.full([BLOCK_GROUPS], MAX_INDEX, tl.int32)
    for start in range(0, row.group_count, BLOCK_GROUPS):
        groups, maxima = load_group_maxima(row, start)
        first_groups = tl.minimum(first_groups, tl.where(maxima == row.row_max, groups, MAX_INDEX))
    span_start = tl.min(first_groups) // GROUPS_PER_SPAN * SPAN_SIZE
    tokens = span_start + tl.arange(0, SPAN_SIZE)
    values = load_runs(row, tokens, span_start + tl.arange(0, SPAN_SIZE // RUN_SIZE) * RUN_SIZE, RUN_SIZE)
    return tl.min(tl.where(values == row.row_max, tokens, MAX_INDEX))


@triton.jit
def append_groups(row: RowState, count: tl.tensor, groups: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Appends the `groups` in `mask` to the group list, which has `count` entries, and returns its new length."""
    flags = mask.to(tl.int32)
    tl.debug_barrier()  # every thread has finished reading the old list
    tl.store(row.group_list + count + tl.cumsum(flags, 0) - 1, groups, mask=mask)
    tl.debug_barrier()  # every thread sees the new list
    return count + tl.sum(flags)


@triton.jit
def list_groups(row: RowState, min_value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lists the groups whose maximum is at least `min_value`. Returns their count and the maximum of the others."""
    count = tl.zeros([], tl.int32)
    excluded_maxima = tl.full([BLOCK_GROUPS], -INF, tl.float32)
    for start in range(0, row.group_count, BLOCK_GROUPS):
        groups, maxima = load_group_maxima(row, start)
        mask = (maxima >= min_value) & (groups < row.group_count)
        excluded_maxima = tl.maximum(excluded_maxima, tl.where(mask, -INF, maxima))
        count = append_groups(row, count, groups, mask)
    return count, tl.max(excluded_maxima)


@triton.jit
def load_tile(row: RowState, start: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """TILE_GROUPS listed groups, and their tokens, logits and keys [TILE_GROUPS, GROUP_SIZE]. Padding is -inf."""
    indices = start + tl.arange(0, TILE_GROUPS)
    groups = tl.load(row.group_list + indices, mask=indices < count, other=row.group_count)
    slots = tl.arange(0, GROUP_SIZE)
    slot_offsets = slots // RUN_SIZE * (GROUPS_PER_SPAN * RUN_SIZE) + slots % RUN_SIZE
    tokens = get_run_start(groups, 0)[:, None] + slot_offsets[None, :]
    values = load_runs(row, tokens, get_run_start(groups[:, None], tl.arange(0, RUNS_PER_GROUP)[None, :]), RUN_SIZE)
    return groups, tokens, values, pack_token_key(row, values, tokens)
