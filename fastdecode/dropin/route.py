"""Selects the path that runs a call: the shared cache, the copied cache, a recurrent model, or transformers' loop."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastdecode.dropin.arguments import GenerateArguments
from fastdecode.dropin.cache_conversion import is_plain_dynamic_cache
from fastdecode.dropin.fields import CONFIG_FIELDS, FALLBACK_FIELDS, PARAMETERS, UNCLASSIFIED_FIELDS
from fastdecode.dropin.media_prefill import accepts_media, is_media_input
from fastdecode.dropin.speculation import DRAFT_FIELDS, get_draft_unsupported_reason
from fastdecode.dropin.strategy import Strategy, is_field_enabled
from fastdecode.models import families
from fastdecode.models.compat import peft_internals
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from fastdecode.models.recurrent import Recurrent
from fastdecode.models.support import ModelSupport
from fastdecode.sampling.grammar.spec import GRAMMAR_PARAMETERS

SHARED_CACHE, COPIED_CACHE, RECURRENT, TRANSFORMERS = "shared cache", "copied cache", "recurrent", "transformers"

# Keywords that are not model inputs, and the model inputs that the shared cache supports.
_SUPPORTED_KEYWORDS = CONFIG_FIELDS.union(
    PARAMETERS,
    ("inputs", "input_ids", "inputs_embeds", "attention_mask"),
    ("tokenizer", "assistant_tokenizer", "trust_remote_code", "speculate"),
    GRAMMAR_PARAMETERS,
)
_LAYER_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class Route:
    """The result of `fastdecode.explain`."""

    strategy: str  # "greedy", "sampling", "beam" or "contrastive"
    path: str  # "shared cache", "copied cache", "recurrent" or "transformers"
    reason: str
    tuned_layers: bool = False  # whether fastdecode's decoder layers replace transformers'
    fused_kernels: bool = False  # whether Triton kernels implement the layers for passes of up to 64 tokens

    def __str__(self) -> str:
        layers = " with fused kernels" if self.fused_kernels else " with tuned layers" * self.tuned_layers
        return f"{self.strategy}: {self.path}{layers}, because {self.reason}"


def build_shared_cache_route(strategy_name: str, support: ModelSupport) -> Route:
    return Route(
        strategy_name,
        SHARED_CACHE,
        f"{support.class_name} supports it",
        support.has_tuned_layers,
        support.has_fused_kernels,
    )


def select_route(model: Any, support: ModelSupport, arguments: GenerateArguments, strategy: Strategy) -> Route:
    """Uses what is known before transformers prepares the inputs. `get_input_unsupported_reason` checks those."""
    selected = _select_route_without_drafts(model, support, arguments, strategy)
    name = next((name for name in DRAFT_FIELDS if is_field_enabled(arguments, name)), None)
    if name is None or selected.path == TRANSFORMERS:
        return selected
    if selected.path == RECURRENT:
        raise ValueError(f"A Recurrent model cannot run this call: {name} is set.")
    is_shared = selected.path == SHARED_CACHE
    reason = get_draft_unsupported_reason(arguments, support, strategy) if is_shared else selected.reason
    return Route(strategy.name, TRANSFORMERS, f"{name} is set, and {reason}") if reason else selected


def _select_route_without_drafts(
    model: Any, support: ModelSupport, arguments: GenerateArguments, strategy: Strategy
) -> Route:
    fallback_reason = _get_fallback_reason(support, arguments, strategy) if strategy.contrastive is None else None
    extra_arguments = [flag for flag in _LAYER_OUTPUT_FLAGS if arguments[flag]] + [
        name for name, value in arguments.kwargs.items() if name not in _SUPPORTED_KEYWORDS and value is not None
    ]
    if isinstance(model, Recurrent):
        if reason := fallback_reason or _describe_first(extra_arguments):
            raise ValueError(f"A Recurrent model cannot run this call: {reason}.")
        return Route(strategy.name, RECURRENT, "it is a fastdecode.Recurrent")
    row_arguments = [name for name in extra_arguments if name in peft_internals.ROW_ARGUMENTS]
    adapter_reason = _describe_first(row_arguments) or support.row_adapter_reason
    if strategy.contrastive is None:
        if reason := fallback_reason or support.view_unsupported_reason or adapter_reason:
            return Route(strategy.name, TRANSFORMERS, reason)
    elif adapter_reason:
        _check_row_adapters(model, support, adapter_reason)
    # Contrastive search prefills the whole prompt and refills any cache. The others continue from a dynamic one.
    if CACHE_KEYWORD in extra_arguments and (strategy.contrastive or is_plain_dynamic_cache(arguments[CACHE_KEYWORD])):
        extra_arguments.remove(CACHE_KEYWORD)
    if accepts_media(model.config, support.structure):
        extra_arguments = [name for name in extra_arguments if not is_media_input(name)]
    reason = support.unsupported_reason or _describe_first(extra_arguments)
    if reason is None and arguments["cache_implementation"] == "offloaded":
        reason = "the cache is offloaded"
    return Route(strategy.name, COPIED_CACHE, reason) if reason else build_shared_cache_route(strategy.name, support)


def _describe_first(names: list[str]) -> str | None:
    return f"{names[0]} is set" if names else None


def _get_fallback_reason(support: ModelSupport, arguments: GenerateArguments, strategy: Strategy) -> str | None:
    """Why greedy search, sampling or beam search needs transformers' loop."""
    for name in (*FALLBACK_FIELDS, *UNCLASSIFIED_FIELDS):
        if name not in DRAFT_FIELDS and is_field_enabled(arguments, name):
            return f"{name} is set"
    if support.custom_decoding_reason:
        return support.custom_decoding_reason
    if getattr(cache := arguments[CACHE_KEYWORD], "is_compileable", False):
        return f"the cache is a {type(cache).__name__}"
    for name in ("streamer", "low_memory", *_LAYER_OUTPUT_FLAGS) if strategy.name == "beam" else ():
        if arguments[name]:
            return f"beam search has {name} set"
    return None


def _check_row_adapters(model: Any, support: ModelSupport, adapter_reason: str) -> None:
    """A view maps each candidate to its prompt's adapter, provided that the rows keep their order and use a cache."""
    reason = support.view_unsupported_reason or support.custom_decoding_reason
    if reason is None and families.is_padding_sensitive(model):
        reason = f"{support.class_name} runs rows in groups of equal length"
    if reason:
        raise ValueError(
            f"Contrastive search cannot apply a PEFT adapter per row ({adapter_reason}) to this model, because "
            f"{reason}. Select one ordinary LoRA adapter with set_adapter, or use sampling or greedy search."
        )


def get_input_unsupported_reason(
    config: Any, mask: Tensor | None, padded_length: int, max_length: int, is_contrastive: bool
) -> str | None:
    """Why prompts of `padded_length` tokens, which may grow to `max_length`, cannot use the shared cache."""
    if mask is not None and (mask.shape[1] != padded_length or bool((mask[:, :-1].bool() > mask[:, 1:].bool()).any())):
        return "the prompts have padding that is not on the left"
    limit = families.get_padding_invariant_limit(config)  # contrastive search never counts padding as text
    if limit is not None and max_length > limit and not is_contrastive and mask is not None and not mask.all():
        return f"its attention temperature counts padding above {limit} tokens"
    limit = families.get_static_rope_limit(config)
    if limit is not None and max_length > limit:
        return f"its RoPE frequencies change above {limit} tokens"
    limit = families.get_dense_attention_limit(config)
    if limit is not None and max_length > limit:
        return f"its attention is sparse above {limit} tokens"
    return None
