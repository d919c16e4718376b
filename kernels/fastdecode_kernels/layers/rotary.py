"""The cos and sin of a pass's positions, which the attention kernels of all layers share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.dependent_launch import Trigger, get_launch_options, wait_for_predecessor
from fastdecode_kernels.layers.spec import Rotary
from fastdecode_kernels.runtime import launch_kernel


@triton.jit(do_not_specialize=["positions", "position_stride", "trigger"])
def rotary_table_kernel(
    positions: tl.tensor,
    position_stride: tl.tensor,
    inverse_frequencies: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    trigger: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns one token.
    # It reads the token's position and the frequencies.
    # It writes the token's cos and sin, each repeated for both halves of a head.
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    frequencies = tl.load(inverse_frequencies + dims % (SIZE // 2)).to(tl.float32)
    angles = tl.load(positions + token * position_stride).to(tl.float32) * frequencies  # rounded as in transformers
    cos, sin = tl.cos(angles) * scale, tl.sin(angles) * scale
    if PDL:
        wait_for_predecessor(trigger)
    tl.store(table + token * 2 * SIZE + dims, cos, dims < SIZE)
    tl.store(table + token * 2 * SIZE + SIZE + dims, sin, dims < SIZE)


def compute_rotary_table(positions: Tensor, rotary: Rotary) -> Tensor:
    """[T] -> [T, 2, R] float32. No kernel of the dependent chain may write `positions`."""
    size = 2 * len(rotary.inverse_frequencies)
    table = positions.new_empty(len(positions), 2, size, dtype=torch.float32)
    launch_kernel(
        rotary_table_kernel,
        len(positions),
        *(positions, positions.stride(0), *rotary, table, int(Trigger.BEFORE_WAIT)),
        SIZE=size,
        BLOCK=triton.next_power_of_2(size),
        **get_launch_options(positions.device),
    )
    return table
