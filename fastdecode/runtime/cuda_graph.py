"""Captures a step once for each input shape, and replays it."""

import functools
import gc
import os
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdecode.models.compat.torch_internals import TorchDispatchMode, tree_leaves
from fastdecode.runtime.transfer import InputBuffers

Function = Callable[[], list[Tensor]]  # its inputs are tensors at fixed addresses
Capture = Callable[[Function], Function]  # records a function without running it, and returns its replay

# While one thread captures, torch lets no other draw from the device's default generator.
CAPTURE_LOCK = threading.RLock()
EAGER_RUN_COUNT = 2  # steps of one shape before it is captured; they compile its kernels, and skip transient shapes
_STREAM_POOL_SIZE = 32  # `torch.cuda.Stream` returns this many streams in rotation

_stream_owners = weakref.WeakValueDictionary[tuple[torch.device, int], "_CUDACapture"]()


class _CUDACapture:
    """Its graphs share one memory pool, so a graph's outputs are valid only until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_graph: torch.cuda.CUDAGraph | None = None  # a pool can be shared only while one of its graphs lives

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One that no other live instance captures on.

        Graphs of one stream share a cuBLAS workspace, which some versions of torch free with the first of them
        (pytorch/pytorch#193402).
        """
        for _ in range(_STREAM_POOL_SIZE):
            stream = torch.cuda.Stream(self._device)
            if _stream_owners.setdefault((self._device, stream.stream_id), self) is self:
                break
        return stream

    def __call__(self, function: Function) -> Function:
        # Unlike `torch.cuda.graph`, this does not empty the allocator's cache, which would stall later steps.
        graph, pool = torch.cuda.CUDAGraph(), None if self._last_graph is None else self._last_graph.pool()
        with CAPTURE_LOCK, torch.cuda.device(self._device):
            torch.cuda.current_stream().synchronize()
            is_collecting = gc.isenabled()
            gc.disable()  # destroying another graph would invalidate the capture
            try:
                with torch.cuda.stream(self._stream):
                    with torch.inference_mode(False):  # it allocates generator state that other code updates
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        outputs = function()
                    finally:
                        graph.capture_end()
            finally:
                if is_collecting:
                    gc.enable()
            torch.cuda.current_stream().wait_stream(self._stream)  # capture_begin launches work outside the graph
        self._last_graph = graph

        def replay_graph() -> list[Tensor]:
            with torch.cuda.device(self._device):
                graph.replay()
            return outputs

        return replay_graph


def create_capture(device: torch.device) -> Capture | None:
    """None where a replay would gain nothing."""
    return _CUDACapture(device) if device.type == "cuda" else None


class HostSyncDetector(TorchDispatchMode):
    """Records the first operation that waits for the device or copies between devices, which a graph cannot hold.

    A failed capture can leave the device's generator unusable, so a step is inspected before it is captured.
    """

    sync_op: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            synchronizes = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        is_copy = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        if synchronizes or len({tensor.device for tensor in tensors if is_copy or tensor.dim()}) > 1:
            self.sync_op = self.sync_op or str(func)
        return result


@dataclass
class CapturedGraph:
    inputs: InputBuffers
    eager_run_count: int = 0
    replay: Function | None = None


class CUDAGraphRunner:
    """Keeps the `max_graphs` most recently used graphs."""

    def __init__(self, capture: Capture, device: torch.device, max_graphs: int) -> None:
        self._capture, self._device, self._max_graphs = capture, device, max_graphs
        self.graphs: OrderedDict[Hashable, CapturedGraph] = OrderedDict()
        self.is_enabled = True  # False once the model turns out to read from the device, or a graph fails its check
        self._inspected_token_counts: set[int] = set()

    def run_function(
        self, function: Callable[..., list[Tensor]], batches: Sequence[Any], state: list[Tensor], variant: Hashable
    ) -> list[Tensor]:
        """`function(*batches)` on the device. The results are valid until the next call.

        `batches` are named tuples of CPU tensors and constants; the first is a `ForwardBatch`. `state` has the
        tensors that `function` both reads and writes. `variant` identifies `function` and all else that it depends on.
        """
        key = variant, *(value.shape if isinstance(value, Tensor) else value for batch in batches for value in batch)
        graph = self.graphs[key] = self.graphs.get(key) or CapturedGraph(InputBuffers(batches, self._device))
        self.graphs.move_to_end(key)
        if len(self.graphs) > self._max_graphs:
            self.graphs.popitem(last=False)
        inputs = graph.inputs.upload_values(batches)
        if graph.replay is not None:
            return graph.replay()
        if graph.eager_run_count < EAGER_RUN_COUNT:
            graph.eager_run_count += 1
            return function(*inputs)
        return self._capture_graph(graph, lambda: function(*inputs), state, len(batches[0].positions))

    def get_input_tensors(self) -> list[Tensor]:
        return [tensor for graph in self.graphs.values() for tensor in graph.inputs.tensors]

    def _capture_graph(
        self, graph: CapturedGraph, function: Function, state: list[Tensor], token_count: int
    ) -> list[Tensor]:
        """Runs the step, and keeps its graph if a replay from the same state gives the eager results."""
        initial_state = [tensor.clone() for tensor in state]

        def run_from_initial_state(step: Function) -> list[Tensor]:
            for tensor, initial in zip(state, initial_state, strict=True):
                tensor.copy_(initial)
            return step()

        if token_count not in self._inspected_token_counts:  # experts choose their implementation by token count
            with HostSyncDetector() as detector:
                outputs = function()
            if detector.sync_op is not None:
                self.is_enabled = False
                return outputs
            self._inspected_token_counts.add(token_count)
        expected = run_from_initial_state(function)  # without the detector, which bypasses torch.compile
        try:
            replay = self._capture(function)
            outputs = run_from_initial_state(replay)
            if all(_is_close(*pair) for pair in zip(outputs, expected, strict=True)):
                graph.replay = replay
                return outputs
            reason = "its result differs from an eager step's"
        except RuntimeError as error:
            reason = str(error)
        self.is_enabled = False
        message = f"The captured step failed its check ({reason})."
        if os.environ.get("FASTDECODE_BACKEND") == "triton":
            raise RuntimeError(f"{message} Unset FASTDECODE_BACKEND to decode without graphs.")
        warnings.warn(f"{message} Such steps now run without graphs.", RuntimeWarning, stacklevel=2)
        return run_from_initial_state(function)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    return torch.allclose(actual, expected, rtol=2e-2, atol=2e-2, equal_nan=True)
