"""DRY and `no_repeat_ngram_size`: biases against the tokens that would extend a repeated run of tokens."""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

_MAX_PENALTY = 1e30  # finite, so that a token stays possible where a grammar allows no other


class RepeatSettings(NamedTuple):
    no_repeat_ngram_size: int = 0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    breaker_token_ids: Set[int] = frozenset()


def _compute_match_lengths(token_ids: Sequence[int]) -> list[int]:
    """For each index, the length of the common suffix of the tokens before it and of all tokens: the Z algorithm."""
    backward, lengths, start, end = token_ids[::-1], [0] * (len(token_ids) + 1), 0, 0
    for shift in range(1, len(backward)):
        length = min(end - shift, lengths[shift - start]) if shift < end else 0
        while shift + length < len(backward) and backward[length] == backward[shift + length]:
            length += 1
        lengths[shift] = length
        if shift + length > end:
            start, end = shift, shift + length
    return lengths[:0:-1]


class RepeatTracker:
    """The state of one sequence, which starts as its prompt. A new token costs one vectorized pass over it."""

    def __init__(self, settings: RepeatSettings, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._token_ids = np.array(prompt, np.int32)
        self._match_lengths = np.array(_compute_match_lengths(prompt), np.int32)
        breakers = (index for index in reversed(range(len(prompt))) if prompt[index] in settings.breaker_token_ids)
        self._last_breaker_index = next(breakers, -1)

    @property
    def length(self) -> int:
        return len(self._token_ids)

    def append_token(self, token_id: int) -> None:
        if token_id in self._settings.breaker_token_ids:
            self._last_breaker_index = self.length
        self._match_lengths = np.append(np.int32(0), (self._match_lengths + 1) * (self._token_ids == token_id))
        self._token_ids = np.append(self._token_ids, np.int32(token_id))

    def compute_biases(self) -> dict[int, float]:
        """The bias on the next logits, for each token that has one. A banned token has -inf."""
        ngram_size, multiplier, base, allowed_length, breaker_token_ids = self._settings
        biases: dict[int, float] = {}
        if multiplier and (max_length := self.length - 1 - self._last_breaker_index) >= allowed_length:
            indices = np.flatnonzero(self._match_lengths >= allowed_length)
            token_ids, groups = np.unique(self._token_ids[indices], return_inverse=True)
            lengths = np.zeros(len(token_ids), np.int32)
            np.maximum.at(lengths, groups, self._match_lengths[indices])
            with np.errstate(over="ignore"):
                penalties = multiplier * np.float64(base) ** (np.minimum(lengths, max_length) - allowed_length)
            pairs = zip(token_ids.tolist(), np.minimum(penalties, _MAX_PENALTY).tolist(), strict=True)
            biases = {token_id: -penalty for token_id, penalty in pairs if token_id not in breaker_token_ids}
        if ngram_size:
            biases |= dict.fromkeys(self._token_ids[self._match_lengths >= ngram_size - 1].tolist(), -math.inf)
        return biases
