"""Faster replacements for `nn.Linear` and `Conv1D`, on the model's weights or on packed copies."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fastdecode.models.layers.matmul import Layer, pack_weight, select_matmul, write_packed_rows
from fastdecode.ops.library import register_operator


def get_linear_weight(module: Any) -> Tensor | None:
    """The [out, in] weight of an unquantized `nn.Linear` or `Conv1D`, and None for any other module."""
    if type(module) not in (nn.Linear, Conv1D) or type(module.weight) is not nn.Parameter:
        return None
    return module.weight.t() if isinstance(module, Conv1D) else module.weight


def wrap_linear(module: Any) -> Layer:
    """The fastest function that computes a linear `module` on its weights. Other modules are returned unchanged."""
    if isinstance(module, PackedLinear):
        return module.forward
    weight = get_linear_weight(module)
    return module if weight is None else select_matmul([weight], [module.bias])


# Inductor rejects a packed weight as an input, so compiled code looks up the layer by a key.
_keys = itertools.count()
_packed_layers: weakref.WeakValueDictionary[int, "PackedLinear"] = weakref.WeakValueDictionary()
_packed_linear = register_operator(
    "packed_linear(Tensor x, int key, int size) -> Tensor",
    lambda x, key, size: _packed_layers[key].forward(x),
    lambda x, key, size: x.new_empty(*x.shape[:-1], size),
)


class PackedLinear(nn.Module):
    """A copy of linear layers with the same input, concatenated and packed in the device's fastest layout."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        weights: list[Any] = [get_linear_weight(layer) for layer in layers]
        weight = torch.cat(weights).detach()
        self.split_sizes = [len(layer_weight) for layer_weight in weights]
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).detach()
        self.weight, self.matmul = pack_weight(weight.contiguous(), self.bias)
        self.key, self.out_features, self.is_opaque = next(_keys), len(weight), weight.is_cpu
        _packed_layers[self.key] = self

    def forward(self, x: Tensor) -> Tensor:
        if self.is_opaque and torch.compiler.is_compiling():
            return _packed_linear(x, self.key, self.out_features)
        return self.matmul(x)

    def write_weight(self, weight: Tensor, index: int = 0) -> None:
        """Overwrites the [out, in] weight of layer `index` in place."""
        write_packed_rows(self.weight, sum(self.split_sizes[:index]), weight)

    def write_bias(self, bias: Tensor, index: int = 0) -> None:
        assert self.bias is not None
        self.bias.split(self.split_sizes)[index].copy_(bias)


class PackedLinearSlice(nn.Module):
    """One of the layers in a joined `PackedLinear`, for code that calls them separately."""

    def __init__(self, joined: PackedLinear, index: int) -> None:
        super().__init__()
        self.joined = (joined,)  # in a tuple, so that it is not registered as a child
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        (joined,) = self.joined
        return joined(x).split(joined.split_sizes, -1)[self.index].contiguous()

    def write_weight(self, weight: Tensor) -> None:
        self.joined[0].write_weight(weight, self.index)

    def write_bias(self, bias: Tensor) -> None:
        self.joined[0].write_bias(bias, self.index)


def join_linears(*modules: Any) -> Layer:
    """One function for layers with the same input. It returns their concatenated outputs."""
    if isinstance(modules[0], PackedLinearSlice):
        return wrap_linear(modules[0].joined[0])
    weights = [weight for module in modules if (weight := get_linear_weight(module)) is not None]
    if len(weights) == len(modules):
        return select_matmul(weights, [module.bias for module in modules])
    layers = [wrap_linear(module) for module in modules]
    return lambda x: torch.cat([layer(x) for layer in layers], -1)
