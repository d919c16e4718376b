"""Convolution, the gated delta rule and the state update of recurrent layers, on float32 token trees.

`parents` [B, N] has each node's parent, and -1 for a root. It is None if every node is a root.
In a kernel, `trees` is the address of each row's state slot (0: the row's index), that of `parents`, B and N.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels.constants import L2_NORM_EPSILON
from fastdecode_kernels.cpu.elementwise import compute_sigmoid
from fastdecode_kernels.cpu.memory import FLOAT32, INT64, get_four_rows, get_row, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, get_thread_count, get_thread_index, launch_kernel

_ONE, _EPSILON = np.float32(1), np.float32(L2_NORM_EPSILON)


@numba.njit(**JIT_OPTIONS)
def _get_parent(parents: int, row: int, node_count: int, node: int) -> int:
    """The nodes below 0 are the chain of tokens in the row's state."""
    if node < 0:
        return node - 1
    return to_row_pointer(parents, row, node_count, INT64)[node] if parents else -1


@numba.njit(**JIT_OPTIONS)
def _add_scaled(source: Any, factor: Any, target: Any, length: int) -> None:
    for index in range(length):
        target[index] += factor * source[index]


@numba.njit(inline="always", **JIT_OPTIONS)
def _add_products(source: Any, factors: Any, factor_stride: int, target: Any, length: int) -> None:
    for index in range(length):
        target[index] += source[index] * factors[index * factor_stride]


@numba.njit(**JIT_OPTIONS)
def _compute_dot(first: Any, second: Any, length: int) -> Any:
    total = FLOAT32
    for index in range(length):
        total += first[index] * second[index]
    return total


@numba.njit(**JIT_OPTIONS)
def _get_slot(slots: int, row: int) -> int:
    return to_row_pointer(slots, 0, 0, INT64)[row] if slots else row


@numba.njit(**JIT_OPTIONS)
def convolve_nodes(trees: Any, sources: Any, outputs: int, sizes: Any, applies_silu: bool) -> None:
    # One thread owns a range of channels. It reads them from each node's ancestors or its state, and writes the node's.
    (slots, parents, row_count, node_count), (inputs, states, weight, bias) = trees, sources
    (channel_count, state_length, kernel_size), thread, thread_count = sizes, get_thread_index(), get_thread_count()
    first = channel_count * thread // thread_count
    length = channel_count * (thread + 1) // thread_count - first
    for token in range(row_count * node_count):
        row, node = token // node_count, token % node_count
        output = get_row(outputs + 4 * first, token, channel_count)
        for index in range(length):
            output[index] = get_row(bias, 0, 0)[first + index] if bias else FLOAT32
        for tap in range(kernel_size - 1, -1, -1):
            source_row = node + (row * node_count if node >= 0 else (_get_slot(slots, row) + 1) * state_length)
            source = get_row((inputs if node >= 0 else states) + 4 * first, source_row, channel_count)
            if kernel_size == 4:  # the usual size; LLVM vectorizes a load only if its stride is a constant
                _add_products(source, get_row(weight + 4 * tap, first, 4), 4, output, length)
            else:
                _add_products(source, get_row(weight + 4 * tap, first, kernel_size), kernel_size, output, length)
            node = _get_parent(parents, row, node_count, node)
        for index in range(length if applies_silu else 0):  # with two pointers that overlap, it would not be vectorized
            output[index] *= compute_sigmoid(output[index])


def _convolve_trees(arguments: Any) -> None:
    trees, sources = (
        (0, arguments[4], arguments[6], arguments[7]),
        (arguments[0], arguments[1], arguments[2], arguments[3]),
    )
    convolve_nodes(trees, sources, arguments[5], (arguments[8], arguments[9], arguments[10]), arguments[11] != 0)


def convolve_trees(
    inputs: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, parents: Tensor | None, applies_silu: bool
) -> Tensor:
    """`inputs` [B, N, C] after `states` [B, S, C], by `weight` [C, K] with K - 1 <= S -> [B, N, C]"""
    tensors = [None if tensor is None else tensor.contiguous() for tensor in (inputs, states, weight, bias, parents)]
    output, addresses = (
        inputs.new_empty(inputs.shape),
        (0 if tensor is None else tensor.data_ptr() for tensor in tensors),
    )
    sizes = *inputs.shape, states.shape[1], weight.shape[1]
    launch_kernel(_convolve_trees, *addresses, output.data_ptr(), *sizes, applies_silu)
    return output


@numba.njit(**JIT_OPTIONS)
def _multiply_state(first: Any, second: Any, state: int, first_sums: Any, second_sums: Any, shape: Any) -> None:
    """The products of two vectors [K] with the matrix [K, V] at `state`."""
    key_size, value_size = shape
    for index in range(value_size):
        first_sums[index] = second_sums[index] = 0
    for row in range(0, key_size, 4):
        s0, s1, s2, s3 = get_four_rows(state, row, row + 3, value_size)
        a0, a1, a2, a3 = first[row], first[row + 1], first[row + 2], first[row + 3]
        b0, b1, b2, b3 = second[row], second[row + 1], second[row + 2], second[row + 3]
        for index in range(value_size):
            x0, x1, x2, x3 = s0[index], s1[index], s2[index], s3[index]
            first_sums[index] += a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3
            second_sums[index] += b0 * x0 + b1 * x1 + b2 * x2 + b3 * x3


@numba.njit(**JIT_OPTIONS)
def _update_matrix(matrix: int, decay: Any, left: Any, right: Any, shape: Any) -> None:
    row_count, column_count = shape
    for row in range(row_count):
        values, factor = get_row(matrix, row, column_count), left[row]
        for column in range(column_count):
            values[column] = decay * values[column] + factor * right[column]


@numba.njit(**JIT_OPTIONS)
def scan_nodes(trees: Any, sources: Any, targets: Any, heads: Any, token_strides: Any, is_chain: bool) -> None:
    # One thread owns whole (row, head) pairs, whose state stays in its cache. It reads the state and the nodes' inputs.
    # It writes each node's output, and its decay, normalized key and written value, from which the state is updated.
    # If `is_chain`, there are no `parents`, and each node updates the state before the next one reads it.
    (slots, parents, row_count, node_count), (query, key, value, log_decay, beta, states) = trees, sources
    (head_count, value_size, key_head_count, key_size), (key_stride, value_stride) = heads, token_strides
    output, decays, keys, written = targets[0], get_row(targets[1], 0, 0), targets[2], targets[3]
    for pair in range(get_thread_index(), row_count * head_count, get_thread_count()):
        row, head = pair // head_count, pair % head_count
        key_offset, value_offset = 4 * (head * key_head_count // head_count) * key_size, 4 * head * value_size
        state = states + 4 * (_get_slot(slots, row) * head_count + head) * key_size * value_size
        for node in range(node_count):
            token = row * node_count + node
            index, node_value = token * head_count + head, get_row(value + value_offset, token, value_stride)
            node_query = get_row(query + key_offset, token, key_stride)
            raw_key, node_key = get_row(key + key_offset, token, key_stride), get_row(keys, index, key_size)
            node_output, node_written = get_row(output, index, value_size), get_row(written, index, value_size)
            key_scale = _ONE / np.sqrt(_compute_dot(raw_key, raw_key, key_size) + _EPSILON)
            query_scale = _ONE / np.sqrt(
                (_compute_dot(node_query, node_query, key_size) + _EPSILON) * np.float32(key_size)
            )
            for column in range(key_size):
                node_key[column] = raw_key[column] * key_scale
            _multiply_state(node_query, node_key, state, node_output, node_written, (key_size, value_size))
            decays[index] = np.exp(get_row(log_decay, 0, 0)[index])

            path_decay, ancestor = _ONE, node
            while ancestor >= 0:
                path_decay *= decays[index + (ancestor - node) * head_count]
                ancestor = _get_parent(parents, row, node_count, ancestor)
            for column in range(value_size):
                node_output[column] *= path_decay
                node_written[column] = node_value[column] - path_decay * node_written[column]
            path_decay, ancestor = decays[index], _get_parent(parents, row, node_count, node)
            while ancestor >= 0:
                other = index + (ancestor - node) * head_count
                other_key, other_written = get_row(keys, other, key_size), get_row(written, other, value_size)
                query_score = path_decay * _compute_dot(node_query, other_key, key_size)
                key_score = path_decay * _compute_dot(node_key, other_key, key_size)
                _add_scaled(other_written, query_score, node_output, value_size)
                _add_scaled(other_written, -key_score, node_written, value_size)
                path_decay, ancestor = path_decay * decays[other], _get_parent(parents, row, node_count, ancestor)
            strength, own_score = get_row(beta, 0, 0)[index], _compute_dot(node_query, node_key, key_size)
            for column in range(value_size):
                node_written[column] *= strength
                node_output[column] = (node_output[column] + own_score * node_written[column]) * query_scale
            if is_chain:
                _update_matrix(state, decays[index], node_key, node_written, (key_size, value_size))


def _scan_trees(arguments: Any) -> None:
    sources = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]
    targets = arguments[7], arguments[8], arguments[9], arguments[10]
    heads = arguments[13], arguments[14], arguments[15], arguments[16]
    trees, token_strides = (0, arguments[6], arguments[11], arguments[12]), (heads[2] * heads[3], heads[0] * heads[1])
    scan_nodes(trees, sources, targets, heads, token_strides, arguments[17] != 0)


def scan_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    parents: Tensor | None,
    is_chain: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The gated delta rule with L2-normalized `query` and `key` [B, N, Hk, K], for K a multiple of 4.

    `value` is [B, N, H, V], `log_decay` and `beta` are [B, N, H], and `states` is [B, H, K, V]. Returns the outputs
    [B, N, H, V], and the decays [B, N, H, 1, 1], keys [B, N, H, K] and written values of the state updates.
    If `is_chain`, each node follows the previous one, and the contiguous `states` are updated in place.
    """
    tensors = [None if t is None else t.contiguous() for t in (query, key, value, log_decay, beta, states, parents)]
    shapes = value.shape, (*beta.shape, 1, 1), (*beta.shape, key.shape[3]), value.shape
    output, *updates = results = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *results))
    launch_kernel(_scan_trees, *addresses, *value.shape, *key.shape[2:], is_chain)
    return output, updates


def _update_matrices(arguments: Any) -> None:
    # One thread owns whole (layer, slot, head) matrices. It reads each once, and writes it in place.
    states, decays, lefts, rights = arguments[0], get_row(arguments[1], 0, 0), arguments[2], arguments[3]
    layer_stride, layer_count, matrix_count = arguments[4], arguments[5], arguments[6]
    row_count, column_count = arguments[7], arguments[8]
    for index in range(get_thread_index(), layer_count * matrix_count, get_thread_count()):
        matrix = states + 4 * (index // matrix_count * layer_stride + index % matrix_count * row_count * column_count)
        left, right = get_row(lefts, index, row_count), get_row(rights, index, column_count)
        _update_matrix(matrix, decays[index], left, right, (row_count, column_count))


def update_states(states: Tensor, decay: Tensor, left: Tensor, right: Tensor) -> None:
    """`states = decay * states + outer(left, right)`. `states` [L, B, H, K, V] is dense but for its first stride."""
    tensors = [tensor.contiguous() for tensor in (decay, left, right)]
    sizes = states.stride(0), len(states), states.shape[1] * states.shape[2], *states.shape[3:]
    launch_kernel(_update_matrices, states.data_ptr(), *(tensor.data_ptr() for tensor in tensors), *sizes)
