"""`explain`: the route that a model, a `Decoder` or an `Engine` takes for given arguments."""

from typing import Any

from fastdecode.dropin import route
from fastdecode.dropin.arguments import GenerateArguments, unwrap_generative_model
from fastdecode.dropin.decoder import Decoder
from fastdecode.dropin.strategy import resolve_strategy
from fastdecode.engine.async_engine import AsyncEngine
from fastdecode.engine.engine import Engine
from fastdecode.engine.llm import LLM
from fastdecode.engine.params import DecodingParams
from fastdecode.models.support import ModelSupport, inspect_model


def explain(model: Any, /, *args: Any, **kwargs: Any) -> route.Route:
    """Which path these arguments take, and why. It needs no inputs and generates nothing.

    A model or a `Decoder` takes the arguments of `generate`. An `LLM`, `Engine` or `AsyncEngine` takes a
    `DecodingParams`, or its fields as keywords.
    """
    if isinstance(model, (LLM, Engine, AsyncEngine)):
        return _explain_request(model if isinstance(model, Engine) else model.engine, args, kwargs)
    if isinstance(model, Decoder):
        return _explain_generate(model.loaded_model.model, model.loaded_model.support, args, kwargs)
    unwrap_generative_model(model)
    return _explain_generate(model, inspect_model(model), args, kwargs)


def _explain_generate(
    wrapped_model: Any, support: ModelSupport, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> route.Route:
    model = unwrap_generative_model(wrapped_model)
    arguments = GenerateArguments(wrapped_model.generation_config, args, kwargs)
    selected = route.select_route(model, support, arguments, resolve_strategy(arguments, support))
    if selected.path != route.SHARED_CACHE:
        return selected
    inputs, mask = arguments.kwargs.get("inputs_embeds", arguments.inputs), arguments["attention_mask"]
    length = next((tensor.shape[1] for tensor in (inputs, mask) if tensor is not None), 0)
    max_length = length + arguments["max_new_tokens"] if arguments["max_new_tokens"] else arguments["max_length"]
    reason = route.get_input_unsupported_reason(
        model.config, mask, length, max_length, selected.strategy == "contrastive"
    )
    return selected if reason is None else route.Route(selected.strategy, route.COPIED_CACHE, reason)


def _explain_request(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> route.Route:
    if args and (kwargs or len(args) > 1 or not isinstance(args[0], DecodingParams)):
        raise TypeError("explain(engine, ...) takes either one DecodingParams, or its fields as keywords.")
    params = args[0] if args else DecodingParams(**kwargs)
    if params.penalty_alpha:
        name = "contrastive" if params.top_k is None or params.top_k > 1 else "greedy"
    else:
        name = "sampling" if params.do_sample else "greedy"
    return route.build_shared_cache_route(name, engine.model_support)
