"""Keeps model runners between calls of `generate`, so that their CUDA graphs are reused."""

import math
import threading
from collections.abc import Hashable, Sequence

import torch

from fastdecode.models.causal_lm import CausalLM
from fastdecode.runtime import cuda_graph
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.recurrent_runner import create_model_runner

_MAX_IDLE_RUNNERS = 2
# A runner that will be kept is at least this large, so that it also serves the next calls.
_MIN_ROWS, _MIN_CANDIDATES, _MIN_BLOCKS = 8, 16, 128


class ModelRunnerPool:
    """An acquired runner belongs to its caller, so threads never share buffers."""

    def __init__(self, model: CausalLM, max_graphs: int, max_idle_bytes: float = math.inf) -> None:
        self.model, self._max_idle_bytes = model, max_idle_bytes
        self.max_graphs = max_graphs if cuda_graph.create_capture(model.cache_spec.device) else 0
        self._idle_runners: list[tuple[Hashable, ModelRunner]] = []
        self._lock = threading.Lock()

    def acquire_runner(self, block_counts: Sequence[int], row_count: int, candidate_count: int) -> ModelRunner:
        """A runner with a zeroed cache of at least `block_counts`."""
        if (runner := self._pop_idle_runner(row_count, candidate_count)) is not None:
            pairs = list(zip(block_counts, runner.kv_cache.block_counts, strict=True))
            if any(needed > held for needed, held in pairs):
                runner.grow_cache([held if needed <= held else max(needed, held * 3 // 2) for needed, held in pairs])
            return runner
        if self.max_graphs:
            row_count, candidate_count = max(row_count, _MIN_ROWS), max(candidate_count, _MIN_CANDIDATES)
            block_counts = [max(count, _MIN_BLOCKS) for count in block_counts]
        return create_model_runner(
            self.model,
            block_counts,
            max_rows=row_count,
            max_candidate_count=candidate_count,
            max_graphs=self.max_graphs,
            has_finite_padding=True,
        )

    def release_runner(self, runner: ModelRunner) -> None:
        tensors = runner.get_cache_tensors()
        if not self.max_graphs or sum(tensor.nbytes for tensor in tensors) > self._max_idle_bytes:
            return
        for tensor in tensors:
            tensor.zero_()  # no caller's text outlives its call
        with self._lock:
            self._idle_runners = [*self._idle_runners, (self._get_stream_id(), runner)][-_MAX_IDLE_RUNNERS:]

    def _pop_idle_runner(self, row_count: int, candidate_count: int) -> ModelRunner | None:
        with self._lock:
            for index, (stream_id, runner) in enumerate(self._idle_runners):
                fits = runner.sampler.row_count >= row_count and runner.sampler.candidates.shape[1] >= candidate_count
                if fits and stream_id == self._get_stream_id():  # work on another stream may still be queued
                    return self._idle_runners.pop(index)[1]
        return None

    def _get_stream_id(self) -> Hashable:
        device = self.model.cache_spec.device
        return torch.cuda.current_stream(device).stream_id if device.type == "cuda" else None
