"""Merges PEFT adapters into copies of the layers that they adapt. The user's model is never modified."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastdecode.models.compat import peft_internals


class UnmergeableAdapterError(ValueError):
    """An adapter, such as activated LoRA, is not a change of its layer's weight."""


def find_adapter_layers(model: nn.Module) -> dict[str, Any]:
    """The outermost PEFT layers of `model`, by path."""
    layers = {}
    for name, child in model.named_children():
        if peft_internals.is_adapter_layer(child):
            layers[name] = child
        else:
            layers |= {f"{name}.{path}": layer for path, layer in find_adapter_layers(child).items()}
    return layers


def _merge_layer(path: str, layer: Any) -> nn.Module:
    try:
        with torch.no_grad():
            return peft_internals.merge_and_unwrap(copy.deepcopy(layer))
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UnmergeableAdapterError(f"The adapter of {path} cannot be merged into its weight: {error}") from error


def build_merged_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of `model` with its active adapters merged, under the names of a model without adapters."""
    state_dict = model.state_dict(keep_vars=True)
    for path, layer in find_adapter_layers(model).items():
        for name in layer.state_dict(prefix=f"{path}.", keep_vars=True):
            del state_dict[name]
        state_dict |= _merge_layer(path, layer).state_dict(prefix=f"{path}.", keep_vars=True)
    return state_dict


def create_merged_model(model: nn.Module) -> Any:
    """A copy of `model` with its active adapters merged. It shares the parameters of the layers that have none."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    memo |= {id(layer): _merge_layer(path, layer) for path, layer in find_adapter_layers(model).items()}
    return copy.deepcopy(model, memo)
