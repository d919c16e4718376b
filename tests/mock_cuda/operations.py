"""Runs torch's functions on the CPU, with CUDA's rules for the devices of their arguments and results."""

import re

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.mock_cuda.graphs import record_call, refuse_during_capture
from tests.mock_cuda.memory import (
    CPU,
    CUDA,
    is_cuda_device,
    is_on_device,
    list_tensors,
    mark_new_tensors,
    poison_storage,
)

_PROPERTIES = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_UNCHECKED = {"__get__", "__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type"}
_CPU_ONLY = {"numpy", "__array__", "pin_memory", "_scaled_dot_product_flash_attention_for_cpu"}
_SYNCHRONIZING = set(
    """item tolist __bool__ __int__ __float__ __index__ __contains__ equal allclose nonzero argwhere masked_select
    unique unique_consecutive bincount new_tensor""".split()
)
_CROSS_DEVICE = {"copy_", "view_as", "expand_as", "index_put", "index_put_", "__deepcopy__"}
_UNINITIALIZED = {"empty", "new_empty", "empty_like"}
_IN_PLACE = re.compile(r".*[^_]_|__i(add|sub|mul|truediv|div|floordiv|mod|and|or|xor)__|__setitem__")
_CUDA_ONLY_VARIANTS = {
    "histc": lambda values, **options: torch.histc(values.float(), **options).to(values.dtype),
    "mm": lambda left, right, out_dtype=None: left.to(out_dtype).mm(right.to(out_dtype)),
}


def _parse_conversion(name, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    """Whether the result is on the device, and the arguments of `Tensor.to` that compute it."""
    if args and isinstance(args[0], Tensor):
        device, dtype = CUDA if is_on_device(args[0]) else args[0].device, args[0].dtype
    elif name == "to":
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    else:
        device, dtype = torch.device(name), None
    is_target = is_on_device(tensor) if device is None else is_cuda_device(device)
    if is_transfer := is_target != is_on_device(tensor):
        refuse_during_capture("a copy between devices")
    options = {"dtype": dtype, "copy": copy or is_transfer, "memory_format": memory_format}
    return is_target, options | {"device": CPU if is_target else device}


def _check_indexing(tensor, index, value=None):
    index_tensors = list_tensors(index)
    has_list = any(isinstance(part, list) for part in (index if isinstance(index, tuple) else [index]))
    if not is_on_device(tensor) and any(is_on_device(part) and part.dim() for part in index_tensors):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if has_list or any(is_on_device(part) != bool(part.dim()) for part in index_tensors):
        refuse_during_capture("an index that is transferred")
    if any(part.dtype == torch.bool for part in index_tensors) and not isinstance(value, (int, float)):
        refuse_during_capture("a boolean index")
    if isinstance(value, Tensor) and value.dim() and is_on_device(value) != is_on_device(tensor):
        refuse_during_capture("a copy between devices")
        if index_tensors or has_list:
            raise RuntimeError("Expected all tensors to be on the same device in index_put_")


def _check_device_operation(name, args, tensors):
    """For an operation with an argument on the device."""
    if name in _CPU_ONLY:
        raise TypeError(f"{name} does not take a cuda:0 tensor")
    if name in _SYNCHRONIZING:
        refuse_during_capture(name)
    if name in ("__getitem__", "__setitem__"):
        _check_indexing(*args)
    elif host_tensors := [tensor for tensor in tensors if not is_on_device(tensor) and not tensor.is_meta]:
        if name in _CROSS_DEVICE:
            refuse_during_capture("a copy between devices")
        elif any(tensor.dim() and (name, tensor.shape) != ("cat", (0,)) for tensor in host_tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")


def _resolve_call(function, name, args, kwargs, tensors):
    """Whether the call's new tensors are on the device, and the equivalent call on the CPU."""
    if name in ("to", "cuda", "cpu", "type_as"):
        is_target, options = _parse_conversion(name, *args, **kwargs)
        return is_target, Tensor.to, args[:1], options
    device = kwargs.get("device")
    if device is None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if device is None:
        if is_target := any(map(is_on_device, tensors)):
            _check_device_operation(name, args, tensors)
            function = _CUDA_ONLY_VARIANTS.get(name, function)
        return is_target and (name != "__getitem__" or is_on_device(args[0])), function, args, kwargs
    if name in ("tensor", "as_tensor") and isinstance(args[0], Tensor):
        return _resolve_call(Tensor.to, "to", args, kwargs | {"device": device}, tensors)
    if is_cuda_device(device) and name in ("tensor", "as_tensor"):
        refuse_during_capture("a copy between devices")
    return is_cuda_device(device), function, args, kwargs | {"device": CPU if is_cuda_device(device) else device}


class MockDeviceMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunction():
            if function in _PROPERTIES and is_on_device(args[0]):
                return _PROPERTIES[function]
            if is_checked := name not in _UNCHECKED and getattr(function, "namespace", None) != "fastdecode":
                tensors = list_tensors(args, kwargs)
                is_target, function, args, kwargs = _resolve_call(function, name, args, kwargs, tensors)
                generator = kwargs.get("generator") or torch.default_generator
                if getattr(generator, "is_on_device", is_target) != is_target:
                    raise RuntimeError(f"Expected a generator on the device of the tensor in {name}")
        result = args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
        if is_checked and is_target:
            with torch._C.DisableTorchFunction():
                new_tensors = mark_new_tensors(result, tensors)
                if name in _UNINITIALIZED:
                    poison_storage(result.untyped_storage())
                    record_call(None, args, kwargs, new_tensors)
                elif new_tensors or _IN_PLACE.fullmatch(name) or "out" in kwargs or kwargs.get("inplace"):
                    record_call(function, args, kwargs, new_tensors)
        return result
