"""A copy of a model that owns its weights, packed for the device."""

import copy
from typing import Any

from torch import nn

from fastdecode.models import families
from fastdecode.models.causal_lm import get_text_model
from fastdecode.models.compat import torch_internals
from fastdecode.models.layers import linear, stacks
from fastdecode.models.support import inspect_model


def create_snapshot(model: nn.Module) -> Any:
    """A deep copy of `model`. Linear layers are packed if the model is known not to access their weights directly."""
    base_model, support = families.unwrap_model(model), inspect_model(model)
    structure, is_encoder_decoder = (
        support.structure,
        base_model.config.model_type in families.SHARED_CROSS_ATTENTION_TYPES,
    )
    if support.view_unsupported_reason or not (structure or is_encoder_decoder):
        return copy.deepcopy(model).requires_grad_(False)
    packed_layers: dict[int, Any] = {}  # deepcopy's memo, so that it substitutes these and copies no weight twice
    for group in stacks.iterate_joinable_linears(get_text_model(base_model, structure)) if structure else ():
        joined = linear.PackedLinear(group)
        packed_layers |= {id(layer): linear.PackedLinearSlice(joined, index) for index, layer in enumerate(group)}
    for path, layer in base_model.named_modules():
        if id(layer) not in packed_layers and linear.get_linear_weight(layer) is not None:
            parent = base_model.get_submodule(path.rpartition(".")[0])
            if type(parent).__module__.startswith("transformers.") and (
                not structure or path in structure.packable_paths
            ):
                packed_layers[id(layer)] = linear.PackedLinear([layer])
    snapshot = copy.deepcopy(model, packed_layers).requires_grad_(False)
    for module in torch_internals.iterate_modules(families.unwrap_model(snapshot)):
        if not torch_internals.is_leaf(module):
            vars(module).pop("forward", None)  # a hub kernel may access the weights of the module's linear layers
    return snapshot
