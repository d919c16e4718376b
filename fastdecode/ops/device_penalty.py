"""The penalties in PyTorch, with static shapes and no host synchronization."""

import math

import torch
from torch import Tensor

from fastdecode_kernels.constants import BLOCK_SIZE, MIN_NORM

_MAX_GATHERED_ELEMENTS = 2**26  # bounds the temporary copy of the hidden states


def compute_inverse_norms(states: Tensor) -> Tensor:
    """1 / |state| over the last dimension, in float32. A zero state has a cosine of 0 with any other."""
    return torch.linalg.vector_norm(states, dim=-1, dtype=torch.float32).clamp_(min=MIN_NORM).reciprocal_()


def standardize_candidates(
    candidates: Tensor, dtype: torch.dtype, mean: Tensor | None, inverse_std: Tensor | None
) -> Tensor:
    """The candidates as the hidden-state cache stores them."""
    if mean is not None and inverse_std is not None:
        candidates = (candidates.float() - mean) * inverse_std
    return candidates.to(dtype)


def _compute_dots(candidates: Tensor, context: Tensor) -> Tensor:
    """[B, K, T] float32."""
    dots = context.new_empty((*candidates.shape[:2], context.shape[1]), dtype=torch.float32)
    return torch.bmm(candidates.float(), context.float().mT, out=dots)  # out= disables autocast


def reduce_dots(dots: Tensor, inverse_norms: Tensor, mask: Tensor | None) -> Tensor:
    """[B, K]: the maximum of `dots` [B, K, T] * `inverse_norms` [B, T], or 0 if all are masked. Overwrites `dots`."""
    if dots.shape[2] == 0:
        return dots.new_zeros(dots.shape[:2])
    dots *= inverse_norms[:, None]
    if mask is not None:
        dots.masked_fill_(~mask[:, None], -math.inf)
    return dots.amax(2).nan_to_num_(nan=math.nan, posinf=math.nan, neginf=0.0)


def select_winners(probs: Tensor, penalties: Tensor, alpha: float | Tensor) -> Tensor:
    if isinstance(alpha, Tensor):
        alpha = alpha.float().nan_to_num(0.0)[:, None]
    scores = (1 - alpha) * probs.float() - alpha * penalties
    return scores.masked_fill_((probs < 0) | scores.isnan(), -math.inf).argmax(1)


def max_cosine_similarity(candidates: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
    maxima = reduce_dots(_compute_dots(candidates, context), compute_inverse_norms(context), mask)
    return maxima * compute_inverse_norms(candidates)


def contrastive_select(
    probs: Tensor, candidates: Tensor, context: Tensor, alpha: float | Tensor, mask: Tensor | None
) -> Tensor:
    return select_winners(probs, max_cosine_similarity(candidates, context, mask), alpha)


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
    candidates = standardize_candidates(candidates, hidden_states.dtype, mean, inverse_std)
    (row_count, _, hidden_size), capacity = candidates.shape, block_tables.shape[1] * BLOCK_SIZE
    if row_count == 0:
        return lengths.new_empty(0, dtype=torch.int64)
    positions, lengths = torch.arange(capacity, device=lengths.device), lengths.long()
    slots = block_tables[:, positions // BLOCK_SIZE].long() * BLOCK_SIZE + positions % BLOCK_SIZE  # [B, capacity]
    mask = positions < lengths[:, None]
    context_slots, chunk_size = slots * mask, max(_MAX_GATHERED_ELEMENTS // (row_count * hidden_size), 1)
    dots = torch.cat(
        [_compute_dots(candidates, hidden_states[chunk]) for chunk in context_slots.split(chunk_size, 1)], 2
    )
    candidate_norms = compute_inverse_norms(candidates)
    penalties = reduce_dots(dots, inverse_norms[context_slots], mask) * candidate_norms
    winners = select_winners(probs, penalties, alpha).masked_fill_(lengths < 0, 0)

    # Every row must write. A skipped row repeats another row's write; if all are skipped, slot 0 is written back.
    should_append = (lengths >= 0) & (lengths < capacity)
    rows = torch.where(should_append, torch.arange(row_count, device=lengths.device), should_append.int().argmax())
    has_append = should_append.any()
    target_slots = slots[rows, lengths[rows].clamp(0, capacity - 1)] * has_append
    hidden_states[target_slots] = torch.where(has_append, candidates[rows, winners[rows]], hidden_states[:1])
    inverse_norms[target_slots] = torch.where(has_append, candidate_norms[rows, winners[rows]], inverse_norms[:1])
    return winners


def apply_penalties(
    logits: Tensor,
    row_indices: Tensor,
    token_counts: Tensor | None,
    logit_bias: Tensor | None,
    repetition_penalty: Tensor,
    presence_penalty: Tensor,
    frequency_penalty: Tensor,
) -> Tensor:
    scores = logits = logits.float()
    table_indices = row_indices.clamp(min=0)
    if logit_bias is not None:
        scores = scores + logit_bias[table_indices]
    if token_counts is not None:
        counts = token_counts[table_indices]
        scores = penalize_scores(
            scores, counts, repetition_penalty[:, None], presence_penalty[:, None], frequency_penalty[:, None]
        )
    return torch.where(row_indices[:, None] >= 0, scores, logits).contiguous()


def penalize_scores(scores: Tensor, counts: Tensor, repetition: Tensor, presence: Tensor, frequency: Tensor) -> Tensor:
    """The repetition, frequency and presence penalties, elementwise. The arguments broadcast."""
    repetition = repetition.float()
    scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    return scores - (frequency.float() * (counts >> 1) + presence.float() * (counts > 1))
