"""A copy of a module tree that shares its weights, so that the user's model is never modified."""

import types
from typing import Any

import torch
from torch import nn

from fastdecode.models.compat import torch_internals
from fastdecode.models.compat.peft_internals import expand_row_hook
from fastdecode.models.compat.transformers_internals import copy_config_with_attention
from fastdecode.models.layers import linear


def create_view(model: nn.Module, attention: str | None = None) -> Any:
    """A copy of `model` on the same parameters, with faster linear layers and the attention function `attention`."""
    configs: dict[int, Any] = {}
    wraps_linears = not torch.is_autocast_enabled("cpu")

    def copy_module(module: nn.Module) -> Any:
        clone = torch_internals.shallow_copy(module, copy_module)
        state = vars(clone)
        if function := torch_internals.get_instance_forward(module):  # a hub kernel
            state["forward"] = types.MethodType(function, clone)
            if attention and not torch_internals.is_leaf(module):  # the kernel may bypass the attention function
                del state["forward"]
        if wraps_linears and linear.get_linear_weight(module) is not None:
            state["forward"] = linear.wrap_linear(module)
        if attention and (config := state.get("config")) is not None:
            if id(config) not in configs:
                configs[id(config)] = copy_config_with_attention(config, attention)
            state["config"] = configs[id(config)]
        if state.get("gradient_checkpointing"):  # in training mode, it would disable the cache
            state["gradient_checkpointing"] = False
        torch_internals.map_forward_pre_hooks(clone, expand_row_hook)
        return clone

    view = copy_module(model)
    for name in ("generate", "prepare_inputs_for_generation"):  # as instance attributes, they are bound to `model`
        vars(view).pop(name, None)
    return view
