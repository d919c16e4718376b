"""A pass of a few tokens through a stack of transformer layers, as one chain of dependent launches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastdecode_kernels.attention.paged import QueryKeyTransform, compute_fused_attention, get_counter_count
from fastdecode_kernels.layers.linear import (
    COUNTER_COUNT,
    NormedInput,
    can_fuse_norm,
    compute_linear,
    compute_linear_add_norm,
)
from fastdecode_kernels.layers.norm import compute_add_norm
from fastdecode_kernels.layers.rotary import compute_rotary_table
from fastdecode_kernels.layers.spec import LayerSpec, Linear, Norm, StackSpec

LayerCache = tuple[Tensor, Tensor, Any]  # key cache, value cache and attention metadata
StackTiles = Mapping[str, Any]  # `LinearTiles` for "qkv", "out", "up" and "down"; `AttentionTiles` for "attention"


def _launch_attention(
    layer: LayerSpec, qkv: Tensor, rotary_table: Tensor | None, cache: LayerCache, counters: Tensor, tiles: Any
) -> Tensor:
    key_cache, value_cache, metadata = cache
    kv_size = layer.kv_head_count * layer.head_size
    query, key, value = qkv.split_with_sizes([qkv.shape[1] - 2 * kv_size, kv_size, kv_size], 1)
    transform = QueryKeyTransform(rotary_table)
    if (query_norm := layer.query_norm) and (key_norm := layer.key_norm):
        if layer.is_norm_per_head:
            weights = (query_norm.weight, key_norm.weight)
            transform = QueryKeyTransform(rotary_table, *weights, query_norm.epsilon, query_norm.weight_offset)
        else:
            query, key = (
                compute_add_norm(query, query_norm, qkv.dtype)[0],
                compute_add_norm(key, key_norm, qkv.dtype)[0],
            )
    heads = tuple(tensor.view(tensor.shape[0], -1, layer.head_size) for tensor in (query, key, value))
    tensors = (*heads, key_cache, value_cache)
    return compute_fused_attention(tensors, metadata, layer.attention, transform, counters, tiles).flatten(1)


def _project_to_residual(
    inputs: Tensor,
    linear: Linear,
    tiles: Any,
    counters: Tensor,
    residual: Any,
    output_norm: Norm | None,
    next_norm: Any,
) -> tuple[NormedInput, Tensor | None]:
    """With `residual += output_norm(linear(inputs))`: `next_norm(residual)`, and `residual`."""
    if output_norm is None and can_fuse_norm(next_norm):
        return compute_linear_add_norm(inputs, linear, tiles, counters, residual, next_norm), residual
    delta = compute_linear(inputs, linear, tiles, counters, torch.float32)
    normed, residual = compute_add_norm(residual, next_norm, inputs.dtype, delta, output_norm, keep_residual=True)
    return NormedInput(normed), residual


def run_stack(
    stack: StackSpec, embeddings: Tensor, positions: Tensor, get_cache: Callable[[int], LayerCache], tiles: StackTiles
) -> Tensor:
    """`embeddings` [T, H] at `positions` [T] -> the hidden states [T, H] after the final norm.

    Every buffer is allocated by this call, so concurrent calls, stream captures and exceptions share no state.
    """
    dtype, device, layers = embeddings.dtype, embeddings.device, stack.layers
    caches = [get_cache(index) for index in range(len(layers))]  # this may launch kernels, so it precedes the chain
    counters = torch.zeros(max(COUNTER_COUNT, get_counter_count(device)), dtype=torch.int32, device=device)
    delta = None if stack.position_embeddings is None else torch.embedding(stack.position_embeddings, positions)
    first_norm = layers[0].attention_norm
    values, residual = compute_add_norm(embeddings, first_norm, dtype, delta, keep_residual=True, is_dependent=False)
    normed = NormedInput(values)
    rotary_tables = [compute_rotary_table(positions, rotary) for rotary in stack.rotaries]
    next_norms = [*(layer.attention_norm for layer in layers[1:]), stack.final_norm]
    for layer, cache, next_norm in zip(layers, caches, next_norms, strict=True):
        qkv = compute_linear(normed, layer.qkv, tiles["qkv"], counters)
        rotary_table = None if layer.rotary_index is None else rotary_tables[layer.rotary_index]
        attended = _launch_attention(layer, qkv, rotary_table, cache, counters, tiles.get("attention"))
        normed, residual = _project_to_residual(
            attended, layer.out, tiles["out"], counters, residual, layer.attention_output_norm, layer.mlp_norm
        )
        inner = compute_linear(normed, layer.up, tiles["up"], counters)
        normed, residual = _project_to_residual(
            inner, layer.down, tiles["down"], counters, residual, layer.mlp_output_norm, next_norm
        )
    if residual is None or normed.square_sums is None:
        return normed.values
    return compute_add_norm(residual, stack.final_norm, dtype)[0]
