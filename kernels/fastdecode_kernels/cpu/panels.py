"""The matmul for many rows, which arithmetic bounds. It packs one operand, so a tile needs no horizontal sums."""

from typing import Any

import numba

from fastdecode_kernels.cpu.memory import (
    FLOAT32,
    allocate_stack_floats,
    get_byte_count,
    get_four_rows,
    get_row,
    load_float,
    to_row_pointer,
)
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS
from fastdecode_kernels.cpu.vector_loops import (
    PANEL_WIDTH,
    TILE_HEIGHT,
    compute_outer_tile,
    copy_panel_row,
    prefetch_line,
    transpose_four_rows,
)

_BLOCK_ELEMENTS = 2**16  # of the packed panels, which stay in the L2 cache
_MAX_BLOCK_LENGTH = 1024
_TILE_ELEMENTS = TILE_HEIGHT * PANEL_WIDTH
_PREFETCH_ROWS = 8


@numba.njit(inline="always", **JIT_OPTIONS)
def _pack_columns(source: int, stride: int, length: int, count: int, panels: int, element: Any) -> None:
    """`source` [length, count] -> [panels, length, PANEL_WIDTH]. Excess columns repeat the last."""
    for k in range(length):
        values = to_row_pointer(source, k, stride, element)
        for first in range(0, count, PANEL_WIDTH):
            prefetch_line(to_row_pointer(source, k + _PREFETCH_ROWS, stride, element), first)
            target = get_row(panels + 4 * first * length, k, PANEL_WIDTH)
            if first + PANEL_WIDTH <= count:
                copy_panel_row(values, first, target)
            else:
                for lane in range(PANEL_WIDTH):
                    target[lane] = load_float(values[min(first + lane, count - 1)])


@numba.njit(inline="always", **JIT_OPTIONS)
def _pack_rows(source: int, stride: int, length: int, count: int, panels: int) -> None:
    """As `_pack_columns`, for a float32 `source` [count, length]."""
    for first in range(0, count + -count % PANEL_WIDTH, 4):
        rows, lane = get_four_rows(source, min(first, count - 1), count - 1, stride), first % PANEL_WIDTH
        target = get_row(panels + 4 * lane, first - lane, length)
        transpose_four_rows(rows, length // 4, target)
        for k in range(length - length % 4, length):
            for index in range(4):
                target[k * PANEL_WIDTH + index] = rows[index][k]


@numba.njit(inline="always", **JIT_OPTIONS)
def _store_tile(sums: Any, shape: Any, output: int, strides: Any, accumulates: bool) -> None:
    """`shape` and `strides` are the tile's, by row and by column."""
    if shape == (TILE_HEIGHT, PANEL_WIDTH) and not accumulates:  # constant trip counts, for the usual case
        for row in range(TILE_HEIGHT if strides[1] == 1 else 0):
            copy_panel_row(sums, row * PANEL_WIDTH, get_row(output, row, strides[0]))
        for column in range(0 if strides[1] == 1 else PANEL_WIDTH):
            for row in range(TILE_HEIGHT):
                get_row(output, column, strides[1])[row] = sums[row * PANEL_WIDTH + column]
        return
    for row in range(shape[0]):
        for column in range(shape[1]):
            target = get_row(output + 4 * row * strides[0], column, strides[1])
            target[0] = sums[row * PANEL_WIDTH + column] + (target[0] if accumulates else FLOAT32)


@numba.njit(inline="always", **JIT_OPTIONS)
def multiply_panels(left: int, right: Any, output: Any, shape: Any, is_row_major: bool, element: Any) -> None:
    # The calling thread owns all of `left` [R, K] @ `right` [K, C]. `shape` is (R, C, K), with K above 0.
    # It reads `right` once, a block at a time, and `left` once for each block's columns.
    # `right` and `output` are (address, stride). Unless `is_row_major`, both are stored as their transposes.
    (row_count, column_count, in_features), sums = shape, get_row(allocate_stack_floats(_TILE_ELEMENTS), 0, 0)
    panels, block_count = allocate_stack_floats(_BLOCK_ELEMENTS), -(-in_features // _MAX_BLOCK_LENGTH)
    block_length = -(-in_features // block_count)
    block_width = _BLOCK_ELEMENTS // (block_length * PANEL_WIDTH) * PANEL_WIDTH
    right_strides, output_strides = ((right[1], 1), (output[1], 1)) if is_row_major else ((1, right[1]), (1, output[1]))
    for first_column in range(0, column_count, block_width):
        for first_k in range(0, in_features, block_length):
            length, count = min(block_length, in_features - first_k), min(block_width, column_count - first_column)
            source = right[0] + get_byte_count(element) * (first_k * right_strides[0] + first_column * right_strides[1])
            if is_row_major:
                _pack_columns(source, right[1], length, count, panels, element)
            else:
                _pack_rows(source, right[1], length, count, panels)
            for row in range(0, row_count, TILE_HEIGHT):
                rows, height = get_row(left + 4 * first_k, row, in_features), min(TILE_HEIGHT, row_count - row)
                for column in range(0, count, PANEL_WIDTH):
                    compute_outer_tile(rows, in_features, height, get_row(panels, column, length), length, sums)
                    target = output[0] + 4 * (row * output_strides[0] + (first_column + column) * output_strides[1])
                    _store_tile(sums, (height, min(PANEL_WIDTH, count - column)), target, output_strides, first_k > 0)
