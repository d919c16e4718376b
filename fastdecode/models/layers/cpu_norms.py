"""Replaces RMSNorm modules by a Numba kernel. Each family has its own class, so its formula is found numerically."""

import inspect
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdecode.models.compat import torch_internals
from fastdecode.ops.backend import allows_numba_kernels, import_cpu_kernels

MIN_KERNEL_SIZE = 256  # of a token's features; a smaller model is not worth compiling a kernel for

_formulas: dict[Hashable, tuple[bool, int] | None] = {}  # whether a norm has a gate, and the offset of its weight


def get_cpu_kernels(name: str, tensor: Tensor, feature_count: int) -> ModuleType | None:
    """The Numba kernels in `name`, if they serve `tensor`. They take raw addresses, which a trace would not record."""
    if not tensor.is_cpu or tensor.dtype != torch.float32 or feature_count < MIN_KERNEL_SIZE:
        return None
    return None if torch_internals.is_dispatch_mode_active() or not allows_numba_kernels() else import_cpu_kernels(name)


def _find_formula(module: nn.Module, size: int, epsilon: float) -> tuple[bool, int] | None:
    """Tries inputs from below `epsilon` to large outliers, on a copy with a random weight."""
    clone, generator = torch_internals.copy_module_tree(module), torch.Generator().manual_seed(0)
    x, gate, weights = torch.randn(3, 3, size, generator=generator, dtype=torch.float32, device="cpu")
    x *= torch.tensor([[epsilon**0.5], [1.0], [1e4]], device="cpu")
    clone.weight = nn.Parameter(weights[0], requires_grad=False)
    is_gated = len(inspect.signature(clone.forward).parameters) == 2
    for offset in (0, 1):
        expected = F.rms_norm(x, (size,), weights[0] + offset, epsilon) * (F.silu(gate) if is_gated else 1)
        try:
            if torch.allclose(clone.forward(*(x, gate)[: 1 + is_gated]), expected, rtol=1e-5, atol=1e-5):
                return is_gated, offset
        except (RuntimeError, TypeError):  # it takes other shapes or arguments
            return None
    return None


def _adapt_norm(module: Any, kernels: ModuleType) -> None:
    attributes, tensors = vars(module), torch_internals.get_own_tensors(module)
    epsilon = attributes.get("variance_epsilon", attributes.get("eps"))
    if len(tensors) != 1 or not isinstance(epsilon, float) or getattr(module, "weight", None) is not tensors[0]:
        return
    weight, scalars = tensors[0], tuple(item for item in attributes.items() if isinstance(item[1], (int, float, str)))
    if weight.dim() != 1 or weight.dtype != torch.float32 or not weight.is_cpu or not weight.is_contiguous():
        return
    if (key := (type(module).forward, size := len(weight), scalars)) not in _formulas:
        _formulas[key] = _find_formula(module, size, epsilon)
    if (formula := _formulas[key]) is None:
        return
    (is_gated, offset), epsilon_bits = formula, int(np.float32(epsilon).view(np.int32))
    reference = type(module).forward.__get__(torch_internals.shallow_copy(module))

    def compute_norm(*inputs: Tensor, **kwargs: Any) -> Tensor:
        if kwargs or len(inputs) != 1 + is_gated or torch_internals.is_dispatch_mode_active():
            return reference(*inputs, **kwargs)
        x, gate = inputs[0], inputs[-1] if is_gated else None
        is_gate_expected = gate is None or (gate.shape == x.shape and gate.dtype == torch.float32)
        if x.dtype != torch.float32 or x.shape[-1] != size or not x.is_cpu or not is_gate_expected:
            return reference(*inputs)
        return kernels.compute_rms_norm(x, gate, weight, offset, epsilon_bits)

    attributes["forward"] = compute_norm


def adapt_cpu_norms(decoder: Any, hidden_size: int) -> None:
    """Modifies `decoder`, which is a view."""
    if (kernels := get_cpu_kernels("norm", next(decoder.parameters()), hidden_size)) is not None:
        for module in torch_internals.iterate_modules(decoder):
            if "RMSNorm" in type(module).__name__ and torch_internals.is_leaf(module):
                _adapt_norm(module, kernels)
