"""Launchers of the paged attention kernel: for any pass, and fused with q/k norm and RoPE for short passes."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastdecode_kernels import runtime
from fastdecode_kernels.attention.kernel import paged_attention_kernel
from fastdecode_kernels.attention.wide import compute_wide_attention
from fastdecode_kernels.constants import BLOCK_SIZE, MAX_HEAD_SIZE
from fastdecode_kernels.dependent_launch import Trigger, get_launch_options
from fastdecode_kernels.runtime import ceil_div, get_multiprocessor_count, launch_kernel

MAX_SPLIT_COUNT = 32
MAX_SMALL_TREE_PAIRS = 256  # (token, query head) pairs per KV head, up to which a tree uses tiles of 16


class AttentionTiles(NamedTuple):
    block_m: int  # (token, query head) pairs per program
    block_n: int  # context positions per iteration
    num_warps: int
    num_stages: int
    max_unsplit_length: int = 128  # for a shorter context, the merge costs more than splitting saves
    programs_per_multiprocessor: float = 2.0  # the context is split until the grid has this size
    trigger: int = Trigger.AFTER_WAIT
    preload_n: int = 0  # context positions that are loaded before the previous kernel ends


class QueryKeyTransform(NamedTuple):
    """RMSNorm per head with the gain `weight + norm_offset`, then RoPE. A tensor of None disables its step."""

    rotary_table: Tensor | None = None  # [T, 2, R] float32: cos and sin for the first R dimensions
    query_norm_weight: Tensor | None = None
    key_norm_weight: Tensor | None = None
    norm_epsilon: float = 0.0
    norm_offset: float = 0.0


def get_block_d(*head_sizes: int) -> int:
    if (head_size := max(head_sizes)) > MAX_HEAD_SIZE:
        raise ValueError(
            f"key and value must have head sizes up to {MAX_HEAD_SIZE}, got {head_sizes}. Use the backend 'torch'."
        )
    return max(32, triton.next_power_of_2(head_size))


def has_vector_loads(*head_sizes: int) -> bool:
    """Triton vectorizes the loads of a row only if its stride is a multiple of 16."""
    return all(head_size % 16 == 0 for head_size in head_sizes)


def select_tiles(like: Tensor, head_sizes: tuple[int, ...], is_small_tree: bool) -> AttentionTiles:
    """Tiles for the dtype and device of `like` that fit its shared memory and registers."""
    block_d, shared_bytes = get_block_d(*head_sizes), runtime.get_shared_memory_size(like.device)
    max_warp_count = 8 if shared_bytes > 64 << 10 else 4  # 256 threads; AMD has 64 KiB, and warps of 64 threads
    if like.dtype == torch.float32:
        return AttentionTiles(16, 16, 4 if block_d <= 64 else 8, 2 if block_d <= 128 else 1)
    if block_d >= 128 and not has_vector_loads(*head_sizes):  # each element takes its own registers
        if is_small_tree:
            return AttentionTiles(16, 4096 // block_d, max_warp_count, 2)
        return AttentionTiles(8192 // block_d, 4096 // block_d, max_warp_count, 2, 1024, 1.0)
    if is_small_tree:
        return AttentionTiles(16, 64, 4, 2) if block_d <= 128 else AttentionTiles(16, 32, max_warp_count, 2)
    if block_d == 256:
        return AttentionTiles(32, 32, max_warp_count, 2, 1024, 1.0)
    if block_d == 128 and shared_bytes < 200 << 10:  # before sm_90, and AMD
        return AttentionTiles(64, 32, 4, 3, 1024, 1.0)
    return AttentionTiles(128, 64, 8, 3 if block_d <= 64 else 2, 1024, 1.0)


def get_counter_count(device: torch.device) -> int:
    """The number of tiles up to which a launch can split the context."""
    return 2 * get_multiprocessor_count(device)


def _launch_rows(
    tensors: tuple[Tensor, ...],
    metadata: Any,
    config: Any,
    output: Tensor,
    rows: range,
    max_node_count: int,
    tiles: AttentionTiles,
    is_chain: bool = False,
    transform: QueryKeyTransform | None = None,
    counters: Tensor | None = None,
) -> None:
    query, key, value, key_cache, value_cache = tensors
    device, kv_head_count, block_d = query.device, key.shape[1], get_block_d(key.shape[2], value.shape[2])
    group_size = query.shape[1] // kv_head_count
    tile_count = ceil_div(max_node_count * group_size, tiles.block_m)
    total_tile_count = len(rows) * kv_head_count * tile_count
    if not total_tile_count:
        return
    max_length = min(metadata.block_tables.shape[1] * BLOCK_SIZE, config.window or 2**31)
    split_count = 1
    if max_length > tiles.max_unsplit_length and total_tile_count <= get_counter_count(device):
        split_count = int(tiles.programs_per_multiprocessor * get_multiprocessor_count(device)) // total_tile_count
        split_count = max(1, min(split_count, ceil_div(max_length, tiles.block_n), MAX_SPLIT_COUNT))
    partial_count = total_tile_count * split_count * tiles.block_m if split_count > 1 else 1
    if counters is None:
        allocate = torch.zeros if split_count > 1 else torch.empty
        counters = allocate(total_tile_count, dtype=torch.int32, device=device)

    is_fused, transform = transform is not None, transform or QueryKeyTransform()
    options = get_launch_options(device, enabled=is_fused)
    is_dense = key_cache.is_contiguous() and value_cache.stride() == key_cache.stride()
    can_prefetch = options["PDL"] and is_dense and (key_cache.data_ptr() | value_cache.data_ptr()) % 16 == 0
    block_tables = metadata.block_tables if metadata.block_tables.stride(1) == 1 else metadata.block_tables.contiguous()
    launch_kernel(
        paged_attention_kernel,
        total_tile_count * split_count,
        *tensors,
        *(tensor.stride() for tensor in (query, key, value)),
        *((cache.stride(1), cache.stride(0), cache.stride(2)) for cache in (key_cache, value_cache)),
        *(metadata.query_starts.contiguous(), metadata.context_lengths.contiguous(), block_tables),
        *(metadata.positions.contiguous(), metadata.slots.contiguous(), metadata.subtree_ends.contiguous()),
        *(block_tables.stride(0), output),
        torch.empty(partial_count, block_d, dtype=torch.float32, device=device),
        torch.empty(partial_count, dtype=torch.float32, device=device),
        *(counters, rows.start, tile_count, split_count, tiles.max_unsplit_length, int(tiles.trigger)),
        *(float(config.scale), min(config.window, 2**30) or None, float(config.softcap) or None),
        None if config.sinks is None else config.sinks.contiguous(),
        *transform,
        KV_HEAD_COUNT=kv_head_count,
        GROUP_SIZE=group_size,
        KEY_SIZE=key.shape[2],
        VALUE_SIZE=value.shape[2],
        ROTARY_SIZE=0 if transform.rotary_table is None else transform.rotary_table.shape[2],
        IS_CHAIN=is_chain,
        IS_FUSED=is_fused,
        IS_CHUNKED=config.is_chunked,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_T=min(tiles.block_m, tiles.block_n, 32),
        BLOCK_D=block_d,
        PRELOAD_N=tiles.preload_n,
        PREFETCH_THREADS=32 * tiles.num_warps if can_prefetch else 0,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **options,
    )


def compute_paged_attention(
    query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: Any, config: Any
) -> Tensor:
    """Writes `key` and `value` [T, Hkv, D] to the caches [Hkv, slots, D], and attends: `query` [T, Hq, D] -> same.

    `metadata` and `config` have the fields of fastdecode's `AttentionMetadata` and `AttentionConfig`. Decode rows and
    prefill rows are one launch each. A padding token's output is zero.
    """
    tensors = query, key, value, key_cache, value_cache
    if max(head_sizes := (key.shape[2], value.shape[2])) > MAX_HEAD_SIZE:
        return compute_wide_attention(*tensors, metadata, config)
    output = query.new_zeros(*query.shape[:2], value.shape[2])  # a quantized layer may take a scale from all tokens
    rows, decode_row_count = range(len(metadata.context_lengths)), metadata.decode_row_count
    is_small_tree = metadata.max_tree_size * (query.shape[1] // key.shape[1]) <= MAX_SMALL_TREE_PAIRS
    tiles = select_tiles(query, head_sizes, is_small_tree)
    _launch_rows(tensors, metadata, config, output, rows[:decode_row_count], metadata.max_tree_size, tiles)
    tiles = select_tiles(query, head_sizes, is_small_tree=False)
    _launch_rows(tensors, metadata, config, output, rows[decode_row_count:], metadata.max_chunk_length, tiles, True)
    return output


def compute_fused_attention(
    tensors: tuple[Tensor, ...],
    metadata: Any,
    config: Any,
    transform: QueryKeyTransform,
    counters: Tensor,
    tiles: AttentionTiles | None = None,
) -> Tensor:
    """`compute_paged_attention` of its five `tensors` after `transform`, in one dependent launch, for short rows.

    `counters` is an int32 tensor of at least `get_counter_count` zeros, which the kernel leaves as zeros. No kernel of
    the dependent chain may write `metadata`'s tensors.
    """
    query, key, value = tensors[:3]
    output = query.new_empty(*query.shape[:2], value.shape[2])
    rows = range(len(metadata.context_lengths))
    max_node_count = min(max(metadata.max_tree_size, metadata.max_chunk_length), len(query))
    tiles = tiles or select_tiles(query, (key.shape[2], value.shape[2]), is_small_tree=True)
    _launch_rows(tensors, metadata, config, output, rows, max_node_count, tiles, False, transform, counters)
    return output
