"""A hash table of fixed size from an n-gram to the tokens that are likely to follow it."""

from collections.abc import Sequence

import numpy as np

from fastdecode_kernels.speculative import constants
from fastdecode_kernels.speculative.constants import LABEL_BITS, PROB_BITS, SLOT_SHIFT, TAG_MASK, TAG_SHIFT

TOP_COUNT = constants.ROW_WIDTH - 1
RECYCLED_SLOT_COUNT = 2**17  # 4 MiB
GREEDY_EXPONENT = 2.0  # an argmax repeats more often than its probability says

_MULTIPLIERS = np.array(constants.KEY_MULTIPLIERS, np.uint64)


def compute_keys(suffixes: np.ndarray) -> np.ndarray:
    """For `suffixes` [..., N] with the last token first: the uint64 keys of their n-grams of orders 1 to N."""
    return ((suffixes + 1).astype(np.uint64) * _MULTIPLIERS[: suffixes.shape[-1]]).cumsum(-1)


def get_suffixes(token_ids: Sequence[int], start: int, length: int) -> np.ndarray:
    """[len(token_ids) - start, length]: the tokens before each index from `start`, last first, padded with -2."""
    first = max(0, start - length)
    padded = np.array([-2] * (length - start + first) + list(token_ids[first:]))
    return padded[np.arange(len(token_ids) - start)[:, None] + np.arange(length - 1, -1, -1)]


def sharpen_probs(probs: np.ndarray, exponents: np.ndarray | float) -> np.ndarray:
    """Estimates the top probabilities [..., K] at the temperature 1 / exponent from those at 1. Invalid ones are 0."""
    probs = np.fmax(probs, 0)
    powers = probs**exponents
    return powers * (probs.sum(-1, keepdims=True) ** (1 / exponents) / np.fmax(powers.sum(-1, keepdims=True), 1e-30))


class NgramTable:
    """Direct-mapped: a new n-gram replaces the one in its slot. Any content is harmless, since drafts are verified."""

    def __init__(self, rows: np.ndarray) -> None:
        """`rows` is int32 [a power of two, ROW_WIDTH]."""
        self.rows, self._slot_mask = rows, len(rows) - 1

    @classmethod
    def create_empty(cls, slot_count: int = RECYCLED_SLOT_COUNT) -> "NgramTable":
        return cls(np.zeros((slot_count, constants.ROW_WIDTH), np.int32))

    def store_rows(self, keys: np.ndarray, labels: np.ndarray, token_ids: np.ndarray, probs: np.ndarray) -> None:
        """Stores `token_ids` and `probs` [N, TOP_COUNT] under each of `keys` [N, orders]. Later rows take priority."""
        rows = np.empty((*keys.shape, constants.ROW_WIDTH), np.int32)
        rows[..., 0] = (keys >> TAG_SHIFT & TAG_MASK).astype(np.int32) << LABEL_BITS | labels[:, None]
        rows[..., 1:] = (token_ids << PROB_BITS | (np.fmin(probs, 1) * constants.PROB_MASK).astype(np.int64))[:, None]
        self.rows[(keys >> SLOT_SHIFT & self._slot_mask).ravel()] = rows.reshape(-1, constants.ROW_WIDTH)

    def find_row(self, key: int) -> list[int] | None:
        row = self.rows[key >> SLOT_SHIFT & self._slot_mask].tolist()
        return row if row[0] >> LABEL_BITS == key >> TAG_SHIFT & TAG_MASK else None
