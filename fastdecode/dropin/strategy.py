"""Resolves the decoding strategy of a call, and rewrites its arguments so that transformers prepares that strategy."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria

import fastdecode
from fastdecode.cache.hidden_states import HiddenStats
from fastdecode.config import check_contrastive_parameters, check_parameter
from fastdecode.dropin import checks
from fastdecode.dropin.arguments import GenerateArguments
from fastdecode.dropin.fields import FALLBACK_FIELDS, UNCLASSIFIED_FIELDS
from fastdecode.models.compat.transformers_internals import GENERATION_DEFAULTS
from fastdecode.models.support import ModelSupport

HUB_CONTRASTIVE_SEARCH = "transformers-community/contrastive-search"

# The fields of FALLBACK_FIELDS that contrastive search in transformers 4.55.4 ignored with a warning.
_IGNORED_FIELDS = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "dola_layers",
    "num_beam_groups",
)
# The fields that contrastive search rejects: the name, the rejected values (all, if empty), and the remedy.
_REJECTED_FIELDS = (
    ("use_mtp", (), "Omit it"),
    ("is_assistant", (), "Give the assistant a config without penalty_alpha"),
    ("synced_gpus", (), "Run the model in one process"),
    ("cache_implementation", ("quantized", "paged"), "Omit it"),
    *((name, (), "This version of fastdecode does not support it") for name in UNCLASSIFIED_FIELDS),
)
# Each sampling filter, with the value that disables it.
_NEUTRAL_FILTERS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
_INITIAL_SAMPLING_FILTERS = ("temperature", "top_p", "min_p")
_PACKAGE_DIRECTORY = os.path.dirname(fastdecode.__file__) + os.sep


@dataclass(frozen=True)
class ContrastiveSettings:
    """Contrastive search, which starts after `sample_steps` tokens sampled with the `initial_sampling` filters."""

    alpha: float
    k: int
    hidden_stats: HiddenStats | None
    sample_steps: int
    initial_sampling: dict[str, float]


@dataclass(frozen=True)
class Strategy:
    name: str  # "greedy", "sampling", "beam" or "contrastive"
    contrastive: ContrastiveSettings | None = None


def is_field_enabled(arguments: GenerateArguments, name: str) -> bool:
    value = arguments[name]
    return value is not None and value not in FALLBACK_FIELDS.get(name, (GENERATION_DEFAULTS.get(name),))


def warn_user(message: str) -> None:
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def resolve_strategy(arguments: GenerateArguments, support: ModelSupport) -> Strategy:
    """For contrastive search, this also rewrites `arguments` into a call that transformers accepts."""
    requests_hub_search = arguments["custom_generate"] == HUB_CONTRASTIVE_SEARCH and not support.has_custom_generate
    if requests_hub_search:
        arguments.remove_fields("custom_generate", "trust_remote_code")
    hidden_stats, sample_steps = (arguments.kwargs.pop(name, None) for name in ("hidden_stats", "sample_steps"))
    uses_beams, alpha = (arguments["num_beams"] or 1) > 1, arguments["penalty_alpha"]
    uses_custom_loop = support.has_custom_generate or arguments["custom_generate"] is not None
    if alpha is not None:
        check_parameter("penalty_alpha", alpha)
    # As in transformers 4.55.4, do_sample takes precedence over a penalty_alpha from the model's generation config.
    is_explicit = requests_hub_search or arguments.explicit.get("penalty_alpha")
    if alpha and not uses_custom_loop and (is_explicit or not arguments["do_sample"]):
        if uses_beams or any(is_field_enabled(arguments, name) for name in ("constraints", "force_words_ids")):
            warn_user(
                f"penalty_alpha={alpha} is not used: num_beams, constraints and force_words_ids select beam search."
            )
        else:
            settings = _resolve_contrastive_settings(arguments, support, hidden_stats, sample_steps)
            _rewrite_contrastive_arguments(arguments, samples=settings.sample_steps > 0)
            if settings.k > 1:
                return Strategy("contrastive", settings)
    elif requests_hub_search:
        arguments.set_fields(do_sample=False)
    if hidden_stats is not None or sample_steps:
        name = "hidden_stats" if hidden_stats is not None else "sample_steps"
        remedy = (
            "A custom_generate function replaces it" if uses_custom_loop else "Pass penalty_alpha > 0 and top_k > 1"
        )
        raise ValueError(f"{name} applies only to contrastive search. {remedy}.")
    if arguments["do_sample"] and not uses_custom_loop and not support.has_custom_decoding:  # Whisper accepts lists
        checks.check_sampling_filters(arguments)
    return Strategy("beam" if uses_beams else "sampling" if arguments["do_sample"] else "greedy")


def _resolve_contrastive_settings(
    arguments: GenerateArguments, support: ModelSupport, hidden_stats: HiddenStats | None, sample_steps: Any
) -> ContrastiveSettings:
    alpha, top_k = arguments["penalty_alpha"], arguments["top_k"]
    check_contrastive_parameters(alpha, top_k, support.vocab_size)
    sample_steps = 0 if sample_steps is None else check_parameter("sample_steps", sample_steps)
    if reason := support.contrastive_unsupported_reason:
        raise ValueError(f"penalty_alpha={alpha} cannot be used with {support.class_name}: {reason}.")
    for name, rejected_values, remedy in _REJECTED_FIELDS:
        if is_field_enabled(arguments, name) and (not rejected_values or arguments[name] in rejected_values):
            raise ValueError(f"{name}={arguments[name]!r} cannot be combined with contrastive search. {remedy}.")
    if (arguments["num_return_sequences"] or 1) > 1 and not sample_steps:
        raise ValueError(
            f"num_return_sequences={arguments['num_return_sequences']} would return identical sequences with "
            "contrastive search. Pass sample_steps=n as well, to sample the first n tokens."
        )
    explicit, filters = arguments.explicit, {}
    if sample_steps:
        checks.check_sampling_filters(arguments)
        filters = {name: arguments[name] for name in _INITIAL_SAMPLING_FILTERS if arguments[name] is not None}
        filters["top_p"] = 0.95 if explicit.get("top_p") is None else explicit["top_p"]
    unused = ["do_sample=True"] if explicit.get("do_sample") and not sample_steps else []
    unused += [name for name in _IGNORED_FIELDS if is_field_enabled(arguments, name)]
    for name, neutral_value in _NEUTRAL_FILTERS.items():
        if name not in filters and explicit.get(name) not in (None, neutral_value):
            unused.append(name)
    if unused:
        warn_user(f"penalty_alpha={alpha} selects contrastive search, which does not use {', '.join(unused)}.")
    return ContrastiveSettings(float(alpha), int(top_k or 0), hidden_stats, sample_steps, filters)


def _rewrite_contrastive_arguments(arguments: GenerateArguments, samples: bool) -> None:
    """Turns the call into greedy search, or into unfiltered sampling: only sampling allows `num_return_sequences`."""
    arguments.remove_fields(
        "top_k", *_NEUTRAL_FILTERS, *_IGNORED_FIELDS, "low_memory", "prefill_chunk_size", "compile_config"
    )
    values: dict[str, Any] = {"penalty_alpha": 0.0, "use_cache": True, "do_sample": samples}
    values |= {name: GENERATION_DEFAULTS.get(name) for name in _IGNORED_FIELDS if is_field_enabled(arguments, name)}
    if samples:
        values |= {"top_k": 0, **_NEUTRAL_FILTERS}
    if arguments["cache_implementation"] != "offloaded":
        values["cache_implementation"] = None
    arguments.set_fields(**values)


def apply_tokenizer_arguments(arguments: GenerateArguments, model: Any) -> None:
    """Applies `token_healing` and `stop_strings`, because transformers passes no tokenizer to a custom loop."""
    stop_strings, tokenizer = arguments["stop_strings"], arguments["tokenizer"]
    if arguments["token_healing"]:
        arguments.set_inputs(model.heal_tokens(arguments.inputs, tokenizer))
        arguments.set_fields(token_healing=False)
    if stop_strings is None or tokenizer is None:
        return
    criteria = StoppingCriteriaList(arguments["stopping_criteria"] or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.insert(0, StopStringCriteria(tokenizer, stop_strings))
    arguments.kwargs["stopping_criteria"] = criteria
    arguments.set_fields(stop_strings=None)
