"""The scheduler's state of one request. No tensors."""

from dataclasses import dataclass, field

from fastdecode.cache.prefix_cache import compute_root_key, extend_block_keys
from fastdecode.engine.params import DecodingParams, Logprob
from fastdecode.runtime.sequence import SequenceState
from fastdecode.sampling.grammar.matcher import GrammarMatcher
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.sampling.repeats import RepeatTracker
from fastdecode.speculative.context import DraftContext
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer


@dataclass(eq=False, slots=True)
class Request:
    id: int
    token_ids: list[int]  # the prompt, followed by the output tokens that the host has read
    params: DecodingParams
    sampling_params: SamplingParams
    parent: "Request | None" = None  # a request with the same prompt, whose blocks this one forks
    output_index: int = 0  # among the `n` outputs of its prompt
    prompt_length: int = field(init=False)
    root_key: bytes = field(init=False)

    sequence: SequenceState | None = None  # while it runs
    prefill_length: int = 0  # the tokens that it had when it was admitted
    is_prefilled: bool = False  # whether the host has read the step that completed its prompt
    is_finished: bool = False
    arrival_step: int = 0  # advances with each prefill chunk, so that only the steps that it waited count as its age
    children: list["Request"] = field(default_factory=list)  # waiting for this request's prefill

    block_keys: list[bytes] = field(default_factory=list)
    cached_block_count: int = 0  # of its blocks, those that were offered to the prefix cache
    is_cacheable: bool = True  # False once its keys and values may contain NaN
    cached_token_count: int | None = None  # of its prompt, at its first admission

    detokenizer: IncrementalDetokenizer | None = None  # if it has stop strings
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    candidate_logprobs: dict[int, Logprob] = field(default_factory=dict)  # for each pending candidate
    has_emitted: bool = False
    draft_context: DraftContext | None = None
    grammar: GrammarMatcher | None = None
    repeat_tracker: RepeatTracker | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)
        self.root_key = compute_root_key(self.params.cache_salt, self.sampling_params.penalty_alpha is not None)

    @property
    def output_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.params.max_new_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether every prompt position must still be computed."""
        is_pending = self.params.prompt_logprobs is not None and not self.has_emitted
        return is_pending and len(self.prompt_logprobs) < self.prompt_length - 1

    def get_draft_context(self) -> DraftContext | None:
        """None for contrastive search, where a draft would have to guess all of the next candidates."""
        if self.draft_context is None and (params := self.sampling_params).candidate_count == 1:
            temperature, salt = (
                float(params.filters.temperature) if params.filters else 0,
                int.from_bytes(self.root_key[:8]),
            )
            self.draft_context = DraftContext(self.token_ids, self.max_length, temperature, salt, self.id)
            self.draft_context.grammar = self.grammar
        return self.draft_context

    def update_block_keys(self) -> list[bytes]:
        extend_block_keys(self.block_keys, self.root_key, self.token_ids)
        return self.block_keys
