"""The Triton kernel for attention of ragged token trees over a paged KV cache."""

import triton
import triton.language as tl

from fastdecode_kernels import constants
from fastdecode_kernels.attention.tiles import (
    LOG2_E,
    MIN_SCORE,
    get_head_pointers,
    load_heads,
    mask_heads,
    merge_splits,
    update_softmax,
)
from fastdecode_kernels.dependent_launch import prefetch_to_l2, wait_for_predecessor
from fastdecode_kernels.runtime import round_to_dtype

BLOCK_SIZE = tl.constexpr(constants.BLOCK_SIZE)


@triton.jit
def _attend_to_nodes(
    state: tl.tuple,
    query_tile: tl.tuple,
    row_info: tl.tuple,
    sources: tl.tuple,
    first_node: tl.tensor,
    end_node: tl.tensor,
    rotary_table: tl.tensor,
    norm_weight: tl.tensor,
    norm_epsilon: tl.tensor,
    norm_offset: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Adds BLOCK_T of the row's new tokens to `state`, and appends those from `first_owned_node` on to the cache."""
    queries, query_nodes, query_positions = query_tile
    row_start, kv_head, first_owned_node = row_info
    key, value, key_cache, value_cache, positions, slots, subtree_ends = sources
    nodes = first_node + tl.arange(0, BLOCK_T)
    tokens, node_mask = row_start + nodes, nodes < end_node
    keys = load_heads(
        key, key_strides, tokens, kv_head, node_mask, rotary_table, norm_weight, norm_epsilon, norm_offset,
        KEY_SIZE, ROTARY_SIZE, BLOCK_D,
    )  # fmt: skip
    value_pointers = get_head_pointers(value, value_strides, tokens, kv_head, BLOCK_D)
    values = tl.load(value_pointers, mask_heads(node_mask, VALUE_SIZE, BLOCK_D), 0.0)
    ends = tl.load(subtree_ends + tokens, node_mask, 0)
    is_owned = node_mask & (nodes >= first_owned_node)
    new_slots = tl.load(slots + tokens, is_owned, 0)
    visible = (nodes[None, :] <= query_nodes[:, None]) & (query_nodes[:, None] < ends[None, :])
    if window is not None:
        key_positions = tl.load(positions + tokens, node_mask, 0).to(tl.int32)
        visible &= key_positions[None, :] > query_positions[:, None] - window
    key_targets = get_head_pointers(key_cache, key_cache_strides, new_slots, kv_head, BLOCK_D)
    tl.store(key_targets, keys, mask_heads(is_owned, KEY_SIZE, BLOCK_D))
    value_targets = get_head_pointers(value_cache, value_cache_strides, new_slots, kv_head, BLOCK_D)
    tl.store(value_targets, values, mask_heads(is_owned, VALUE_SIZE, BLOCK_D))
    return update_softmax(state, queries, keys, values, visible, scale, softcap)


@triton.jit
def _load_context(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    block_table: tl.tensor,
    kv_head: tl.tensor,
    key_positions: tl.tensor,
    end: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """The keys and values at the `key_positions` below `end`, and zeros at the others."""
    mask = key_positions < end
    block_ids = tl.load(block_table + key_positions // BLOCK_SIZE, mask, 0)
    slots = block_ids.to(tl.int64) * BLOCK_SIZE + key_positions % BLOCK_SIZE
    key_pointers = get_head_pointers(key_cache, key_cache_strides, slots, kv_head, BLOCK_D)
    value_pointers = get_head_pointers(value_cache, value_cache_strides, slots, kv_head, BLOCK_D)
    keys = tl.load(key_pointers, mask_heads(mask, KEY_SIZE, BLOCK_D), 0.0)
    return keys, tl.load(value_pointers, mask_heads(mask, VALUE_SIZE, BLOCK_D), 0.0)


@triton.jit
def _mask_sequence(
    key_positions: tl.tensor, end: tl.tensor, query_positions: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """Which of the keys below `end`, all of which precede the queries, are visible to each query."""
    visible = key_positions[None, :] < end
    if window is not None:
        visible &= key_positions[None, :] > query_positions[:, None] - window
    return visible


@triton.jit(
    do_not_specialize=[
        *("query_starts", "context_lengths", "block_tables", "positions", "slots", "subtree_ends", "table_stride"),
        *("first_row", "tile_count", "max_split_count", "max_unsplit_length", "window", "trigger"),
    ]
)
def paged_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    subtree_ends: tl.tensor,
    table_stride: tl.tensor,
    output: tl.tensor,
    split_means: tl.tensor,
    split_log_sums: tl.tensor,
    counters: tl.tensor,
    first_row: tl.tensor,
    tile_count: tl.tensor,
    max_split_count: tl.tensor,
    max_unsplit_length: tl.tensor,
    trigger: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    rotary_table: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    norm_epsilon: tl.tensor,
    norm_offset: tl.tensor,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    IS_CHAIN: tl.constexpr,
    IS_FUSED: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRELOAD_N: tl.constexpr,
    PREFETCH_THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns BLOCK_M (token, query head) pairs of one row and KV head, and one split of their context.
    # It reads that split. The last split also reads the row's new keys and values, from the inputs, and the sinks.
    # It writes its tokens' cache slots, and the output if it is the last split to finish; else a partial result.
    split, tile_id = tl.program_id(0) % max_split_count, tl.program_id(0) // max_split_count
    kv_head = tile_id % KV_HEAD_COUNT
    first_pair = (tile_count - 1 - tile_id // KV_HEAD_COUNT % tile_count) * BLOCK_M  # a chain's longest tiles first
    row = first_row + tile_id // KV_HEAD_COUNT // tile_count
    row_start = tl.load(query_starts + row)
    node_count = tl.load(query_starts + row + 1) - row_start
    context_length = tl.load(context_lengths + row)
    block_table = block_tables + row.to(tl.int64) * table_stride
    first_node = first_pair // GROUP_SIZE
    end_node = tl.minimum((first_pair + BLOCK_M - 1) // GROUP_SIZE + 1, node_count)

    # The splits divide the visible context, not the width of the block table.
    first_visible = 0
    if window is not None:
        first_visible = tl.maximum(context_length + (first_node if IS_CHAIN else 0) - window + 1, 0)
    visible_length = tl.maximum(context_length - first_visible, 1)
    split_count = tl.where(visible_length > max_unsplit_length, max_split_count, 1)
    split_length = tl.cdiv(visible_length, split_count * BLOCK_N) * BLOCK_N
    split_count = tl.cdiv(visible_length, split_length)
    start = first_visible + split * split_length
    end = tl.minimum(start + split_length, context_length)
    is_active = (first_node < node_count) & (split < split_count)

    if PRELOAD_N > 0:  # earlier passes wrote the context, so it can be read while the previous kernel runs
        preloaded_positions, end = start + tl.arange(0, PRELOAD_N), tl.where(is_active, end, 0)
        preloaded_keys, preloaded_values = _load_context(
            key_cache, value_cache, key_cache_strides, value_cache_strides, block_table, kv_head, preloaded_positions,
            end, KEY_SIZE, VALUE_SIZE, BLOCK_D,
        )  # fmt: skip
        start += PRELOAD_N
    if PDL:
        if PREFETCH_THREADS > 0:  # noqa: SIM102 - the outer condition is resolved at compile time
            if is_active & (first_pair == 0):
                threads = tl.arange(0, PREFETCH_THREADS)
                blocks = start // BLOCK_SIZE + threads // 2
                block_mask = blocks * BLOCK_SIZE < end
                first_slots = tl.load(block_table + blocks, block_mask, 0).to(tl.int64) * BLOCK_SIZE
                offsets = kv_head.to(tl.int64) * key_cache_strides[1] + first_slots * KEY_SIZE
                BLOCK_BYTES: tl.constexpr = BLOCK_SIZE * KEY_SIZE * key_cache.dtype.element_ty.primitive_bitwidth // 8
                pointers = tl.where(threads % 2 == 0, key_cache + offsets, value_cache + offsets)
                prefetch_to_l2(pointers, tl.where(block_mask, BLOCK_BYTES, 0))
        wait_for_predecessor(trigger)
    if not is_active:
        return

    pairs = first_pair + tl.arange(0, BLOCK_M)
    nodes, heads = pairs // GROUP_SIZE, kv_head * GROUP_SIZE + pairs % GROUP_SIZE
    tokens, pair_mask = row_start + nodes, nodes < node_count
    queries = load_heads(
        query, query_strides, tokens, heads, pair_mask, rotary_table, query_norm_weight, norm_epsilon, norm_offset,
        KEY_SIZE, ROTARY_SIZE, BLOCK_D,
    )  # fmt: skip
    query_positions = nodes
    if window is not None:
        query_positions = tl.load(positions + tokens, pair_mask, 0).to(tl.int32)
    if IS_CHUNKED:  # a chunk starts where the window of its last position does
        query_positions += window - 1 - query_positions % window

    is_last_split = split == split_count - 1
    maximum, denominator = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        sink_scores = tl.where(is_last_split, tl.load(sinks + heads).to(tl.float32) * LOG2_E, float("-inf"))
        maximum = tl.maximum(maximum, sink_scores)
        denominator = tl.exp2(sink_scores - maximum)
    state = (maximum, denominator, tl.zeros([BLOCK_M, BLOCK_D], tl.float32))

    end_node = tl.where(is_last_split, end_node, 0)
    first_tree_node = 0
    if IS_CHAIN:  # the tokens before this tile's are ancestors of all of its tokens
        # Without a window, the loop takes whole tiles and needs no mask. The remainder is left to the loop over nodes.
        first_tree_node = first_node // BLOCK_N * BLOCK_N if window is None else first_node
        first_ancestor = 0 if window is None else tl.maximum(first_node - window + 1, 0)
        for first in range(first_ancestor, tl.minimum(first_tree_node, end_node), BLOCK_N):
            ancestors = first + tl.arange(0, BLOCK_N)
            key_mask = tl.full([BLOCK_N], True, tl.int1) if window is None else ancestors < first_node
            key_pointers = get_head_pointers(key, key_strides, row_start + ancestors, kv_head, BLOCK_D)
            value_pointers = get_head_pointers(value, value_strides, row_start + ancestors, kv_head, BLOCK_D)
            keys = tl.load(key_pointers, mask_heads(key_mask, KEY_SIZE, BLOCK_D), 0.0)
            values = tl.load(value_pointers, mask_heads(key_mask, VALUE_SIZE, BLOCK_D), 0.0)
            window_ends = query_positions - context_length if IS_CHUNKED else nodes
            ancestor_mask = None if window is None else _mask_sequence(ancestors, first_node, window_ends, window)
            state = update_softmax(state, queries, keys, values, ancestor_mask, scale, softcap)

    query_tile, row_info = (queries, nodes, query_positions), (row_start, kv_head, tl.cdiv(first_pair, GROUP_SIZE))
    sources = (key, value, key_cache, value_cache, positions, slots, subtree_ends)
    if IS_FUSED:  # outside the loop, the loads of the first nodes overlap with those of the queries
        state = _attend_to_nodes(
            state, query_tile, row_info, sources, first_tree_node, end_node, rotary_table, key_norm_weight,
            norm_epsilon, norm_offset, scale, softcap, window, key_strides, value_strides, key_cache_strides,
            value_cache_strides, KEY_SIZE, VALUE_SIZE, ROTARY_SIZE, BLOCK_T, BLOCK_D,
        )  # fmt: skip
        first_tree_node += BLOCK_T
    if PRELOAD_N > 0:
        preloaded_visible = _mask_sequence(preloaded_positions, end, query_positions, window)
        state = update_softmax(state, queries, preloaded_keys, preloaded_values, preloaded_visible, scale, softcap)
    for first in tl.range(first_tree_node, end_node, BLOCK_T, num_stages=1):
        state = _attend_to_nodes(
            state, query_tile, row_info, sources, first, end_node, rotary_table, key_norm_weight,
            norm_epsilon, norm_offset, scale, softcap, window, key_strides, value_strides, key_cache_strides,
            value_cache_strides, KEY_SIZE, VALUE_SIZE, ROTARY_SIZE, BLOCK_T, BLOCK_D,
        )  # fmt: skip

    for first in range(start, end, BLOCK_N):
        key_positions = first + tl.arange(0, BLOCK_N)
        keys, values = _load_context(
            key_cache, value_cache, key_cache_strides, value_cache_strides, block_table, kv_head, key_positions, end,
            KEY_SIZE, VALUE_SIZE, BLOCK_D,
        )  # fmt: skip
        visible = _mask_sequence(key_positions, end, query_positions, window)
        state = update_softmax(state, queries, keys, values, visible, scale, softcap)

    maximum, denominator, total = state
    denominator = tl.where(denominator == 0, 1.0, denominator)  # the whole split is outside this token's window
    result = total / denominator[:, None]
    output_strides = (KV_HEAD_COUNT * GROUP_SIZE * VALUE_SIZE, VALUE_SIZE, 1)
    targets = get_head_pointers(output, output_strides, tokens, heads, BLOCK_D)
    output_mask = mask_heads(pair_mask, VALUE_SIZE, BLOCK_D)
    if split_count == 1:
        tl.store(targets, round_to_dtype(result, output.dtype.element_ty), output_mask)
    else:
        split_log_sums += tile_id.to(tl.int64) * max_split_count * BLOCK_M
        split_means += tile_id.to(tl.int64) * max_split_count * BLOCK_M * BLOCK_D
        rows = split * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(split_means + rows[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], result, pair_mask[:, None])
        tl.store(split_log_sums + rows, maximum + tl.log2(denominator), pair_mask)
        tl.debug_barrier()  # every thread's stores precede the release
        if tl.atomic_add(counters + tile_id, 1, sem="acq_rel") == split_count - 1:
            tl.store(counters + tile_id, 0)
            merged = merge_splits(split_means, split_log_sums, split_count, pair_mask, BLOCK_M, BLOCK_D)
            tl.store(targets, round_to_dtype(merged, output.dtype.element_ty), output_mask)
