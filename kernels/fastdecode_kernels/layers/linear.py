"""The launcher of the skinny matmul kernel."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fastdecode_kernels.dependent_launch import Trigger, get_launch_options
from fastdecode_kernels.layers.linear_kernel import SQUARE_SUM_COLUMNS, linear_kernel
from fastdecode_kernels.layers.spec import Linear, Norm, get_block_m
from fastdecode_kernels.runtime import ceil_div, launch_kernel

COUNTER_COUNT = 2048  # column blocks up to which a launch can split the input features between programs


class LinearTiles(NamedTuple):
    block_n: int  # weight rows per program
    block_k: int  # input features per iteration; 0: cuBLAS multiplies, and the kernel runs only the epilogue
    warp_split: int = 1  # slices of block_k within a program, one per warp
    grid_split: int = 1  # programs that share a block of weight rows
    num_warps: int = 4
    num_stages: int = 3
    prefetch_mib: int = 0  # of weights, requested into L2 before the previous kernel ends
    trigger: int = Trigger.AFTER_WAIT
    preload_k: int = 0  # input features whose weights are loaded before the previous kernel ends; 0, or >= block_k


CUBLAS_TILES = LinearTiles(block_n=32, block_k=0)


class NormedInput(NamedTuple):
    """The output of a norm: `values * rsqrt(square_sums.sum(1, keepdim=True))`, or `values` if it has no sums."""

    values: Tensor  # [T, H]
    square_sums: Tensor | None = None  # [T, ceil(H / 16)] float32


def count_column_blocks(linear: Linear, block_n: int) -> int:
    if linear.is_gated:
        return ceil_div(2 * len(linear.weights[0]), block_n)
    return sum(ceil_div(weight.shape[0], block_n) for weight in linear.weights)


def _multiply_with_cublas(inputs: Tensor, weight: Tensor) -> Tensor:
    """In float32, since the result can exceed float16's range before the norm's scale is applied."""
    if inputs.is_cuda and inputs.dtype != torch.float32:
        return torch.mm(inputs, weight.t(), out_dtype=torch.float32)
    return torch.mm(inputs.float(), weight.t().float())


def _launch_linear(
    inputs: NormedInput,
    linear: Linear,
    tiles: LinearTiles,
    counters: Tensor | None,
    dtype: torch.dtype,
    accepts_square_sums: bool = False,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> NormedInput:
    values, weights = inputs.values.contiguous(), linear.weights
    token_count, in_features = values.shape
    sizes = tuple(weight.shape[0] for weight in weights)
    output_size = sizes[0] if linear.is_gated else sum(sizes)
    block_m, block_count = get_block_m(token_count), count_column_blocks(linear, tiles.block_n)
    output, partials, square_sums = values.new_empty(token_count, output_size, dtype=dtype), None, None
    if residual is not None:
        square_sums = residual.new_empty(token_count, ceil_div(output_size, SQUARE_SUM_COLUMNS.value))
    if tiles.grid_split > 1:
        if counters is None or len(counters) < block_count:
            raise ValueError(f"grid_split={tiles.grid_split} needs counters for {block_count} column blocks.")
        partials = values.new_empty(block_count * tiles.grid_split * block_m * tiles.block_n, dtype=torch.float32)
    input_square_sums = inputs.square_sums
    if accepts_square_sums and input_square_sums is None:  # a placeholder, so that one compilation serves both cases
        input_square_sums = values.new_empty(1, dtype=torch.float32)

    options, strides = get_launch_options(values.device), weights[0].stride()
    if not tiles.block_k:
        weights = tuple(_multiply_with_cublas(values, weight) for weight in weights)
    is_aligned = not any(weight.data_ptr() % 16 for weight in weights)
    has_aligned_rows = is_aligned and strides[1] == 1 and strides[0] % 8 == in_features % 8 == 0
    can_prefetch = options["PDL"] and has_aligned_rows and weights[0].itemsize == 2
    split_length = tiles.block_k and ceil_div(in_features, tiles.grid_split * tiles.block_k) * tiles.block_k
    row_count = block_count * tiles.block_n * tiles.grid_split
    launch_kernel(
        linear_kernel,
        block_count * tiles.grid_split,
        *(values, input_square_sums, weights, linear.biases, sizes, strides, output, output_size),
        *(residual, square_sums, *((norm.weight, norm.epsilon, norm.weight_offset) if norm else (None,) * 3)),
        *(linear.clip, partials, None if partials is None else counters, token_count),
        *(
            int(inputs.square_sums is not None),
            (tiles.prefetch_mib << 20) // row_count // 128 * 128,
            int(tiles.trigger),
        ),
        IN_FEATURES=in_features,
        ACTIVATION=linear.activation,
        IS_GATED=linear.is_gated,
        IS_ALIGNED=is_aligned,
        BLOCK_M=block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_K=tiles.block_k,
        WARP_SPLIT=tiles.warp_split,
        GRID_SPLIT=tiles.grid_split,
        SPLIT_LENGTH=split_length,
        PRELOAD_K=split_length and min(tiles.preload_k, 1 << split_length.bit_length() - 1),
        SQUARE_SUM_WIDTH=min(triton.next_power_of_2(ceil_div(in_features, SQUARE_SUM_COLUMNS.value)), 4096 // block_m),
        PREFETCH_THREADS=max(32 * tiles.num_warps, tiles.block_n) if can_prefetch else 0,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **options,
    )
    return NormedInput(output, square_sums)


def compute_linear(
    inputs: Tensor | NormedInput,
    linear: Linear,
    tiles: LinearTiles,
    counters: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` of `inputs` [T, in_features], in `dtype` or the dtype of `inputs`.

    `tiles.grid_split > 1` needs `counters`, an int32 tensor of `COUNTER_COUNT` zeros, which the kernel leaves as zeros.
    """
    normed = inputs if isinstance(inputs, NormedInput) else NormedInput(inputs)
    return _launch_linear(normed, linear, tiles, counters, dtype or normed.values.dtype, normed is inputs).values


def can_fuse_norm(norm: Norm | None) -> bool:
    return norm is not None and norm.weight is not None and norm.bias is None and not norm.is_centered


def compute_linear_add_norm(
    inputs: Tensor, linear: Linear, tiles: LinearTiles, counters: Tensor | None, residual: Tensor, norm: Norm
) -> NormedInput:
    """Adds `linear` of `inputs` to the contiguous float32 `residual` [T, H] in place, and returns `norm` of the sum."""
    if not can_fuse_norm(norm) or len(linear.weights) != 1:
        raise ValueError("norm must be an RMSNorm with a weight and no bias, and linear must have one weight.")
    return _launch_linear(NormedInput(inputs), linear, tiles, counters, inputs.dtype, False, residual, norm)
