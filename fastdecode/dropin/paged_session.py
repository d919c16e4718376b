"""The rows of one call on the paged cache: every pass goes through a `ModelRunner`."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.hidden_states import HiddenStats
from fastdecode.cache.manager import BlockTables, KVCacheManager
from fastdecode.cache.spec import BLOCK_SIZE, count_blocks, count_window_blocks
from fastdecode.dropin import cache_conversion
from fastdecode.dropin.session import SamplingSchedule, Session
from fastdecode.runtime.beam_scorer import BeamShape
from fastdecode.runtime.recurrent_runner import RecurrentModelRunner
from fastdecode.runtime.runner_pool import ModelRunnerPool
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.runtime.step_output import AsyncStepOutput
from fastdecode.runtime.transfer import AsyncHostCopy

PREFILL_TOKEN_BUDGETS = {"cpu": 1024, "accelerator": 8192}  # of one pass; they bound the activations' memory
RESERVED_OUTPUT_LENGTHS = {"cpu": 1024, "accelerator": 256}  # a longer output grows the cache


class ImportedPrefill(NamedTuple):
    """The result of transformers' prefill of all rows."""

    cache: Any
    logits: Tensor  # [B, V]
    hidden_states: Tensor | None  # [tokens without padding, H], for contrastive search
    position_offsets: list[int]


class PagedPrompts(NamedTuple):
    inputs: Tensor  # [B, T] token ids or [B, T, H] embeddings, padded on the left
    lengths: list[int]
    repeat_count: int  # consecutive rows with the same prompt
    max_output_length: int
    cache: Any  # a transformers cache that holds the first tokens of `inputs`, or none of them; None if not returned
    prefill: ImportedPrefill | None = None


class PagedSession(Session):
    lookahead = 0  # slots past a row's end that its drafts may need

    def __init__(
        self,
        pool: ModelRunnerPool,
        input_ids: Tensor,
        prompts: PagedPrompts,
        schedule: SamplingSchedule,
        hidden_stats: HiddenStats | None,
    ) -> None:
        super().__init__(input_ids, schedule.limit_to_vocabulary(pool.model.vocab_size))
        spec, params = pool.model.cache_spec, self.schedule.params
        self._pool, self._prompts, self._is_cpu = pool, prompts, spec.device.type == "cpu"
        device_type = "cpu" if self._is_cpu else "accelerator"
        self._token_budget = PREFILL_TOKEN_BUDGETS[device_type]
        self._reserved_output_length = min(prompts.max_output_length, RESERVED_OUTPUT_LENGTHS[device_type])
        self._max_prompt_length = max(prompts.lengths)
        self._past_length = cache_conversion.get_cached_length(prompts.cache)
        self._sequences: list[SequenceState] = []
        # Recurrent states by output length. A step may run past the last token that the returned cache holds.
        self._earlier_states: deque[tuple[int, list[Tensor]]] = deque(maxlen=2)
        with self.get_autograd_mode():
            block_counts = self._count_initial_blocks(spec.group_windows)
            self._runner = pool.acquire_runner(block_counts, self.row_count, params.candidate_count)
            if params.penalty_alpha is not None:
                self._runner.enable_hidden_states(hidden_stats)
        self._manager = KVCacheManager(spec.group_windows, self._runner.kv_cache.block_counts)
        self.sampler, self.is_asynchronous = self._runner.sampler, self._runner.is_asynchronous

    @property
    def has_recurrent_states(self) -> bool:
        return bool(self._pool.model.cache_spec.states)

    @property
    def max_block_count(self) -> int:
        """Of one row with one candidate."""
        return count_blocks(self._max_prompt_length + self._prompts.max_output_length)

    def get_autograd_mode(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def run_prefill(self) -> Tensor:
        inputs, lengths, repeat_count, _, cache, prefill = self._prompts
        inputs = inputs[::repeat_count]
        inputs = inputs.to(self._runner.device) if inputs.is_floating_point() else inputs.to("cpu", torch.int64)
        params = self.schedule.get_params(0)
        sequences = self._sequences = [
            SequenceState(index, self._manager.create_tables(), length, params)
            for index, length in enumerate(lengths[::repeat_count])
        ]
        if prefill is not None:
            return self._import_prefill(prefill)
        if self._past_length:
            for sequence in sequences:
                sequence.length = max(0, sequence.prompt_length - (inputs.shape[1] - self._past_length))
                self._allocate_slots(sequence, sequence.length)
            cache_conversion.import_cache(cache, self._runner, sequences, inputs.shape[1])
        final_logits = []
        for rows in self._split_prefill(inputs):
            logits, _ = self._runner.execute_forward(rows)
            is_last_incomplete = rows[-1].sequence.length < rows[-1].sequence.prompt_length
            final_logits.append(logits[: len(rows) - is_last_incomplete].clone())  # a later replay overwrites them
            self._release_behind_windows([row.sequence for row in rows])
        logits = torch.cat(final_logits)
        if repeat_count > 1:
            self._sequences = [
                SequenceState(repeat_count * parent.row_index + index, tables, parent.length, params, parent.length)
                for parent in sequences
                for index, tables in enumerate(self._fork_tables(parent) for _ in range(repeat_count))
            ]
            self._runner.copy_blocks(self._manager.pending_copies)
            self._reorder_states([index // repeat_count for index in range(self.row_count)])
            for parent in sequences:
                self._manager.release_tables(parent.block_tables)
            logits = logits.repeat_interleave(repeat_count, 0)
        self._initialize_sampler_rows()
        return logits

    def forward(self) -> tuple[Tensor, Tensor | None]:
        return self._runner.execute_forward(self._schedule_decode_rows())

    def execute_step(self) -> AsyncStepOutput:
        rows = self._schedule_decode_rows()
        self._generate_noise(self.accepted_count)
        return self._runner.execute_step(rows)[0]

    def launch_beam_steps(self, shape: BeamShape) -> Iterator[AsyncHostCopy]:
        """Yields a `BeamSelection` for each output token."""
        scorer = self._runner.get_beam_scorer(shape)
        scorer.reset_beams()
        yield AsyncHostCopy(scorer.select_beams(self.run_prefill(), self._build_metadata(), self.sampler.candidates)[0])
        while self.accepted_count + 1 < self._prompts.max_output_length:
            yield self._runner.execute_beam_step(self._schedule_decode_rows(), scorer)

    def reorder_rows(self, source_rows: Tensor) -> None:
        sources, unclaimed = source_rows.tolist(), dict(enumerate(self._sequences))
        tables = [
            unclaimed.pop(source).block_tables
            if source in unclaimed
            else self._fork_tables(self._sequences[source], reserves_output=False)
            for source in sources
        ]
        self._runner.copy_blocks(self._manager.pending_copies)
        self._reorder_states(sources)
        for sequence in unclaimed.values():
            self._manager.release_tables(sequence.block_tables)
        for sequence, block_tables in zip(self._sequences, tables, strict=True):
            sequence.block_tables = block_tables

    def export_cache(self, output_length: int) -> Any:
        padded_length, cache = self._prompts.inputs.shape[1], self._prompts.cache
        columns = range(self._past_length, padded_length + output_length - 1)
        cache_conversion.export_cache(self._runner, cache, self._sequences, padded_length, columns)
        if isinstance(self._runner, RecurrentModelRunner):
            with self.get_autograd_mode():
                states = dict(self._earlier_states).get(output_length - 1) or self._copy_states()
            cache_conversion.export_states(states, self._runner.model.structure, cache, columns.stop)
        return cache

    def close(self) -> None:
        with self.get_autograd_mode():
            self._pool.release_runner(self._runner)

    def _import_prefill(self, prefill: ImportedPrefill) -> Tensor:
        for sequence, position_offset in zip(self._sequences, prefill.position_offsets, strict=True):
            sequence.length, sequence.position_offset = sequence.prompt_length, position_offset
            self._allocate_slots(sequence, sequence.length)
        cache_conversion.import_cache(prefill.cache, self._runner, self._sequences, self._prompts.inputs.shape[1])
        if prefill.hidden_states is not None and (cache := self._runner.hidden_state_cache) is not None:
            slots = [sequence.get_slot(0, index) for sequence in self._sequences for index in range(sequence.length)]
            device = self._runner.device
            cache.write_states(torch.tensor(slots, device=device), prefill.hidden_states.to(device))
        self._initialize_sampler_rows()
        return prefill.logits.to(self._runner.device, copy=True)

    def _reorder_states(self, source_rows: list[int]) -> None:
        if isinstance(self._runner, RecurrentModelRunner):
            self._runner.get_state_cache().copy_slots(source_rows, range(self.row_count))

    def _copy_states(self) -> list[Tensor]:
        assert isinstance(self._runner, RecurrentModelRunner)
        return [tensor[: self.row_count].clone() for _, tensor in self._runner.get_state_cache().layers]

    def _get_allocated_length(self, prompt_length: int, output_length: int) -> int:
        """On a CPU all rows have as many blocks as the longest one, so that one strided view covers them."""
        return (self._max_prompt_length if self._is_cpu else prompt_length) + output_length

    def _get_reserved_length(self, prompt_length: int) -> int:
        output_length = min(self._prompts.max_output_length, max(self._reserved_output_length, 2 * self.accepted_count))
        return self._get_allocated_length(prompt_length, output_length + self._count_tree_slots())

    def _count_tree_slots(self) -> int:
        return self.schedule.params.candidate_count + self.lookahead

    def _count_initial_blocks(self, windows: tuple[int, ...]) -> list[int]:
        lengths, repeat_count = self._prompts.lengths, self._prompts.repeat_count
        block_count = sum(count_blocks(self._get_reserved_length(length)) for length in lengths)
        if repeat_count > 1:
            block_count += sum(count_blocks(length) for length in lengths[::repeat_count])
            block_count -= sum(length // BLOCK_SIZE for length in lengths)
        token_count = self._token_budget + self.row_count * self._count_tree_slots()
        window_counts = [count_window_blocks(window, self.row_count, token_count) for window in windows[1:]]
        if self._prompts.cache is not None or self._prompts.prefill is not None:
            window_counts = [block_count] * len(window_counts)
        return [1 + min(block_count, count) for count in (block_count, *window_counts)]

    def _split_prefill(self, inputs: Tensor) -> Iterator[list[ScheduledRow]]:
        """The rows of each pass. Only a prompt that exceeds the token budget is split."""
        rows: list[ScheduledRow] = []
        token_count = 0
        for sequence, padded_inputs in zip(self._sequences, inputs, strict=True):
            for chunk in padded_inputs[sequence.length - sequence.prompt_length :].split(self._token_budget):
                if token_count + len(chunk) > self._token_budget:
                    yield rows
                    rows, token_count = [], 0
                self._allocate_slots(sequence, sequence.length + len(chunk), self._prompts.repeat_count == 1)
                rows.append(ScheduledRow(sequence, len(chunk), chunk))
                token_count += len(chunk)
        yield rows

    def _schedule_decode_rows(self) -> list[ScheduledRow]:
        candidate_count = self.schedule.get_params(self.accepted_count).candidate_count
        can_overrun = self.is_asynchronous or self.schedule.params.penalty_alpha is not None
        if can_overrun and self._prompts.cache is not None and isinstance(self._runner, RecurrentModelRunner):
            self._earlier_states.append((self.accepted_count, self._copy_states()))
        rows = [ScheduledRow(sequence, candidate_count) for sequence in self._sequences]
        self._release_behind_windows([row.sequence for row in rows])
        params = self.schedule.get_params(self.accepted_count + 1)
        for sequence in self._sequences:
            length = self._get_allocated_length(sequence.prompt_length, self.accepted_count + candidate_count)
            if length > len(sequence.block_tables[0]) * BLOCK_SIZE:
                self._allocate_slots(sequence, length)
            sequence.params = params
        self.accepted_count += 1
        return rows

    def _allocate_slots(self, sequence: SequenceState, length: int, reserves_output: bool = True) -> None:
        prompt_length = sequence.prompt_length
        expected_length = self._get_reserved_length(prompt_length) if reserves_output else prompt_length
        count = count_blocks(length) - len(sequence.block_tables[0])
        while not self._manager.allocate_slots(sequence.block_tables, length, expected_length):
            self._grow_cache(count)

    def _fork_tables(self, parent: SequenceState, reserves_output: bool = True) -> BlockTables:
        expected_length = self._get_reserved_length(parent.prompt_length) if reserves_output else 0
        while (tables := self._manager.fork_tables(parent.block_tables, parent.length, expected_length)) is None:
            self._grow_cache(1)
        return tables

    def _grow_cache(self, needed_count: int) -> None:
        for pool in self._manager.pools:
            if pool.available_count < needed_count:
                pool.grow_to(2 * pool.block_count)
        self._runner.grow_cache([pool.block_count for pool in self._manager.pools])

    def _release_behind_windows(self, sequences: list[SequenceState], unconfirmed_count: int = 0) -> None:
        """The last `unconfirmed_count` tokens of each sequence may yet be rolled back."""
        if len(self._manager.pools) > 1 and self._prompts.cache is None:
            for sequence in sequences:
                self._manager.release_behind_windows(sequence.block_tables, sequence.length - unconfirmed_count)
