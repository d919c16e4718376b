"""The first pass of the degeneration penalty: each candidate's maximum cosine over each split of the context."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fastdecode_kernels import constants
from fastdecode_kernels.dependent_launch import get_launch_options
from fastdecode_kernels.row_access import get_row_pointer, is_row_aligned
from fastdecode_kernels.runtime import (
    accumulate_dot,
    ceil_div,
    launch_kernel,
    round_to_dtype,
)
from fastdecode_kernels.sort_keys import INF

MIN_NORM = tl.constexpr(constants.MIN_NORM)
BLOCK_SIZE = tl.constexpr(constants.BLOCK_SIZE)
BLOCK_T = tl.constexpr(32)  # context states per tile
BLOCK_VECTOR = tl.constexpr(2048)  # elements of one hidden state per load
MAX_SPLITS = 512  # per row
MAX_PROGRAMS = 4096  # above this many tiles in a batch, a program loops over several
DECODE_CONFIG = {"BLOCK_K": 16, "BLOCK_H": 256, "num_stages": 3, "num_warps": 4}  # paged, 16-bit, up to 16 candidates


class Candidates(NamedTuple):
    """One row's candidate states. `mean` and `inverse_std` are read only with STANDARDIZE."""

    states: tl.tensor
    strides: tl.tuple
    count: tl.tensor
    hidden_size: tl.tensor
    mean: tl.tensor
    inverse_std: tl.tensor


@triton.jit
def load_candidates(
    candidates: Candidates, indices: tl.tensor, dims: tl.tensor, dtype: tl.constexpr, STANDARDIZE: tl.constexpr
) -> tl.tensor:
    """The states at `indices` and `dims`, which broadcast, standardized and rounded to `dtype`. Out of range is 0."""
    if len(dims.shape) == 1:  # the interpreter cannot combine a scalar mask with a tensor mask
        indices += tl.zeros_like(dims)
    dim_mask = dims < candidates.hidden_size
    offsets = indices.to(tl.int64) * candidates.strides[1] + dims.to(tl.int64) * candidates.strides[2]
    states = tl.load(candidates.states + offsets, mask=dim_mask & (indices < candidates.count), other=0.0)
    if STANDARDIZE:
        mean = tl.load(candidates.mean + dims, mask=dim_mask, other=0.0)
        states = (states.to(tl.float32) - mean) * tl.load(candidates.inverse_std + dims, mask=dim_mask, other=0.0)
    if states.dtype != dtype:
        states = round_to_dtype(states.to(tl.float32), dtype)
    return states


@triton.jit
def _invert_norm(square_sum: tl.tensor) -> tl.tensor:
    return 1 / tl.maximum(tl.sqrt_rn(square_sum), MIN_NORM, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(
    do_not_specialize=[
        *("context", "context_row_stride", "capacity", "table", "table_row_stride", "table_stride"),
        *("lengths", "length_stride", "inverse_norms", "norm_stride", "candidate_count", "split_count"),
    ]
)
def similarity_kernel(
    context: tl.tensor,
    context_row_stride: tl.int64,
    context_strides: tl.tuple,
    capacity: tl.tensor,
    table: tl.tensor,
    table_row_stride: tl.int64,
    table_stride: tl.tensor,
    lengths: tl.tensor,
    length_stride: tl.tensor,
    inverse_norms: tl.tensor,
    norm_stride: tl.tensor,
    candidate_states: tl.tensor,
    candidate_strides: tl.tuple,
    candidate_count: tl.tensor,
    hidden_size: tl.tensor,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    partials: tl.tensor,
    split_count: tl.tensor,
    PAGED: tl.constexpr,
    STANDARDIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns BLOCK_K candidates and every split_count-th tile of a row's context, or one candidate's norm.
    # It reads each unmasked state once. `table` is the block table if PAGED, and otherwise the mask.
    # It writes each candidate's maximum dot product with a unit state: -inf if all are masked, +inf for NaN.
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    candidate_blocks = tl.cdiv(candidate_count, BLOCK_K)
    programs_per_row = candidate_count + split_count * candidate_blocks
    row_index = (tl.program_id(0) // programs_per_row).to(tl.int64)
    task_index = tl.program_id(0) % programs_per_row
    candidate_states += row_index * candidate_strides[0]
    candidates = Candidates(candidate_states, candidate_strides, candidate_count, hidden_size, mean, inverse_std)
    dtype: tl.constexpr = context.dtype.element_ty if PAGED else candidate_states.dtype.element_ty
    partials += row_index * (1 + split_count) * candidate_count

    if task_index < candidate_count:
        squares = tl.zeros([BLOCK_VECTOR], tl.float32)
        for start in range(0, hidden_size, BLOCK_VECTOR):
            vector_dims = start + tl.arange(0, BLOCK_VECTOR)
            vector = load_candidates(candidates, task_index, vector_dims, dtype, STANDARDIZE).to(tl.float32)
            squares += vector * vector
        tl.store(partials + task_index, _invert_norm(tl.sum(squares)))
    else:
        split_index = (task_index - candidate_count) // candidate_blocks
        indices = (task_index - candidate_count) % candidate_blocks * BLOCK_K + tl.arange(0, BLOCK_K)
        length = tl.minimum(tl.load(lengths + row_index * length_stride), capacity) if PAGED else capacity
        context = get_row_pointer(context, row_index, context_row_stride, ALIGNED)
        table += row_index * table_row_stride
        maxima = tl.full([BLOCK_K], -INF, tl.float32)
        for tile_start in range(split_index * BLOCK_T, length, split_count * BLOCK_T):
            positions = (tile_start + tl.arange(0, BLOCK_T)).to(tl.int64)
            mask = positions < length
            if PAGED:
                blocks = tl.load(table + positions // BLOCK_SIZE * table_stride, mask=mask, other=0)
                slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
                scales = tl.load(inverse_norms + slots * norm_stride, mask=mask, other=0.0)
            else:
                mask_length = tl.where(table_stride < 0, 0, length)  # a negative stride means that there is no mask
                mask &= tl.load(table + positions * table_stride, mask=positions < mask_length, other=1) != 0
                slots = positions
            state_pointers = context + slots[:, None] * context_strides[0]
            dots = tl.zeros([BLOCK_T, BLOCK_K], tl.float32)
            square_sums = tl.zeros([BLOCK_T], tl.float32)
            for start in range(0, hidden_size, BLOCK_H):
                dims = start + tl.arange(0, BLOCK_H)
                pointers = state_pointers + dims.to(tl.int64)[None, :] * context_strides[1]
                states = tl.load(pointers, mask=mask[:, None] & (dims < hidden_size)[None, :], other=0.0)
                queries = load_candidates(candidates, indices[None, :], dims[:, None], dtype, STANDARDIZE)
                dots = accumulate_dot(states.to(dtype), queries, dots)
                if not PAGED:
                    square_sums += tl.sum(states.to(tl.float32) * states.to(tl.float32), 1)
            if not PAGED:
                scales = _invert_norm(square_sums)
            dots *= scales[:, None]
            dots = tl.where(mask[:, None], tl.where(dots == dots, dots, INF), -INF)  # a GPU's max ignores NaN
            maxima = tl.maximum(maxima, tl.max(dots, 0))
        if split_index * BLOCK_T < length:
            tl.store(partials + (1 + split_index) * candidate_count + indices, maxima, mask=indices < candidate_count)


def compute_partial_maxima(
    candidates: Tensor,
    context: Tensor,
    table: Tensor | None,
    lengths: Tensor | None = None,
    inverse_norms: Tensor | None = None,
    statistics: tuple[Tensor, ...] = (),
) -> Tensor:
    """[B, 1 + splits, K] float32: the candidates' inverse norms, then their maxima over each split of the context.

    With `lengths`, `context` is [slots, H] and `table` holds block tables. Without, `context` is [B, T, H] and `table`
    is a mask or None. A split that starts past the row's length is not written.
    """
    row_count, candidate_count, hidden_size = candidates.shape
    is_paged = lengths is not None
    if table is not None and is_paged:
        context, capacity = context.expand(row_count, -1, -1), table.shape[1] * constants.BLOCK_SIZE
    else:
        capacity = context.shape[1]
    is_aligned = is_row_aligned(context)
    if not is_aligned or (context if is_paged else candidates).dtype == torch.float32:
        config = {"BLOCK_K": 16, "BLOCK_H": 32}  # these tiles are staged in registers
    elif candidate_count > 16:
        config = {"BLOCK_K": 64, "BLOCK_H": 64}
    else:
        config = DECODE_CONFIG if is_paged and not statistics else {"BLOCK_K": 16, "BLOCK_H": 64}
    candidate_blocks = ceil_div(candidate_count, config["BLOCK_K"])
    split_limit = ceil_div(MAX_PROGRAMS, max(row_count, 1) * candidate_blocks)
    split_count = min(ceil_div(capacity, BLOCK_T.value), MAX_SPLITS, split_limit)
    partials = context.new_empty((row_count, 1 + split_count, candidate_count), dtype=torch.float32)
    launch_kernel(
        similarity_kernel,
        row_count * (candidate_count + split_count * candidate_blocks),
        *(context, context.stride(0), context.stride()[1:], capacity),
        *((context.new_empty(1, dtype=torch.bool), 0, -1) if table is None else (table, *table.stride())),
        *((partials, 0) if lengths is None else (lengths, lengths.stride(0))),
        *((partials, 0) if inverse_norms is None else (inverse_norms, inverse_norms.stride(0))),
        *(candidates, candidates.stride(), candidate_count, hidden_size, *(statistics or (partials, partials))),
        *(partials, split_count),
        PAGED=is_paged,
        STANDARDIZE=bool(statistics),
        ALIGNED=is_aligned,
        **get_launch_options(context.device),
        **config,
    )
    return partials
