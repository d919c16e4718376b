"""The penalties on a CPU, where shapes may depend on the data."""

import itertools

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops.device_penalty import (
    compute_inverse_norms,
    contrastive_select,
    max_cosine_similarity,
    penalize_scores,
    reduce_dots,
    select_winners,
    standardize_candidates,
)
from fastdecode_kernels.constants import BLOCK_SIZE

__all__ = ["apply_penalties", "contrastive_select", "max_cosine_similarity", "select_and_append"]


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
    """Multiplies the candidates with a view of each run of consecutive blocks, so no state is gathered."""
    candidates = standardize_candidates(candidates, hidden_states.dtype, mean, inverse_std)
    tables, row_lengths = block_tables.numpy(), lengths.numpy()
    capacity = tables.shape[1] * BLOCK_SIZE
    positions = np.arange(min(row_lengths.max(initial=-1) + 1, capacity))
    slots = tables[:, positions // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
    mask = positions < row_lengths[:, None]
    queries = candidates.float()
    dots = queries.new_empty((*queries.shape[:2], len(positions)))
    for row, length in enumerate(row_lengths.clip(max=capacity).tolist()):
        if length > 0:
            run_starts = (np.flatnonzero(np.diff(slots[row, :length]) != 1) + 1).tolist()
            for start, end in itertools.pairwise([0, *run_starts, length]):
                states = hidden_states.narrow(0, int(slots[row, start]), end - start)
                torch.mm(queries[row], states.float().T, out=dots[row, :, start:end])
    candidate_norms = compute_inverse_norms(candidates)
    context_norms = torch.from_numpy(inverse_norms.numpy()[slots * mask])
    winners = select_winners(probs, reduce_dots(dots, context_norms, torch.from_numpy(mask)) * candidate_norms, alpha)
    winners.numpy()[row_lengths < 0] = 0

    rows = np.flatnonzero((row_lengths >= 0) & (row_lengths < capacity))
    target_slots = torch.from_numpy(slots[rows, row_lengths[rows]])
    selected = torch.from_numpy(rows), torch.from_numpy(winners.numpy()[rows])
    hidden_states[target_slots], inverse_norms[target_slots] = candidates[selected], candidate_norms[selected]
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
    """Computes the penalties only at the tokens whose count is not zero."""
    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for row, table_index in enumerate(row_indices.tolist()):
        if table_index >= 0 and logit_bias is not None:
            scores[row] += logit_bias[table_index]
        if table_index >= 0 and token_counts is not None:
            counts = token_counts[table_index]
            tokens = torch.from_numpy(np.flatnonzero(counts.numpy() != 0))
            scores[row, tokens] = penalize_scores(
                scores[row, tokens],
                counts[tokens],
                repetition_penalty[row],
                presence_penalty[row],
                frequency_penalty[row],
            )
    return scores
