"""The model runner of a model with recurrent layers. A sequence's state is in the slot of its `row_index`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.manager import STATE_GROUP, BlockCopy
from fastdecode.cache.recurrent_states import RecurrentStateCache
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.recurrent_pass import RecurrentPass
from fastdecode.runtime.attention import HostPagedAttention, PagedAttention
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.sampling.metadata import SamplingMetadata


class _DraftUpdates(NamedTuple):
    """What the nodes of a row's last draft tree would add to its state."""

    updates: list[Tensor]  # of the whole pass
    root_index: int  # among their tokens
    context_length: int


class RecurrentModelRunner(ModelRunner):
    """The captured step only reads the states, and returns each node's update. Accepted ones are applied after it.

    `state_slot_count` defaults to one slot for each of the sampler's rows.
    """

    def __init__(
        self, model: CausalLM, block_counts: Sequence[int], state_slot_count: int | None = None, **options: Any
    ) -> None:
        super().__init__(model, block_counts, **options)
        self._slot_count = state_slot_count or self.sampler.row_count
        self._state_cache = RecurrentStateCache(model.cache_spec, self._slot_count)
        self._drafts: dict[int, _DraftUpdates] = {}  # by row index
        self._pending_roots: dict[int, SequenceState] = {}  # by row index: the state lacks the root of its draft
        self._step: tuple[Sequence[ScheduledRow], SamplingMetadata]
        self._pass: RecurrentPass | None = None
        self._winners: Tensor | None = None

    def get_state_cache(self) -> RecurrentStateCache:
        """With every accepted token applied."""
        self._append_roots(list(self._pending_roots.values()))
        return self._state_cache

    def _append_roots(self, sequences: Sequence[SequenceState]) -> None:
        """A root is applied late, because its sequence is rewound to compute it again if a draft gave NaN."""
        pending = [s for s in sequences if self._pending_roots.pop(s.row_index, None) is s]
        pending = [s for s in pending if s.length > self._drafts[s.row_index].context_length]
        self._append_draft_nodes(pending, [self._drafts[s.row_index].context_length for s in pending])

    def get_cache_tensors(self) -> list[Tensor]:
        states = self.get_state_cache().tensors
        self._drafts.clear()
        return [*super().get_cache_tensors(), *states]

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        for group, source, target in copies:
            if group == STATE_GROUP:  # in order, since a snapshot may be saved and restored before one step
                self.get_state_cache().copy_slots([source], [target])
        copies[:] = [copy for copy in copies if copy.group != STATE_GROUP]
        super().copy_blocks(copies)

    def accept_draft_nodes(self, sequences: Sequence[SequenceState], table_indices: Sequence[int]) -> None:
        self._append_roots(sequences)
        self._append_draft_nodes(sequences, table_indices)
        super().accept_draft_nodes(sequences, table_indices)

    def _append_draft_nodes(self, sequences: Sequence[SequenceState], table_indices: Sequence[int]) -> None:
        passes: dict[int, list[tuple[int, int]]] = {}  # in `generate`, rows may be in the trees of different passes
        for sequence, table_index in zip(sequences, table_indices, strict=True):
            draft = self._drafts[sequence.row_index]
            token_index = draft.root_index + table_index - draft.context_length
            passes.setdefault(id(draft.updates), []).append((sequence.row_index, token_index))
        for pairs in passes.values():
            slots, token_indices = zip(*pairs, strict=True)
            indices = torch.tensor(token_indices, device="cpu").to(self.device, non_blocking=True)
            self._state_cache.append_tokens(self._drafts[slots[0]].updates, indices, slots)

    def _launch_function(
        self, function: Callable[..., list[Tensor]], rows: Sequence[ScheduledRow], *args: Any
    ) -> tuple[int, list[Tensor]]:
        self._append_roots([row.sequence for row in rows])
        for row in rows:
            self._drafts.pop(row.sequence.row_index, None)
        lengths = [row.sequence.length for row in rows]
        compute_step = functools.wraps(function)(functools.partial(self._compute_with_updates, function, rows))
        row_count, outputs = super()._launch_function(compute_step, rows, *args)
        try:
            return row_count, self._apply_updates(rows, lengths, outputs)
        except Exception:
            # The states may be partly updated, so a caller that runs the rows again must get an error.
            for row, length in zip(rows, lengths, strict=True):
                row.sequence.length = length
                for tensor in self._state_cache.tensors:
                    tensor[:, row.sequence.row_index].fill_(torch.nan)
            raise

    def _apply_updates(self, rows: Sequence[ScheduledRow], lengths: list[int], outputs: list[Tensor]) -> list[Tensor]:
        """Returns `outputs` without what `_compute_with_updates` added. `lengths` are from before the step."""
        cache, decode_rows = self._state_cache, [row for row in rows if row.prefill_inputs is None]
        if prefill_slots := [row.sequence.row_index for row in rows[len(decode_rows) :]]:
            outputs, states = outputs[: -len(cache.groups)], outputs[-len(cache.groups) :]
            cache.write_states(states, prefill_slots)
        if not decode_rows:
            return outputs
        *outputs, accepted_nodes = outputs
        outputs, updates = outputs[: -cache.update_count], outputs[-cache.update_count :]
        if all(row.draft is None for row in decode_rows):
            cache.append_tokens(updates, accepted_nodes, [row.sequence.row_index for row in decode_rows])
            return outputs
        if self.graph_runner is not None:  # the next replay overwrites them
            updates = [update.clone() for update in updates]
        node_count = updates[0].shape[1] // len(accepted_nodes)
        for index, row in enumerate(decode_rows):
            if row.draft is not None:
                self._drafts[row.sequence.row_index] = _DraftUpdates(updates, index * node_count, lengths[index])
                self._pending_roots[row.sequence.row_index] = row.sequence
        if indices := [index for index, row in enumerate(decode_rows) if row.draft is None]:
            nodes = accepted_nodes[torch.tensor(indices, device="cpu").to(self.device, non_blocking=True)]
            cache.append_tokens(updates, nodes, [rows[index].sequence.row_index for index in indices])
        return outputs

    def _compute_with_updates(
        self,
        function: Callable[..., list[Tensor]],
        rows: Sequence[ScheduledRow],
        batch: ForwardBatch,
        metadata: SamplingMetadata,
    ) -> list[Tensor]:
        """The results of `function`, the decode rows' updates and accepted nodes, and the prefill rows' states."""
        self._step, self._winners = (rows, metadata), None
        outputs = function(batch, metadata)
        assert self._pass is not None
        (updates, states), self._pass = self._pass.collect_results(), None
        if decode_count := batch.decode_row_count:
            nodes = torch.arange(0, decode_count * batch.max_tree_size, batch.max_tree_size, device=self.device)
            updates.append(
                nodes if self._winners is None else nodes + self._winners - batch.query_starts[:decode_count]
            )
        return [*outputs, *updates, *states]

    def create_attention(self, batch: ForwardBatch) -> PagedAttention:
        (rows, metadata), attention = self._step, super().create_attention(batch)
        row_indices = [row.sequence.row_index for row in rows]
        slots: Tensor | slice = slice(row_indices[0], row_indices[0] + len(rows))
        if not isinstance(attention, HostPagedAttention) or row_indices != list(
            range(row_indices[0], row_indices[0] + len(rows))
        ):
            slots = metadata.row_indices.clamp(max=self._slot_count - 1)  # a padding row may read any slot
        lengths = [row.token_count for row in rows if row.prefill_inputs is not None]
        has_drafts = batch.draft_token_ids is not None
        self._pass = RecurrentPass(self._state_cache, batch.get_attention_metadata(0), slots, lengths, has_drafts)
        attention.recurrent_pass = self._pass
        return attention

    def _accept_candidates(self, batch: ForwardBatch, metadata: SamplingMetadata, hidden_states: Tensor) -> Tensor:
        self._winners = super()._accept_candidates(batch, metadata, hidden_states)
        return self._winners


def create_model_runner(
    model: CausalLM, block_counts: Sequence[int], state_slot_count: int | None = None, **options: Any
) -> ModelRunner:
    """`options` are those of `ModelRunner`."""
    if model.cache_spec.states:
        return RecurrentModelRunner(model, block_counts, state_slot_count, **options)
    return ModelRunner(model, block_counts, **options)
