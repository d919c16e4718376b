"""The parameters of an engine request, and its updates."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fastdecode.config import (
    MAX_SEQUENCE_BREAKERS,
    ParameterTypeError,
    ParameterValueError,
    check_contrastive_parameters,
    check_integer,
    check_parameter,
)
from fastdecode.ops.filters import SamplingFilters
from fastdecode.sampling.grammar.spec import GRAMMAR_PARAMETERS, Grammar, create_grammar
from fastdecode.sampling.metadata import SamplingParams

_DEFAULT_CANDIDATE_COUNT = 4
_DRY_SETTINGS = ("dry_base", "dry_allowed_length", "dry_sequence_breakers")

FinishReason = Literal["stop", "length", "error"]


def check_stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, (list, tuple)) or not all(isinstance(string, str) for string in strings):
        raise ParameterTypeError(f"stop must be a string or a list of strings, got {stop!r:.80}.", "stop")
    if "" in strings:
        raise ParameterValueError("stop has an empty string, which would end every output at once.", "stop")
    return tuple(strings)


@dataclass(frozen=True, kw_only=True)
class DecodingParams:
    """How one request is decoded: greedy, unless `do_sample` or a `penalty_alpha` above 0 says otherwise."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    n: int = 1  # outputs for the prompt; output j is sampled with `seed + j`
    stop: str | Sequence[str] | None = ()  # an output ends at the first of these strings; stored as a tuple
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None  # None is 4 in contrastive search, and off in sampling
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    top_n_sigma: float = 0.0
    seed: int | None = None
    penalty_alpha: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: Sequence[str | int] | None = None  # None is a newline, a colon, a quote and an asterisk
    logit_bias: Mapping[int, float] | None = None
    eos_token_id: int | Sequence[int] | None = None  # None is the model's own
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] | None = ()  # more EOS tokens, which `ignore_eos` leaves active; stored as a tuple
    # At most one of these four constrains the output.
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | Grammar | None = None  # in Lark's syntax
    choices: Sequence[str] | None = None
    logprobs: int | None = None  # report each new token's log-probability, and this many of the most likely tokens
    prompt_logprobs: int | None = None  # the same, for the prompt
    cache_salt: str | None = None  # only requests with equal salts share cached blocks

    def __post_init__(self) -> None:
        check_parameter("max_new_tokens", self.max_new_tokens)
        check_integer("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_parameter("n", self.n)
        object.__setattr__(self, "stop", check_stop_strings(self.stop))
        for name in ("do_sample", "ignore_eos"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        for name in ("top_k", "seed", "logprobs", "prompt_logprobs", "penalty_alpha"):
            if getattr(self, name) is not None:
                check_parameter(name, getattr(self, name))
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
            check_parameter(name, getattr(self, name))
        self._check_repeat_parameters()
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise TypeError(f"logit_bias must map token ids to numbers, got {self.logit_bias!r}.")
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))  # the caller may reuse its own
            for token, bias in self.logit_bias.items():
                check_parameter("logit_bias", bias, f"logit_bias[{token}]")
        if self.cache_salt is not None and not isinstance(self.cache_salt, str):
            raise ParameterTypeError(f"cache_salt must be a string, got {self.cache_salt!r:.80}.", "cache_salt")
        if not isinstance(self.stop_token_ids, list | tuple | None):
            message = f"stop_token_ids must be a list of token ids, got {self.stop_token_ids!r:.80}."
            raise ParameterTypeError(message, "stop_token_ids")
        stop_token_ids = [check_integer("A token id in stop_token_ids", id, 0) for id in self.stop_token_ids or ()]
        object.__setattr__(self, "stop_token_ids", tuple(stop_token_ids))
        if (grammar := self.build_grammar()) is not None and self.ignore_eos:
            message = f"ignore_eos cannot be combined with {grammar.parameter}, which ends with EOS."
            raise ParameterValueError(message, "ignore_eos")
        self._warn_about_unused_parameters()

    def build_grammar(self) -> Grammar | None:
        return create_grammar(vars(self))

    def _check_repeat_parameters(self) -> None:
        for name in ("no_repeat_ngram_size", "dry_multiplier", "dry_base", "dry_allowed_length"):
            check_parameter(name, getattr(self, name))
        name, breakers = "dry_sequence_breakers", self.dry_sequence_breakers
        if breakers is None:
            return
        if not isinstance(breakers, list | tuple) or not all(type(breaker) in (str, int) for breaker in breakers):
            raise ParameterTypeError(f"{name} must be a list of strings and token ids, got {breakers!r:.80}.", name)
        strings = [breaker for breaker in breakers if isinstance(breaker, str)]
        if len(strings) > MAX_SEQUENCE_BREAKERS or "" in strings:
            message = f"{name} may have {MAX_SEQUENCE_BREAKERS} strings, none of them empty, got {breakers!r:.80}."
            raise ParameterValueError(message, name)
        object.__setattr__(self, name, tuple(breakers))

    def _warn_about_unused_parameters(self) -> None:
        pairs = zip(self.filters._asdict().items(), SamplingFilters(), strict=True)
        active_filters = [name for (name, value), neutral_value in pairs if value != neutral_value]
        if self.penalty_alpha:
            unused = [name for name in active_filters if name != "top_k"] + ["do_sample"] * self.do_sample
            cause = f"penalty_alpha={self.penalty_alpha} selects contrastive search"
        else:
            unused, cause = [] if self.do_sample else active_filters, "Without do_sample=True the search is greedy"
        if unused:
            warnings.warn(f"{cause}, which doesn't use {', '.join(unused)}.", UserWarning, stacklevel=4)
        changed = [name for name in _DRY_SETTINGS if getattr(self, name) != getattr(DecodingParams, name)]
        if changed and not self.dry_multiplier:
            warnings.warn(f"dry_multiplier is 0, which disables {', '.join(changed)}.", UserWarning, stacklevel=4)
        if self.n > 1 and (self.penalty_alpha or not self.do_sample):
            warnings.warn(f"{cause}, so the n={self.n} outputs are identical.", UserWarning, stacklevel=4)

    def replace_unchecked(self, **fields: Any) -> "DecodingParams":
        """`dataclasses.replace` for values that are known to be valid. It repeats no check and no warning."""
        params = copy.copy(self)
        vars(params).update(fields)
        return params

    def split_outputs(self) -> list["DecodingParams"]:
        """The parameters of each of the `n` outputs. Only the first reports `prompt_logprobs`."""
        return [
            self.replace_unchecked(
                n=1,
                seed=None if self.seed is None else int(self.seed) + index,
                prompt_logprobs=None if index else self.prompt_logprobs,
            )
            for index in range(self.n)
        ]

    @property
    def filters(self) -> SamplingFilters:
        values = {name: getattr(self, name) for name in SamplingFilters._fields}
        checked = {name: check_parameter(name, value) for name, value in values.items() if value is not None}
        return SamplingFilters(**checked | {"top_k": min(checked.get("top_k", 0), 2**31 - 1)})

    def count_candidates(self, vocab_size: int) -> int:
        if not self.penalty_alpha:
            return 1
        check_contrastive_parameters(self.penalty_alpha, self.top_k, vocab_size)
        return min(_DEFAULT_CANDIDATE_COUNT if self.top_k is None else max(int(self.top_k), 1), vocab_size)

    def build_sampling_params(self, vocab_size: int, seed: int, eos_token_ids: Sequence[int]) -> SamplingParams:
        candidate_count = self.count_candidates(vocab_size)
        stop_token_ids = [*(() if self.ignore_eos else eos_token_ids), *(self.stop_token_ids or ())]
        has_grammar = any(getattr(self, name) is not None for name in GRAMMAR_PARAMETERS)
        return SamplingParams(
            candidate_count=candidate_count,
            penalty_alpha=self.penalty_alpha if candidate_count > 1 else None,
            filters=self.filters if self.do_sample and not self.penalty_alpha else None,
            seed=seed,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            min_new_tokens=0 if has_grammar else self.min_new_tokens,  # a grammar's matcher applies it
            eos_token_ids=tuple(dict.fromkeys(stop_token_ids)),
            has_grammar=has_grammar,
            has_repeat_biases=bool(self.dry_multiplier or self.no_repeat_ngram_size),
            logprob_count=self.logprobs,
        )


class Logprob(NamedTuple):
    """Under the model's own distribution, before any penalty, temperature or filter."""

    logprob: float
    top: dict[int, float]  # the most likely tokens at this position, best first


@dataclass(slots=True)
class Update:
    """The result of one step for one request."""

    request_id: int
    token_ids: list[int] = field(default_factory=list)  # the new tokens, an EOS included
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None  # one for each of `token_ids`, if they were requested
    prompt_logprobs: list[Logprob] | None = None  # in the first update: one for each prompt token but the first
    error: str | None = None
    cached_token_count: int | None = None  # in the first update: the prompt tokens that needed no prefill
    output_index: int = 0  # among the `n` outputs of a prompt
