"""`generate`: inspects the model, resolves the arguments, selects a route, and calls transformers with a plan."""

from typing import Any

from fastdecode.dropin import checks, route
from fastdecode.dropin.arguments import GenerateArguments, unwrap_generative_model
from fastdecode.dropin.fallback.copied_cache import create_copied_cache_view
from fastdecode.dropin.generation_run import GenerationPlan
from fastdecode.dropin.grammar import add_grammar_processor, pop_grammar
from fastdecode.dropin.speculation import SpeculationState, resolve_speculation
from fastdecode.dropin.strategy import HUB_CONTRASTIVE_SEARCH, apply_tokenizer_arguments, resolve_strategy
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from fastdecode.models.support import ModelSupport, inspect_model
from fastdecode.runtime.runner_pool import ModelRunnerPool

# Arguments that add user code or a stateful processor, which must run exactly once per token.
_USER_PROCESSOR_ARGUMENTS = ("logits_processor", "prefix_allowed_tokens_fn", "guidance_scale", "watermarking_config")


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A faster `model.generate(*args, **kwargs)`, with contrastive search: pass `penalty_alpha` and `top_k`.

    Contrastive search also takes `hidden_stats`, from `fastdecode.calibrate`, and `sample_steps`, the number of
    tokens to sample before it starts. `speculate=False` turns speculation off, and an integer fixes the number of
    nodes in each row's tree. `json_schema`, `regex`, `grammar` or `choices` constrains the output, and needs
    `tokenizer`. The model is not modified.
    """
    return run_generate(model, args, kwargs)


class _StreamerProxy:
    """Forwards to the user's streamer, and calls its `end` at most once."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.has_ended = streamer, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.streamer, name)

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.streamer.end()


def run_generate(
    wrapped_model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    support: ModelSupport | None = None,
    runner_pool: ModelRunnerPool | None = None,
    speculation: SpeculationState | None = None,
) -> Any:
    """A `Decoder` passes the `support` and `runner_pool` of its snapshot."""
    speculation = speculation or SpeculationState()
    model = unwrap_generative_model(wrapped_model)
    support = support or inspect_model(wrapped_model)
    arguments = GenerateArguments(wrapped_model.generation_config, args, kwargs)
    uses_custom_loop = support.has_custom_generate or arguments["custom_generate"] not in (None, HUB_CONTRASTIVE_SEARCH)
    if arguments["streamer"] is None or uses_custom_loop:
        return _dispatch_call(wrapped_model, model, support, arguments, runner_pool, speculation)
    streamer = arguments.kwargs["streamer"] = _StreamerProxy(arguments["streamer"])
    try:
        return _dispatch_call(wrapped_model, model, support, arguments, runner_pool, speculation)
    finally:
        streamer.end()  # also after an exception, so that the consumer does not block


def _dispatch_call(
    wrapped_model: Any,
    model: Any,
    support: ModelSupport,
    arguments: GenerateArguments,
    runner_pool: ModelRunnerPool | None,
    speculation: SpeculationState,
) -> Any:
    strategy, speculate = resolve_strategy(arguments, support), arguments.kwargs.pop("speculate", None)
    grammar = pop_grammar(arguments, support, strategy)
    if support.has_custom_generate or arguments["custom_generate"] is not None:
        resolve_speculation(arguments, speculate, speculation, "it has a custom_generate function")
    if support.has_custom_generate:
        return wrapped_model.generate(*arguments.args, **arguments.kwargs)
    if arguments["custom_generate"] is not None:
        return _call_transformers(wrapped_model, arguments)
    checks.check_counts(arguments)
    if model.main_input_name == "input_ids" and not support.has_custom_decoding:
        checks.check_prompts(arguments, support.device_type)
    is_encoder_decoder = model.config.is_encoder_decoder
    if strategy.contrastive is not None and not is_encoder_decoder:
        checks.check_full_sequence(arguments)
    path = (selected := route.select_route(model, support, arguments, strategy)).path
    is_draftable = path == route.SHARED_CACHE and strategy.name in ("greedy", "sampling")
    unused_reason = None if is_draftable else f"its route is {selected}"
    speculation_config = resolve_speculation(arguments, speculate, speculation, unused_reason)
    if grammar is not None:
        add_grammar_processor(arguments, grammar, support.vocab_size)
    if path == route.TRANSFORMERS:
        return _call_transformers(wrapped_model, arguments)
    apply_tokenizer_arguments(arguments, model)
    needs_view = support.view_unsupported_reason is None
    if needs_view and is_encoder_decoder and wrapped_model is model:
        # transformers runs the encoder before the plan, so the whole call runs on the view.
        wrapped_model, needs_view = create_copied_cache_view(model), False
    plan = GenerationPlan(
        path=path,
        contrastive=strategy.contrastive,
        structure=support.structure,
        runner_pool=runner_pool,
        speculation_config=speculation_config,
        speculation_state=speculation,
        needs_view=needs_view,
        user_cache=arguments[CACHE_KEYWORD],
        has_user_processors=any(arguments[name] for name in _USER_PROCESSOR_ARGUMENTS),
        streamer=arguments.kwargs.get("streamer"),
    )
    arguments.kwargs["custom_generate"] = plan
    return _call_transformers(wrapped_model, arguments)


def _call_transformers(wrapped_model: Any, arguments: GenerateArguments) -> Any:
    """Calls the `generate` of the model's class, bypassing `patch`, or that of a PEFT or `torch.compile` wrapper."""
    if unwrap_generative_model(wrapped_model) is wrapped_model:
        return type(wrapped_model).generate(wrapped_model, *arguments.args, **arguments.kwargs)
    return wrapped_model.generate(*arguments.args, **arguments.kwargs)
