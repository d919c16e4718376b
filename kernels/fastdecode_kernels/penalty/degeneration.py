"""The second pass of the degeneration penalty: the reduction over splits, the selection, and the cache append."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from fastdecode_kernels.dependent_launch import get_launch_options
from fastdecode_kernels.penalty.similarity import (
    BLOCK_SIZE,
    BLOCK_T,
    BLOCK_VECTOR,
    Candidates,
    compute_partial_maxima,
    load_candidates,
)
from fastdecode_kernels.row_access import load_parameter, pack_parameter
from fastdecode_kernels.runtime import ceil_div, launch_kernel
from fastdecode_kernels.sort_keys import INF, MAX_INDEX, pack_key

BLOCK_CANDIDATES = tl.constexpr(16)
BLOCK_SPLITS = tl.constexpr(64)


@triton.jit
def _reduce_penalties(
    partials: tl.tensor, split_count: tl.tensor, candidate_count: tl.tensor, indices: tl.tensor
) -> tl.tensor:
    """The penalties of the candidates at `indices`, from the first `split_count` splits of one row's `partials`."""
    inverse_norms = tl.load(partials + indices, mask=indices < candidate_count, other=0.0)
    maxima = tl.full([BLOCK_SPLITS, BLOCK_CANDIDATES], -INF, tl.float32)
    for start in range(0, split_count, BLOCK_SPLITS):
        splits = (start + tl.arange(0, BLOCK_SPLITS))[:, None]
        mask = (splits < split_count) & (indices < candidate_count)[None, :]
        pointers = partials + (1 + splits).to(tl.int64) * candidate_count + indices[None, :]
        maxima = tl.maximum(maxima, tl.load(pointers, mask=mask, other=-INF))
    dots = tl.max(maxima, 0)
    return tl.where(dots == INF, float("nan"), tl.where(dots == -INF, 0.0, dots)) * inverse_norms


@triton.jit(do_not_specialize=["split_count", "candidate_count"])
def reduce_kernel(
    partials: tl.tensor, split_count: tl.tensor, candidate_count: tl.tensor, penalties: tl.tensor
) -> None:
    # One program owns BLOCK_CANDIDATES candidates of a row.
    # It reads their partial maxima and inverse norms.
    # It writes their penalties.
    block_count = tl.cdiv(candidate_count, BLOCK_CANDIDATES)
    row_index = (tl.program_id(0) // block_count).to(tl.int64)
    indices = tl.program_id(0) % block_count * BLOCK_CANDIDATES + tl.arange(0, BLOCK_CANDIDATES)
    partials += row_index * (1 + split_count) * candidate_count
    values = _reduce_penalties(partials, split_count, candidate_count, indices)
    tl.store(penalties + row_index * candidate_count + indices, values, mask=indices < candidate_count)


@triton.jit(
    do_not_specialize=[
        *("split_count", "candidate_count", "probs", "prob_row_stride", "prob_stride", "alphas", "alpha_stride"),
        *("inverse_norms", "norm_stride", "block_tables", "table_row_stride", "table_stride", "capacity"),
        *("lengths", "length_stride"),
    ]
)
def select_kernel(
    partials: tl.tensor,
    split_count: tl.tensor,
    candidate_count: tl.tensor,
    probs: tl.tensor,
    prob_row_stride: tl.tensor,
    prob_stride: tl.tensor,
    alphas: tl.tensor,
    alpha_stride: tl.tensor,
    alpha_scalar: tl.tensor,
    winners: tl.tensor,
    hidden_states: tl.tensor = None,
    hidden_strides: tl.tuple = None,
    inverse_norms: tl.tensor = None,
    norm_stride: tl.tensor = None,
    block_tables: tl.tensor = None,
    table_row_stride: tl.int64 = 0,
    table_stride: tl.tensor = None,
    capacity: tl.tensor = None,
    lengths: tl.tensor = None,
    length_stride: tl.tensor = None,
    candidate_states: tl.tensor = None,
    candidate_strides: tl.tuple = None,
    hidden_size: tl.tensor = None,
    mean: tl.tensor = None,
    inverse_std: tl.tensor = None,
    STANDARDIZE: tl.constexpr = False,
    PDL: tl.constexpr = False,
) -> None:
    # One program owns one row.
    # It reads the partial maxima and the probabilities, and with `hidden_states` the winner's state.
    # It writes the winner's index, and appends its state and inverse norm to the cache.
    row_index = tl.program_id(0).to(tl.int64)
    partials += row_index * (1 + split_count) * candidate_count
    probs += row_index * prob_row_stride
    if hidden_states is not None:
        length = tl.load(lengths + row_index * length_stride)
        split_count = tl.minimum(split_count, tl.cdiv(length, BLOCK_T))
        should_append = (length >= 0) & (length < capacity)
        block_pointer = block_tables + row_index * table_row_stride + length // BLOCK_SIZE * table_stride
        slot = tl.load(block_pointer, mask=should_append, other=0).to(tl.int64) * BLOCK_SIZE + length % BLOCK_SIZE
    if PDL:  # the inputs above are complete: `similarity_kernel` waits before it triggers this kernel
        gdc_wait()

    alpha = load_parameter(alphas, alpha_stride, alpha_scalar, row_index)
    alpha = tl.where(alpha == alpha, alpha, 0.0)
    best_keys = tl.full([BLOCK_CANDIDATES], -(2**63), tl.int64)
    for start in range(0, candidate_count, BLOCK_CANDIDATES):
        indices = start + tl.arange(0, BLOCK_CANDIDATES)
        prob = tl.load(probs + indices.to(tl.int64) * prob_stride, mask=indices < candidate_count, other=-1.0)
        scores = (1 - alpha) * prob - alpha * _reduce_penalties(partials, split_count, candidate_count, indices)
        scores = tl.where((prob >= 0) & (scores == scores), scores, -INF)
        best_keys = tl.maximum(best_keys, pack_key(scores, indices ^ MAX_INDEX))
    winner = tl.max(best_keys).to(tl.int32) ^ MAX_INDEX

    if hidden_states is not None:
        winner = tl.where(length < 0, 0, winner)
        if should_append:
            inverse_norm = tl.load(partials + winner)
            candidate_states += row_index * candidate_strides[0]
            candidates = Candidates(
                candidate_states, candidate_strides, candidate_count, hidden_size, mean, inverse_std
            )
            for start in range(0, hidden_size, BLOCK_VECTOR):
                dims = start + tl.arange(0, BLOCK_VECTOR)
                state = load_candidates(candidates, winner, dims, hidden_states.dtype.element_ty, STANDARDIZE)
                offsets = slot * hidden_strides[0] + dims.to(tl.int64) * hidden_strides[1]
                tl.store(hidden_states + offsets, state, mask=dims < hidden_size)
            tl.store(inverse_norms + slot * norm_stride, inverse_norm)
    tl.store(winners + row_index, winner)


def _compute_dense_maxima(candidates: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
    return compute_partial_maxima(
        candidates if candidates.dtype == context.dtype else candidates.float(), context, mask
    )


def _select_winners(
    partials: Tensor, probs: Tensor, alpha: float | Tensor, *cache_arguments: Any, **options: Any
) -> Tensor:
    row_count, split_count, candidate_count = len(partials), partials.shape[1] - 1, partials.shape[2]
    probs, winners = probs.float(), partials.new_empty(row_count, dtype=torch.int64)
    launch_kernel(
        select_kernel,
        row_count,
        *(partials, split_count, candidate_count, probs, *probs.stride(), *pack_parameter(alpha, partials), winners),
        *cache_arguments,
        **get_launch_options(partials.device),
        **options,
    )
    return winners


def max_cosine_similarity(candidates: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
    """[B, K] float32, from candidates [B, K, H], context [B, T, H] and mask [B, T]; 0 if every state is masked."""
    partials = _compute_dense_maxima(candidates, context, mask)
    row_count, candidate_count, _ = candidates.shape
    penalties = partials.new_empty((row_count, candidate_count))
    program_count = row_count * ceil_div(candidate_count, BLOCK_CANDIDATES.value)
    launch_kernel(reduce_kernel, program_count, partials, partials.shape[1] - 1, candidate_count, penalties)
    return penalties


def contrastive_select(
    probs: Tensor, candidates: Tensor, context: Tensor, alpha: float | Tensor, mask: Tensor | None
) -> Tensor:
    """[B] int64: the first maximum of (1 - alpha) * probs - alpha * penalty, excluding NaN and negative probs."""
    return _select_winners(_compute_dense_maxima(candidates, context, mask), probs, alpha)


def select_and_append(
    probs: Tensor,
    candidates: Tensor,
    hidden_states: Tensor,
    inverse_norms: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    alpha: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor | None,
) -> Tensor:
    """`contrastive_select` against a paged cache of hidden states, to which each row's winner is appended."""
    statistics = () if mean is None or inverse_std is None else (mean.contiguous(), inverse_std.contiguous())
    partials = compute_partial_maxima(candidates, hidden_states, block_tables, lengths, inverse_norms, statistics)
    return _select_winners(
        *(partials, probs, alpha, hidden_states, hidden_states.stride(), inverse_norms, inverse_norms.stride(0)),
        *(block_tables, *block_tables.stride(), block_tables.shape[1] * BLOCK_SIZE.value, lengths, lengths.stride(0)),
        *(candidates, candidates.stride(), candidates.shape[2], *(statistics or (partials, partials))),
        STANDARDIZE=bool(statistics),
    )
