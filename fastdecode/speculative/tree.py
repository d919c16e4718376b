"""A tree of draft tokens, in the depth-first order that attention expects."""

from collections.abc import Sequence
from typing import NamedTuple


class DraftHint(NamedTuple):
    """A chain of tokens that is expected to follow a sequence, from a grammar or an assistant model."""

    token_ids: Sequence[int]
    probs: Sequence[float]  # that each token is accepted, given that those before it are


class DraftTree:
    """Node 0 is the sequence's last token. A node's descendants are the nodes between it and its `subtree_ends`."""

    def __init__(self, token_ids: Sequence[int], parents: Sequence[int]) -> None:
        """Each node follows its parent, and siblings keep their order. The root's parent is ignored."""
        sizes = [1] * len(token_ids)
        for node in range(len(token_ids) - 1, 0, -1):
            sizes[parents[node]] += sizes[node]
        indices, next_indices = [0] * len(sizes), [1] * len(sizes)  # a node's index, and that of its next child
        self.token_ids, self.depths, self.subtree_ends = list(token_ids), [0] * len(sizes), list(sizes)
        self.parents = [-1] * len(sizes)
        self.children: dict[tuple[int, int], int] = {}  # by the parent and the token id
        for node in range(1, len(sizes)):
            parent = indices[parents[node]]
            index = indices[node] = next_indices[parent]
            next_indices[parent], next_indices[index] = index + sizes[node], index + 1
            self.token_ids[index], self.parents[index] = token_ids[node], parent
            self.depths[index], self.subtree_ends[index] = self.depths[parent] + 1, index + sizes[node]
            self.children[parent, token_ids[node]] = index

    def __len__(self) -> int:
        return len(self.token_ids)
