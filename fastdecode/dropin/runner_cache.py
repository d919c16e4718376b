"""Lets plain `generate` reuse its CUDA graphs, without stale weights and without keeping a model alive."""

import os
import weakref
from typing import Any

import torch
from torch import nn

from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.compat.torch_internals import get_own_tensors, iterate_modules
from fastdecode.models.structure import ModelStructure
from fastdecode.runtime import cuda_graph
from fastdecode.runtime.runner_pool import ModelRunnerPool

_MAX_GRAPHS = 8
_MAX_IDLE_BYTES = 2**30  # a larger cache is freed after its call, beside which a capture costs little
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_CONTAINER_TYPES = frozenset({dict, list, set, tuple})

_pools: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], ModelRunnerPool]] = weakref.WeakKeyDictionary()


def _compute_signature(model: Any) -> list[Any]:
    """Everything that a graph has fixed: the weights' addresses, and the Python state that selects its kernels.

    A graph reads the weights through their addresses, so it sees updates in place.
    """
    matmul = torch.backends.cuda.matmul
    signature = [repr(vars(model.config)), os.environ.get("FASTDECODE_BACKEND"), matmul.fp32_precision]
    for module in iterate_modules(model):
        attributes = vars(module)
        signature.append(type(module))
        for name in attributes.keys() - _MODULE_ATTRIBUTES:
            value_type = type(value := attributes[name])
            is_plain = value_type in _SCALAR_TYPES
            signature.append(value if is_plain else repr(value) if value_type in _CONTAINER_TYPES else id(value))
        for tensor in get_own_tensors(module):
            signature += id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return signature


def get_runner_pool(model: Any, structure: ModelStructure | None = None) -> ModelRunnerPool:
    """The pool for the current state of `model`. Only a device with CUDA graphs keeps one between calls."""
    if cuda_graph.create_capture(model.device) is None:
        _pools.pop(model, None)
        return ModelRunnerPool(CausalLM(model, structure=structure), max_graphs=0)
    signature = _compute_signature(model)
    cached_signature, pool = _pools.get(model, (None, None))
    if pool is None or cached_signature != signature:
        pool = ModelRunnerPool(CausalLM(model, structure=structure), _MAX_GRAPHS, _MAX_IDLE_BYTES)
        _pools[model] = signature, pool
    return pool
