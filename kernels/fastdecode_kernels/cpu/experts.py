"""The matmul of a mixture of experts: each run of rows is multiplied by its own expert's weight."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels.cpu.elementwise import ACTIVATIONS, apply_activation
from fastdecode_kernels.cpu.matmul import compute_out_in_columns
from fastdecode_kernels.cpu.memory import BFLOAT16, FLOAT32, INT64, get_row, to_row_pointer
from fastdecode_kernels.cpu.parallel import (
    JIT_OPTIONS,
    get_thread_count,
    get_thread_index,
    launch_kernel,
    wait_for_threads,
)


@numba.njit(**JIT_OPTIONS)
def _multiply_runs(arguments: Any, element: Any) -> None:
    # One thread owns the same range of output features in every expert, and reads only the experts that have rows.
    inputs, output, out_features, in_features = arguments[0], arguments[1], arguments[2], arguments[3]
    for run in range(arguments[4]):
        weight, row_count = arguments[5 + 2 * run], arguments[6 + 2 * run]
        compute_out_in_columns(inputs, weight, output, (row_count, out_features, in_features), out_features, element)
        inputs += 4 * row_count * in_features
        output += 4 * row_count * out_features


def _multiply_runs_float32(arguments: Any) -> None:
    _multiply_runs(arguments, FLOAT32)


def _multiply_runs_bfloat16(arguments: Any) -> None:
    _multiply_runs(arguments, BFLOAT16)


def multiply_expert_runs(x: Tensor, weight: Tensor, runs: list[tuple[int, int]]) -> Tensor:
    """Contiguous float32 `x` [P, K] by contiguous `weight` [E, N, K]. `runs` has (expert, row count) pairs."""
    output, address, stride = (
        x.new_empty(len(x), weight.shape[1]),
        weight.data_ptr(),
        weight.stride(0) * weight.itemsize,
    )
    segments = [value for expert, row_count in runs for value in (address + expert * stride, row_count)]
    kernel = _multiply_runs_float32 if weight.dtype == torch.float32 else _multiply_runs_bfloat16
    launch_kernel(kernel, x.data_ptr(), output.data_ptr(), *weight.shape[1:], len(runs), *segments)
    return output


@numba.njit(**JIT_OPTIONS)
def _multiply_pairs(inputs: int, weight: int, output: int, shape: Any, expert_ids: Any, order: Any) -> None:
    (pair_count, out_features, in_features), start = shape, 0
    for end in range(1, pair_count + 1):
        expert = expert_ids[order[start]]
        if end == pair_count or expert_ids[order[end]] != expert:
            addresses = inputs + 4 * start * in_features, weight + 4 * expert * out_features * in_features
            run_shape, target = (end - start, out_features, in_features), output + 4 * start * out_features
            compute_out_in_columns(addresses[0], addresses[1], target, run_shape, out_features, FLOAT32)
            start = end
    wait_for_threads()


@numba.njit(**JIT_OPTIONS)
def add_gated_experts(
    inputs: int, routing: Any, weights: Any, rows: int, output: int, sizes: Any, activation: int
) -> None:
    # The threads share each phase, with barriers between them: gather, up projection, gate, down projection and sum.
    # `rows` is a workspace of hidden_size + 3 * inner_size values for each (token, expert) pair.
    expert_ids, order = to_row_pointer(routing[0], 0, 0, INT64), to_row_pointer(routing[1], 0, 0, INT64)
    token_count, top_k, hidden_size, inner_size = sizes
    scores, pair_count = get_row(routing[2], 0, 0), token_count * top_k
    projected = rows + 4 * pair_count * hidden_size
    activated, thread, thread_count = projected + 8 * pair_count * inner_size, get_thread_index(), get_thread_count()
    for pair in range(thread, pair_count, thread_count):
        source, target = get_row(inputs, order[pair] // top_k, hidden_size), get_row(rows, pair, hidden_size)
        for index in range(hidden_size):
            target[index] = source[index]
    wait_for_threads()
    _multiply_pairs(rows, weights[0], projected, (pair_count, 2 * inner_size, hidden_size), expert_ids, order)
    for pair in range(thread, pair_count, thread_count):
        source, target = get_row(projected, pair, 2 * inner_size), get_row(activated, pair, inner_size)
        apply_activation(activation, True, source, target, inner_size)
    wait_for_threads()
    _multiply_pairs(activated, weights[1], rows, (pair_count, hidden_size, inner_size), expert_ids, order)
    for pair in range(pair_count):
        if order[pair] // top_k % thread_count == thread:
            source, target = get_row(rows, pair, hidden_size), get_row(output, order[pair] // top_k, hidden_size)
            score = scores[order[pair]]
            for index in range(hidden_size):
                target[index] += score * source[index]


def _run_gated_experts(arguments: Any) -> None:
    routing, weights = (arguments[1], arguments[2], arguments[3]), (arguments[4], arguments[5])
    sizes = arguments[8], arguments[9], arguments[10], arguments[11]
    add_gated_experts(arguments[0], routing, weights, arguments[6], arguments[7], sizes, arguments[12])


def run_gated_experts(
    x: Tensor, expert_ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """The sum of each token's gated MLPs: `x` [T, H], and int64 `expert_ids` and `scores` [T, k] -> [T, H].

    `gate_up` [E, 2 * I, H] and `down` [E, H, I] are contiguous. Everything but `expert_ids` is float32.
    """
    x, scores, ids = x.contiguous(), scores.contiguous(), expert_ids.numpy().ravel()
    order, (expert_count, hidden_size, inner_size) = ids.argsort(kind="stable"), down.shape
    if ids[order[0]] < 0 or ids[order[-1]] >= expert_count:
        raise IndexError(f"expert_ids must be in [0, {expert_count}), got {ids[order[0]]} to {ids[order[-1]]}.")
    workspace, output = np.empty(len(ids) * (hidden_size + 3 * inner_size), np.float32), x.new_zeros(x.shape)
    launch_kernel(
        _run_gated_experts,
        *(x.data_ptr(), ids.ctypes.data, order.ctypes.data, scores.data_ptr(), gate_up.data_ptr(), down.data_ptr()),
        *(workspace.ctypes.data, output.data_ptr(), *scores.shape, hidden_size, inner_size),
        ACTIVATIONS.index(activation),
    )
    return output
