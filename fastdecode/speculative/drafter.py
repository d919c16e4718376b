"""Predicts a sequence's next tokens from n-grams, with no model, and grows a tree of them best-first."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.ngram_table import NgramTable, compute_keys, sharpen_probs
from fastdecode.speculative.tree import DraftTree
from fastdecode_kernels.speculative import constants
from fastdecode_kernels.speculative.constants import LABEL_MASK, PROB_BITS, PROB_MASK, SUFFIX_LENGTH

_KEY_MASK = 2**64 - 1


class DraftNode(NamedTuple):
    prob: float  # that the path to it is accepted
    token_id: int
    parent: int  # in the order of generation, where the root is 0
    unscaled_prob: float  # without the sequence's `acceptance_scale`


def build_tree(root_token_id: int, nodes: Sequence[DraftNode]) -> DraftTree:
    return DraftTree([root_token_id, *(node.token_id for node in nodes)], [-1, *(node.parent for node in nodes)])


def _get_last_suffix(token_ids: Sequence[int]) -> list[int]:
    """The last tokens, last first, each plus one as in a key."""
    return ([token_id + 1 for token_id in token_ids[: -SUFFIX_LENGTH - 1 : -1]] + [-1] * SUFFIX_LENGTH)[:SUFFIX_LENGTH]


class NgramDrafter:
    """Mixes three sources, at several n-gram orders each.

    They are the sequence's own tokens, the model's top tokens at every node of earlier passes (`recycled_table`),
    and its top tokens in text that it wrote itself (`warm_table`).
    """

    def __init__(self, vocab_size: int, recycled_table: NgramTable, warm_table: NgramTable | None) -> None:
        self.vocab_size, self.recycled_table, self.warm_table = vocab_size, recycled_table, warm_table

    def generate_nodes(self, context: DraftContext, max_depth: int) -> Iterator[DraftNode]:
        """The nodes after the root, by descending probability, so that each prefix is a tree."""
        successors, scale, hint = context.update_successors(), context.acceptance_scale, context.hint
        suffixes, depths, probs = [_get_last_suffix(context.token_ids)], [0], [(1.0, 1.0)]
        hint_node = 0 if hint is not None else -1  # the deepest node on the hint's chain
        frontier: list[tuple[float, int, int, float]] = []
        for node in itertools.count():
            if (depth := depths[node]) < max_depth:
                children = self.predict_children(suffixes[node], successors, context)
                remainder, (prob, unscaled_prob) = 1.0, probs[node]
                if hint is not None and node == hint_node and depth < len(hint.token_ids):
                    hinted_token_id, remainder = hint.token_ids[depth], 1 - hint.probs[depth]
                    edge_prob = hint.probs[depth] + remainder * children.pop(hinted_token_id, 0)
                    heapq.heappush(frontier, (-prob * edge_prob, node, hinted_token_id, unscaled_prob * edge_prob))
                for token_id, edge_prob in children.items():
                    if token_id < self.vocab_size and (edge_prob := edge_prob * remainder):
                        path_prob = prob * min(edge_prob * scale, constants.MAX_EDGE_PROB)
                        heapq.heappush(frontier, (-path_prob, node, token_id, unscaled_prob * edge_prob))
            if not frontier:
                return
            negative_prob, parent, token_id, unscaled_prob = heapq.heappop(frontier)
            yield DraftNode(-negative_prob, token_id, parent, unscaled_prob)
            if hint is not None and parent == hint_node and token_id in hint.token_ids[depths[parent] :][:1]:
                hint_node = node + 1
            suffixes.append([token_id + 1, *suffixes[parent][:-1]])
            depths.append(depths[parent] + 1)
            probs.append((-negative_prob, unscaled_prob))

    def predict_children(
        self, suffix: list[int], successors: dict[int, int], context: DraftContext
    ) -> dict[int, float]:
        """The probability of each token that a source predicts after `suffix`."""
        keys = list(itertools.accumulate(map(mul, suffix, constants.KEY_MULTIPLIERS)))
        masses: dict[int, float] = {}
        total_weight, weighted_rows = 1.0, []
        for key, weight in zip(keys, constants.HISTORY_WEIGHTS, strict=True):
            if (token_id := successors.get(key & _KEY_MASK)) is None:
                break
            masses[token_id] = masses.get(token_id, 0) + weight
            total_weight += weight
        for key, weights in zip(keys, constants.RECYCLED_WEIGHTS, strict=False):
            if row := self.recycled_table.find_row(key + context.salt):
                weighted_rows.append((weights[row[0] & LABEL_MASK == context.label], row))
        for key, weights in zip(keys, constants.WARM_WEIGHTS, strict=False):
            if self.warm_table is not None and (row := self.warm_table.find_row(key)):
                weighted_rows.append((weights[row[0] & 1], row))
        for weight, row in weighted_rows:
            total_weight += weight
            weight /= PROB_MASK
            for entry in row[1:]:
                if entry > 0 and entry & PROB_MASK:
                    masses[entry >> PROB_BITS] = masses.get(entry >> PROB_BITS, 0) + weight * (entry & PROB_MASK)
        return {token_id: mass / total_weight for token_id, mass in masses.items()}

    def recycle_outputs(self, context: DraftContext, tree: DraftTree, token_ids: np.ndarray, probs: np.ndarray) -> None:
        """Stores the model's top `token_ids` and `probs` [len(tree), TOP_COUNT]. The root is stored last."""
        suffixes = [_get_last_suffix(context.token_ids)[: constants.TABLE_ORDER_COUNT]]
        for token_id, parent in zip(tree.token_ids[1:], tree.parents[1:], strict=True):
            suffixes.append([token_id + 1, *suffixes[parent][:-1]])
        keys = compute_keys(np.array(suffixes[::-1]) - 1) + np.uint64(context.salt)
        labels = np.full(len(tree), context.label)
        self.recycled_table.store_rows(keys, labels, token_ids[::-1], sharpen_probs(probs[::-1], context.exponent))
