"""The residual add and the norms around it, one token per program."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.dependent_launch import Trigger, get_launch_options, wait_for_predecessor
from fastdecode_kernels.layers.spec import Norm
from fastdecode_kernels.runtime import launch_kernel, round_to_dtype


@triton.jit
def _load_vector(pointer: tl.tensor, columns: tl.tensor, mask: tl.tensor, default: tl.constexpr) -> tl.tensor:
    if pointer is None:
        result = tl.full(columns.shape, default, tl.float32)
    else:
        result = tl.load(pointer + columns, mask, 0.0).to(tl.float32)
    return result


@triton.jit
def _normalize_row(
    values: tl.tensor, mask: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, IS_CENTERED: tl.constexpr
) -> tl.tensor:
    if IS_CENTERED:
        values = tl.where(mask, values - tl.sum(values) / SIZE, 0.0)
    return values * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)


@triton.jit(do_not_specialize=["trigger"])
def add_norm_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    delta: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    trigger: tl.tensor,
    delta_weight: tl.tensor,
    delta_bias: tl.tensor,
    delta_epsilon: tl.tensor,
    delta_offset: tl.tensor,
    DELTA_IS_CENTERED: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    IS_CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns one token.
    # It reads the token's `source` and `delta`, and the parameters of two norms. An epsilon of None disables a norm.
    # It writes their sum to `residual`, and the norm of that to `output`.
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < SIZE
    delta_gain, delta_shift = _load_vector(delta_weight, columns, mask, 1), _load_vector(delta_bias, columns, mask, 0)
    gain, shift = _load_vector(weight, columns, mask, 1), _load_vector(bias, columns, mask, 0)
    if PDL:
        wait_for_predecessor(trigger)
    hidden = tl.load(source + token * source_stride + columns, mask, 0.0).to(tl.float32)
    if delta is not None:
        update = tl.load(delta + token * SIZE + columns, mask, 0.0).to(tl.float32)
        if delta_epsilon is not None:
            update = _normalize_row(update, mask, delta_epsilon, SIZE, DELTA_IS_CENTERED)
            update = update * (delta_gain + delta_offset) + delta_shift
        hidden += update
    if residual is not None:
        tl.store(residual + token * SIZE + columns, hidden, mask)
    if epsilon is not None:
        hidden = _normalize_row(hidden, mask, epsilon, SIZE, IS_CENTERED) * (gain + offset) + shift
    tl.store(output + token * SIZE + columns, round_to_dtype(hidden, output.dtype.element_ty), mask)


def compute_add_norm(
    source: Tensor,
    norm: Norm | None,
    dtype: torch.dtype,
    delta: Tensor | None = None,
    delta_norm: Norm | None = None,
    keep_residual: bool = False,
    is_dependent: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """With `residual = source + delta_norm(delta)` [T, H]: `norm(residual)` in `dtype`, and `residual` in float32.

    A norm of None is the identity. The first launch of a dependent chain must have `is_dependent=False`.
    """
    token_count, size = source.shape
    source = source if source.stride(1) == 1 else source.contiguous()
    output = source.new_empty(source.shape, dtype=dtype)
    residual = source.new_empty(source.shape, dtype=torch.float32) if keep_residual else None
    options: dict[str, Any] = get_launch_options(source.device)
    if not is_dependent:
        options.pop("launch_pdl", None)
    block = triton.next_power_of_2(size)
    launch_kernel(
        add_norm_kernel,
        token_count,
        *(source, source.stride(0), None if delta is None else delta.contiguous(), residual, output),
        int(Trigger.BEFORE_WAIT),
        *(delta_norm or (None, None, None, 0.0, False)),
        *(norm or (None, None, None, 0.0, False)),
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 512, 4), 16),
        **options,
    )
    return output, residual
