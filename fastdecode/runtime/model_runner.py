"""Runs steps on one model and one paged cache, for `generate`, `Decoder`, beam search and `Engine`."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.hidden_states import HiddenStateCache, HiddenStats
from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.cache.manager import BlockCopy
from fastdecode.cache.spec import BLOCK_SIZE
from fastdecode.models.causal_lm import CausalLM
from fastdecode.ops.backend import should_use_triton
from fastdecode.runtime import cuda_graph
from fastdecode.runtime.attention import HostPagedAttention, PagedAttention
from fastdecode.runtime.beam_scorer import BeamScorer, BeamShape
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.input_batch import InputBatch, get_padded_count
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.runtime.step_output import AsyncStepOutput, pack_step_output
from fastdecode.runtime.transfer import AsyncHostCopy, upload_batches
from fastdecode.sampling.metadata import HostInputs, SamplingMetadata, build_sampling_metadata
from fastdecode.sampling.sampler import Sampler
from fastdecode.speculative.device_drafter import DeviceDrafter

_MAX_CAPTURED_PREFILL_LENGTH = 512  # a longer pass hides the host's launches behind its arithmetic
_MAX_PREFILL_GRAPHS = 16  # there are 10 padded lengths


class _ForwardOutput(NamedTuple):
    logits: Tensor  # [B + draft tokens, V]
    accepted_token_ids: Tensor | None  # [D], if the batch has contrastive decode rows
    hidden_states: Tensor  # [T, H]


class ModelRunner:
    """A step runs each row's token tree, keeps the accepted tokens, and samples the row's next candidates.

    No method waits for the device. Call them under `torch.inference_mode`, from one thread at a time.
    `has_finite_padding` says that a NaN in one row fails all of them, so rows need not be isolated from each other.
    """

    def __init__(
        self,
        model: CausalLM,
        block_counts: Sequence[int],
        *,
        max_rows: int,
        max_candidate_count: int,
        max_graphs: int,
        has_finite_padding: bool,
    ) -> None:
        self.model, self.device = model, model.cache_spec.device
        self.kv_cache = PagedKVCache(model.cache_spec, block_counts)
        self.hidden_state_cache: HiddenStateCache | None = None
        self.device_drafter: DeviceDrafter | None = None  # created by the first speculator that needs it
        self.sampler = Sampler(get_padded_count(max_rows), max_candidate_count, model.vocab_size, self.device)
        self.max_graphs, self._has_finite_padding = max_graphs, has_finite_padding
        self._uses_kernel = should_use_triton(self.device)
        self._reset_graphs()
        self._beam_scorers = weakref.WeakValueDictionary[BeamShape, BeamScorer]()  # kept alive by their graphs' keys

    @property
    def is_asynchronous(self) -> bool:
        """Whether a step may still be running when its launch returns."""
        return self.graph_runner is not None or self.device.type == "cuda"

    def enable_hidden_states(self, stats: HiddenStats | None) -> None:
        if self.hidden_state_cache is None:
            spec, block_count = self.model.cache_spec, self.kv_cache.block_counts[0]
            self.hidden_state_cache = HiddenStateCache(block_count, spec.hidden_size, spec.dtype, self.device)
        self.hidden_state_cache.set_stats(stats)

    def grow_cache(self, block_counts: Sequence[int]) -> None:
        self._reset_graphs()  # the graphs hold the old addresses
        self.kv_cache.grow_to(block_counts)
        if self.hidden_state_cache is not None:
            self.hidden_state_cache.grow_to(block_counts[0])

    def get_cache_tensors(self) -> list[Tensor]:
        """Every tensor that holds data derived from a sequence's tokens."""
        states = [] if self.hidden_state_cache is None else [self.hidden_state_cache.states]
        for graphs in filter(None, (self.graph_runner, self._prefill_graph_runner)):
            states += graphs.get_input_tensors()
        return [*self.kv_cache.tensors, *states, *self.sampler.get_mutable_state(), *self._get_drafter_state()]

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        """Applies and clears a cache manager's pending copies."""
        for group in {copy.group for copy in copies}:
            pairs = torch.tensor([copy[1:] for copy in copies if copy.group == group], device="cpu")
            sources, targets = pairs.to(self.device, non_blocking=True).unbind(1)
            self.kv_cache.copy_slots(group, sources, targets, BLOCK_SIZE)
            if group == 0 and self.hidden_state_cache is not None:
                self.hidden_state_cache.copy_blocks(sources, targets)
        copies.clear()

    def execute_step(self, rows: Sequence[ScheduledRow]) -> tuple[AsyncStepOutput, Tensor | None]:
        """Returns the step's output and, if it has prefill rows, the hidden states [T, H] of its tokens."""
        row_count, (hidden_states, *outputs) = self._launch_function(self._compute_step, rows)
        return AsyncStepOutput(outputs, row_count), self._keep_prefill_states(rows, hidden_states)

    def execute_masked_step(
        self, rows: Sequence[ScheduledRow], build_inputs: Callable[[Tensor | None], HostInputs]
    ) -> tuple[AsyncStepOutput, Tensor | None]:
        """As `execute_step`. `build_inputs` takes the accepted tokens, and is called while the forward pass runs."""
        _, (hidden_states, logits, *accepted) = self._launch_function(self._compute_states_and_logits, rows)
        accepted_token_ids = accepted[0][: len(rows)] if accepted else None
        sequences, host_inputs = [row.sequence for row in rows], build_inputs(accepted_token_ids)
        output = self.sample_logits(sequences, logits[: len(rows)], accepted_token_ids, host_inputs)
        return output, self._keep_prefill_states(rows, hidden_states)

    def execute_forward(self, rows: Sequence[ScheduledRow]) -> tuple[Tensor, Tensor | None]:
        """A step without sampling, for a caller that processes the logits. They are valid until the next step.

        Returns the logits of the B rows followed by those of their draft tokens, and the accepted tokens [B] of
        contrastive search.
        """
        padded_count, (_, logits, *accepted) = self._launch_function(self._compute_states_and_logits, rows)
        draft_count = sum(row.token_count - 1 for row in rows if row.draft is not None)
        if draft_count and padded_count > len(rows):
            logits = torch.cat([logits[: len(rows)], logits[padded_count:]])
        return logits[: len(rows) + draft_count], accepted[0][: len(rows)] if accepted else None

    def sample_logits(
        self,
        sequences: Sequence[SequenceState],
        logits: Tensor,
        accepted_token_ids: Tensor | None = None,
        host_inputs: HostInputs | None = None,
    ) -> AsyncStepOutput:
        """The rest of a step, after `execute_forward` or `accept_draft_nodes`. It may overwrite `logits` [B, V]."""
        sampled = self.sampler.sample(logits, self._build_metadata(sequences, host_inputs))
        return AsyncStepOutput(pack_step_output(sampled, accepted_token_ids), len(sequences))

    def accept_draft_nodes(self, sequences: Sequence[SequenceState], table_indices: Sequence[int]) -> None:
        """Appends each sequence's pending token with no forward pass: a draft node computed it at `table_indices`."""
        moves = [(s, index) for s, index in zip(sequences, table_indices, strict=True) if index != s.length]
        for group in range(len(self.kv_cache.tensors)) if moves else ():
            pairs = [[s.get_slot(group, index), s.get_slot(group, s.length)] for s, index in moves]
            sources, targets = torch.tensor(pairs, device="cpu").to(self.device, non_blocking=True).unbind(1)
            self.kv_cache.copy_slots(group, sources, targets)
        if any(sequence.params.has_token_penalties for sequence in sequences):
            metadata = self._build_metadata(sequences)
            self.sampler.record_tokens(self.sampler.candidates[metadata.row_indices, 0], metadata)
        for sequence in sequences:
            sequence.length += 1

    def clear_slots(self, sequence: SequenceState, table_indices: Sequence[int]) -> None:
        for group in range(len(self.kv_cache.tensors)):
            slots = torch.tensor([sequence.get_slot(group, index) for index in table_indices], device=self.device)
            self.kv_cache.copy_slots(group, torch.full_like(slots, BLOCK_SIZE - 1), slots)  # nothing writes to it

    def run_drafted_function(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Any], variant: Hashable
    ) -> list[Tensor]:
        """As `CUDAGraphRunner.run_function`, for a decode step that uses `device_drafter`."""
        if (graphs := self.graph_runner) is None or not graphs.is_enabled:
            return function(*upload_batches(inputs, self.device))
        return graphs.run_function(
            function, inputs, self.sampler.get_mutable_state() + self._get_drafter_state(), variant
        )

    def _get_drafter_state(self) -> list[Tensor]:
        return [] if self.device_drafter is None else self.device_drafter.get_mutable_state()

    def _build_metadata(
        self, sequences: Sequence[SequenceState], host_inputs: HostInputs | None = None
    ) -> SamplingMetadata:
        columns = zip(*((s.params, s.row_index, s.length - s.prompt_length) for s in sequences), strict=True)
        metadata = build_sampling_metadata(*columns)
        if host_inputs is not None:
            metadata = metadata._replace(**host_inputs._asdict())
        return upload_batches([metadata], self.device)[0]

    def get_beam_scorer(self, shape: BeamShape) -> BeamScorer:
        scorer = self._beam_scorers[shape] = self._beam_scorers.get(shape) or BeamScorer(shape, self.device)
        return scorer

    def execute_beam_step(self, rows: Sequence[ScheduledRow], scorer: BeamScorer) -> AsyncHostCopy:
        """Returns the step's `BeamSelection`."""

        def compute_beam_step(batch: ForwardBatch, metadata: SamplingMetadata) -> list[Tensor]:
            logits = self._run_forward(scorer.resolve_block_tables(batch), metadata).logits
            selection, source_rows = scorer.select_beams(logits, metadata, self.sampler.candidates)
            return [*scorer.reorder_blocks(batch, source_rows), *selection]

        _, (sources, targets, *selection) = self._launch_function(compute_beam_step, rows, scorer)
        for group in range(len(sources)):  # not in the graph, whose check runs the step several times
            self.kv_cache.copy_slots(group, sources[group], targets[group], BLOCK_SIZE)
        return AsyncHostCopy(selection)

    def _reset_graphs(self) -> None:
        """Prefill has a runner of its own, so that prompts of many lengths evict no decode step's graph."""
        self.graph_runner: cuda_graph.CUDAGraphRunner | None = None
        self._prefill_graph_runner: cuda_graph.CUDAGraphRunner | None = None
        if self.max_graphs and (capture := cuda_graph.create_capture(self.device)):
            self.graph_runner = cuda_graph.CUDAGraphRunner(capture, self.device, self.max_graphs)
            if not self.model.cache_spec.states:  # a recurrent state would absorb the padding
                self._prefill_graph_runner = cuda_graph.CUDAGraphRunner(capture, self.device, _MAX_PREFILL_GRAPHS)

    def _select_graph_runner(self, rows: Sequence[ScheduledRow]) -> cuda_graph.CUDAGraphRunner | None:
        """Graphs serve a decode step, and the prefill of one short row of token ids."""
        if self.graph_runner is None or not self.graph_runner.is_enabled:
            return None
        if (inputs := rows[-1].prefill_inputs) is None:
            return self.graph_runner
        is_embedded = isinstance(inputs, Tensor) and inputs.is_floating_point()
        is_capturable = len(rows) == 1 and len(inputs) <= _MAX_CAPTURED_PREFILL_LENGTH and not is_embedded
        graphs = self._prefill_graph_runner
        return graphs if is_capturable and graphs is not None and graphs.is_enabled else None

    def _keep_prefill_states(self, rows: Sequence[ScheduledRow], hidden_states: Tensor) -> Tensor | None:
        """The next replay would overwrite a graph's output."""
        if rows[-1].prefill_inputs is None:
            return None
        if self.graph_runner is not None and len(rows) == 1:
            return hidden_states[: rows[0].token_count].clone()
        return hidden_states

    def _launch_function(
        self,
        function: Callable[[ForwardBatch, SamplingMetadata], list[Tensor]],
        rows: Sequence[ScheduledRow],
        scorer: BeamScorer | None = None,
    ) -> tuple[int, list[Tensor]]:
        """Returns the number of rows with their padding, and the results of `function`."""
        sampler, graphs = self.sampler, self._select_graph_runner(rows)
        batch = InputBatch(rows, sampler.row_count, sampler.candidates.shape[1], is_padded=graphs is not None)
        inputs = batch.build_forward_batch(), batch.build_sampling_metadata()
        if graphs is None:
            outputs = function(*upload_batches(inputs, self.device))
        else:
            is_contrastive = inputs[0].tree_indices is not None or inputs[0].hidden_state_slots is not None
            is_standardized = is_contrastive and self._get_hidden_state_cache().is_standardized
            variant = function.__name__, is_standardized, scorer
            state = sampler.get_mutable_state() + ([] if scorer is None else scorer.get_mutable_state())
            outputs = graphs.run_function(function, inputs, state, variant)
        for row in rows:
            row.sequence.length = row.final_length
        return len(batch.rows), outputs

    def _compute_step(self, batch: ForwardBatch, metadata: SamplingMetadata) -> list[Tensor]:
        logits, accepted_token_ids, hidden_states = self._run_forward(batch, metadata)
        outputs = pack_step_output(self.sampler.sample(logits, metadata), accepted_token_ids)
        return [hidden_states[: 0 if batch.prefill_inputs is None else None], *outputs]

    def _compute_states_and_logits(self, batch: ForwardBatch, metadata: SamplingMetadata) -> list[Tensor]:
        logits, accepted_token_ids, hidden_states = self._run_forward(batch, metadata)
        accepted = [] if accepted_token_ids is None else [accepted_token_ids]
        return [hidden_states[: 0 if batch.prefill_inputs is None else None], logits, *accepted]

    def _run_forward(self, batch: ForwardBatch, metadata: SamplingMetadata) -> _ForwardOutput:
        inputs = self._gather_inputs(batch)  # [T], or embeddings [T, H]
        is_decode = batch.prefill_inputs is None
        hidden_states = self.model.forward(inputs, batch.positions, self.create_attention(batch), is_decode)
        if not is_decode and self._prefill_graph_runner is not None:  # the states of padding tokens are unspecified
            hidden_states = hidden_states.masked_fill(batch.subtree_ends[:, None] == 0, 0)
        logit_indices, accepted_token_ids = batch.logit_indices, None
        if batch.hidden_state_slots is not None:
            prefill_states = hidden_states[-len(batch.hidden_state_slots) :]
            self._get_hidden_state_cache().write_states(batch.hidden_state_slots, prefill_states)
        if batch.tree_indices is not None:
            winners = self._accept_candidates(batch, metadata, hidden_states)
            accepted_token_ids = inputs[winners]
            if logit_indices is not None:
                other_indices = logit_indices[len(winners) :]
                logit_indices = torch.cat([winners, other_indices]) if len(other_indices) else winners
        if metadata.has_token_penalties and batch.decode_row_count:
            new_token_ids = inputs if logit_indices is None else inputs[logit_indices]
            self.sampler.record_tokens(new_token_ids[: batch.decode_row_count], metadata)
        last_states = (
            hidden_states[: len(batch.context_lengths)] if logit_indices is None else hidden_states[logit_indices]
        )
        return _ForwardOutput(self.model.lm_head(last_states), accepted_token_ids, hidden_states)

    def _gather_inputs(self, batch: ForwardBatch) -> Tensor:
        parts = [] if batch.candidate_indices is None else [self.sampler.candidates.view(-1)[batch.candidate_indices]]
        if batch.draft_token_ids is not None:
            parts = [torch.where(batch.draft_token_ids < 0, parts[0], batch.draft_token_ids)]
        parts += [] if batch.prefill_inputs is None else [batch.prefill_inputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def create_attention(self, batch: ForwardBatch) -> PagedAttention:
        if self.device.type == "cpu" and not self._uses_kernel and self.graph_runner is None:
            return HostPagedAttention(self.kv_cache, batch, self._has_finite_padding)
        return PagedAttention(self.kv_cache, batch, self._uses_kernel)

    def _get_hidden_state_cache(self) -> HiddenStateCache:
        assert self.hidden_state_cache is not None, "enable_hidden_states precedes contrastive rows"
        return self.hidden_state_cache

    def _accept_candidates(self, batch: ForwardBatch, metadata: SamplingMetadata, hidden_states: Tensor) -> Tensor:
        """Moves each decode row's winner to the slot after its context. Returns the winners' token indices [D]."""
        assert batch.tree_indices is not None and batch.hidden_state_lengths is not None
        assert metadata.penalty_alpha is not None
        rows, trees = slice(batch.decode_row_count), batch.tree_indices
        winners = self._get_hidden_state_cache().select_and_append(
            self.sampler.get_candidate_probs(metadata.row_indices[rows], trees.shape[1]),
            hidden_states[trees],
            batch.block_tables[0, rows],
            batch.hidden_state_lengths,
            metadata.penalty_alpha[rows],
        )
        roots = trees[:, 0]
        winners = roots + winners
        if trees.shape[1] > 1:
            sources, targets = batch.slots[:, winners], batch.slots[:, roots]
            for group in range(len(sources)):
                self.kv_cache.copy_slots(group, sources[group], targets[group])
        return winners
