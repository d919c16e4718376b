"""Paged attention for heads that do not fit in one tile: latent attention's 576 dimensions, and Gemma 4's 512."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels import constants
from fastdecode_kernels.attention.tiles import LOG2_E, MIN_SCORE, add_scores, get_head_pointers, mask_heads
from fastdecode_kernels.runtime import (
    accumulate_dot,
    ceil_div,
    get_multiprocessor_count,
    launch_kernel,
    round_to_dtype,
)

BLOCK_SIZE = tl.constexpr(constants.BLOCK_SIZE)
_MAX_SPLIT_COUNT, _MIN_SPLIT_LENGTH = 32, 64


@triton.jit(
    do_not_specialize=[
        *("query_starts", "context_lengths", "block_tables", "positions", "subtree_ends", "table_stride"),
        *("token_count", "first_row", "tile_count", "split_count", "window"),
    ]
)
def wide_attention_kernel(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    subtree_ends: tl.tensor,
    table_stride: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    token_count: tl.tensor,
    first_row: tl.tensor,
    tile_count: tl.tensor,
    split_count: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    # One program owns BLOCK_M (token, query head) pairs of one row and KV head, and one split of their keys.
    # It reads that split from the cache, which already has the new tokens, BLOCK_K key dimensions at a time.
    # It writes the pairs' weighted means of values, and their log-sum-exps in base 2.
    split, tile_id = tl.program_id(0) % split_count, tl.program_id(0) // split_count
    kv_head, first_pair = tile_id % KV_HEAD_COUNT, tile_id // KV_HEAD_COUNT % tile_count * BLOCK_M
    row = first_row + tile_id // KV_HEAD_COUNT // tile_count
    row_start, context_length = tl.load(query_starts + row), tl.load(context_lengths + row)
    node_count = tl.load(query_starts + row + 1) - row_start
    if first_pair // GROUP_SIZE >= node_count:
        return
    pairs = first_pair + tl.arange(0, BLOCK_M)
    nodes, heads = pairs // GROUP_SIZE, kv_head * GROUP_SIZE + pairs % GROUP_SIZE
    tokens, pair_mask = row_start + nodes, nodes < node_count
    offsets = tokens.to(tl.int64) * (KV_HEAD_COUNT * GROUP_SIZE) + heads

    first_index = 0
    if window is not None:
        first_index = tl.maximum(context_length - window + 1, 0)
        query_positions = tl.load(positions + tokens, pair_mask, 0).to(tl.int32)
        first_positions = query_positions - (query_positions % window if IS_CHUNKED else window - 1)
    end_index = context_length + tl.minimum((first_pair + BLOCK_M - 1) // GROUP_SIZE + 1, node_count)
    split_length = tl.cdiv(end_index - first_index, split_count * BLOCK_N) * BLOCK_N
    start = first_index + split * split_length
    end = tl.minimum(start + split_length, end_index)

    maximum, denominator = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        sink_scores = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, float("-inf"))
        maximum = tl.maximum(maximum, sink_scores)
        denominator = tl.exp2(sink_scores - maximum)
    state = (maximum, denominator, tl.zeros([BLOCK_M, BLOCK_V], tl.float32))
    for first in range(start, end, BLOCK_N):
        indices = first + tl.arange(0, BLOCK_N)
        key_mask, key_nodes = indices < end, indices - context_length
        block_ids = tl.load(block_tables + row.to(tl.int64) * table_stride + indices // BLOCK_SIZE, key_mask, 0)
        slots = block_ids.to(tl.int64) * BLOCK_SIZE + indices % BLOCK_SIZE
        is_new = key_mask & (key_nodes >= 0)
        ends = tl.load(subtree_ends + row_start + key_nodes, is_new, node_count)
        visible = key_mask[None, :] & (key_nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < ends[None, :])
        if window is not None:
            key_positions = tl.where(is_new, tl.load(positions + row_start + key_nodes, is_new, 0), indices)
            visible &= key_positions[None, :] >= first_positions[:, None]
        query_pointers = query + offsets[:, None] * KEY_SIZE + tl.arange(0, BLOCK_K)[None, :]
        key_pointers = get_head_pointers(key_cache, key_cache_strides, slots, kv_head, BLOCK_K)
        scores = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first_dim in range(0, KEY_SIZE, BLOCK_K):
            is_inside = (first_dim + tl.arange(0, BLOCK_K) < KEY_SIZE)[None, :]
            queries = tl.load(query_pointers + first_dim, pair_mask[:, None] & is_inside, 0.0)
            keys = tl.load(key_pointers + first_dim * key_cache_strides[2], key_mask[:, None] & is_inside, 0.0)
            scores = accumulate_dot(queries, tl.trans(keys), scores)
        value_pointers = get_head_pointers(value_cache, value_cache_strides, slots, kv_head, BLOCK_V)
        values = tl.load(value_pointers, mask_heads(key_mask, VALUE_SIZE, BLOCK_V), 0.0)
        state = add_scores(state, scores, values, visible, scale, softcap)

    maximum, denominator, total = state
    denominator = tl.where(denominator == 0, 1.0, denominator)  # the split has no visible key
    offsets += split.to(tl.int64) * token_count * (KV_HEAD_COUNT * GROUP_SIZE)
    targets = means + offsets[:, None] * VALUE_SIZE + tl.arange(0, BLOCK_V)[None, :]
    result = round_to_dtype(total / denominator[:, None], means.dtype.element_ty)
    tl.store(targets, result, mask_heads(pair_mask, VALUE_SIZE, BLOCK_V))
    tl.store(log_sums + offsets, maximum + tl.log2(denominator), pair_mask)


def compute_wide_attention(
    query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: Any, config: Any
) -> Tensor:
    """As `compute_paged_attention`, except that padding tokens are written to their slots in block 0."""
    if value.shape[2] > constants.MAX_WIDE_VALUE_SIZE:
        raise ValueError(
            f"value must have a head size up to {constants.MAX_WIDE_VALUE_SIZE}, got {value.shape[2]}. Use the "
            "backend 'torch'."
        )
    key_cache.index_copy_(1, metadata.slots, key.transpose(0, 1))
    value_cache.index_copy_(1, metadata.slots, value.transpose(0, 1))
    (token_count, head_count, key_size), (_, kv_head_count, value_size) = query.shape, value.shape
    rows, group_size, block_m = range(len(metadata.context_lengths)), head_count // kv_head_count, 16
    launches = [
        (rows[: metadata.decode_row_count], ceil_div(metadata.max_tree_size * group_size, block_m)),
        (rows[metadata.decode_row_count :], ceil_div(metadata.max_chunk_length * group_size, block_m)),
    ]
    total_tile_count = max(1, sum(len(rows) * kv_head_count * tile_count for rows, tile_count in launches))
    max_length = min(metadata.block_tables.shape[1] * constants.BLOCK_SIZE, config.window or 2**31)
    split_count = 2 * get_multiprocessor_count(query.device) // total_tile_count
    split_count = max(1, min(split_count, max_length // _MIN_SPLIT_LENGTH, _MAX_SPLIT_COUNT))
    shape = split_count, token_count, head_count
    means = query.new_zeros(*shape, value_size, dtype=query.dtype if split_count == 1 else torch.float32)
    log_sums, block_tables = query.new_zeros(shape, dtype=torch.float32), metadata.block_tables.contiguous()
    for rows, tile_count in launches:
        launch_kernel(
            wide_attention_kernel,
            len(rows) * kv_head_count * tile_count * split_count,
            *(query.contiguous(), key_cache, value_cache),
            *((cache.stride(1), cache.stride(0), cache.stride(2)) for cache in (key_cache, value_cache)),
            *(metadata.query_starts.contiguous(), metadata.context_lengths.contiguous(), block_tables),
            *(metadata.positions.contiguous(), metadata.subtree_ends.contiguous(), block_tables.stride(0)),
            *(means, log_sums, token_count, rows.start, tile_count, split_count),
            *(float(config.scale), min(config.window, 2**30) or None, float(config.softcap) or None),
            None if config.sinks is None else config.sinks.contiguous(),
            KV_HEAD_COUNT=kv_head_count,
            GROUP_SIZE=group_size,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            IS_CHUNKED=config.is_chunked,
            BLOCK_M=block_m,
            BLOCK_N=16 if query.dtype == torch.float32 else 32,
            BLOCK_K=64,
            BLOCK_V=max(16, triton.next_power_of_2(value_size)),
            num_warps=8,
            num_stages=2,
        )
    if split_count == 1:
        return means[0]
    return (means * (log_sums / LOG2_E.value).softmax(0).unsqueeze(3)).sum(0).to(query.dtype)
