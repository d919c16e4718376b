"""What speculation keeps for one sequence."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fastdecode.speculative.ngram_table import GREEDY_EXPONENT, compute_keys, get_suffixes
from fastdecode.speculative.tree import DraftHint, DraftTree
from fastdecode_kernels.speculative.constants import HISTORY_LENGTH, LABEL_MASK, SUFFIX_LENGTH

if TYPE_CHECKING:
    from fastdecode.sampling.grammar.matcher import GrammarMatcher

_LAST_FORCED_PROB = 0.7  # a grammar's last forced token may merge with the text that follows it
_PRIOR_TOKEN_COUNT = 3.0  # the weight of the assumption that the drafter is calibrated
_DECAY, _IDLE_DECAY = 0.97, 0.99  # per pass with and without drafting
_MAX_SCALE, _MIN_SCALE = 1.1, 0.3


@dataclass
class SpeculationStats:
    """Counters of the decode passes of rows with one candidate. A pass of B rows counts as B."""

    decode_pass_count: int = 0
    draft_token_count: int = 0
    accepted_draft_token_count: int = 0

    @property
    def tokens_per_pass(self) -> float:
        return 1 + self.accepted_draft_token_count / max(1, self.decode_pass_count)


class TreeCursor(NamedTuple):
    """The last accepted node of a tree whose logits are known."""

    tree: DraftTree
    node: int
    context_length: int  # the root's index in the block table
    logits: Any  # [len(tree) - 1, V], of the nodes after the root


class DraftContext:
    """`token_ids` is the caller's list, which it extends. `salt` separates tables; `index` labels their rows."""

    def __init__(self, token_ids: list[int], max_length: int, temperature: float, salt: int, index: int) -> None:
        self.token_ids, self.max_length, self.salt, self.label = token_ids, max_length, salt, index & LABEL_MASK
        self.exponent = 1 / min(max(temperature, 1 / GREEDY_EXPONENT), 2.0)
        self.hint: DraftHint | None = None  # for the next tree only
        self.grammar: GrammarMatcher | None = None  # which has accepted all of the output when a tree is drafted
        self.cursor: TreeCursor | None = None
        self.speedup = 1.0  # over plain decoding, as the recent trees were expected to have it
        self._successors: dict[int, int] = {}
        self._indexed_length = 1
        self._accepted_count = self._expected_count = 0.0

    @property
    def max_depth(self) -> int:
        """Of a draft whose every node could yield a token of the output."""
        return self.max_length - len(self.token_ids) - 1

    @property
    def acceptance_scale(self) -> float:
        """The recently accepted draft tokens, relative to the drafter's expectation."""
        ratio = (self._accepted_count + _PRIOR_TOKEN_COUNT) / (self._expected_count + _PRIOR_TOKEN_COUNT)
        return min(ratio, _MAX_SCALE)

    def hint_forced_tokens(self) -> None:
        """They replace an assistant's hint."""
        if self.grammar is not None and (token_ids := self.grammar.get_forced_tokens()):
            self.hint = DraftHint(token_ids, [1.0] * (len(token_ids) - 1) + [_LAST_FORCED_PROB])

    def record_drafts(self, expected_count: float) -> None:
        self._expected_count = _DECAY * self._expected_count + expected_count
        self._accepted_count *= _DECAY

    def record_accepted(self, accepted_count: int) -> None:
        self._accepted_count += accepted_count

    def should_draft(self) -> bool:
        """Called once per pass. A sequence that accepts almost no draft pauses until its rejections have decayed."""
        if self.acceptance_scale >= _MIN_SCALE:
            return True
        self._expected_count *= _IDLE_DECAY
        return False

    def update_successors(self) -> dict[int, int]:
        """The token that last followed each n-gram of the sequence, by its key."""
        start = max(self._indexed_length, len(self.token_ids) - HISTORY_LENGTH)
        if start < len(self.token_ids):
            keys = compute_keys(get_suffixes(self.token_ids, start, SUFFIX_LENGTH)).tolist()
            for row_keys, token_id in zip(keys, self.token_ids[start:], strict=True):
                self._successors.update(dict.fromkeys(row_keys, token_id))
            self._indexed_length = len(self.token_ids)
        return self._successors
