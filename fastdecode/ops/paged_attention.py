"""Attention of ragged token trees over a paged KV cache: metadata, static-shape PyTorch version, Triton operator."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.ops.attention import (
    AttentionConfig,
    build_additive_mask,
    compute_grouped_attention,
    get_first_visible_positions,
)
from fastdecode.ops.backend import verify_kernel
from fastdecode.ops.library import register_operator
from fastdecode_kernels.constants import BLOCK_SIZE, MAX_WIDE_VALUE_SIZE


class AttentionMetadata(NamedTuple):
    """Describes T new tokens in B rows. Each row's tokens are a tree in preorder that extends the row's context.

    Token i of a row attends to the context, and to token j of the row if `j <= i < subtree_ends[j]`. Siblings have
    `subtree_ends[j] = j + 1`, and a chain of Q tokens has Q. With a window, token i attends only to positions above
    `positions[i] - window`; table entries for context before every token's window may be stale.

    A row may have no tokens. Tokens from `query_starts[-1]` on are padding: they must not be written to the cache
    outside block 0, which no row owns, and their output is unspecified.
    """

    query_starts: Tensor  # [B + 1] int32: row b owns tokens query_starts[b] to query_starts[b + 1]
    context_lengths: Tensor  # [B] int32: tokens that are already in the cache
    block_tables: Tensor  # [B, N] int32: position p is in slot block_tables[b, p // BLOCK_SIZE] * BLOCK_SIZE + p % ...
    positions: Tensor  # [T] int64: the context length plus the token's depth
    slots: Tensor  # [T] int64: where token i's key and value go, which is the slot of position context_length + i
    subtree_ends: Tensor  # [T] int32, relative to the row's first token
    decode_row_count: int  # the first rows are decode trees; the others are prefill chains
    max_tree_size: int  # an upper bound on the tokens of a decode row
    max_chunk_length: int  # an upper bound on the tokens of a prefill row; 0 if there is none


def compute_static_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    metadata: AttentionMetadata,
    config: AttentionConfig,
) -> Tensor:
    """Writes `key` and `value` [T, Hkv, D] to the caches [Hkv, slots, D], and attends: `query` [T, Hq, D] -> same.

    It gathers each row's blocks and never reads a tensor's values on the host, so a graph can capture it.
    """
    key_cache.index_copy_(1, metadata.slots, key.transpose(0, 1))
    value_cache.index_copy_(1, metadata.slots, value.transpose(0, 1))
    token_count, row_count = len(query), len(metadata.context_lengths)
    output = query.new_zeros(token_count + 1, query.shape[1], value.shape[2])  # the last token absorbs padding
    for rows, query_length in (
        (slice(0, metadata.decode_row_count), metadata.max_tree_size),
        (slice(metadata.decode_row_count, row_count), metadata.max_chunk_length),
    ):
        if rows.start == rows.stop:
            continue
        starts, ends = metadata.query_starts[:-1][rows, None].long(), metadata.query_starts[1:][rows, None].long()
        lengths, nodes = metadata.context_lengths[rows, None].long(), torch.arange(query_length, device=query.device)
        tokens = torch.minimum(starts + nodes, ends - 1).clamp(min=0)  # [B, Q]: padding repeats the row's last token
        indices = torch.arange(metadata.block_tables.shape[1] * BLOCK_SIZE, device=query.device)[None]  # [1, S]
        # A mask does not stop NaN, so a masked index reads one of the row's own slots.
        first = (lengths - config.window + 1).clamp(min=0) if config.window else torch.zeros_like(lengths)
        clamped = torch.maximum(torch.minimum(indices, lengths + ends - starts - 1), first)  # [B, S]
        slots = metadata.block_tables[rows].gather(1, clamped // BLOCK_SIZE) * BLOCK_SIZE + clamped % BLOCK_SIZE
        key_nodes = indices - lengths  # negative in the context
        key_tokens = (starts + key_nodes).clamp(0, token_count - 1)
        query_nodes = (tokens - starts)[:, :, None]
        is_ancestor = (key_nodes[:, None] <= query_nodes) & (query_nodes < metadata.subtree_ends[key_tokens][:, None])
        visible = (key_nodes < 0)[:, None] | is_ancestor  # [B, Q, S]
        if config.window:
            key_positions = torch.where(key_nodes < 0, indices, metadata.positions[key_tokens])
            visible &= (
                key_positions[:, None] >= get_first_visible_positions(metadata.positions[tokens], config)[..., None]
            )
        mask = build_additive_mask(visible, query.dtype).repeat(1, query.shape[1] // key.shape[1], 1)[:, None]
        keys, values = (cache[:, slots].transpose(0, 1) for cache in (key_cache, value_cache))
        attended = compute_grouped_attention(query[tokens].transpose(1, 2), keys, values, mask, config)  # [B, Q, Hq, D]
        targets = torch.where(starts + nodes < ends, tokens, token_count)
        output.index_copy_(0, targets.flatten(), attended.flatten(0, 1))
    return output[:token_count]


def _launch_attention(*arguments: Any) -> Tensor:
    from fastdecode_kernels.attention.paged import compute_paged_attention

    config_start = 5 + len(AttentionMetadata._fields)
    metadata, config = AttentionMetadata(*arguments[5:config_start]), AttentionConfig(*arguments[config_start:])
    query, key, value, key_cache, value_cache = arguments[:5]
    return compute_paged_attention(query, key, value, key_cache, value_cache, metadata, config)


_paged_attention = register_operator(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor query_starts, Tensor context_lengths, Tensor block_tables, Tensor positions, Tensor slots, "
    "Tensor subtree_ends, int decode_row_count, int max_tree_size, int max_chunk_length, "
    "float scale, int window, float softcap, Tensor? sinks, bool is_chunked) -> Tensor",
    _launch_attention,
    lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]),
)


def compute_kernel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    metadata: AttentionMetadata,
    config: AttentionConfig,
) -> Tensor:
    """`compute_static_attention` in Triton. It loads only the visible slots, and does not write padding tokens."""
    return _paged_attention(query, key, value, key_cache, value_cache, *metadata, *config)


def build_synthetic_metadata(
    trees: Sequence[tuple[int, Sequence[int]]], chains: Sequence[tuple[int, int]], device: torch.device
) -> AttentionMetadata:
    """Metadata for checks and timings, from (context length, subtree ends) and (context length, token count) rows.

    Blocks are interleaved between the rows, so the cache needs `block_tables.numel() + 1` blocks.
    """
    rows = [*trees, *((context_length, [count] * count) for context_length, count in chains)]
    width = max(context_length + len(ends) for context_length, ends in rows) // BLOCK_SIZE + 1
    tables = [[1 + column * len(rows) + row for column in range(width)] for row in range(len(rows))]
    positions, slots = [], []
    for table, (context_length, ends) in zip(tables, rows, strict=True):
        for node in range(len(ends)):
            positions.append(context_length + sum(end > node for end in ends[:node]))
            block, offset = divmod(context_length + node, BLOCK_SIZE)
            slots.append(table[block] * BLOCK_SIZE + offset)
    to_int32 = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    return AttentionMetadata(
        query_starts=to_int32([0, *itertools.accumulate(len(ends) for _, ends in rows)]),
        context_lengths=to_int32([context_length for context_length, _ in rows]),
        block_tables=to_int32(tables),
        positions=torch.tensor(positions, device=device),
        slots=torch.tensor(slots, device=device),
        subtree_ends=to_int32([end for _, ends in rows for end in ends]),
        decode_row_count=len(trees),
        max_tree_size=max((len(ends) for _, ends in trees), default=0),
        max_chunk_length=max((count for _, count in chains), default=0),
    )


def _check_attention_kernel(dtype: torch.dtype, head_size: int, value_size: int, device: torch.device) -> bool:
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    rows, config = ([(300, [3, 2, 3]), (5, [1])], [(20, 70)]), AttentionConfig(head_size**-0.5, window=280)
    metadata = build_synthetic_metadata(*rows, cpu)
    token_count, slot_count = len(metadata.slots), (metadata.block_tables.numel() + 1) * BLOCK_SIZE
    shapes = [(token_count, 2), (token_count, 1), (token_count, 1), (1, slot_count), (1, slot_count)]
    tensors = [torch.randn(*shape, head_size, generator=generator, device=cpu).to(dtype) for shape in shapes]
    tensors[2], tensors[4] = tensors[2][..., :value_size], tensors[4][..., :value_size]
    expected: list[Any] = [*(tensor.to(torch.float32, copy=True) for tensor in tensors), metadata, config]
    actual: list[Any] = [*(tensor.to(device) for tensor in tensors), build_synthetic_metadata(*rows, device), config]
    expected = [compute_static_attention(*expected), *expected[3:5]]  # the output and the caches
    actual = [compute_kernel_attention(*actual), *actual[3:5]]
    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    pairs = zip(actual, expected, strict=True)
    return all(torch.allclose(result.float().cpu(), reference, atol=tolerance) for result, reference in pairs)


def uses_attention_kernel(key_cache: Tensor, value_size: int | None = None) -> bool:
    """Whether `compute_kernel_attention` serves this cache's head size, dtype and device. The first call checks it.

    `value_size` is the values' head size, if it is smaller than the keys'.
    """
    dtype, sizes = key_cache.dtype, (key_cache.shape[-1], value_size or key_cache.shape[-1])
    if dtype not in (torch.float32, torch.float16, torch.bfloat16) or sizes[1] > MAX_WIDE_VALUE_SIZE:
        return False
    check = functools.partial(_check_attention_kernel, dtype, *sizes)
    return verify_kernel(f"paged attention ({dtype}, head sizes {sizes})", key_cache.device, check)
