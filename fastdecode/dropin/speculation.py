"""The speculation arguments of `generate`: `speculate`, and transformers' `assistant_model` and prompt lookup."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fastdecode.config import check_integer
from fastdecode.dropin.arguments import GenerateArguments
from fastdecode.dropin.strategy import Strategy, is_field_enabled, warn_user
from fastdecode.models.support import ModelSupport
from fastdecode.runtime.speculators import get_assistant_unsupported_reason
from fastdecode.speculative.config import SpeculationConfig, build_speculation_config
from fastdecode.speculative.context import SpeculationStats
from fastdecode.speculative.ngram_table import NgramTable

DRAFT_FIELDS = ("assistant_model", "prompt_lookup_num_tokens")
# Options of transformers' assisted generation that select another algorithm, and those that only tune its drafts.
_UNSUPPORTED_OPTIONS = ("assistant_tokenizer", "assistant_ensemble_weight", "speculation_type")
_UNUSED_OPTIONS = ("num_assistant_tokens_schedule", "max_matching_ngram_size")


@dataclass
class SpeculationState:
    """What a `Decoder` keeps between calls. Plain `generate` has a new one for each call."""

    speculate: Any = None
    recycled_table: NgramTable | None = None  # None gives each call an empty one
    stats: SpeculationStats = field(default_factory=SpeculationStats)
    context_indices: Iterator[int] = field(default_factory=itertools.count)


def get_draft_unsupported_reason(arguments: GenerateArguments, support: ModelSupport, strategy: Strategy) -> str | None:
    """Why a call with one of `DRAFT_FIELDS` needs transformers' assisted generation."""
    if strategy.name == "beam":
        return "beam search is selected"
    if name := next((name for name in _UNSUPPORTED_OPTIONS if is_field_enabled(arguments, name)), None):
        return f"{name} is set"
    if arguments["inputs_embeds"] is not None:
        return "inputs_embeds is set"
    if (assistant := arguments["assistant_model"]) is not None and support.vocab_size is not None:
        return get_assistant_unsupported_reason(assistant, support.vocab_size)
    return None


def resolve_speculation(
    arguments: GenerateArguments, speculate: Any, state: SpeculationState, unused_reason: str | None
) -> SpeculationConfig | None:
    """Removes `DRAFT_FIELDS` from `arguments`, unless there is a reason why the call cannot verify drafts."""
    if unused_reason is not None:
        if speculate is not None and build_speculation_config(speculate) is not None:
            warn_user(f"speculate={speculate} is not used by this call: {unused_reason}.")
        return None
    speculate = state.speculate if speculate is None else speculate
    config = build_speculation_config(speculate, arguments["assistant_model"])
    if (max_depth := arguments["prompt_lookup_num_tokens"]) is not None:
        if config is None:
            raise ValueError(f"speculate={speculate} disables the drafts of prompt_lookup_num_tokens. Remove one.")
        config = replace(config, max_depth=check_integer("prompt_lookup_num_tokens", max_depth, 1))
    if config is None or not any(is_field_enabled(arguments, name) for name in DRAFT_FIELDS):
        return config
    if (count := arguments.explicit.get("num_assistant_tokens")) is not None:
        config = replace(config, assistant_token_count=min(check_integer("num_assistant_tokens", count, 1), 63))
    config = replace(config, assistant_min_prob=arguments.explicit.get("assistant_confidence_threshold") or 0.0)
    if unused := [name for name in _UNUSED_OPTIONS if arguments.explicit.get(name) is not None]:
        warn_user(f"fastdecode sizes its drafts from their measured cost, and does not use {', '.join(unused)}.")
    arguments.remove_fields("assistant_model")
    arguments.set_fields(prompt_lookup_num_tokens=None)
    return config
