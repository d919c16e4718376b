"""Accepts the path of each tree that the sampler chose, and stores what the pass has shown in the n-gram tables."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.runtime import launch_kernel
from fastdecode_kernels.speculative import constants
from fastdecode_kernels.speculative.keys import (
    INPUT_WIDTH,
    LABEL_BITS,
    LABEL_COLUMN,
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
    TOKEN_BITS,
    get_history_offsets,
    get_table_offsets,
    get_tags,
)

_PADDING, _REJECTED, _ACCEPTED = map(tl.constexpr, (constants.PADDING, constants.REJECTED, constants.ACCEPTED))
_POSITION_SHIFT = tl.constexpr(constants.POSITION_SHIFT)


@triton.jit(do_not_specialize=["row_count", "candidate_stride"])
def accept_kernel(
    row_inputs: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    candidates: tl.tensor,
    multipliers: tl.tensor,
    node_suffixes: tl.tensor,
    subtree_ends: tl.tensor,
    context_lengths: tl.tensor,
    slots: tl.tensor,
    sampled_token_ids: tl.tensor,
    invalid_flags: tl.tensor,
    results: tl.tensor,
    moves: tl.tensor,
    row_count: tl.tensor,
    candidate_stride: tl.tensor,
    GROUP_COUNT: tl.constexpr,
    NODE_COUNT: tl.constexpr,
) -> None:
    # One program owns one row.
    # It reads the row's tree, and the token that was sampled at each node.
    # It writes the row's state, history and next candidate, each node's result, and the slots to move.
    batch_row, nodes, orders = tl.program_id(0), tl.arange(0, NODE_COUNT), tl.arange(0, SUFFIX_LENGTH)
    token_count, tokens = row_count * NODE_COUNT, batch_row * NODE_COUNT + nodes
    row, length = tl.load(row_inputs + batch_row * INPUT_WIDTH + ROW_COLUMN), tl.load(context_lengths + batch_row)
    ends, sampled = tl.load(subtree_ends + tokens), tl.load(sampled_token_ids + tokens)
    is_invalid, tree_size = tl.load(invalid_flags + tokens) != 0, tl.load(subtree_ends + batch_row * NODE_COUNT)

    is_ancestor = (nodes[None, :] < nodes[:, None]) & (nodes[:, None] < ends[None, :])  # [node, ancestor]
    parents, depths = tl.max(tl.where(is_ancestor, nodes[None, :], -1), 1), tl.sum(is_ancestor.to(tl.int32), 1)
    expected = tl.load(sampled_token_ids + batch_row * NODE_COUNT + parents, parents >= 0, -1)
    is_wrong = (nodes > 0) & (tl.load(node_suffixes + tokens * SUFFIX_LENGTH) != expected)
    is_accepted = ~is_wrong & (tl.sum((is_ancestor & is_wrong[None, :]).to(tl.int32), 1) == 0)
    # A mask does not stop the NaN of a draft that overflowed, so the root runs again, alone.
    must_pause = (tree_size > 1) & (tl.sum(is_invalid.to(tl.int32)) > 0)
    max_length = tl.load(row_inputs + batch_row * INPUT_WIDTH + MAX_LENGTH_COLUMN)
    is_accepted &= length + depths + 1 < tl.where(must_pause, 0, max_length)
    accepted_count = tl.sum(is_accepted.to(tl.int32))

    tl.store(results + tokens, sampled)
    tl.store(results + token_count + tokens, is_invalid.to(tl.int64))
    statuses = tl.where(is_accepted, _ACCEPTED, tl.where(nodes < tree_size, _REJECTED, _PADDING))
    tl.store(results + 2 * token_count + tokens, statuses)
    for group in tl.static_range(GROUP_COUNT):  # the others copy slot 0, which no row owns, onto itself
        row_slots = slots + group * token_count + batch_row * NODE_COUNT
        tl.store(moves + 2 * group * token_count + tokens, tl.load(row_slots + nodes, is_accepted, 0))
        tl.store(moves + (2 * group + 1) * token_count + tokens, tl.load(row_slots + depths, is_accepted, 0))

    suffix_offsets = tokens[:, None] * SUFFIX_LENGTH + orders[None, :]
    keys = tl.cumsum((tl.load(node_suffixes + suffix_offsets) + 1) * tl.load(multipliers + orders)[None, :], 1)
    entries = ((length + depths + 1).to(tl.int64) << _POSITION_SHIFT | sampled)[:, None] | get_tags(keys) << TOKEN_BITS
    tl.atomic_max(histories + get_history_offsets(keys, row), entries, is_accepted[:, None], sem="relaxed")

    last_token = tl.max(tl.where(is_accepted, tokens, 0))
    new_token_id = tl.load(sampled_token_ids + last_token)
    suffix = tl.load(node_suffixes + last_token * SUFFIX_LENGTH + orders - 1, orders > 0, 0)
    tl.store(
        states + row * STATE_WIDTH + orders,
        tl.where(orders == 0, new_token_id, suffix),
        orders < accepted_count * SUFFIX_LENGTH,
    )
    tl.store(states + row * STATE_WIDTH + LENGTH_COLUMN, length + accepted_count)
    tl.store(states + row * STATE_WIDTH + PAUSE_COLUMN, must_pause.to(tl.int64))
    tl.store(candidates + row * candidate_stride, new_token_id, accepted_count > 0)


@triton.jit(do_not_specialize=["token_count", "node_count", "slot_count"])
def recycle_kernel(
    row_inputs: tl.tensor,
    exponents: tl.tensor,
    table: tl.tensor,
    multipliers: tl.tensor,
    node_suffixes: tl.tensor,
    results: tl.tensor,
    top_token_ids: tl.tensor,
    top_probs: tl.tensor,
    token_count: tl.tensor,
    node_count: tl.tensor,
    slot_count: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    # One program owns every pair of a node and an n-gram order, so that a contested slot has one writer.
    # It reads the nodes' top tokens.
    # It writes a table row for each pair. The earliest node, and then the highest order, takes a slot.
    pairs, columns = tl.arange(0, BLOCK_TOKENS * ORDER_COUNT), tl.arange(0, ROW_WIDTH)[None, :]
    tokens, orders = tl.minimum(pairs // ORDER_COUNT, token_count - 1), (pairs % ORDER_COUNT) ^ (ORDER_COUNT - 1)
    row_inputs += tokens // node_count * INPUT_WIDTH
    terms = (tl.load(node_suffixes + tokens[:, None] * SUFFIX_LENGTH + columns) + 1) * tl.load(multipliers + columns)
    keys = tl.sum(tl.where(columns <= orders[:, None], terms, 0), 1) + tl.load(row_inputs + SALT_COLUMN)
    is_stored = (tl.load(results + 2 * token_count + tokens) != _PADDING) & (
        tl.load(results + token_count + tokens) == 0
    )
    offsets = tl.where(is_stored, get_table_offsets(keys, slot_count), -1).to(tl.int32)
    is_taken = (offsets[:, None] == offsets[None, :]) & (pairs[None, :] < pairs[:, None])
    is_stored &= tl.sum(is_taken.to(tl.int32), 1) == 0

    top_offsets = tokens[:, None] * (ROW_WIDTH - 1) + columns - 1
    probs = tl.maximum(tl.load(top_probs + top_offsets, columns > 0, 0.0), 0.0)
    exponent = tl.load(exponents + tokens // node_count)
    powers = tl.exp2(exponent[:, None] * tl.log2(probs))
    scale = tl.exp2(tl.log2(tl.sum(probs, 1)) / exponent) / tl.maximum(tl.sum(powers, 1), 1e-30)
    entries = tl.load(top_token_ids + top_offsets, columns > 0, 0) << PROB_BITS
    entries |= (tl.minimum(powers * scale[:, None], 1.0) * PROB_MASK).to(tl.int64)
    headers = get_tags(keys) << LABEL_BITS | tl.load(row_inputs + LABEL_COLUMN)
    tl.store(table + offsets[:, None] + columns, tl.where(columns == 0, headers[:, None], entries), is_stored[:, None])


def allocate_results(slots: Tensor) -> tuple[Tensor, Tensor]:
    group_count, token_count = slots.shape
    return slots.new_empty((3, token_count)), slots.new_empty((group_count, 2, token_count))


def accept_paths(
    row_inputs: Tensor,
    states: Tensor,
    histories: Tensor,
    candidates: Tensor,
    multipliers: Tensor,
    node_suffixes: Tensor,
    subtree_ends: Tensor,
    context_lengths: Tensor,
    slots: Tensor,
    sampled_token_ids: Tensor,
    is_invalid: Tensor,
) -> tuple[Tensor, Tensor]:
    (group_count, token_count), row_count = slots.shape, len(row_inputs)
    results, moves = allocate_results(slots)
    launch_kernel(
        accept_kernel,
        row_count,
        *(row_inputs, states, histories, candidates, multipliers, node_suffixes, subtree_ends, context_lengths, slots),
        *(sampled_token_ids.contiguous(), is_invalid.contiguous(), results, moves, row_count, candidates.stride(0)),
        GROUP_COUNT=group_count,
        NODE_COUNT=token_count // row_count,
    )
    return results, moves


def recycle_outputs(
    row_inputs: Tensor,
    exponents: Tensor,
    table: Tensor,
    multipliers: Tensor,
    node_suffixes: Tensor,
    results: Tensor,
    top_token_ids: Tensor,
    top_probs: Tensor,
) -> None:
    token_count = len(node_suffixes)
    launch_kernel(
        recycle_kernel,
        1,
        *(row_inputs, exponents, table, multipliers, node_suffixes, results),
        *(top_token_ids.contiguous(), top_probs.contiguous(), token_count, token_count // len(row_inputs), len(table)),
        BLOCK_TOKENS=16 if token_count <= 16 else constants.MAX_TREE_SIZE,
        num_warps=8,
    )
