"""The grammar arguments of `generate`. They travel as a logits processor, which the sampler's bitmask replaces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from fastdecode import ops
from fastdecode.dropin.arguments import GenerateArguments
from fastdecode.dropin.strategy import Strategy, is_field_enabled
from fastdecode.models.support import ModelSupport
from fastdecode.sampling.grammar import spec
from fastdecode.sampling.grammar.compiler import GrammarCompiler
from fastdecode.sampling.grammar.matcher import GrammarMatcher, build_token_bitmask
from fastdecode.tokenization.grammar_vocabulary import get_grammar_vocabulary

_ASSISTED_FIELDS = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")


def accept_tokens(matchers: Sequence[GrammarMatcher], token_ids: Sequence[int], output_index: int) -> None:
    for matcher, token_id in zip(matchers, token_ids, strict=True):
        matcher.accept_token(token_id, output_index)


def compute_bitmask(matchers: Sequence[GrammarMatcher], vocab_size: int) -> Tensor:
    """Raises if the grammar of a row has failed."""
    bitmask = build_token_bitmask(matchers, vocab_size)
    for row, matcher in enumerate(matchers):
        if matcher.error is not None:
            raise ValueError(f"Cannot sample output token {matcher.token_count + 1} of row {row}. {matcher.error}")
    return bitmask


class GrammarLogitsProcessor(LogitsProcessor):
    """For one call. It runs as a processor only beside other processors, or in one of transformers' loops."""

    def __init__(self, create_matcher: Callable[[int], GrammarMatcher]) -> None:
        self._create_matcher = create_matcher  # from the prompt's length
        self._matchers: list[GrammarMatcher] = []

    def start_rows(self, prompts: Tensor) -> list[GrammarMatcher]:
        self._prompt_length = prompts.shape[1]
        self._matchers = [self._create_matcher(self._prompt_length) for _ in prompts]
        return self._matchers

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._matchers:
            self.start_rows(input_ids)
        if (output_length := input_ids.shape[1] - self._prompt_length) > 0:
            accept_tokens(self._matchers, input_ids[:, -1].tolist(), output_length - 1)
        bitmask = compute_bitmask(self._matchers, scores.shape[1])
        return ops.filter_logits(scores, token_bitmask=bitmask.to(scores.device))


def pop_grammar(arguments: GenerateArguments, support: ModelSupport, strategy: Strategy) -> spec.Grammar | None:
    """Removes and validates the grammar arguments."""
    grammar = spec.create_grammar({name: arguments.kwargs.pop(name, None) for name in spec.GRAMMAR_PARAMETERS})
    if grammar is None:
        return None
    if strategy.name == "beam":
        raise ValueError(f"{grammar.parameter} cannot be combined with beam search. Remove num_beams.")
    if support.has_custom_generate or support.has_custom_decoding or arguments["custom_generate"] is not None:
        raise ValueError(f"{grammar.parameter} cannot be applied: this call has a custom decoding loop.")
    for name in ("token_healing", "forced_bos_token_id", "forced_eos_token_id"):
        if (value := arguments[name]) is not None and value is not False:
            raise ValueError(f"{grammar.parameter} cannot be combined with {name}={value}. Pass {name}=None.")
    return grammar


def add_grammar_processor(arguments: GenerateArguments, grammar: spec.Grammar, vocab_size: int | None) -> None:
    """The matchers take over the minimum length, since they allow EOS earlier if the grammar allows nothing else."""
    # fastdecode's own speculation has removed its fields. transformers' would run the processor on unmasked drafts.
    if name := next((name for name in _ASSISTED_FIELDS if is_field_enabled(arguments, name)), None):
        raise ValueError(f"{grammar.parameter} cannot be combined with {name} in this call. Remove {name}.")
    if (tokenizer := arguments["tokenizer"]) is None:
        raise ValueError(f"{grammar.parameter} needs the tokenizer. Pass tokenizer=tokenizer.")
    eos_token_ids = _list_token_ids(arguments["eos_token_id"])
    if arguments.explicit.get("eos_token_id") is None:
        eos_token_ids = list(dict.fromkeys(eos_token_ids + _list_token_ids(tokenizer.eos_token_id)))
    eos_token_ids = [token_id for token_id in eos_token_ids if 0 <= token_id < (vocab_size or torch.inf)]
    spec.check_eos_token_ids(grammar, eos_token_ids)
    compiler = GrammarCompiler(get_grammar_vocabulary(tokenizer))  # a new cache: no call keeps a caller's text
    create_matcher = functools.partial(
        GrammarMatcher, compiler.vocabulary, compiler.compile_grammar(grammar), eos_token_ids
    )
    min_new_tokens, min_length = arguments["min_new_tokens"], arguments["min_length"] or 0
    pad_token_id = next(iter(_list_token_ids(arguments["pad_token_id"])), None)
    processor = GrammarLogitsProcessor(
        lambda length: create_matcher(min_length - length if min_new_tokens is None else min_new_tokens, pad_token_id)
    )
    minimums = {name: 0 for name in ("min_new_tokens", "min_length") if arguments[name]}
    arguments.set_fields(eos_token_id=eos_token_ids, **minimums)
    arguments.kwargs["logits_processor"] = LogitsProcessorList([processor, *(arguments["logits_processor"] or ())])


def _list_token_ids(token_ids: Any) -> list[int]:
    return [] if token_ids is None else torch.as_tensor(token_ids, dtype=torch.int64).flatten().tolist()
