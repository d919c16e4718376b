"""Overwrites the weights of a snapshot in place, so that kernels and CUDA graphs that hold their addresses see them."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fastdecode.models import adapters, families
from fastdecode.models.compat import peft_internals
from fastdecode.models.compat.torch_internals import unwrap_compiled
from fastdecode.models.layers.linear import PackedLinear, PackedLinearSlice

Weights = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class _Target(NamedTuple):
    """Where the snapshot stores one tensor of its source's state dict."""

    module: Any
    attribute: str
    shape: torch.Size
    is_floating_point: bool
    is_transposed: bool  # a `Conv1D` weight, which a packed layer stores as [out, in]

    def get_unpacked_tensor(self) -> Tensor | None:
        is_packed = isinstance(self.module, (PackedLinear, PackedLinearSlice))
        return None if is_packed else getattr(self.module, self.attribute)

    def write_tensor(self, value: Tensor) -> None:
        if (tensor := self.get_unpacked_tensor()) is not None:
            tensor.copy_(value)
        elif self.attribute == "bias":
            self.module.write_bias(value)
        else:
            self.module.write_weight(value.t() if self.is_transposed else value)


def unwrap_parallel(model: Any) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers."""
    model = unwrap_compiled(model)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap_parallel(model.module)
    return model


def _get_base_prefix(model: nn.Module) -> str:
    """The prefix that PEFT and `torch.compile` wrappers add to the names of the transformers model's tensors."""
    base_model = families.unwrap_model(model)
    return next(f"{path}." if path else "" for path, module in model.named_modules() if module is base_model)


def _describe_adapters(model: nn.Module) -> dict[str, Any]:
    layers = adapters.find_adapter_layers(families.unwrap_model(model))
    return {path: peft_internals.get_adapter_state(layer) for path, layer in layers.items()}


def _read_state_dict(model: nn.Module, merges_adapters: bool) -> dict[str, Tensor]:
    """Tensors of the transformers model have their names without wrappers. Others are a soft prompt's."""
    model = unwrap_parallel(model)
    state_dict = adapters.build_merged_state_dict(model) if merges_adapters else model.state_dict(keep_vars=True)
    prefix = _get_base_prefix(model)
    return {name.removeprefix(prefix): value for name, value in state_dict.items() if isinstance(value, Tensor)}


def _read_pairs(weights: Any, prefix: str) -> dict[str, Tensor]:
    if isinstance(weights, (str, bytes, Tensor)) or not isinstance(weights, Iterable):
        raise TypeError(f"weights must be a model, a state dict or (name, tensor) pairs, got {type(weights).__name__}.")
    tensors = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"Each item of weights must be a (name, tensor) pair, got a {type(pair).__name__}.")
        if (name := pair[0].removeprefix(prefix)) in tensors:
            raise ValueError(f"weights has two tensors named {name!r}.")
        tensors[name] = pair[1]
    if not tensors:
        raise ValueError("weights is empty. Pass a model, or at least one (name, tensor) pair.")
    return tensors


class WeightUpdater:
    """Maps the names in the state dict of `source` to the storage of `snapshot`. It keeps no reference to `source`.

    `source` is `user_model`, or a copy with its adapters merged. A name may omit the prefix of `user_model`'s wrappers.
    """

    def __init__(self, user_model: nn.Module, source: nn.Module, snapshot: nn.Module) -> None:
        self._prefix, self._adapter_states = _get_base_prefix(user_model), _describe_adapters(source)
        self._targets: dict[str, _Target] = {}
        source, snapshot = unwrap_parallel(source), unwrap_parallel(snapshot)
        prefix, names_by_tensor = _get_base_prefix(source), defaultdict(list)
        for full_name, tensor in source.state_dict(keep_vars=True).items():
            path, _, attribute = full_name.rpartition(".")
            try:
                source_module = source.get_submodule(path)
            except AttributeError:
                continue  # an entry that a state dict hook added, such as a quantization state
            if getattr(source_module, attribute, None) is tensor and isinstance(tensor, Tensor):
                name, is_transposed = full_name.removeprefix(prefix), isinstance(source_module, Conv1D)
                properties = tensor.shape, tensor.is_floating_point(), is_transposed
                self._targets[name] = _Target(snapshot.get_submodule(path), attribute, *properties)
                names_by_tensor[id(tensor)].append(name)
        self._tied_names = [names for names in names_by_tensor.values() if len(names) > 1]

    def apply_update(self, weights: Weights) -> None:
        """Validates all of `weights` before it writes any."""
        tensors = self._read_model(weights) if isinstance(weights, nn.Module) else _read_pairs(weights, self._prefix)
        for name, tensor in tensors.items():
            self._check_tensor(name, tensor)
        for names in self._tied_names:
            if given_names := [name for name in names if name in tensors]:
                self._check_tied_tensors(given_names, tensors)
                tensors = dict.fromkeys(names, tensors[given_names[0]]) | tensors
        with torch.inference_mode():
            for name, tensor in tensors.items():
                self._targets[name].write_tensor(tensor)

    def _read_model(self, model: nn.Module) -> dict[str, Tensor]:
        if self._adapter_states and _describe_adapters(unwrap_parallel(model)) != self._adapter_states:
            raise ValueError(
                "The weights were copied from a PEFT model with its adapter unmerged, and this model has other adapter "
                "layers, active adapters or scaling. To switch adapters, start from the base model."
            )
        tensors = _read_state_dict(model, merges_adapters=not self._adapter_states)
        if missing_names := [name for name in self._targets if name not in tensors]:
            raise ValueError(
                f"The model has no {missing_names[0]!r}: it lacks {len(missing_names)} of {len(self._targets)} "
                "tensors. Pass a model of the same architecture, or (name, tensor) pairs to update only some."
            )
        return tensors

    def _check_tensor(self, name: str, tensor: Any) -> None:
        if (target := self._targets.get(name)) is None:
            if ".lora_" in name or ".base_layer." in name:
                remedy = " To merge an adapter, pass the PEFT model itself."
            else:
                matches = difflib.get_close_matches(name, self._targets, 1)
                remedy = f" The closest name is {matches[0]!r}." if matches else ""
            raise ValueError(f"There is no weight named {name!r}.{remedy}")
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            description = f"{tensor.layout} on {tensor.device}" if type(tensor) in (Tensor, nn.Parameter) else None
            raise TypeError(
                f"{name} must be a dense tensor with data, got {description or type(tensor).__name__}. Gather a "
                "sharded tensor, and dequantize a quantized one."
            )
        if tensor.shape != target.shape:
            raise ValueError(f"{name} must have the shape {list(target.shape)}, got {list(tensor.shape)}.")
        if tensor.is_floating_point() != target.is_floating_point or tensor.is_complex():
            kind = "a floating-point" if target.is_floating_point else "an integer"
            raise TypeError(f"{name} must have {kind} dtype, got {tensor.dtype}.")

    def _check_tied_tensors(self, names: list[str], tensors: dict[str, Tensor]) -> None:
        """A packed layer has its own copy of a tied weight, so only unpacked ones need equal values."""
        unpacked_names = [name for name in names if self._targets[name].get_unpacked_tensor() is not None]
        for first, second in itertools.pairwise(unpacked_names):
            if tensors[first] is not tensors[second] and not tensors[first].equal(tensors[second].to(tensors[first])):
                raise ValueError(f"{first} and {second} are tied, but their new values differ.")
