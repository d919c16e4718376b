"""The engine's steps when the device drafts. They replace its other steps while every request is decoding."""

import logging
from collections.abc import Callable

from fastdecode.engine.output_processor import OutputProcessor
from fastdecode.engine.request import Request
from fastdecode.engine.scheduler import Scheduler
from fastdecode.runtime.device_speculator import DeviceSpeculator, DraftedStep
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.speculators import can_draft_on_device, select_device_node_count
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.controller import should_any_draft

logger = logging.getLogger(__name__)


class EngineDeviceSpeculation:
    def __init__(
        self, config: SpeculationConfig, runner: ModelRunner, scheduler: Scheduler, output_processor: OutputProcessor
    ) -> None:
        self._config, self._runner, self._scheduler = config, runner, scheduler
        self._output_processor, self._speculator = output_processor, DeviceSpeculator(runner, config)
        self._pending: tuple[list[Request], DraftedStep] | None = None
        self._has_failed = False

    @property
    def is_applicable(self) -> bool:
        """Whether the running requests leave drafting to the device, and not to the host."""
        running = self._scheduler.running
        needs_host = any(request.sampling_params.needs_host for request in running)
        is_supported = can_draft_on_device(self._runner.model, self._config, len(running))
        return is_supported and not needs_host and not self._has_failed

    def run_step(self, finish_other_steps: Callable[[], None]) -> bool:
        """Launches a step and reads the previous one. If it returns False, none is in flight and none has run."""
        if (node_count := self._select_node_count()) > 1 and self._pending is None:
            finish_other_steps()
            node_count = self._select_node_count()
        previous, self._pending, has_raised = self._pending, None, False
        try:
            if node_count > 1:
                self._launch_step(node_count, is_first=previous is None)
        except Exception:
            logger.exception("A step with drafts on the device failed. The host drafts from now on.")
            self._has_failed = has_raised = True
        if previous is not None:
            requests, step = previous
            output, paths = step.get_results(self._scheduler.stats)
            for request, sequence, path in zip(requests, step.sequences, paths, strict=True):
                self._scheduler.stats.decode_pass_count += not request.is_finished
                self._output_processor.process_path(request, sequence, output, path)
        while has_raised and self._scheduler.running:  # their state on the device is unknown
            self._scheduler.preempt_newest_request()
        return self._pending is not None

    def _select_node_count(self) -> int:
        """Above 1 only if the slots for that many nodes are allocated."""
        scheduler, running = self._scheduler, self._scheduler.running
        if not (running and scheduler.is_decoding_only and self.is_applicable):
            return 1
        contexts = [context for request in running if (context := request.get_draft_context())]
        if len(contexts) < len(running):
            return 1
        context_length = sum(len(request.token_ids) for request in running) / len(running)
        model, max_graphs = self._runner.model, self._runner.max_graphs
        node_count = select_device_node_count(model, max_graphs, self._config, len(running), context_length)
        if self._config.node_count is None and not should_any_draft(contexts):
            return 1
        # The tree is padded to a power of two, and the step in flight may accept as many tokens.
        has_slots = all(scheduler.allocate_slots(r, len(r.token_ids) + 4 * node_count) for r in running)
        return node_count if has_slots else 1

    def _launch_step(self, node_count: int, is_first: bool) -> None:
        requests = [r for r in self._scheduler.running if r.sequence and r.sequence.length + 1 < r.max_length]
        sequences = [request.sequence for request in requests if request.sequence is not None]
        contexts = [request.draft_context for request in requests if request.draft_context is not None]
        if requests:
            if is_first:
                self._speculator.upload_rows(sequences, contexts)
            max_lengths = [request.max_length for request in requests]
            self._pending = requests, self._speculator.execute_step(sequences, contexts, max_lengths, node_count)
