"""Inspects a model instance, in one traversal of its modules, for the decoding paths that it supports."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastdecode.models import families
from fastdecode.models.causal_lm import get_layer_windows, get_text_model
from fastdecode.models.compat import peft_internals, torch_internals, transformers_internals
from fastdecode.models.layers import fused, stacks
from fastdecode.models.layers.layouts import UnsupportedModelError
from fastdecode.models.probe import verify_model
from fastdecode.models.recurrent import Recurrent
from fastdecode.models.structure import ModelStructure, compute_model_key, get_model_structure

# Config flags that change how tokens interact, each with the value that the shared cache requires.
_REQUIRED_FLAGS = {"add_cross_attention": False, "use_bidirectional_attention": False, "is_causal": True}

# Packages whose container modules process each token independently, or implement the supported families.
_SUPPORTED_PACKAGES = ("transformers.", "torch.nn.", "peft.tuners.lora.", "peft.tuners.ia3.", "peft.utils.")

_DROPOUT_ATTRIBUTES = ("p", "dropout", "attention_dropout", "layerdrop", "jitter_noise")


@dataclass(frozen=True)
class ModelSupport:
    """Each `*_reason` is None if the model has no such restriction, and otherwise completes "because ..."."""

    class_name: str
    device_type: str
    vocab_size: int | None
    has_custom_decoding: bool  # its class overrides transformers' decoding methods
    has_custom_generate: bool  # its checkpoint has a `custom_generate` function, which replaces `generate`
    has_tuned_layers: bool  # on the shared cache, `layers.stacks` replaces transformers' decoder layers
    has_fused_kernels: bool  # on the shared cache, `layers.fused` runs the passes of a few tokens
    contrastive_unsupported_reason: str | None
    custom_decoding_reason: str | None  # every strategy but contrastive search needs transformers' loop
    view_unsupported_reason: str | None  # user code is attached to these module objects, so a view would bypass it
    row_adapter_reason: str | None  # a PEFT adapter depends on the batch row
    shared_cache_reason: str | None
    structure: ModelStructure | None  # if the model passed the probe

    @property
    def unsupported_reason(self) -> str | None:
        """Why the model cannot use the shared cache in the calling thread's autocast state."""
        reason = self.view_unsupported_reason or self.row_adapter_reason or self.shared_cache_reason
        return reason or ("autocast is enabled" if torch.is_autocast_enabled(self.device_type) else None)


def inspect_model(wrapped_model: Any) -> ModelSupport:
    """`wrapped_model` is a transformers model, optionally inside the wrappers that `unwrap_model` removes."""
    model = families.unwrap_model(wrapped_model)
    config = model.config
    modules = list(torch_internals.iterate_modules(model))
    override_reason, row_adapter_reason, module_reason = _inspect_modules(modules)
    has_custom_generate = transformers_internals.has_custom_generate(model)
    view_reason = _get_generation_override_reason(wrapped_model, model, has_custom_generate) or override_reason
    has_custom_decoding, decoding_reason = transformers_internals.has_custom_decoding(model), None
    if has_custom_decoding or not transformers_internals.has_standard_cache(model):
        decoding_reason = f"{type(model).__name__} has a custom decoding loop or cache"
    elif config.model_type in families.RECOMPUTED_TYPES:
        decoding_reason = f"{type(model).__name__} stores state outside its cache"
    shared_cache_reason = view_reason or _get_config_unsupported_reason(model) or decoding_reason or module_reason
    structure, has_tuned_layers, has_fused_kernels = None, False, False
    if shared_cache_reason is None and row_adapter_reason is None:
        try:
            structure = _probe_model(model, modules)
        except UnsupportedModelError as error:
            shared_cache_reason = str(error)
        else:
            text_model = get_text_model(model, structure)
            has_tuned_layers = stacks.has_tuned_stack(text_model)
            has_fused_kernels = fused.find_stack_spec(text_model, get_layer_windows(structure)) is not None
    return ModelSupport(
        class_name=type(model).__name__,
        device_type=model.device.type,
        vocab_size=getattr(config.get_text_config(decoder=True), "vocab_size", None),
        has_custom_decoding=has_custom_decoding,
        has_custom_generate=has_custom_generate,
        has_tuned_layers=has_tuned_layers,
        has_fused_kernels=has_fused_kernels,
        contrastive_unsupported_reason=families.get_contrastive_unsupported_reason(config.model_type),
        custom_decoding_reason=decoding_reason,
        view_unsupported_reason=view_reason,
        row_adapter_reason=row_adapter_reason,
        shared_cache_reason=shared_cache_reason,
        structure=structure,
    )


def _probe_model(model: Any, modules: list[nn.Module]) -> ModelStructure:
    key = compute_model_key(model, map(type, modules))
    structure = get_model_structure(model, key)
    verify_model(model, structure, key)
    return structure


def _get_generation_override_reason(wrapped_model: Any, model: Any, has_custom_generate: bool) -> str | None:
    if has_custom_generate:
        return "its checkpoint defines a custom_generate function"
    if wrapped_model is not model and peft_internals.uses_prompt_learning(wrapped_model):
        return "it uses PEFT prompt or prefix tuning"
    prepare_inputs = vars(model).get("prepare_inputs_for_generation")
    if prepare_inputs is not None and getattr(prepare_inputs, "__self__", None) is not model:
        return "its prepare_inputs_for_generation is replaced, as by prompt or prefix tuning"
    return None


def _get_config_unsupported_reason(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return f"{type(model).__name__} is an encoder-decoder"
    if model.main_input_name != "input_ids" or isinstance(model, Recurrent):
        return f"{type(model).__name__} is not one of transformers' language models"
    config = model.config.get_text_config(decoder=True)
    for name, required in _REQUIRED_FLAGS.items():
        if getattr(config, name, None) not in (None, required, "vision"):  # Gemma 4 is bidirectional within an image
            return f"its config sets {name}={getattr(config, name)!r}"
    attention = transformers_internals.get_attention_implementation(config)
    if not transformers_internals.is_standard_attention(attention):
        return f"it uses the attention function {attention!r}"
    return None


def _inspect_modules(modules: list[nn.Module]) -> tuple[str | None, str | None, str | None]:
    """Returns a reason against a view, a row-dependent adapter, and a reason against the shared cache."""
    override_reason = adapter_reason = module_reason = None
    container_types: dict[type, None] = {}
    get_kernel_forwards = functools.cache(transformers_internals.get_hub_kernel_forwards)
    for module in modules:
        state = vars(module)
        if "forward" in state:
            function = torch_internals.get_instance_forward(module)
            if function is not type(module).forward and function not in get_kernel_forwards():
                override_reason = f"the forward of its {type(module).__name__} is replaced, as by a device_map"
        if torch_internals.is_compiled(module):
            override_reason = f"its {type(module).__name__} is compiled with torch.compile"
        for hook in torch_internals.get_forward_hooks(module):
            if argument := peft_internals.get_row_argument(hook):
                adapter_reason = f"PEFT's {argument} is set"
            elif not transformers_internals.is_passive_hook(hook):
                override_reason = f"its {type(module).__name__} has a hook, which may expect one token per row"
        if module.training and _has_dropout(module):
            module_reason = "it is in training mode, with dropout"
        if not torch_internals.is_leaf(module):
            container_types[type(module)] = None
            if "lora_variant" in state and peft_internals.uses_activated_lora(module):
                adapter_reason = "its activated LoRA adapter applies from a different position in each prompt"
    for module_type in container_types:
        if not _is_supported_type(module_type):
            module_reason = f"its {module_type.__name__} is not transformers' implementation"
    return override_reason, adapter_reason, module_reason


def _is_supported_type(module_type: Any) -> bool:
    """Whether the class and its `forward`, which a library may have patched, are both from a supported package."""
    packages = module_type.__module__, getattr(module_type.forward, "__module__", None) or ""
    return all(package.startswith(_SUPPORTED_PACKAGES) for package in packages)


def _has_dropout(module: nn.Module) -> bool:
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in _DROPOUT_ATTRIBUTES)
