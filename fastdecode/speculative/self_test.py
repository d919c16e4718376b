"""The first-use check of the speculation kernels against the host's drafter."""

import itertools

import torch

from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.device_drafter import DeviceDrafter, DraftInputs, build_draft_inputs
from fastdecode.speculative.drafter import NgramDrafter, build_tree
from fastdecode.speculative.ngram_table import NgramTable
from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.speculative.constants import ACCEPTED

_TOKEN_IDS = (1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 9, 3, 5, 1, 2, 3)  # whose tree branches
_NODE_COUNT, _VOCAB_SIZE = 16, 10


def check_speculation_kernels(device: torch.device) -> bool:
    """Builds a tree, and accepts the path to its last node."""
    context, length = DraftContext(list(_TOKEN_IDS), 100, 0, 0, 0), len(_TOKEN_IDS) - 1
    stream = NgramDrafter(_VOCAB_SIZE, NgramTable.create_empty(1), None).generate_nodes(context, _NODE_COUNT)
    nodes = list(itertools.islice(stream, _NODE_COUNT - 1))
    expected = build_tree(_TOKEN_IDS[-1], nodes)
    path, sampled = [_NODE_COUNT - 1], [0] * _NODE_COUNT
    while path[0]:
        path.insert(0, expected.parents[path[0]])
        sampled[path[0]] = expected.token_ids[path[1]]

    drafter = DeviceDrafter(1, _VOCAB_SIZE, device)
    drafter.upload_rows([0], [context], [0])
    inputs = build_draft_inputs([(0, 1)], [context], [100], _NODE_COUNT, _NODE_COUNT)
    inputs = DraftInputs(*(tensor.to(device) for tensor in inputs))
    trees = drafter.build_trees(inputs, torch.arange(1, 5, dtype=torch.int32, device=device).view(1, 1, 4), _NODE_COUNT)
    token_ids = torch.tensor(sampled, device=device)
    results, moves = drafter.accept_paths(inputs, trees, token_ids.new_zeros(2, 1), token_ids, token_ids < 0)
    is_accepted = results[2] == ACCEPTED
    return (
        trees.node_columns[:2].tolist() == [expected.token_ids, [length + depth for depth in expected.depths]]
        and trees.subtree_ends.tolist() == expected.subtree_ends
        and is_accepted.nonzero().flatten().tolist() == path
        and (moves[0][:, is_accepted] - BLOCK_SIZE - length).tolist() == [path, list(range(len(path)))]
    )
