"""Paged sessions whose passes verify drafts."""

import torch
from torch import Tensor

from fastdecode.dropin.paged_session import PagedPrompts, PagedSession
from fastdecode.dropin.runner_cache import get_runner_pool
from fastdecode.dropin.session import SamplingSchedule, Session
from fastdecode.dropin.speculation import SpeculationState
from fastdecode.models import families
from fastdecode.runtime.device_speculator import DeviceSpeculator, DraftedStep
from fastdecode.runtime.input_batch import round_up_to_power_of_two
from fastdecode.runtime.runner_pool import ModelRunnerPool
from fastdecode.runtime.speculators import can_draft_on_device, create_host_speculator, select_device_node_count
from fastdecode.runtime.step_output import AsyncStepOutput
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.controller import should_any_draft
from fastdecode_kernels.speculative.constants import MAX_TREE_SIZE

_INITIAL_ASSISTANT_BLOCKS = 64
_NOISE_RING_LENGTH, _MAX_NOISE_RING_ROWS = 16, 16
_MIN_DRAFTED_LENGTH = 8  # a shorter output would not repay indexing its prompt


def create_draft_contexts(
    prompts: PagedPrompts, schedule: SamplingSchedule, state: SpeculationState
) -> list[DraftContext]:
    """Zeros stand in for a prompt of embeddings."""
    filters, inputs = schedule.params.filters, prompts.inputs
    rows = [[0] * inputs.shape[1]] * len(inputs) if inputs.is_floating_point() else inputs.tolist()
    rows = [row[len(row) - length :] for row, length in zip(rows, prompts.lengths, strict=True)]
    temperature = float(filters.temperature) if filters else 0
    return [
        DraftContext(row, len(row) + prompts.max_output_length, temperature, 0, next(state.context_indices))
        for row in rows
    ]


class DraftingSession(PagedSession):
    """`forward` runs a pass only for the rows whose pending token is not in their last tree.

    So the decode loop still takes one token at a time.
    """

    lookahead = MAX_TREE_SIZE

    def __init__(
        self,
        pool: ModelRunnerPool,
        input_ids: Tensor,
        prompts: PagedPrompts,
        schedule: SamplingSchedule,
        config: SpeculationConfig,
        state: SpeculationState,
    ) -> None:
        super().__init__(pool, input_ids, prompts, schedule, None)
        self.is_asynchronous, self._stats = False, state.stats
        self._contexts, assistant_runner = create_draft_contexts(prompts, schedule, state), None
        if config.assistant_model is not None:
            self._assistant_pool = get_runner_pool(families.unwrap_model(config.assistant_model))
            block_counts = [_INITIAL_ASSISTANT_BLOCKS] * len(self._assistant_pool.model.cache_spec.group_windows)
            with self.get_autograd_mode():
                assistant_runner = self._assistant_pool.acquire_runner(block_counts, self.row_count, 1)
        self._speculator = create_host_speculator(
            self._runner, config, state.stats, state.recycled_table, assistant_runner
        )

    def forward(self) -> tuple[Tensor, None]:
        for context, (token_id,) in zip(self._contexts, self.get_pending_tokens().tolist(), strict=True):
            context.token_ids.append(token_id)
        for context, grammar in zip(self._contexts, self.grammars, strict=False):
            grammar.accept_token(context.token_ids[-1], self.accepted_count)
            context.grammar = grammar
        rows = self._schedule_decode_rows()
        logits = self._speculator.accept_tokens(self._sequences, self._contexts)
        if indices := [index for index in range(self.row_count) if index not in logits]:
            contexts = [self._contexts[index] for index in indices]
            rows = self._speculator.add_drafts([rows[index] for index in indices], contexts)
            for row in rows:
                self._allocate_slots(row.sequence, row.sequence.length + row.token_count)
            logits.update(zip(indices, self._speculator.execute_forward(rows, contexts)[0], strict=True))
            self._stats.decode_pass_count += len(rows)
        return torch.stack([logits[index] for index in range(self.row_count)]), None

    def execute_step(self) -> AsyncStepOutput:
        return Session.execute_step(self)

    def close(self) -> None:
        super().close()
        if (assistant := self._speculator.assistant) is not None:
            with self.get_autograd_mode():
                self._assistant_pool.release_runner(assistant.runner)


class DeviceDraftingSession(PagedSession):
    """After the first token, `launch_step` replaces the steps of a `Session`."""

    lookahead = 2 * MAX_TREE_SIZE

    def __init__(
        self,
        pool: ModelRunnerPool,
        input_ids: Tensor,
        prompts: PagedPrompts,
        schedule: SamplingSchedule,
        config: SpeculationConfig,
        state: SpeculationState,
        node_count: int,
    ) -> None:
        super().__init__(pool, input_ids, prompts, schedule, None)
        self.contexts, self.stats = create_draft_contexts(prompts, schedule, state), state.stats
        self._config, self._node_count, self._has_uploaded = config, node_count, False
        with self.get_autograd_mode():
            self._speculator = DeviceSpeculator(self._runner, config)
            ring_shape = _NOISE_RING_LENGTH, round_up_to_power_of_two(self.row_count)
            self.noise = None if schedule.params.filters is None else self.sampler.get_noise_ring(*ring_shape)

    def launch_step(self, output_limits: list[int]) -> DraftedStep:
        """At most one earlier step may be unread."""
        sequences, node_count = self._sequences, self._node_count
        if not self._has_uploaded:
            self._speculator.upload_rows(sequences, self.contexts)
            self._has_uploaded = True
        for sequence in sequences:
            self._allocate_slots(sequence, sequence.length + 2 * round_up_to_power_of_two(node_count))
            self._release_behind_windows([sequence], unconfirmed_count=1)
        active = [context for context, limit in zip(self.contexts, output_limits, strict=True) if limit]
        if self._config.node_count is None and not should_any_draft(active):
            node_count = 1
        max_lengths = [s.prompt_length + limit for s, limit in zip(sequences, output_limits, strict=True)]
        return self._speculator.execute_step(sequences, self.contexts, max_lengths, node_count, self.noise)


def create_drafting_session(
    pool: ModelRunnerPool,
    input_ids: Tensor,
    prompts: PagedPrompts,
    schedule: SamplingSchedule,
    config: SpeculationConfig,
    state: SpeculationState,
    has_host_callbacks: bool,
) -> PagedSession | None:
    """None if drafts are not requested and would not pay."""
    arguments, row_count = (pool, input_ids, prompts, schedule, config, state), len(input_ids)
    is_requested = config != SpeculationConfig()
    if not is_requested and prompts.max_output_length < _MIN_DRAFTED_LENGTH:
        return None
    # A returned cache has the padding of a finished row, which a row that stops on the device never runs.
    needs_host = has_host_callbacks or schedule.params.needs_host or (row_count > 1 and prompts.cache is not None)
    needs_host |= schedule.params.filters is not None and row_count > _MAX_NOISE_RING_ROWS
    needs_host |= prompts.prefill is not None and any(prompts.prefill.position_offsets)
    with torch.inference_mode():
        if not needs_host and can_draft_on_device(pool.model, config, row_count):
            context_length = sum(prompts.lengths) / row_count
            node_count = select_device_node_count(pool.model, pool.max_graphs, config, row_count, context_length)
            return DeviceDraftingSession(*arguments, node_count) if node_count > 1 else None
    # On the host, rows advance in lockstep, so a batch would rarely save a pass.
    return DraftingSession(*arguments) if is_requested or row_count == 1 else None
