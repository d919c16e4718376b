"""The state of one sequence in a grammar."""

import itertools
import time
from collections.abc import Sequence

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from fastdecode.sampling.grammar.compiler import format_matcher_error

MAX_MASK_SECONDS = 0.25  # of CPU time. The whole batch waits for a mask, so a slower one fails its request
_MAX_HINT_BYTES = 512


class GrammarMatcher:
    """Allows any of `eos_token_ids` once the output is complete. Before `min_length` tokens, only if nothing else is.

    No method raises. After a failure `error` is set and the bitmask is empty, so the row's logits are invalid.
    """

    def __init__(
        self,
        vocabulary: LLTokenizer,
        initial_state: LLMatcher,
        eos_token_ids: Sequence[int],
        min_length: int = 0,
        pad_token_id: int | None = None,
    ) -> None:
        self._vocabulary, self._matcher, self._min_length = vocabulary, initial_state.deep_copy(), min_length
        self._eos_token_ids, self._pad_token_id = tuple(eos_token_ids), pad_token_id
        # A special token is in llguidance's mask only where a Lark grammar names it, and then it may end the output.
        known_ids = [token_id for token_id in eos_token_ids if token_id < vocabulary.eos_token]
        self._banned_ids = (vocabulary.eos_token, *itertools.filterfalse(vocabulary.is_special_token, known_ids))
        self._is_finished = False
        self.token_count = 0
        self.error: str | None = None

    def accept_token(self, token_id: int, output_index: int) -> None:
        """Does nothing for an `output_index` that it has already accepted."""
        if output_index < self.token_count:
            return
        self.token_count += 1
        if self._is_finished or self.error is not None:
            return
        is_padding = token_id == self._pad_token_id and not self._matcher.validate_tokens([token_id])
        self._is_finished = is_padding or token_id in self._eos_token_ids
        if not self._is_finished and not self._matcher.consume_token(token_id):
            self.error = f"The grammar failed: {format_matcher_error(self._matcher)}."

    def fill_bitmask(self, bitmask: np.ndarray, vocab_size: int) -> None:
        """Writes the next token's mask to `bitmask` [ceil(vocab_size / 32)] int32. After EOS, it allows every token."""
        if self._is_finished:
            bitmask.fill(-1)
            return
        bits = bitmask.view(np.uint8)
        bits.fill(0)
        if self.error is not None:
            return
        start = time.thread_time()
        computed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: (vocab_size + 7) // 8]
        if self._matcher.is_error():
            self.error = f"The grammar failed: {format_matcher_error(self._matcher)}."
            return
        if time.thread_time() - start > MAX_MASK_SECONDS:
            self.error = f"The grammar is too complex: a token mask took more than {MAX_MASK_SECONDS} seconds."
            return
        bits[: len(computed)] = computed
        if vocab_size % 8:
            bits[vocab_size // 8] &= (1 << vocab_size % 8) - 1
        _set_bits(bits, self._banned_ids, vocab_size, False)
        if self._matcher.is_accepting() and (self.token_count >= self._min_length or not bitmask.any()):
            _set_bits(bits, self._eos_token_ids, vocab_size, True)
        elif not bitmask.any():
            self.error = "The grammar needs a token that is an EOS or stop token, or that the model does not have."

    def get_forced_tokens(self) -> list[int]:
        """The tokens of the text that must come next. The last may merge with what follows, so this is a draft."""
        if self._is_finished or self.error is not None:
            return []
        forced_bytes = self._matcher.compute_ff_bytes()[:_MAX_HINT_BYTES]
        if b"\xff" in forced_bytes:  # llguidance's notation for a special token
            return self._matcher.compute_ff_tokens()
        return self._vocabulary.tokenize_bytes(forced_bytes) if forced_bytes else []


def _set_bits(bits: np.ndarray, token_ids: Sequence[int], vocab_size: int, value: bool) -> None:
    for token_id in token_ids:
        if token_id < vocab_size:
            index, bit = token_id // 8, 1 << token_id % 8
            bits[index] = bits[index] | bit if value else bits[index] & (255 - bit)


def build_token_bitmask(matchers: Sequence[GrammarMatcher | None], vocab_size: int) -> Tensor:
    """[B, ceil(vocab_size / 32)] int32, on the CPU. A row without a grammar allows every token."""
    bitmask = np.full((len(matchers), (vocab_size + 31) // 32), -1, np.int32)
    for row, matcher in zip(bitmask, matchers, strict=True):
        if matcher is not None:
            matcher.fill_bitmask(row, vocab_size)
    return torch.from_numpy(bitmask)
