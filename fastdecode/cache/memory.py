"""Allocation of the tensors behind a cache."""

import contextlib
import math
import mmap

import torch
from torch import Tensor


def allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.zeros`, but on a CPU a page takes physical memory only once it is written."""
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or not byte_count:
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # raised by a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)  # one token would touch a huge page for each head of each layer
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def grow_tensor(tensor: Tensor, dim: int, size: int) -> Tensor:
    """A copy of `tensor` that is padded with zeros to `size` in `dim`."""
    grown = allocate_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]), tensor.dtype, tensor.device)
    grown.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return grown
