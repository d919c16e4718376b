"""A substitute for a CUDA graph: a trace, which like a graph replays tensor operations and no Python."""

import weakref

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fastdecode.dropin import runner_cache
from fastdecode.runtime import cuda_graph


class _WriteLog(TorchDispatchMode):
    """Saves what each in-place operation overwrites, since a capture must not run what it records."""

    def __init__(self):
        super().__init__()
        self.writes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.writes.append((value, value.clone()))
        return func(*args, **(kwargs or {}))


def trace_function(function):
    with _WriteLog() as log:
        replay = make_fx(function)()
    for tensor, old_value in reversed(log.writes):
        tensor.copy_(old_value)
    return replay


class GraphCounter:
    """Replaces `create_capture`: it captures real graphs on a GPU and traces elsewhere, and counts.

    As in a shared memory pool, a replay invalidates the previous outputs of all graphs of its capture.
    """

    def __init__(self, monkeypatch):
        self.capture_count = self.replay_count = 0
        self.capture = None  # if set, it replaces both
        self._create_real_capture = cuda_graph.create_capture
        monkeypatch.setattr(cuda_graph, "create_capture", self._create_capture)
        monkeypatch.setattr(runner_cache, "_pools", weakref.WeakKeyDictionary())

    def _create_capture(self, device):
        default_capture = self._create_real_capture(device) or trace_function
        latest_outputs = []

        def capture(function):
            graph = (self.capture or default_capture)(function)
            self.capture_count += 1

            def replay_graph():
                self.replay_count += 1
                with torch.inference_mode():
                    for output in latest_outputs:
                        output.fill_(torch.nan if output.is_floating_point() else -1)
                latest_outputs[:] = [output.clone() for output in graph()]
                return list(latest_outputs)

            return replay_graph

        return capture


def enable_overlapped_steps(model, monkeypatch):
    """Gives a model on a CPU the padded, overlapped steps of a GPU, without the cost of a trace."""
    if model.device.type == "cpu":
        GraphCounter(monkeypatch).capture = lambda function: function


def disable_graphs(monkeypatch):
    monkeypatch.setattr(cuda_graph, "create_capture", lambda device: None)
    monkeypatch.setattr(runner_cache, "_pools", weakref.WeakKeyDictionary())
