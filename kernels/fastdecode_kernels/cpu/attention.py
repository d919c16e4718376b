"""Attention of ragged token trees over the paged cache, which already holds the new tokens."""

from typing import Any

import numba
import numpy as np

from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.cpu.elementwise import compute_exp, compute_sigmoid
from fastdecode_kernels.cpu.memory import FLOAT32, INT32, INT64, get_four_rows, get_row, load_float, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, get_thread_count, get_thread_index
from fastdecode_kernels.cpu.tiles import compute_dot_tile
from fastdecode_kernels.cpu.vector_loops import VECTOR_WIDTH, accumulate_vector_rows

_PREFETCH_BYTES = 2048
_NEGATIVE_INFINITY = np.float32(-np.inf)


@numba.njit(**JIT_OPTIONS)
def _get_three_slots(cache: int, table: Any, first: int, end: int, head_size: int) -> Any:
    """Pointers to the head's vectors at three table indices from `first`. Those from `end` on repeat the last."""
    second, third = min(first + 1, end - 1), min(first + 2, end - 1)
    return (
        get_row(cache, table[first // BLOCK_SIZE] * BLOCK_SIZE + first % BLOCK_SIZE, head_size),
        get_row(cache, table[second // BLOCK_SIZE] * BLOCK_SIZE + second % BLOCK_SIZE, head_size),
        get_row(cache, table[third // BLOCK_SIZE] * BLOCK_SIZE + third % BLOCK_SIZE, head_size),
    )


@numba.njit(**JIT_OPTIONS)
def _flip_negative(bits: Any) -> Any:
    """Maps the bits of a float32 to an int32 in the same order, and back."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@numba.njit(**JIT_OPTIONS)
def _convert_to_weights(batch: Any, layer: Any, row: int, node: int, scores: Any, first: int, end: int) -> None:
    """Masks one query's `scores` from index `first` to `end`, and applies the softmax."""
    start, length = to_row_pointer(batch.query_starts, 0, 0, INT32)[row], _get_context_length(batch, row)
    positions = to_row_pointer(batch.positions, start, 1, INT64)
    subtree_ends = to_row_pointer(batch.subtree_ends, start, 1, INT32)
    oldest, scale = positions[node] - layer.window + 1 if layer.window else 0, layer.scale
    if layer.softcap:
        for index in range(first, end):
            scores[index] = layer.softcap * np.tanh(scores[index] * scale / layer.softcap)
        scale = np.float32(1)
    for index in range(first, min(oldest, length)):
        scores[index] = _NEGATIVE_INFINITY
    for other in range(end - length):
        if not other <= node < subtree_ends[other] or positions[other] < oldest:
            scores[length + other] = _NEGATIVE_INFINITY
    max_key, total = np.int32(-(2**31)), FLOAT32
    for index in range(first, end):  # LLVM vectorizes a maximum of integers, but not one of floats that may be NaN
        max_key = max(max_key, _flip_negative(np.float32(scores[index]).view(np.int32)))
    maximum = load_float(_flip_negative(max_key))
    for index in range(first, end):
        scores[index] = compute_exp((scores[index] - maximum) * scale)
    for index in range(first, end):
        total += scores[index]
    factor = np.float32(1) / total
    for index in range(first, end):
        scores[index] *= factor


@numba.njit(**JIT_OPTIONS)
def _accumulate_values(values: int, table: Any, first: int, end: int, head_size: int, weights: Any, sums: Any) -> None:
    """Adds to each of 4 `sums` the head's values from the table index `first` to `end`, times its `weights`."""
    tail_start = head_size - head_size % (2 * VECTOR_WIDTH)
    while first < end:
        count = min(end - first, BLOCK_SIZE - first % BLOCK_SIZE)
        rows = get_row(values, table[first // BLOCK_SIZE] * BLOCK_SIZE + first % BLOCK_SIZE, head_size)
        for column in range(0, tail_start, 2 * VECTOR_WIDTH):
            accumulate_vector_rows(rows, count, head_size, weights, first, sums, column)
        for column in range(tail_start, head_size):
            for index in range(4):
                for row in range(count):
                    sums[index][column] += weights[index][first + row] * rows[row * head_size + column]
        first += count


@numba.njit(**JIT_OPTIONS)
def _get_context_length(batch: Any, row: int) -> Any:
    return np.int64(to_row_pointer(batch.context_lengths, 0, 0, INT32)[row])


@numba.njit(**JIT_OPTIONS)
def compute_attention(batch: Any, layer: Any, cache: Any, qkv: int, qkv_size: int, output: int) -> None:
    # One work item owns four queries of a row that share a key/value head. The threads take turns.
    # It reads that head's keys and values, from the first that any of the row's tokens sees.
    # It writes the queries' outputs [T, heads * head_size].
    starts, head_size, item = to_row_pointer(batch.query_starts, 0, 0, INT32), layer.head_size, 0
    group_size, thread, thread_count = layer.head_count // layer.kv_head_count, get_thread_index(), get_thread_count()
    score_rows = get_four_rows(batch.scores, 4 * thread, 4 * thread + 3, batch.score_stride)
    sums = get_four_rows(batch.head_sums, 4 * thread, 4 * thread + 3, head_size)
    queries = batch.head_sums + 4 * 4 * (thread_count + thread) * head_size
    for row in range(batch.row_count):
        table, length = (
            to_row_pointer(cache.block_tables, row, cache.table_width, INT32),
            _get_context_length(batch, row),
        )
        first = max(0, length - layer.window + 1) if layer.window else 0
        query_count = (starts[row + 1] - starts[row]) * group_size
        for kv_head in range(layer.kv_head_count):
            keys, values = cache.keys + kv_head * cache.head_bytes, cache.values + kv_head * cache.head_bytes
            first_head = qkv + 4 * kv_head * group_size * layer.query_stride
            for first_query in range(0, query_count, 4):
                item += 1
                if item % thread_count != thread:
                    continue
                count = min(4, query_count - first_query)
                end = length + (first_query + count - 1) // group_size + 1
                for index in range(4):
                    node, head = divmod(first_query + min(index, count - 1), group_size)
                    source = get_row(first_head + 4 * head * layer.query_stride, starts[row] + node, qkv_size)
                    target = get_row(queries, index, head_size)
                    for dim in range(head_size):
                        target[dim], sums[index][dim] = source[dim], FLOAT32
                query_rows = get_four_rows(queries, 0, 3, head_size)
                for key in range(first, end, 3):
                    key_rows = _get_three_slots(keys, table, key, end, head_size)
                    tile = compute_dot_tile(key_rows, query_rows, head_size, _PREFETCH_BYTES, 4 * VECTOR_WIDTH)
                    for index in range(4):
                        score_rows[index][key], score_rows[index][key + 1], score_rows[index][key + 2] = tile[index]
                for index in range(count):
                    node = (first_query + index) // group_size
                    _convert_to_weights(batch, layer, row, node, score_rows[index], first, end)
                _accumulate_values(values, table, first, end, head_size, score_rows, sums)
                for index in range(count):
                    node, head = divmod(first_query + index, group_size)
                    output_index = (starts[row] + node) * layer.head_count + kv_head * group_size + head
                    target = get_row(output, output_index, head_size)
                    for dim in range(head_size):
                        target[dim] = sums[index][dim]
                    gates = get_row(first_head + 4 * head * layer.query_stride, starts[row] + node, qkv_size)
                    for dim in range(layer.query_stride - head_size):
                        target[dim] *= compute_sigmoid(gates[head_size + dim])
