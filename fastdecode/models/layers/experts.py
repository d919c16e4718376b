"""Mixtures of experts that route on the device and read only the selected experts, so that a step can be captured."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastdecode.models.compat import transformers_internals as internals
from fastdecode.models.layers import matmul
from fastdecode.models.layers.cpu_norms import get_cpu_kernels
from fastdecode.models.layers.layouts import ACTIVATIONS
from fastdecode.ops.backend import verify_kernel
from fastdecode.ops.library import register_operator

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_KERNEL_ROWS = 1024  # (token, expert) pairs; the kernel's tiles are for decoding, and transformers' for prefill


def _multiply_runs(inputs: Tensor, weight: Tensor, expert_ids: Tensor) -> Tensor:
    """Reads `expert_ids` on the host, which costs nothing on a CPU."""
    runs = [(expert, len(list(rows))) for expert, rows in itertools.groupby(expert_ids.tolist())]
    if not all(0 <= expert < len(weight) for expert, _ in runs):
        raise IndexError(f"Expert ids must be in [0, {len(weight)}), got {[expert for expert, _ in runs]}.")
    row_counts, is_expected = (
        [count for _, count in runs],
        (inputs.dtype, inputs.shape[1]) == (weight.dtype, weight.shape[2]),
    )
    if is_expected and weight.is_contiguous() and max(row_counts) <= matmul.get_kernel_row_limit([weight[0]]):
        from fastdecode_kernels.cpu.experts import multiply_expert_runs

        return multiply_expert_runs(inputs.float().contiguous(), weight, runs).to(inputs.dtype)
    parts = zip(runs, inputs.split(row_counts), strict=True)
    return torch.cat([matmul.select_matmul([weight[expert]], [None])(rows) for (expert, _), rows in parts])


def _launch_kernel(inputs: Tensor, weight: Tensor, expert_ids: Tensor) -> Tensor:
    from fastdecode_kernels.experts.grouped_matmul import compute_grouped_matmul

    return compute_grouped_matmul(inputs, weight, expert_ids)


def _check_kernel(dtype: torch.dtype, is_transposed: bool, device: torch.device) -> bool:
    generator, expert_ids = torch.Generator().manual_seed(0), torch.tensor([0] + [2] * 18 + [3], device="cpu")
    inputs, weight = (
        torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in ((20, 144), (4, 80, 144))
    )
    weight = weight.mT.contiguous().mT if is_transposed else weight
    expected = (weight[expert_ids].float() @ inputs.float()[:, :, None])[..., 0]
    actual = _launch_kernel(inputs.to(device), weight.to(device), expert_ids.to(device))
    return torch.allclose(actual.float().cpu(), expected, rtol=1e-2, atol=1e-2)


def _uses_kernel(weight: Tensor) -> bool:
    layout = weight.dtype, weight.stride(2) != 1
    check = functools.partial(_check_kernel, *layout)
    return weight.dtype in _KERNEL_DTYPES and verify_kernel(f"grouped matmul {layout}", weight.device, check)


# [P, K], [E, N, K] and ascending ids [P] -> [P, N]
_grouped_matmul = register_operator(
    "grouped_matmul(Tensor inputs, Tensor weight, Tensor expert_ids) -> Tensor",
    lambda inputs, weight, ids: (_launch_kernel if _uses_kernel(weight) else _multiply_runs)(inputs, weight, ids),
    lambda inputs, weight, ids: inputs.new_empty(len(inputs), weight.shape[1]),
)


def _sort_pairs(top_k_index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The (token, expert) pairs in order of expert: their experts, their tokens and their original indices."""
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    return expert_ids, order // top_k_index.shape[1], order


def _unsort_pairs(outputs: Tensor, order: Tensor, token_count: int) -> Tensor:
    """[T, k, H], so that a token's experts are summed in a fixed order, without atomics."""
    return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, (token_count, -1))


def _project_pairs(module: Any, name: str, inputs: Tensor, expert_ids: Tensor) -> Tensor:
    weight = getattr(module, name)
    outputs = _grouped_matmul(inputs, weight.mT if module.is_transposed else weight, expert_ids)
    return outputs + getattr(module, f"{name}_bias")[expert_ids] if module.has_bias else outputs


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The `forward` of transformers' experts interface: [T, H], [T, k] and [T, k] -> [T, H]"""
    if hidden_states.is_cuda and top_k_index.numel() > _MAX_KERNEL_ROWS:
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    expert_ids, tokens, order = _sort_pairs(top_k_index)
    inner = _project_pairs(module, "gate_up_proj" if module.has_gate else "up_proj", hidden_states[tokens], expert_ids)
    outputs = _project_pairs(module, "down_proj", internals.activate_experts(module, inner), expert_ids)
    outputs = _unsort_pairs(internals.normalize_experts(module, outputs, expert_ids), order, len(hidden_states))
    return (outputs * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)


def _run_cpu_experts(activation: str, row_limit: int, module: Any, *inputs: Tensor, **kwargs: Tensor) -> Tensor:
    """`_run_experts` in one Numba launch, for the plain gated MLP."""
    if kwargs or torch.compiler.is_compiling():
        return _run_experts(module, *inputs, **kwargs)
    (hidden_states, top_k_index, top_k_weights), weights = inputs, (module.gate_up_proj, module.down_proj)
    token_count, hidden_size = hidden_states.shape
    kernels = get_cpu_kernels("experts", hidden_states, hidden_size)
    is_expected = top_k_index.shape == top_k_weights.shape and top_k_index.dtype == torch.int64
    is_expected &= (token_count, hidden_size) == (top_k_index.shape[0], weights[0].shape[2])
    if kernels and is_expected and 0 < token_count <= row_limit and weights[0].is_contiguous():
        return kernels.run_gated_experts(hidden_states, top_k_index, top_k_weights.float(), *weights, activation)
    return _run_experts(module, *inputs)


def _select_forward(module: Any) -> Callable[..., Any]:
    if not internals.has_experts_interface(module):
        return _run_llama4_experts
    activation, weight = ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__), module.down_proj
    if (
        internals.has_plain_gated_experts(module)
        and activation in ("silu", "gelu_tanh")
        and weight.dtype == torch.float32
        and weight.is_contiguous()
        and (row_limit := matmul.get_kernel_row_limit([weight[0]]))
    ):
        return functools.partial(_run_cpu_experts, activation, row_limit)
    return _run_experts


def _run_llama4_experts(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 scales an expert's input by its score. transformers runs every expert, most of them on zeros."""
    hidden_states, experts = hidden_states.reshape(-1, hidden_states.shape[-1]), module.experts
    if hidden_states.is_cuda and len(hidden_states) * module.top_k > _MAX_KERNEL_ROWS:
        return type(module).forward(module, hidden_states)
    scores, router_logits = module.router(hidden_states)
    top_scores, top_k_index = scores.topk(module.top_k)
    expert_ids, tokens, order = _sort_pairs(top_k_index)
    inputs = hidden_states[tokens] * top_scores.flatten()[order, None]
    gate, up = _grouped_matmul(inputs, experts.gate_up_proj.mT, expert_ids).chunk(2, 1)
    outputs = _grouped_matmul(up * experts.act_fn(gate), experts.down_proj.mT, expert_ids)
    return module.shared_expert(hidden_states) + _unsort_pairs(outputs, order, len(scores)).sum(1), router_logits


def is_experts_module(module: nn.Module) -> bool:
    """Whether `adapt_experts` implements `module`: its weights are plain tensors that transformers' code reads."""
    experts = module.experts if type(module).__name__ == "Llama4TextMoe" else module
    if experts is module and not internals.has_experts_interface(module):
        return False
    weight = getattr(experts, "down_proj", None)
    is_plain = type(weight) is nn.Parameter and weight.dim() == 3 and weight.dtype.itemsize > 1
    return is_plain and type(experts).__module__.startswith("transformers.models.")


def adapt_experts(module: Any) -> None:
    """Modifies `module`, which is part of a view. An accelerator without the kernel keeps transformers' code."""
    is_standard = internals.has_experts_interface(module)
    weight = (module if is_standard else module.experts).down_proj
    if weight.device.type in ("cpu", "meta") or _uses_kernel(
        weight.mT if getattr(module, "is_transposed", True) else weight
    ):
        vars(module)["forward"] = types.MethodType(_select_forward(module), module)
