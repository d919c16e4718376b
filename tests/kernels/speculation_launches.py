"""The launches of the speculation kernels, on meta tensors, for the offline compiler."""

from functools import partial

import torch

from fastdecode_kernels.speculative import accept, constants, draft
from tests.kernels.layer_launches import allocate_meta


def build_speculation_calls(dtype, shapes=((4, 16),)):
    """`shapes` are row and node counts. No kernel depends on `dtype`."""
    integers = partial(allocate_meta, dtype=torch.int64)
    states, histories = integers(9, constants.STATE_WIDTH), integers(9, 2**constants.HISTORY_SLOT_BITS)
    table, multipliers = allocate_meta(1024, constants.ROW_WIDTH, dtype=torch.int32), integers(8)
    for row_count, node_count in shapes:
        token_count, row_inputs = row_count * node_count, integers(row_count, constants.INPUT_WIDTH)
        block_tables = allocate_meta(1, row_count, 64, dtype=torch.int32)
        tables = states, histories, table, table, multipliers, allocate_meta(3, 8)
        yield partial(draft.build_trees, row_inputs, *tables, block_tables, node_count, 128256)
        _, *trees = draft.allocate_trees(block_tables, node_count)
        sampled = integers(token_count), allocate_meta(token_count, dtype=torch.bool)
        yield partial(accept.accept_paths, row_inputs, states, histories, integers(9, 4), multipliers, *trees, *sampled)
        top = integers(3, token_count), integers(token_count, 7), allocate_meta(token_count, 7)
        yield partial(accept.recycle_outputs, row_inputs, allocate_meta(row_count), table, multipliers, trees[0], *top)
