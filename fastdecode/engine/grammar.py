"""The grammars of engine requests: their compilation, and the token bitmask of a step."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastdecode.config import ParameterValueError
from fastdecode.engine.params import DecodingParams
from fastdecode.engine.request import Request
from fastdecode.runtime.sequence import ScheduledRow
from fastdecode.sampling.grammar.compiler import GrammarCompiler
from fastdecode.sampling.grammar.matcher import GrammarMatcher, build_token_bitmask
from fastdecode.sampling.grammar.spec import check_eos_token_ids
from fastdecode.tokenization.grammar_vocabulary import get_grammar_vocabulary


class GrammarFactory:
    """Any thread may call it, so that no step waits for a compilation."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def create_matcher(self, params: DecodingParams, eos_token_ids: Sequence[int]) -> GrammarMatcher | None:
        if (grammar := params.build_grammar()) is None:
            return None
        if self._tokenizer is None:
            message = f"{grammar.parameter} needs the tokenizer. Pass it: Engine(model, tokenizer=tokenizer)."
            raise ParameterValueError(message, grammar.parameter)
        check_eos_token_ids(grammar, eos_token_ids)
        state = self._compiler.compile_grammar(grammar, params.cache_salt)
        return GrammarMatcher(self._compiler.vocabulary, state, eos_token_ids, params.min_new_tokens)

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(get_grammar_vocabulary(self._tokenizer))


def build_step_bitmask(
    requests: Sequence[Request], rows: Sequence[ScheduledRow], accepted_token_ids: Tensor | None, vocab_size: int
) -> Tensor | None:
    """The earlier steps must have been processed. Only a contrastive row makes this wait for the forward pass."""
    matchers = [None if request.is_finished else request.grammar for request in requests]
    if not any(matchers):
        return None
    winners: list[int] = []
    for index, (request, row, matcher) in enumerate(zip(requests, rows, matchers, strict=True)):
        if matcher is not None and request.sampling_params.candidate_count > 1 and row.prefill_inputs is None:
            assert accepted_token_ids is not None
            winners = winners or accepted_token_ids.tolist()
            matcher.accept_token(winners[index], request.output_length)
    return build_token_bitmask(matchers, vocab_size)
