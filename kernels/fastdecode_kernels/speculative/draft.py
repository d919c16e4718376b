"""Grows each row's draft tree best-first, and writes it as the inputs of a forward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels import constants as cache_constants
from fastdecode_kernels.runtime import launch_kernel
from fastdecode_kernels.speculative import constants
from fastdecode_kernels.speculative.keys import (
    INPUT_WIDTH,
    LABEL_BITS,
    LABEL_COLUMN,
    LABEL_MASK,
    LENGTH_COLUMN,
    MAX_LENGTH_COLUMN,
    ORDER_COUNT,
    PAUSE_COLUMN,
    PROB_BITS,
    PROB_MASK,
    ROW_COLUMN,
    ROW_WIDTH,
    SALT_COLUMN,
    STATE_WIDTH,
    SUFFIX_LENGTH,
    TAG_MASK,
    TOKEN_BITS,
    TOKEN_MASK,
    get_history_offsets,
    get_table_offsets,
    get_tags,
)

_BLOCK_SIZE = tl.constexpr(cache_constants.BLOCK_SIZE)
_PROMPT_COLUMN, _MAX_DEPTH_COLUMN = tl.constexpr(constants.PROMPT_COLUMN), tl.constexpr(constants.MAX_DEPTH_COLUMN)
_MAX_SIZE_COLUMN = tl.constexpr(constants.MAX_SIZE_COLUMN)
_MAX_EDGE_PROB = tl.constexpr(constants.MAX_EDGE_PROB)
_CANDIDATE_COUNT = tl.constexpr(constants.SUFFIX_LENGTH * constants.ROW_WIDTH)
_LAST_NODE = tl.constexpr(constants.MAX_TREE_SIZE - 1)


@triton.jit
def _predict_children(
    suffix: tl.tensor,
    row: tl.tensor,
    salt: tl.tensor,
    label: tl.tensor,
    histories: tl.tensor,
    recycled_table: tl.tensor,
    recycled_slot_count: tl.tensor,
    warm_table: tl.tensor,
    warm_slot_count: tl.tensor,
    multipliers: tl.tensor,
    weights: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Token ids and probabilities [64]; a token that several sources predict is repeated with its total.

    Lane [s, 0] is the row's history at order s + 1. The other lanes of s are a row of the recycled table for s < 4,
    and of the warm table for the rest.
    """
    sources, columns = tl.arange(0, SUFFIX_LENGTH), tl.arange(0, ROW_WIDTH)[None, :]
    terms = ((suffix + 1) * multipliers)[None, :]
    history_keys = tl.sum(tl.where(columns <= sources[:, None], terms, 0), 1)
    is_recycled = sources < ORDER_COUNT
    keys = tl.sum(tl.where(columns <= sources[:, None] % ORDER_COUNT, terms, 0), 1) + tl.where(is_recycled, salt, 0)
    recycled_rows = recycled_table + get_table_offsets(keys, recycled_slot_count)
    warm_rows = warm_table + get_table_offsets(keys, warm_slot_count)
    entries = tl.load(recycled_rows[:, None] + columns, is_recycled[:, None], 0)
    entries += tl.load(warm_rows[:, None] + columns, ~is_recycled[:, None], 0)
    successors = tl.load(histories + get_history_offsets(history_keys, row))

    headers = tl.sum(tl.where(columns == 0, entries, 0), 1)
    levels = tl.where(is_recycled, (headers & LABEL_MASK) == label, (headers & 1) == 1)
    history_weights, low_weights, high_weights = weights
    table_weights = tl.where(
        (headers >> LABEL_BITS) == get_tags(keys), tl.where(levels, high_weights, low_weights), 0.0
    )
    history_weights = tl.where(((successors >> TOKEN_BITS) & TAG_MASK) == get_tags(history_keys), history_weights, 0.0)
    masses = table_weights[:, None] * (entries & PROB_MASK).to(tl.float32) / PROB_MASK
    masses = tl.reshape(tl.where(columns == 0, history_weights[:, None], masses), [_CANDIDATE_COUNT])
    token_ids = tl.where(columns == 0, (successors & TOKEN_MASK).to(tl.int32)[:, None], entries >> PROB_BITS)
    token_ids = tl.reshape(token_ids, [_CANDIDATE_COUNT])
    totals = tl.sum(tl.where(token_ids[:, None] == token_ids[None, :], masses[None, :], 0.0), 1)
    return token_ids, totals / (1 + tl.sum(table_weights + history_weights))


@triton.jit(do_not_specialize=["row_count", "recycled_slot_count", "warm_slot_count", "table_width", "vocab_size"])
def draft_kernel(
    row_inputs: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    recycled_table: tl.tensor,
    warm_table: tl.tensor,
    multiplier_values: tl.tensor,
    weight_values: tl.tensor,
    block_tables: tl.tensor,
    node_columns: tl.tensor,
    node_suffixes: tl.tensor,
    subtree_ends: tl.tensor,
    context_lengths: tl.tensor,
    slots: tl.tensor,
    row_count: tl.tensor,
    recycled_slot_count: tl.tensor,
    warm_slot_count: tl.tensor,
    table_width: tl.tensor,
    vocab_size: tl.tensor,
    GROUP_COUNT: tl.constexpr,
    NODE_COUNT: tl.constexpr,
) -> None:
    # One program owns one row.
    # It reads the row's state, and three tables for each node that it adds.
    # It writes the row's nodes in depth-first order.
    batch_row, nodes, orders = tl.program_id(0), tl.arange(0, NODE_COUNT), tl.arange(0, SUFFIX_LENGTH)
    row_inputs += batch_row * INPUT_WIDTH
    row, salt = tl.load(row_inputs + ROW_COLUMN), tl.load(row_inputs + SALT_COLUMN)
    label, length = tl.load(row_inputs + LABEL_COLUMN), tl.load(states + row * STATE_WIDTH + LENGTH_COLUMN)
    remaining_count = tl.load(row_inputs + MAX_LENGTH_COLUMN) - length - 1
    max_depth = tl.minimum(remaining_count - 1, tl.load(row_inputs + _MAX_DEPTH_COLUMN))
    max_depth = tl.where(tl.load(states + row * STATE_WIDTH + PAUSE_COLUMN) != 0, 0, max_depth)
    max_size, multipliers = tl.load(row_inputs + _MAX_SIZE_COLUMN), tl.load(multiplier_values + orders)
    weight_values += orders
    weights = tl.load(weight_values), tl.load(weight_values + SUFFIX_LENGTH), tl.load(weight_values + 2 * SUFFIX_LENGTH)

    # Nodes are numbered in the order of their creation. Until then, each is padding: a copy of the root.
    suffix = tl.load(states + row * STATE_WIDTH + orders)
    suffixes = tl.broadcast_to(suffix[None, :], [NODE_COUNT, SUFFIX_LENGTH])
    depths, indices, ends = tl.zeros([NODE_COUNT], tl.int32), nodes, nodes + 1
    frontier = tl.zeros(
        [NODE_COUNT, _CANDIDATE_COUNT], tl.int64
    )  # sort keys: probability, then the inverted parent and token
    path_prob, depth = tl.full([], 1.0, tl.float32), tl.full([], 0, tl.int32)
    for node in range(1, NODE_COUNT):
        token_ids, probs = _predict_children(
            suffix,
            row,
            salt,
            label,
            histories,
            recycled_table,
            recycled_slot_count,
            warm_table,
            warm_slot_count,
            multipliers,
            weights,
        )
        probs = tl.where(depth < max_depth, path_prob, 0.0) * tl.minimum(probs, _MAX_EDGE_PROB)
        sort_keys = probs.to(tl.int32, bitcast=True).to(tl.int64) << 32
        sort_keys = (sort_keys | (token_ids ^ TOKEN_MASK))[None, :] | ((nodes ^ _LAST_NODE) << TOKEN_BITS)[:, None]
        is_valid = (probs > 0) & (token_ids >= 0) & (token_ids < vocab_size)
        frontier = tl.where((nodes == node - 1)[:, None] & is_valid[None, :], sort_keys, frontier)
        best_key = tl.where(max_size > node, tl.max(tl.max(frontier, 1)), 0)
        frontier = tl.where(frontier == best_key, 0, frontier)
        path_prob = (best_key >> 32).to(tl.int32).to(tl.float32, bitcast=True)  # 0 if the frontier is empty

        is_parent = (nodes ^ _LAST_NODE) == ((best_key >> TOKEN_BITS) & _LAST_NODE)
        parent = tl.sum(tl.where(is_parent, (depths << 16) | (indices << 8) | ends, 0))
        depth, parent_index, index = (parent >> 16) + 1, (parent >> 8) & 255, parent & 255
        parent_suffix = tl.sum(tl.where(is_parent[:, None], suffixes, 0), 0)
        suffix = tl.sum(tl.where(orders[:, None] == orders[None, :] + 1, parent_suffix[None, :], 0), 1)
        suffix = tl.where(orders == 0, (best_key & TOKEN_MASK) ^ TOKEN_MASK, suffix)
        # The node becomes its parent's last child, and the nodes from that index on move up.
        new_node = tl.where(best_key > 0, node, -1)
        is_new, exists = nodes == new_node, nodes < new_node
        is_moved = exists & (indices >= index)
        is_ancestor = exists & (indices <= parent_index) & (ends > parent_index)
        ends = tl.where(is_new, index + 1, ends + (is_moved | is_ancestor).to(tl.int32))
        indices = tl.where(is_new, index, indices + is_moved.to(tl.int32))
        depths, suffixes = tl.where(is_new, depth, depths), tl.where(is_new[:, None], suffix[None, :], suffixes)

    token_count, tokens = row_count * NODE_COUNT, batch_row * NODE_COUNT + indices
    # The last token of a finished row may be past the model's last position.
    positions = tl.where(remaining_count > 0, length + depths, 0)
    tl.store(node_columns + tokens, tl.sum(tl.where(orders[None, :] == 0, suffixes, 0), 1))
    tl.store(node_columns + token_count + tokens, positions)
    tl.store(node_columns + 2 * token_count + tokens, length + depths + 1 - tl.load(row_inputs + _PROMPT_COLUMN))
    tl.store(node_suffixes + tokens[:, None] * SUFFIX_LENGTH + orders[None, :], suffixes)
    tl.store(subtree_ends + tokens, ends)
    tl.store(context_lengths + batch_row, length)
    for group in tl.static_range(GROUP_COUNT):
        table = block_tables + (group * row_count + batch_row) * table_width
        blocks = tl.load(table + (length + indices) // _BLOCK_SIZE).to(tl.int64)
        tl.store(slots + group * token_count + tokens, blocks * _BLOCK_SIZE + (length + indices) % _BLOCK_SIZE)


def allocate_trees(block_tables: Tensor, node_count: int) -> tuple[Tensor, ...]:
    """The fields of `fastdecode.speculative.device_drafter.DeviceTrees`."""
    group_count, row_count, _ = block_tables.shape
    token_count = row_count * node_count
    return (
        block_tables.new_empty((3, token_count), dtype=torch.int64),
        block_tables.new_empty((token_count, constants.SUFFIX_LENGTH), dtype=torch.int64),
        block_tables.new_empty(token_count),
        block_tables.new_empty(row_count),
        block_tables.new_empty((group_count, token_count), dtype=torch.int64),
    )


def build_trees(
    row_inputs: Tensor,
    states: Tensor,
    histories: Tensor,
    recycled_table: Tensor,
    warm_table: Tensor,
    multipliers: Tensor,
    weights: Tensor,
    block_tables: Tensor,
    node_count: int,
    vocab_size: int,
) -> tuple[Tensor, ...]:
    """All tensors are contiguous, and `node_count` is a power of two. `weights` [3, 8] are by source: of the history,
    and of the tables at the lower and the higher level."""
    trees, (group_count, row_count, table_width) = allocate_trees(block_tables, node_count), block_tables.shape
    launch_kernel(
        draft_kernel,
        row_count,
        *(row_inputs, states, histories, recycled_table, warm_table, multipliers, weights, block_tables),
        *trees,
        *(row_count, len(recycled_table), len(warm_table), table_width, vocab_size),
        GROUP_COUNT=group_count,
        NODE_COUNT=node_count,
        num_warps=4 if node_count <= 16 else 8,
    )
    return trees
