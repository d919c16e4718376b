"""The private names of transformers and of its `kernels` package that fastdecode uses."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, GenerationConfig, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

CACHE_NAMES: tuple[str, ...] = tuple(ALL_CACHE_NAMES)
CACHE_KEYWORD = CACHE_NAMES[0]  # "past_key_values" in 5.17, "cache" in 5.27
GENERATION_DEFAULTS: dict[str, Any] = GenerationConfig._get_default_generation_params()

_STANDARD_ATTENTION_MODULES = tuple(f"transformers.integrations.{name}_attention" for name in ("sdpa", "flash", "flex"))
# They hold keys and values, recurrent states, both, or nothing.
_STANDARD_CACHE_LAYERS = frozenset(
    """DynamicLayer DynamicSlidingWindowLayer LinearAttentionLayer LinearAttentionAndFullAttentionLayer
    LinearAttentionAndSlidingWindowAttentionLayer DummyLayer""".split()
)


def is_standard_cache_layer(layer: Any) -> bool:
    return type(layer).__name__ in _STANDARD_CACHE_LAYERS


def set_recurrent_length(layer: Any, length: int) -> None:
    """From transformers 5.27, a recurrent cache layer counts its tokens."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def has_custom_cache_preparation(model: Any) -> bool:
    return type(model)._prepare_cache_for_generation is not GenerationMixin._prepare_cache_for_generation


def find_cache_name(model_kwargs: dict[str, Any]) -> str | None:
    return next((name for name in CACHE_NAMES if model_kwargs.get(name) is not None), None)


def has_standard_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache() and not hasattr(model, "_reorder_cache")


def has_custom_decoding(model: Any) -> bool:
    """Whether the model's class overrides one of transformers' decoding methods."""
    names = ("generate", "_sample", "_beam_search")
    return any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in names)


def has_custom_generate(model: Any) -> bool:
    """Whether `from_pretrained` replaced `model.generate` by the checkpoint's `custom_generate` function."""
    method = vars(model).get("generate")
    return isinstance(method, functools.partial) and method.keywords.get("model") is model


def is_passive_hook(hook: Any) -> bool:
    """Whether `hook` is one of the forward hooks of transformers, PEFT or TRL that change no value."""
    module_name = getattr(hook, "__module__", None) or ""
    if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):  # left by gradient checkpointing
        return module_name.startswith(("transformers.", "peft.", "trl."))
    return module_name.startswith("transformers.utils.output_capturing")


def get_hub_kernel_forwards() -> set[Callable[..., Any]]:
    """The `forward` of each kernel layer that `kernels.kernelize` has loaded. It computes what the class's does."""
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    layers = {} if decorator is None else getattr(sys.modules[decorator.__module__], "_CACHED_LAYER", {})
    return {layer.forward for layer in list(layers.values())}


def is_standard_attention(name: str | None) -> bool:
    """Whether the `attn_implementation` called `name` is an implementation of ordinary softmax attention."""
    if name is None or name == "eager" or name.startswith("kernels-community/"):
        return True
    function = AttentionInterface().get(name)
    return "|" not in name and getattr(function, "__module__", None) in _STANDARD_ATTENTION_MODULES


def get_attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def copy_config_with_attention(config: Any, name: str) -> Any:
    """A copy of `config` that selects the attention function `name`."""
    config = copy.copy(config)
    config._attn_implementation_internal = name
    for key in config.sub_configs:
        if (sub_config := vars(config).get(key)) is not None:
            vars(config)[key] = copy_config_with_attention(sub_config, name)
    return config


def get_pad_token(generation_config: Any) -> Tensor | None:
    return generation_config._pad_token_tensor


def run_prompt(model: Any, input_ids: Tensor, cache: Any, **kwargs: Any) -> Any:
    """The outputs for unpadded `input_ids`, with the mask and the positions that `generate` would prepare."""
    parameters = inspect.signature(type(model).forward).parameters
    kwargs |= {"attention_mask": torch.ones_like(input_ids), "use_cache": cache is not None}
    if "position_ids" in parameters:
        kwargs["position_ids"] = model._prepare_position_ids_for_generation(input_ids, kwargs)
    if cache is not None:
        kwargs[next((name for name in CACHE_NAMES if name in parameters), CACHE_KEYWORD)] = cache
    inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **kwargs)
    inputs.pop("logits_to_keep", None)
    return model(**inputs, return_dict=True)


def unwrap_function(function: Any) -> Any:
    """The plain function inside decorators, and inside the module in which `kernels` wraps a replaceable function."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def remove_empty_overlay(mask_function: Any) -> Any:
    """`mask_function` without an overlay for bidirectional blocks, such as images, if no token is in a block."""
    if mask_function.__qualname__.startswith("or_masks."):
        base, *overlays = inspect.getclosurevars(mask_function).nonlocals["mask_functions"]
        block_ids = [inspect.getclosurevars(overlay).nonlocals.get("block_sequence_ids") for overlay in overlays]
        if all(ids is not None and bool((ids < 0).all()) for ids in block_ids):
            return base
    return mask_function


def replace_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of the plain `function` that sees `replacements` in place of those names of its module."""
    namespace = function.__globals__ | replacements
    result = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def has_experts_interface(module: nn.Module) -> bool:
    """Whether `module` has the attributes and the `forward` that `use_experts_implementation` defines."""
    attributes = vars(module)
    return "has_gate" in attributes and "is_transposed" in attributes and not attributes.get("_is_expert_parallel")


def has_plain_gated_experts(module: Any) -> bool:
    """Whether each expert is `down(act_fn(gate) * up)`, with [out, in] weights and the gate's rows first."""
    has_default_gate = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
    return has_default_gate and not (
        module.is_transposed or module.has_bias or vars(module).get("has_post_expert_norm")
    )


def activate_experts(module: Any, inner: Tensor) -> Tensor:
    return module._apply_gate(inner) if module.has_gate else module.act_fn(inner)


def normalize_experts(module: Any, outputs: Tensor, expert_ids: Tensor) -> Tensor:
    return module._apply_post_expert_norm(outputs, expert_ids) if vars(module).get("has_post_expert_norm") else outputs


def get_beam_fill_token(generation_config: Any) -> int:
    """What follows a beam that ends early. As in transformers, a pad token of 0 counts as none."""
    eos_tokens = generation_config._eos_token_tensor
    return -1 if eos_tokens is None else int(get_pad_token(generation_config) or eos_tokens[0])


def run_prefill(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, generation_config, model_kwargs, is_first_iteration=True)


def update_model_kwargs(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The masks, positions and cache for the token after `outputs`."""
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def expand_model_kwargs(
    model: Any, repeat_count: int, input_ids: Tensor, model_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """`model_kwargs` with each row repeated `repeat_count` times. The cache is not expanded."""
    caches = {name: model_kwargs[name] for name in CACHE_NAMES if name in model_kwargs}
    inputs = {name: value for name, value in model_kwargs.items() if name not in caches}
    return model._expand_inputs_for_generation(expand_size=repeat_count, input_ids=input_ids, **inputs)[1] | caches


class BeamSearchAdapter:
    """Replaces the model in transformers' beam search, which selects the beams. A subclass computes the logits."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def compute_prefill_logits(self) -> Tensor:
        raise NotImplementedError

    def compute_decode_logits(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def reorder_rows(self, rows: Tensor) -> None:
        raise NotImplementedError

    def run_search(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, encoder_outputs: Any) -> Any:
        arguments = {"use_cache": True, "encoder_outputs": encoder_outputs, CACHE_KEYWORD: self}
        return GenerationMixin._beam_search(self, input_ids, processors, criteria, config, **arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, tokens: Tensor, **_: Any) -> "_LogitsOutput":
        return _LogitsOutput(self.compute_decode_logits(tokens))

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"tokens": input_ids[:, -1]}

    def _prefill(self, *_: Any, **__: Any) -> "_LogitsOutput":
        return _LogitsOutput(self.compute_prefill_logits())

    def _update_model_kwargs_for_generation(self, _: Any, model_kwargs: dict[str, Any], **__: Any) -> dict[str, Any]:
        return model_kwargs

    def _reorder_cache(self, cache: Any, rows: Tensor) -> Any:
        self.reorder_rows(rows.long())
        return cache


class _LogitsOutput:
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits[:, None]
