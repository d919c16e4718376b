"""Maps an operator, a tensor and a backend to the function that implements it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdecode.ops import device_penalty, device_sampling, host_penalty, host_sampling, self_test
from fastdecode.ops.backend import (
    check_self_test,
    import_cpu_kernels,
    should_use_numba_sampler,
    should_use_triton,
    verify_kernel,
)

_TRITON_MODULES = {
    "apply_penalties": "fastdecode_kernels.penalty.token_counts",
    "compute_logprobs": "fastdecode_kernels.sampling.candidates",
    "contrastive_select": "fastdecode_kernels.penalty.degeneration",
    "filter_logits": "fastdecode.ops.triton_sampling",
    "max_cosine_similarity": "fastdecode_kernels.penalty.degeneration",
    "sample_tokens": "fastdecode.ops.triton_sampling",
    "select_and_append": "fastdecode_kernels.penalty.degeneration",
    "select_top_candidates": "fastdecode_kernels.sampling.candidates",
}
_NUMBA_OPERATORS = ("compute_logprobs", "sample_tokens", "select_top_candidates")


@functools.cache
def _import_launcher(name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(_TRITON_MODULES[name]), name)


def _get_torch_function(name: str, is_cpu: bool) -> Callable[..., Any]:
    penalty, sampling = (host_penalty, host_sampling) if is_cpu else (device_penalty, device_sampling)
    return getattr(penalty, name, None) or getattr(sampling, name)


def _compare_with_pytorch(
    function: Callable[..., Any],
    name: str,
    variant: tuple[str, ...],
    dtype: torch.dtype,
    is_aligned: bool,
    device: torch.device,
) -> bool:
    arguments = self_test.build_arguments(name, variant, dtype, is_aligned)
    return self_test.compare_results(function, _get_torch_function(name, True), arguments, device)


@functools.cache
def _load_numba_function(name: str, variant: tuple[str, ...]) -> Callable[..., Any] | None:
    """None if the kernel is not available or fails its self-test."""
    if import_cpu_kernels("sampling") is None:
        return None
    function = getattr(importlib.import_module("fastdecode.ops.numba_sampling"), name)
    check_kernel = functools.partial(_compare_with_pytorch, function, name, variant, torch.float32, False)
    label = f"Numba {' '.join((name, *variant))}"
    return function if check_self_test(label, torch.device("cpu"), check_kernel, "torch") else None


def get_implementation(name: str, data: Tensor, backend: str, *variant: str) -> Callable[..., Any]:
    """The function `name` for the logits or hidden states `data`. `variant` names the kernel's specialization."""
    if data.dtype != torch.float64 and should_use_triton(data.device, backend):
        dtype, is_aligned = data.dtype, data.shape[-1] % 16 == 0

        def check_kernel(device: torch.device) -> bool:
            return _compare_with_pytorch(_import_launcher(name), name, variant, dtype, is_aligned, device)

        label = f"{name} ({', '.join([*variant, str(dtype), 'aligned' if is_aligned else 'unaligned'])})"
        if verify_kernel(label, data.device, check_kernel, backend):
            return _import_launcher(name)
    elif data.is_cpu and name in _NUMBA_OPERATORS and should_use_numba_sampler(data.shape[1], backend):
        return _load_numba_function(name, variant) or _get_torch_function(name, True)
    return _get_torch_function(name, data.is_cpu)
