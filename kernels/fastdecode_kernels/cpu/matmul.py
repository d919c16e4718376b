"""Matmuls of a few rows at the memory bandwidth, in float32 arithmetic. A BLAS repacks the weights first."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels.cpu.memory import BFLOAT16, FLOAT32, get_byte_count, get_four_rows, get_row, to_row_pointer
from fastdecode_kernels.cpu.panels import multiply_panels
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, get_thread_count, get_thread_index, launch_kernel
from fastdecode_kernels.cpu.tiles import accumulate_tile, compute_dot_tile
from fastdecode_kernels.cpu.vector_loops import PANEL_WIDTH, VECTOR_WIDTH

_MAX_SPLITS = 16
_MIN_PANEL_ROWS = 24  # for a weight stored as [in, out]
_ROW_BLOCK_ELEMENTS = 2**16  # of the input, which is read from the L2 cache once for every three weight rows


@numba.njit(**JIT_OPTIONS)
def _get_three_rows(weight: int, rows: Any, row_length: int, element: Any) -> Any:
    return (
        to_row_pointer(weight, rows[0], row_length, element),
        to_row_pointer(weight, rows[1], row_length, element),
        to_row_pointer(weight, rows[2], row_length, element),
    )


@numba.njit(**JIT_OPTIONS)
def _should_pack_inputs(row_count: int, out_features: int) -> bool:
    """Whether the faster tile outweighs packing the rows, and padding them to whole panels."""
    return row_count >= 44 and -row_count % PANEL_WIDTH * 10 <= row_count and out_features >= 256


@numba.njit(**JIT_OPTIONS)
def compute_out_in_columns(inputs: int, weight: int, output: int, shape: Any, output_stride: int, element: Any) -> None:
    # One thread owns a range of output features. `shape` is (rows, out_features, in_features).
    # It reads three weight rows at a time, from three streams, against tiles of four input rows.
    # It writes their outputs. A tile's excess rows repeat its last one, so no row's values reach another.
    (row_count, out_features, in_features), thread, thread_count = shape, get_thread_index(), get_thread_count()
    first, end = out_features * thread // thread_count, out_features * (thread + 1) // thread_count
    if get_byte_count(element) == 4 and _should_pack_inputs(row_count, end - first) and in_features:
        left, target = weight + 4 * first * in_features, (output + 4 * first, output_stride)
        multiply_panels(left, (inputs, in_features), target, (end - first, row_count, in_features), False, FLOAT32)
        return
    stride, block_size = (end - first + 2) // 3, max(32, _ROW_BLOCK_ELEMENTS // in_features // 4 * 4)
    element_bytes = get_byte_count(element)
    row_bytes = in_features * element_bytes
    for first_row in range(0, row_count, block_size):
        # The tiles share the prefetch of the next weight rows, so memory is busy while they compute.
        tile_count = (min(block_size, row_count - first_row) + 3) // 4
        prefetch_step = -(-VECTOR_WIDTH * element_bytes // tile_count)
        for n0 in range(first, first + stride):
            n1, n2 = min(n0 + stride, end - 1), min(n0 + 2 * stride, end - 1)
            weight_rows = _get_three_rows(weight, (n0, n1, n2), in_features, element)
            for row in range(first_row, min(first_row + block_size, row_count), 4):
                input_rows = get_four_rows(inputs, row, row_count - 1, in_features)
                prefetch_offset = row_bytes + row_bytes * (row - first_row) // (4 * tile_count)
                tile = compute_dot_tile(weight_rows, input_rows, in_features, prefetch_offset, prefetch_step)
                outputs = get_four_rows(output, row, row_count - 1, output_stride)
                for index in range(4):
                    outputs[index][n0], outputs[index][n1], outputs[index][n2] = tile[index]


@numba.njit(**JIT_OPTIONS)
def compute_in_out_splits(inputs: int, weight: int, partials: int, shape: Any, split_count: int, element: Any) -> None:
    # One split owns a range of input features. `shape` is (rows, out_features, in_features).
    # It reads three weight rows at a time, from three streams, against tiles of four input rows.
    # It writes its partial sums [rows rounded up to a multiple of 4, out_features].
    # With many rows there is one split, whose output features the threads share.
    row_count, out_features, in_features = shape
    if row_count >= _MIN_PANEL_ROWS:
        thread, thread_count = get_thread_index(), get_thread_count()
        first, end = out_features * thread // thread_count, out_features * (thread + 1) // thread_count
        columns, target = (weight + get_byte_count(element) * first, out_features), (partials + 4 * first, out_features)
        multiply_panels(inputs, columns, target, (row_count, end - first, in_features), True, element)
        return
    padded_count = (row_count + 3) // 4 * 4
    for split in range(get_thread_index(), split_count, get_thread_count()):
        first, end = in_features * split // split_count, in_features * (split + 1) // split_count
        stride, output = (end - first + 2) // 3, partials + 4 * split * padded_count * out_features
        sums = get_row(output, 0, 0)
        for index in range(padded_count * out_features):
            sums[index] = 0
        for k0 in range(first, first + stride):
            k1, k2 = min(k0 + stride, end - 1), min(k0 + 2 * stride, end - 1)
            scale1, scale2 = np.float32(k0 + stride < end), np.float32(k0 + 2 * stride < end)
            weight_rows = _get_three_rows(weight, (k0, k1, k2), out_features, element)
            for row in range(0, row_count, 4):
                x0, x1, x2, x3 = get_four_rows(inputs, row, row_count - 1, in_features)
                factors = (
                    (x0[k0], scale1 * x0[k1], scale2 * x0[k2]),
                    (x1[k0], scale1 * x1[k1], scale2 * x1[k2]),
                    (x2[k0], scale1 * x2[k1], scale2 * x2[k2]),
                    (x3[k0], scale1 * x3[k1], scale2 * x3[k2]),
                )
                accumulate_tile(weight_rows, factors, get_four_rows(output, row, row + 3, out_features), out_features)


@numba.njit(**JIT_OPTIONS)
def _multiply_out_in(arguments: Any, element: Any) -> None:
    inputs, output, row_count, in_features = arguments[0], arguments[1], arguments[2], arguments[3]
    for index in range(arguments[5]):
        weight, out_features = arguments[6 + 2 * index], arguments[7 + 2 * index]
        compute_out_in_columns(inputs, weight, output, (row_count, out_features, in_features), arguments[4], element)
        output += 4 * out_features


@numba.njit(**JIT_OPTIONS)
def _multiply_in_out(arguments: Any, element: Any) -> None:
    shape = arguments[2], arguments[4], arguments[3]
    compute_in_out_splits(arguments[0], arguments[5], arguments[1], shape, arguments[6], element)


def get_split_count(row_count: int) -> int:
    return 1 if row_count >= _MIN_PANEL_ROWS else min(torch.get_num_threads(), _MAX_SPLITS)


# Each is compiled on its first use, and cached on disk under its name.
def _multiply_out_in_float32(arguments: Any) -> None:
    _multiply_out_in(arguments, FLOAT32)


def _multiply_out_in_bfloat16(arguments: Any) -> None:
    _multiply_out_in(arguments, BFLOAT16)


def _multiply_in_out_float32(arguments: Any) -> None:
    _multiply_in_out(arguments, FLOAT32)


def _multiply_in_out_bfloat16(arguments: Any) -> None:
    _multiply_in_out(arguments, BFLOAT16)


def multiply_out_in(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`x @ torch.cat(weights).T` for contiguous float32 `x` [..., K] and contiguous `weights` [N, K] of one dtype."""
    segments = [value for weight in weights for value in (weight.data_ptr(), weight.shape[0])]
    *leading_sizes, in_features = x.shape
    output = x.new_empty((*leading_sizes, out_features := sum(segments[1::2])))
    kernel = _multiply_out_in_float32 if weights[0].dtype == torch.float32 else _multiply_out_in_bfloat16
    sizes = x.numel() // in_features, in_features, out_features, len(weights)
    launch_kernel(kernel, x.data_ptr(), output.data_ptr(), *sizes, *segments)
    return output


def multiply_in_out(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for contiguous float32 `x` [..., K] and a `weight` [N, K] whose transpose is contiguous."""
    out_features, in_features = weight.shape
    split_count = get_split_count(row_count := x.numel() // in_features)
    partials = x.new_empty((split_count, (row_count + 3) // 4 * 4, out_features))
    kernel = _multiply_in_out_float32 if weight.dtype == torch.float32 else _multiply_in_out_bfloat16
    sizes = row_count, in_features, out_features
    launch_kernel(kernel, x.data_ptr(), partials.data_ptr(), *sizes, weight.data_ptr(), split_count)
    output = partials[0, :row_count] if split_count == 1 else partials[:, :row_count].sum(0)
    return output.view(*x.shape[:-1], out_features)
