"""The private details of PEFT that fastdecode uses. PEFT is optional, so this module does not import it."""

import functools
from collections.abc import Callable
from typing import Any

# Arguments of PEFT's `generate` with one value per batch row. Forward pre-hooks pass them to the LoRA layers.
ROW_ARGUMENTS = ("adapter_names", "alora_offsets")


def uses_prompt_learning(model: Any) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def uses_activated_lora(lora_layer: Any) -> bool:
    variants = (lora_layer.lora_variant.get(name) for name in lora_layer.active_adapters)
    return not lora_layer.disable_adapters and any(type(variant).__name__.startswith("ALora") for variant in variants)


def is_adapter_layer(module: Any) -> bool:
    """Whether `module` is a tuner layer such as LoRA's, or a wrapper such as that of `modules_to_save`."""
    return hasattr(type(module), "adapter_layer_names")


def get_adapter_state(layer: Any) -> tuple[Any, ...]:
    """What selects the output of an adapter layer, apart from its tensors."""
    state = vars(layer)
    merged_adapters, scaling = list(state.get("merged_adapters", ())), dict(state.get("scaling", {}))
    return type(layer), list(layer.active_adapters), layer.disable_adapters, merged_adapters, scaling


def merge_and_unwrap(layer: Any) -> Any:
    """The plain module that computes what an adapter layer does. It modifies `layer`."""
    is_merged, is_enabled = getattr(layer, "merged", False), not layer.disable_adapters
    if is_merged and not is_enabled:
        layer.unmerge()
    should_merge = is_enabled and not is_merged  # a merged layer applies no further adapter
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=should_merge, safe_merge=False, adapter_names=None)
    if should_merge:
        layer.merge()
    return layer.get_base_layer()


def get_row_argument(hook: Any) -> str | None:
    """The name in `ROW_ARGUMENTS` that `hook` passes to its layer, or None for any other hook."""
    if not isinstance(hook, functools.partial) or getattr(hook.func, "__module__", None) != "peft.tuners.lora.model":
        return None
    return next((name for name in ROW_ARGUMENTS if name in hook.keywords), None)


def expand_row_hook(hook: Any) -> Callable[..., Any]:
    """Adapts a hook of `get_row_argument` to batches in which each prompt has several consecutive rows."""
    if (name := get_row_argument(hook)) is None:
        return hook
    values = hook.keywords[name]

    def call_hook(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = args[0]
        # A [tokens, hidden] input has no batch dimension, so PEFT's own length check applies to it.
        repeat_count = 1 if inputs.dim() == 2 and inputs.is_floating_point() else len(inputs) // len(values)
        return hook(module, args, kwargs, **{name: [value for value in values for _ in range(repeat_count)]})

    return call_hook
