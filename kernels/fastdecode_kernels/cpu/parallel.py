"""Runs a Numba function on torch's OpenMP threads.

Numba's own `prange` loads a second OpenMP runtime, whose spinning workers compete with torch's for the cores.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_torch_library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))  # links its OpenMP runtime
_run_parallel = _torch_library.GOMP_parallel
_run_parallel.argtypes, _run_parallel.restype = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint), None


def _declare_openmp_function(name: str, return_type: Any) -> types.ExternalFunction:
    address: Any = ctypes.cast(getattr(_torch_library, name), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"fastdecode_{name}", address)
    return types.ExternalFunction(f"fastdecode_{name}", return_type())


get_thread_index = _declare_openmp_function("omp_get_thread_num", types.int32)
get_thread_count = _declare_openmp_function("omp_get_num_threads", types.int32)
wait_for_threads = _declare_openmp_function("GOMP_barrier", types.void)

# Sums may be reordered and fused, as in any BLAS. NaN and infinities keep their meaning.
JIT_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}


@functools.cache
def _compile_kernel(function: Callable[[Any], None]) -> Any:
    signature = types.void(types.CPointer(types.int64))
    try:
        return numba.cfunc(signature, cache=True)(function)
    except (RuntimeError, OSError):  # no cache directory is writable
        return numba.cfunc(signature)(function)


def get_kernel_address(function: Callable[[Any], None]) -> int:
    return _compile_kernel(function).address


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """Calls another kernel on this thread with a tuple of int64, so that only a model that needs it compiles it."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = cgutils.alloca_once_value(builder, values[1])
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [pointer.type]).as_pointer()), [pointer]
        )
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate_code


def launch_kernel(function: Callable[[Any], None], *arguments: int, max_threads: int = sys.maxsize) -> None:
    """Calls `function` on every thread up to `max_threads`, with a pointer to `arguments` as int64."""
    packed_arguments = struct.pack(f"{len(arguments)}q", *arguments)
    _run_parallel(get_kernel_address(function), packed_arguments, min(torch.get_num_threads(), max_threads), 0)
