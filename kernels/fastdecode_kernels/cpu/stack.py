"""All float32 layers of a pass in one launch. Between two matmuls, a PyTorch call costs more than its arithmetic."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.cpu.attention import compute_attention
from fastdecode_kernels.cpu.delta_layer import RecurrentBatch, compute_delta_layer
from fastdecode_kernels.cpu.elementwise import add_vector, apply_activation, apply_norm, apply_rope, compute_sigmoid
from fastdecode_kernels.cpu.expert_layer import add_routed_experts
from fastdecode_kernels.cpu.matmul import compute_in_out_splits, compute_out_in_columns, get_split_count
from fastdecode_kernels.cpu.memory import FLOAT32, INT64, get_record, get_row, to_row_pointer, to_void_pointer
from fastdecode_kernels.cpu.parallel import (
    JIT_OPTIONS,
    call_kernel,
    get_kernel_address,
    get_thread_count,
    get_thread_index,
    launch_kernel,
    wait_for_threads,
)
from fastdecode_kernels.cpu.records import BATCH, LAYER, LAYER_CACHE, LINEAR, NORM, WEIGHT, StackRecords

_UNBOUNDED = 2**31  # the length of an array of records, which is not checked


@numba.njit(**JIT_OPTIONS)
def _multiply_inputs(batch: Any, linear: Any) -> None:
    """From `batch.inputs` to `batch.outputs`, between two barriers. `_finish_output` completes a token's result."""
    weights, output = numba.carray(to_void_pointer(batch.weights), _UNBOUNDED, WEIGHT), batch.outputs
    wait_for_threads()
    for index in range(linear.first_weight, linear.first_weight + linear.weight_count):
        address, shape = weights[index].address, (batch.token_count, weights[index].out_features, linear.in_features)
        if linear.is_transposed:
            compute_in_out_splits(batch.inputs, address, output, shape, batch.split_count, FLOAT32)
        else:
            compute_out_in_columns(batch.inputs, address, output, shape, linear.out_features, FLOAT32)
        output += 4 * shape[1]
    wait_for_threads()


@numba.njit(**JIT_OPTIONS)
def _finish_output(batch: Any, linear: Any, token: int) -> Any:
    """Adds the partial sums and the biases. Returns a pointer to the token's output."""
    weights, size = numba.carray(to_void_pointer(batch.weights), _UNBOUNDED, WEIGHT), linear.out_features
    output, part = get_row(batch.outputs, token, size), batch.outputs
    for split in range(1, batch.split_count if linear.is_transposed else 0):
        add_vector(get_row(batch.outputs, split * ((batch.token_count + 3) // 4 * 4) + token, size), output, size)
    for index in range(linear.first_weight, linear.first_weight + linear.weight_count):
        if weights[index].bias:
            add_vector(get_row(weights[index].bias, 0, 0), get_row(part, token, size), weights[index].out_features)
        part += 4 * weights[index].out_features
    return output


@numba.njit(**JIT_OPTIONS)
def _append_to_cache(layer: Any, cache: Any, query_norm: Any, key_norm: Any, qkv: int, token: int) -> None:
    """Applies the q/k norms and RoPE to the token's projections at `qkv`, and stores its keys and values."""
    head_count, kv_head_count, size = layer.head_count, layer.kv_head_count, layer.head_size
    if query_norm.is_present and not layer.is_norm_per_head:
        apply_norm(query_norm, get_row(qkv, 0, size), get_row(qkv, 0, size), head_count * size)
        apply_norm(key_norm, get_row(qkv, head_count, size), get_row(qkv, head_count, size), kv_head_count * size)
    key_values = qkv + 4 * head_count * layer.query_stride
    for index in range(head_count + kv_head_count):
        head = (
            get_row(qkv, index, layer.query_stride)
            if index < head_count
            else get_row(key_values, index - head_count, size)
        )
        if query_norm.is_present and layer.is_norm_per_head:
            apply_norm(query_norm if index < head_count else key_norm, head, head, size)
        apply_rope(head, get_row(cache.cos_sin, token, 2 * cache.pair_count), cache.pair_count)
    slot = to_row_pointer(cache.slots, 0, 0, INT64)[token]
    for index in range(2 * kv_head_count):
        target_cache = cache.keys if index < kv_head_count else cache.values
        target = get_row(target_cache + index % kv_head_count * cache.head_bytes, slot, size)
        source = get_row(key_values, index, size)
        for dim in range(size):
            target[dim] = source[dim]


@numba.njit(**JIT_OPTIONS)
def _add_residual(batch: Any, linear: Any, output_norm: Any, next_norm: Any) -> None:
    """Multiplies by `linear`, adds the result to the residual, and normalizes that as the next input."""
    _multiply_inputs(batch, linear)
    size = linear.out_features
    for token in range(get_thread_index(), batch.token_count, get_thread_count()):
        update, residual = _finish_output(batch, linear, token), get_row(batch.residual, token, size)
        if output_norm.is_present:
            apply_norm(output_norm, update, update, size)
        add_vector(update, residual, size)
        apply_norm(next_norm, residual, get_row(batch.inputs, token, size), size)


@numba.njit(**JIT_OPTIONS)
def _run_layers(address: int) -> None:
    # The threads share each matmul by output features, attention by work items, and all else by tokens.
    # They read the residual, the weights and the cache.
    # They write the new keys and values, and leave the normalized last hidden states in `batch.inputs`.
    batch = get_record(address, 0, BATCH)
    layers = numba.carray(to_void_pointer(batch.layers), _UNBOUNDED, LAYER)
    caches = numba.carray(to_void_pointer(batch.caches), _UNBOUNDED, LAYER_CACHE)
    linears = numba.carray(to_void_pointer(batch.linears), _UNBOUNDED, LINEAR)  # `LINEAR_NAMES` for each layer
    norms = numba.carray(to_void_pointer(batch.norms), _UNBOUNDED, NORM)  # `NORM_NAMES` for each, and the final one
    thread, thread_count, size = get_thread_index(), get_thread_count(), linears[0].in_features
    for token in range(thread, batch.token_count, thread_count):
        apply_norm(norms[0], get_row(batch.residual, token, size), get_row(batch.inputs, token, size), size)
    cache_index = 0
    for index in range(batch.layer_count):
        layer, first_norm = layers[index], 7 * index
        qkv, out, up, down = linears[4 * index], linears[4 * index + 1], linears[4 * index + 2], linears[4 * index + 3]
        _multiply_inputs(batch, qkv)
        for token in range(thread, batch.token_count, thread_count):
            _finish_output(batch, qkv, token)
        if layer.convolution_weight:
            call_kernel(batch.delta_kernel, (address, index, first_norm + 3, index - cache_index, qkv.out_features))
        else:
            cache, cache_index = caches[cache_index], cache_index + 1
            for token in range(thread, batch.token_count, thread_count):
                projections = batch.outputs + 4 * token * qkv.out_features
                _append_to_cache(layer, cache, norms[first_norm + 1], norms[first_norm + 2], projections, token)
            wait_for_threads()
            compute_attention(batch, layer, cache, batch.outputs, qkv.out_features, batch.inputs)
        _add_residual(batch, out, norms[first_norm + 4], norms[first_norm + 5])
        _multiply_inputs(batch, up)
        if layer.expert_count:
            router_logits = batch.outputs + 8 * down.in_features
            call_kernel(batch.expert_kernel, (address, index, router_logits, up.out_features, size))
        for token in range(thread, batch.token_count, thread_count):
            source, target = _finish_output(batch, up, token), get_row(batch.inputs, token, down.in_features)
            apply_activation(layer.activation, layer.is_gated, source, target, down.in_features)
            if layer.expert_count and down.in_features:
                shared_gate = compute_sigmoid(source[up.out_features - 1])
                for feature in range(down.in_features):
                    target[feature] *= shared_gate
        _add_residual(batch, down, norms[first_norm + 6], norms[first_norm + 7])


def _run_stack_kernel(arguments: Any) -> None:
    _run_layers(arguments[0])


def run_stack(
    records: StackRecords,
    embeddings: Tensor,
    positions: Tensor,
    get_layer: Callable[[int], tuple[Tensor, Tensor, Any]],
    recurrent_batch: RecurrentBatch | None = None,
) -> Tensor:
    """[T, H], [T] -> [T, H] after the final norm. `get_layer(index)` gives an attention layer's caches and metadata."""
    spec, (token_count, hidden_size), thread_count = records.spec, embeddings.shape, torch.get_num_threads()
    residual = embeddings.clone(memory_format=torch.contiguous_format)
    if spec.position_embeddings is not None:
        residual += spec.position_embeddings.detach().index_select(0, positions)
    angles = (positions[:, None] * rotary.inverse_frequencies.float() for rotary in spec.rotaries)
    tables = [torch.cat([a.cos(), a.sin()], 1).mul_(r.scale) for a, r in zip(angles, spec.rotaries, strict=True)]
    ropes = {None: (0, 0)} | {index: (table.data_ptr(), table.shape[1] // 2) for index, table in enumerate(tables)}
    caches, table_width = [], 0
    for index, rotary_index in enumerate(records.rotary_indices):
        keys, values, metadata = get_layer(index)
        table_width = metadata.block_tables.shape[1]
        cache = keys.data_ptr(), values.data_ptr(), 4 * keys.stride(0), metadata.block_tables.data_ptr(), table_width
        caches.append((*cache, metadata.slots.data_ptr(), *ropes[rotary_index]))
    if int(metadata.query_starts[-1]) != token_count:
        raise ValueError(f"The rows must own all {token_count} tokens, got {int(metadata.query_starts[-1])}.")

    split_count = get_split_count(token_count)
    output_row_count = (token_count + 3) // 4 * 4 * (split_count if records.has_transposed_weights else 1)
    inputs = embeddings.new_empty(token_count * records.max_in_features)
    outputs = embeddings.new_empty(output_row_count * records.max_out_features)
    scores = embeddings.new_empty(4 * thread_count, table_width * BLOCK_SIZE + 16)
    head_sums = embeddings.new_empty(8 * thread_count * records.max_head_size)  # and the queries
    expert_workspace = np.empty(token_count * records.expert_bytes_per_token, np.uint8)
    arrays = records.layers, records.norms, records.linears, records.weights, np.array(caches, LAYER_CACHE)
    row_tensors = metadata.query_starts, metadata.context_lengths, metadata.positions, metadata.subtree_ends
    fields = (
        *(len(spec.layers), *(array.ctypes.data for array in arrays), token_count, len(metadata.context_lengths)),
        *(*(tensor.data_ptr() for tensor in row_tensors), split_count),
        *(tensor.data_ptr() for tensor in (residual, inputs, outputs, scores)),
        *(scores.shape[1], head_sums.data_ptr()),
        *((get_kernel_address(compute_delta_layer), recurrent_batch.record.ctypes.data) if recurrent_batch else (0, 0)),
        *((get_kernel_address(add_routed_experts), expert_workspace.ctypes.data) if len(expert_workspace) else (0, 0)),
    )
    batch = np.array([fields], BATCH)
    launch_kernel(_run_stack_kernel, batch.ctypes.data)
    return residual.copy_(inputs[: token_count * hidden_size].view_as(residual))
