"""RMSNorm in one launch. On a few tokens, the seven PyTorch calls of transformers' module cost more than its work."""

from typing import Any

import numpy as np
from torch import Tensor

from fastdecode_kernels.cpu.elementwise import apply_silu_gate
from fastdecode_kernels.cpu.memory import FLOAT32, get_row, load_float
from fastdecode_kernels.cpu.parallel import get_thread_count, get_thread_index, launch_kernel

_ONE = np.float32(1)


def _normalize_rows(arguments: Any) -> None:
    # One thread owns whole rows. It reads them, their gates and the weight, and writes their outputs.
    weight, length, offset = get_row(arguments[2], 0, 0), arguments[5], np.float32(arguments[6])
    for row in range(get_thread_index(), arguments[4], get_thread_count()):
        source, output, square_sum = get_row(arguments[0], row, length), get_row(arguments[3], row, length), FLOAT32
        for index in range(length):
            square_sum += source[index] * source[index]
        scale = _ONE / np.sqrt(square_sum / np.float32(length) + load_float(np.int32(arguments[7])))
        for index in range(length):
            output[index] = source[index] * scale * (weight[index] + offset)
        if arguments[1]:
            apply_silu_gate(get_row(arguments[1], row, length), output, length)


def compute_rms_norm(x: Tensor, gate: Tensor | None, weight: Tensor, offset: int, epsilon_bits: int) -> Tensor:
    """`rms_norm(x) * (weight + offset) * silu(gate)` in float32. `gate` is like `x`, and `weight` [D] is contiguous."""
    x, gate, length = x.contiguous(), None if gate is None else gate.contiguous(), x.shape[-1]
    output = x.new_empty(x.shape)
    addresses = x.data_ptr(), 0 if gate is None else gate.data_ptr(), weight.data_ptr(), output.data_ptr()
    launch_kernel(_normalize_rows, *addresses, x.numel() // length, length, offset, epsilon_bits)
    return output
