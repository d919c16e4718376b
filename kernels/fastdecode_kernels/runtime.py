"""Kernel launch, and the primitives that differ between GPU architectures and Triton's interpreter."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launch_kernel(kernel: Any, program_count: int, *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument, on that device's current stream.

    The grid has one dimension, since the other two are limited to 65,535.
    """
    if not program_count:
        return
    device = arguments[0].device
    options.setdefault("enable_fp_fusion", True)  # off by default from Triton 3.10
    # The interpreter computes with NumPy, which warns about the infinities that the kernels rely on.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[(program_count,)](*arguments, **options)


@functools.cache
def get_multiprocessor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 32


@functools.cache
def get_shared_memory_size(device: torch.device) -> int:
    """The bytes that one program can use."""
    if device.type != "cuda":
        return 227 << 10  # the interpreter runs an H100's tiles
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@triton.jit
def accumulate_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left @ right, accumulated in float32, and never through TF32."""
    if INTERPRETED:  # NumPy has no bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def round_to_dtype(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts float32 `values` to `dtype`, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter truncates
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return values.to(dtype)
