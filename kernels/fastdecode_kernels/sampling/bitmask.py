"""The packed token bitmask: bit `t % 32` of a row's word `t // 32` is set if token t is allowed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.sort_keys import INF


def pack_bitmask(token_bitmask: Tensor | None, placeholder: Tensor) -> tuple[Tensor, int, int]:
    """The pointer and its two strides. Without a mask, the 32-bit tensor `placeholder` is passed and never read."""
    if token_bitmask is None:
        return placeholder.view(torch.int32), 0, 1
    return token_bitmask, token_bitmask.stride(0), token_bitmask.stride(1)


@triton.jit
def apply_bitmask(
    values: tl.tensor,
    run_starts: tl.tensor,
    words: tl.tensor,
    word_stride: tl.tensor,
    vocab_size: tl.tensor,
    RUN_LENGTH: tl.constexpr,
) -> tl.tensor:
    """-inf for the masked `values`, which are runs of consecutive tokens. A run lies in one of the row's `words`."""
    pointers = words + (run_starts >> 5).to(tl.int64) * word_stride
    bits = tl.load(pointers, mask=run_starts < vocab_size, other=0) >> (run_starts & 31)
    if RUN_LENGTH > 1:
        bits = tl.reshape(tl.expand_dims(bits, -1) >> tl.arange(0, RUN_LENGTH), values.shape)
    return tl.where((bits & 1) != 0, values, -INF)
