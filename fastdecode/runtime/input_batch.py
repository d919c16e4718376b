"""The host state of the rows of one step, and its conversion to tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdecode.cache.manager import BlockTables
from fastdecode.cache.spec import BLOCK_SIZE
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.sampling.metadata import SamplingMetadata, build_sampling_metadata

_MIN_TABLE_WIDTH = 64  # blocks


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def get_padded_count(count: int) -> int:
    """The graph size that serves `count` rows or tokens: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ..."""
    power = round_up_to_power_of_two(count)
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def get_padded_prefill_length(length: int) -> int:
    """16, 32, 64 or a multiple of 64. The steps stay small, because a longer pass is bound by its arithmetic."""
    return max(16, round_up_to_power_of_two(length)) if length <= 64 else -(-length // 64) * 64


def get_padded_table_width(block_count: int) -> int:
    width = _MIN_TABLE_WIDTH
    while width < block_count:
        width *= 4
    return width


class InputBatch:
    """`rows` has the decode rows first. With `is_padded`, every size is rounded up.

    A padded batch has only decode rows, or one prefill row of token ids. A padding row has one token, no context and
    the sampler's scratch row.
    """

    def __init__(
        self, rows: Sequence[ScheduledRow], scratch_row: int, max_candidate_count: int, is_padded: bool = False
    ) -> None:
        self.rows, self.max_candidate_count, self.is_padded = list(rows), max_candidate_count, is_padded
        if is_padded and (padding_count := get_padded_count(len(rows)) - len(rows)):
            # The first row's parameters make the padded batch need no feature that the real rows don't.
            first = rows[0].sequence
            padding = SequenceState(scratch_row, [[] for _ in first.block_tables], 0, first.params)
            self.rows += [ScheduledRow(padding, 1)] * padding_count

    def build_sampling_metadata(self) -> SamplingMetadata:
        sequences = [row.sequence for row in self.rows]
        output_indices = [row.final_length - row.sequence.prompt_length for row in self.rows]
        params, row_indices = [sequence.params for sequence in sequences], [s.row_index for s in sequences]
        return build_sampling_metadata(params, row_indices, output_indices)

    def build_forward_batch(self) -> ForwardBatch:
        """All tensors are on the CPU, apart from prefill inputs that are already on the device."""
        rows = self.rows
        decode_count = sum(row.prefill_inputs is None for row in rows)
        sizes = np.array([row.token_count for row in rows])
        lengths = np.array([row.sequence.length for row in rows])
        starts = np.concatenate([[0], sizes.cumsum()])
        token_count, decode_token_count = int(starts[-1]), int(starts[decode_count])
        get_padded_length = get_padded_count if decode_count else get_padded_prefill_length
        padding_count = get_padded_length(token_count) - token_count if self.is_padded else 0

        token_rows = np.repeat(np.arange(len(rows)), sizes)  # [T]
        nodes = np.arange(token_count) - starts[token_rows]
        indices = lengths[token_rows] + nodes  # in the block table
        positions, subtree_ends = indices.copy(), sizes[token_rows]
        positions[:decode_token_count] -= nodes[:decode_token_count]
        if any(position_offsets := [row.sequence.position_offset for row in rows]):
            positions += np.array(position_offsets)[token_rows]
        subtree_ends[:decode_token_count] = nodes[:decode_token_count] + 1
        candidate_indices = np.array([row.sequence.row_index for row in rows])[token_rows] * self.max_candidate_count
        logit_indices = np.concatenate([starts[:decode_count], starts[decode_count + 1 :] - 1])
        candidate_counts, draft_token_ids = sizes[:decode_count].copy(), None
        max_tree_size = int(candidate_counts.max(initial=0))
        if drafts := [(index, row.draft) for index, row in enumerate(rows) if row.draft is not None]:
            draft_token_ids = np.full(decode_token_count, -1)
            for index, draft in drafts:
                tokens, candidate_counts[index] = slice(starts[index], starts[index + 1]), 1
                positions[tokens] += draft.depths
                draft_token_ids[tokens], subtree_ends[tokens] = [-1, *draft.token_ids[1:]], draft.subtree_ends
                nodes[tokens] = 0
            logit_indices = np.concatenate([logit_indices, np.flatnonzero(draft_token_ids >= 0)])
            if self.is_padded:  # so that few graphs serve all trees
                max_tree_size = get_padded_count(max_tree_size)
                logit_indices = np.resize(logit_indices, get_padded_count(len(logit_indices)))
        candidate_indices = (candidate_indices + nodes)[:decode_token_count]
        tables = self._stack_block_tables([row.sequence.block_tables for row in rows])
        slots = tables[:, token_rows, indices // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + indices % BLOCK_SIZE

        caches_states = np.array([row.sequence.params.penalty_alpha is not None for row in rows])
        tree_indices = state_lengths = state_slots = None
        if caches_states[:decode_count].any():
            offsets = np.arange(candidate_counts.max())
            tree_indices = starts[:decode_count, None] + offsets * (offsets < candidate_counts[:, None])
            state_lengths = np.where(caches_states, lengths, -1)[:decode_count]
        if caches_states[decode_count:].any():
            state_slots = (slots[0] * caches_states[token_rows])[decode_token_count:]

        def to_tensor(array: np.ndarray, dtype: type = np.int64, padding: int = 0, fill: int = 0) -> Tensor:
            if padding:
                array = np.concatenate([array, np.full((*array.shape[:-1], padding), fill)], -1)
            return torch.from_numpy(np.ascontiguousarray(array, dtype))

        return ForwardBatch(
            candidate_indices=to_tensor(candidate_indices, padding=padding_count) if decode_count else None,
            draft_token_ids=None if draft_token_ids is None else to_tensor(draft_token_ids, padding=padding_count),
            prefill_inputs=_concatenate_inputs(rows[decode_count:], padding_count),
            positions=to_tensor(positions, padding=padding_count),
            subtree_ends=to_tensor(subtree_ends, np.int32, padding_count),
            query_starts=to_tensor(starts, np.int32),
            context_lengths=to_tensor(lengths, np.int32),
            block_tables=torch.from_numpy(tables),
            slots=to_tensor(slots, padding=padding_count, fill=1),  # slot 0 belongs to the padding rows
            logit_indices=None if token_count == len(rows) else to_tensor(logit_indices),
            tree_indices=None if tree_indices is None else to_tensor(tree_indices),
            hidden_state_lengths=None if state_lengths is None else to_tensor(state_lengths, np.int32),
            hidden_state_slots=None if state_slots is None else to_tensor(state_slots, padding=padding_count),
            decode_row_count=decode_count,
            max_tree_size=max_tree_size,
            max_chunk_length=int((sizes[decode_count:] + padding_count).max(initial=0)),
        )

    def _stack_block_tables(self, row_tables: list[BlockTables]) -> np.ndarray:
        width = max(len(tables[0]) for tables in row_tables)
        width = get_padded_table_width(width) if self.is_padded else width
        stacked = np.zeros((len(row_tables[0]), len(row_tables), width), np.int32)
        for row, tables in enumerate(row_tables):
            for group, table in enumerate(tables):
                stacked[group, row, : len(table)] = table
        return stacked


def _concatenate_inputs(rows: Sequence[ScheduledRow], padding_count: int) -> Tensor | None:
    chunks = [torch.as_tensor(row.prefill_inputs) for row in rows]
    if chunks and padding_count:
        chunks.append(chunks[0].new_zeros(padding_count))
    return torch.cat(chunks) if chunks else None
