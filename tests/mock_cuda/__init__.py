"""A pytest plugin that runs the tests on a mock CUDA device: `python -m pytest -p tests.mock_cuda`.

Its tensors are CPU tensors that report a CUDA device, so the code takes its GPU branches. It raises where a GPU would,
for an operation across devices or a host access during a capture. Kernels run in Triton's interpreter, and
`FASTDECODE_BACKEND=torch` avoids that cost. It shows no race and no timing, and it cannot run `torch.compile`.
"""

import contextlib
import functools
import itertools
import os
import threading
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import torch._dynamo  # it queries the driver on import, if CUDA is available
from triton.runtime.interpreter import InterpretedFunction

from tests.mock_cuda import graphs
from tests.mock_cuda.memory import CUDA, is_cuda_device, is_on_device, list_tensors
from tests.mock_cuda.operations import MockDeviceMode

_DEVICE_PROPERTIES = SimpleNamespace(
    major=8, minor=0, multi_processor_count=8, memory_clock_rate=1_600_000, memory_bus_width=5120
)
_interpreter_lock = threading.Lock()


class MockGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.is_on_device = is_cuda_device(device)
        return generator


class MockStream:
    """Also an event. All work is complete when its call returns."""

    _pool = itertools.cycle(range(32))

    def __init__(self, device=None, enable_timing=False):
        self.stream_id = next(self._pool)

    def record(self, stream=None):
        pass

    wait_stream = record

    def record_event(self):
        return self

    def synchronize(self):
        graphs.refuse_during_capture("synchronize")

    def elapsed_time(self, end):
        return 1.0


def _patch_torch_cuda():
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": MockStream(),
        "get_device_capability": (8, 0),  # the interpreter has no dependent launch
        "get_device_name": "mock",
        "get_device_properties": _DEVICE_PROPERTIES,
        "is_bf16_supported": True,
        "mem_get_info": (2**30, 2**31),
        **dict.fromkeys(["_sleep", "empty_cache", "manual_seed_all"]),
    }
    vars(torch.cuda).update({name: lambda *_, value=value, **__: value for name, value in constants.items()})
    vars(torch.cuda).update(
        CUDAGraph=graphs.MockGraph,
        graph=graphs.capture_graph,
        is_current_stream_capturing=lambda: graphs.get_capturing_graph() is not None,
        synchronize=lambda *_: MockStream().synchronize(),
        Event=MockStream,
        Stream=MockStream,
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        default_generators=(torch.default_generator,),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    vars(torch.accelerator).update(
        current_accelerator=lambda **_: torch.device(CUDA.type),
        device_count=torch.cuda.device_count,
        synchronize=torch.cuda.synchronize,
    )
    torch.Generator = MockGenerator


def _run_in_mode(function):
    @functools.wraps(function)
    def run_function(*args, **kwargs):
        with torch._C._EnableTorchFunction(), MockDeviceMode():
            return function(*args, **kwargs)

    return run_function


def _register_in_mode(library, name, function, *args, register=torch.library.Library.impl, **kwargs):
    """A mode is suspended inside an operator, and fastdecode's operators allocate tensors."""
    return register(library, name, _run_in_mode(function) if library.ns == "fastdecode" else function, *args, **kwargs)


def _launch_kernel(kernel, *args, interpret=InterpretedFunction.run, **options):
    def run_kernel(*args, **options):
        with _interpreter_lock, np.errstate(all="ignore"):
            interpret(kernel, *args, **options)

    with torch._C.DisableTorchFunction():
        if not all(map(is_on_device, list_tensors(args, options))):
            raise ValueError(f"An argument of {kernel.fn.__name__} is a CPU tensor.")
        graphs.record_call(run_kernel, args, options)
        run_kernel(*args, **options)


def _install_device():
    _patch_torch_cuda()
    torch.library.Library.impl, InterpretedFunction.run = _register_in_mode, _launch_kernel
    threading.Thread._bootstrap_inner = _run_in_mode(threading.Thread._bootstrap_inner)
    MockDeviceMode().__enter__()

    from fastdecode_kernels import runtime

    runtime.get_shared_memory_size = lambda device: 163 << 10


_install_device()  # on import, since a conftest.py may import fastdecode before any hook runs
