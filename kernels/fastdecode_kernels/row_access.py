"""Access to rows and per-row parameters, in a form that lets one compiled kernel serve every batch."""

import triton
import triton.language as tl
from torch import Tensor


def is_row_aligned(batch: Tensor) -> bool:
    """Whether every row is 16-byte aligned. Testing the last size makes the result independent of the length."""
    return batch.shape[-1] % 16 == 0 and batch.stride(0) % 8 == 0 and batch.data_ptr() % 16 == 0


@triton.jit
def get_row_pointer(batch: tl.tensor, row_index: tl.tensor, row_stride: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = batch + row_index * row_stride
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


def pack_parameter(value: float | Tensor, placeholder: Tensor) -> tuple[Tensor, int, float]:
    """The arguments of `load_parameter`. For a scalar, the float32 tensor `placeholder` is passed and never read."""
    if not isinstance(value, Tensor):
        return placeholder, -1, float(value)
    value = value.float()
    return value, value.stride(0), 0.0


@triton.jit
def load_parameter(values: tl.tensor, stride: tl.tensor, scalar: tl.tensor, row_index: tl.tensor) -> tl.tensor:
    """The row's element of `values`, or `scalar` if `stride` is negative."""
    return tl.load(values + row_index * stride, mask=stride >= 0, other=scalar)
