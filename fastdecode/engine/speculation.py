"""The engine's decode steps with drafts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdecode.engine.device_speculation import EngineDeviceSpeculation
from fastdecode.engine.host_inputs import build_host_inputs
from fastdecode.engine.output_processor import LaunchedStep, OutputProcessor
from fastdecode.engine.request import Request
from fastdecode.engine.scheduler import Scheduler
from fastdecode.runtime.loaded_model import LoadedModel
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow
from fastdecode.runtime.speculators import can_draft_on_device, create_host_speculator, get_assistant_unsupported_reason
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.controller import PASS_SIZES

_INITIAL_ASSISTANT_BLOCKS = 256


def _create_assistant_runner(assistant_model: Any, runner: ModelRunner) -> ModelRunner:
    if reason := get_assistant_unsupported_reason(assistant_model, runner.model.vocab_size):
        raise ValueError(f"assistant_model cannot draft for this model: {reason}.")
    model = LoadedModel(assistant_model).causal_lm
    assert model is not None
    return ModelRunner(
        model,
        [_INITIAL_ASSISTANT_BLOCKS] * len(model.cache_spec.group_windows),
        max_rows=runner.sampler.row_count,
        max_candidate_count=1,
        max_graphs=runner.max_graphs,
        has_finite_padding=False,
    )


class EngineSpeculation:
    """Only a step without prefill rows has drafts: a prefill leaves no arithmetic unused."""

    def __init__(
        self, config: SpeculationConfig, runner: ModelRunner, scheduler: Scheduler, output_processor: OutputProcessor
    ) -> None:
        self._config, self._runner, self._scheduler = config, runner, scheduler
        self._output_processor = output_processor
        assistant = None if config.assistant_model is None else _create_assistant_runner(config.assistant_model, runner)
        self._host = create_host_speculator(runner, config, scheduler.stats, assistant_runner=assistant)
        self._device: EngineDeviceSpeculation | None = None
        if can_draft_on_device(runner.model, config, 1):
            self._device = EngineDeviceSpeculation(config, runner, scheduler, output_processor)

    def run_device_step(self, finish_other_steps: Callable[[], None]) -> bool:
        return self._device is not None and self._device.run_step(finish_other_steps)

    @property
    def _uses_host(self) -> bool:
        return self._device is None or not self._device.is_applicable

    def needs_latest_tokens(self) -> bool:
        """Whether the next step may draft on the host, which must then have read all earlier steps."""
        running = self._scheduler.running
        has_capacity = self._config.node_count is not None or len(running) < PASS_SIZES[-1] // 2
        is_draftable = any(request.sampling_params.candidate_count == 1 for request in running)
        return has_capacity and is_draftable and self._scheduler.is_decoding_only and self._uses_host

    def run_host_step(self, requests: list[Request], rows: list[ScheduledRow]) -> bool:
        """Runs and processes the decode `rows` with drafts. Returns False, having run nothing, if none has a draft.

        If it raises, the rows can be run again.
        """
        if not self._uses_host:
            return False
        contexts = [request.get_draft_context() for request in requests]
        if self._host.assistant is not None:
            self._host.assistant.release_sequences([request.draft_context for request in self._scheduler.running])
        drafted_rows = self._allocate_drafts(requests, rows, self._host.add_drafts(rows, contexts))
        if all(row.draft is None for row in drafted_rows):
            return False
        lengths = [row.sequence.length for row in rows]
        try:
            outputs = self._host.execute_forward(drafted_rows, contexts)
        except Exception:
            for row, length in zip(rows, lengths, strict=True):
                row.sequence.length = length
            raise
        try:
            self._walk_trees(requests, rows, *outputs)
        except Exception as error:
            for request in requests:
                if not request.is_finished:
                    self._output_processor.fail_request(request, error)
        return True

    def _walk_trees(
        self, requests: list[Request], rows: list[ScheduledRow], logits: Tensor, accepted_token_ids: Tensor | None
    ) -> None:
        """Each round samples one token for every row that is still in its tree."""
        while True:
            sequences = [row.sequence for row in rows]
            host_inputs = build_host_inputs(requests, rows, accepted_token_ids, logits.shape[1])
            output = self._runner.sample_logits(sequences, logits, accepted_token_ids, host_inputs)
            lengths = [sequence.length for sequence in sequences]
            self._output_processor.process_step(LaunchedStep(requests, rows, lengths, output, None))
            contexts = [None if request.is_finished else request.draft_context for request in requests]
            if not (row_logits := self._host.accept_tokens(sequences, contexts)):
                return
            requests, rows = [requests[index] for index in row_logits], [rows[index] for index in row_logits]
            logits, accepted_token_ids = torch.stack(list(row_logits.values())), None

    def _allocate_drafts(
        self, requests: Sequence[Request], rows: Sequence[ScheduledRow], drafted_rows: Sequence[ScheduledRow]
    ) -> list[ScheduledRow]:
        """A draft preempts no request: without a free block, it is dropped."""
        return [
            drafted if self._scheduler.allocate_slots(request, row.sequence.length + drafted.token_count) else row
            for request, row, drafted in zip(requests, rows, drafted_rows, strict=True)
        ]
