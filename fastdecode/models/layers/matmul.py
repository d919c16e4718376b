"""Selects the CPU matmul for a linear layer whose input has few rows.

`F.linear` reaches only a fraction of the memory bandwidth with a few rows. The selection depends on the CPU, the weight
layout and the row count, never on a timing, so results are deterministic.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.models.compat.torch_internals import is_onednn_supported, onednn_linear, pack_onednn_weight
from fastdecode.ops.backend import allows_numba_kernels, import_cpu_kernels

Layer = Callable[[Tensor], Tensor]
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # the signature of F.linear

_KERNEL_MIN_ELEMENTS = 2**16  # weight elements; a smaller model is not worth compiling a kernel for
_KERNEL_ROW_LIMITS = {"amd avx2": 2**62}  # the most input rows for the Numba kernels
_DEFAULT_KERNEL_ROW_LIMIT = 8  # while the memory bandwidth is the bound; a BLAS may use wider vectors
_TALL_MIN_FEATURES = 16384  # output features, as in an LM head
_ONEDNN_MIN_ELEMENTS = 2**20  # weight elements; below this, oneDNN's call overhead exceeds its gain
_BLOCK_FEATURES = 32  # output features
_UPCAST_BLOCK_ELEMENTS = 2**20  # weight elements, so that the float32 copy fits in the CPU cache


@functools.cache
def get_cpu_family() -> str:
    """One of "amd avx2", "amd avx512", "x86" and "other"."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("architecture") != "x86_64":
        return "other"
    if (
        "AMD" not in capabilities.get("cpu_name", "")
        or not capabilities.get("avx2")
        or not torch.backends.mkl.is_available()
    ):
        return "x86"
    return "amd avx512" if capabilities.get("avx512_f") else "amd avx2"


def _reshape_and_add_bias(out: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    out = out.contiguous().view(*x.shape[:-1], -1)
    return out if bias is None else out.add_(bias)


def _transposed_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With the weight as the left operand, MKL streams it without repacking."""
    return _reshape_and_add_bias(torch.mm(weight, x.reshape(-1, x.shape[-1]).t()).t(), x, bias)


def _transposed_onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _reshape_and_add_bias(onednn_linear(weight, x.reshape(-1, x.shape[-1]).contiguous(), None).t(), x, bias)


def _split_n_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Splits the output features of one row across threads; MKL would use one thread."""
    split_count = math.gcd(torch.get_num_threads(), weight.shape[0])
    out = torch.bmm(weight.view(split_count, -1, weight.shape[1]), x.reshape(1, 1, -1).mT.expand(split_count, -1, 1))
    return _reshape_and_add_bias(out, x, bias)


def _split_k_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Splits the input features of a weight stored as [in, out], because MKL repacks only large operands."""
    size = math.gcd(weight.shape[1], 128)
    split_count = weight.shape[1] // size
    out = torch.bmm(x.reshape(-1, split_count, size).transpose(0, 1), weight.t().view(split_count, size, -1))
    return _reshape_and_add_bias(out.sum(0), x, bias)


def _blocked_matmul(x: Tensor, blocks: Tensor, bias: Tensor | None) -> Tensor:
    """`blocks` [N, in, out / N] is the weight, split along its output features."""
    out = torch.bmm(x.reshape(1, -1, x.shape[-1]).expand(len(blocks), -1, -1), blocks)
    return _reshape_and_add_bias(out.transpose(0, 1), x, bias)


def _split_blocks(weight: Tensor, size: int) -> Tensor:
    return weight.unflatten(0, (-1, size)).mT


def _column_blocked_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _blocked_matmul(x, _split_blocks(weight, math.gcd(len(weight), 96)), bias)


# For each weight layout: (maximum row count, matmul). Larger inputs use F.linear.
_AMD_AVX2_MATMULS: dict[str, list[tuple[int, Matmul]]] = {
    "out, in": [
        (1, _split_n_matmul),
        (6, _transposed_matmul),
        (15, _transposed_onednn_matmul),
        (128, _transposed_matmul),
    ],
    "tall": [(1, onednn_linear), (64, _transposed_onednn_matmul), (2**62, onednn_linear)],
    "in, out": [(12, _split_k_matmul), (64, _column_blocked_matmul)],
}


def _select_float32_matmul(weight: Tensor) -> Matmul:
    if not get_cpu_family().startswith("amd") or not is_onednn_supported(torch.float32):
        return F.linear
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        return F.linear
    if get_cpu_family() == "amd avx512":
        return onednn_linear
    layout = "in, out" if not weight.is_contiguous() else "tall" if len(weight) >= _TALL_MIN_FEATURES else "out, in"
    if layout == "in, out" and math.gcd(*weight.shape) % _BLOCK_FEATURES:
        return F.linear
    return functools.partial(_dispatch_by_row_count, _AMD_AVX2_MATMULS[layout])


def _dispatch_by_row_count(choices: list[tuple[int, Matmul]], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    row_count = x.numel() // x.shape[-1]
    for max_row_count, matmul in choices:
        if 0 < row_count <= max_row_count:
            return matmul(x, weight, bias)
    return F.linear(x, weight, bias)


def _upcast_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a CPU without 16-bit instructions: computes in float32 and rounds once, like `F.linear`."""
    if x.numel() < (5 * x.shape[-1] if weight.is_contiguous() else 1):
        return F.linear(x, weight, bias)
    x_float32 = x.float()
    blocks = (
        block.float()
        for block in weight.split(
            max(1, _UPCAST_BLOCK_ELEMENTS // weight.shape[1] // _BLOCK_FEATURES) * _BLOCK_FEATURES
        )
    )
    return _reshape_and_add_bias(
        torch.cat([_select_float32_matmul(block)(x_float32, block, None) for block in blocks], -1), x, bias
    ).to(x.dtype)


def _select_torch_matmul(weight: Tensor, bias: Tensor | None) -> Layer:
    matmul: Matmul = F.linear
    if weight.is_cpu and weight.dtype == torch.float32:
        matmul = _select_float32_matmul(weight)
    elif (
        weight.is_cpu
        and weight.itemsize == 2
        and get_cpu_family() != "other"
        and not is_onednn_supported(torch.bfloat16)
    ):
        matmul = _upcast_matmul
    return lambda x: matmul(x, weight, bias)


def _is_kernel_weight(weight: Tensor) -> bool:
    """Whether the Numba kernels serve `weight`, given a dense layout. oneDNN is faster with bfloat16 instructions."""
    element_count = max(weight.shape) * weight.shape[1]  # a narrow gate of a large model counts as a square weight
    if not weight.is_cpu or element_count < _KERNEL_MIN_ELEMENTS or not allows_numba_kernels():
        return False
    is_upcast = weight.dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("avx512_bf16")
    return (weight.dtype == torch.float32 or is_upcast) and import_cpu_kernels("matmul") is not None


def _select_kernel(weights: Sequence[Tensor]) -> tuple[Layer, int] | None:
    """The Numba kernel for the concatenation of `weights`, and the most rows for which it is the fastest."""
    if not all(map(_is_kernel_weight, weights)) or len({(weight.dtype, weight.shape[1]) for weight in weights}) > 1:
        return None
    kernels: Any = import_cpu_kernels("matmul")
    row_limit = _KERNEL_ROW_LIMITS.get(get_cpu_family(), _DEFAULT_KERNEL_ROW_LIMIT)
    if all(weight.is_contiguous() for weight in weights):
        return functools.partial(kernels.multiply_out_in, weights=weights), row_limit
    if len(weights) == 1 and weights[0].t().is_contiguous():
        return functools.partial(kernels.multiply_in_out, weight=weights[0]), row_limit
    return None


def get_kernel_row_limit(weights: Sequence[Tensor]) -> int:
    """The most input rows that `select_matmul` multiplies by `weights` in a Numba kernel."""
    return 0 if (selection := _select_kernel(weights)) is None else selection[1]


def select_matmul(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Layer:
    """The fastest function that concatenates `F.linear(x, weight, bias)` over `weights`, without copying them."""
    layers = [_select_torch_matmul(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    torch_matmul = layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], -1)
    if (selection := _select_kernel(weights)) is None:
        return torch_matmul
    (kernel, max_row_count), dtype, in_features = selection, weights[0].dtype, weights[0].shape[1]
    split_sizes, has_bias = [len(weight) for weight in weights], any(bias is not None for bias in biases)

    def compute_linear(x: Tensor) -> Tensor:
        # The kernel takes raw addresses, so anything unexpected goes to torch, which names the error.
        is_expected = not torch.compiler.is_compiling() and x.is_cpu and (x.dtype, x.shape[-1]) == (dtype, in_features)
        if not is_expected or not 0 < x.numel() <= max_row_count * in_features:
            return torch_matmul(x)
        output = kernel((x if dtype == torch.float32 else x.float()).contiguous())
        if has_bias:
            for part, bias in zip(output.split(split_sizes, -1) if biases[1:] else [output], biases, strict=True):
                if bias is not None:
                    part.add_(bias.detach())
        return output if dtype == torch.float32 else output.to(dtype)

    return compute_linear


def pack_weight(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Layer]:
    """Like `select_matmul` for a contiguous `weight` that may be repacked. Returns the packed weight as well."""
    can_pack = weight.is_cpu and get_cpu_family() != "other" and is_onednn_supported(weight.dtype)
    if not can_pack or _is_kernel_weight(weight):
        return weight, select_matmul([weight], [bias])
    is_small = (
        weight.dtype == torch.float32 and weight.numel() < _ONEDNN_MIN_ELEMENTS and len(weight) % _BLOCK_FEATURES == 0
    )
    if is_small and get_cpu_family() == "amd avx2":
        blocks = _split_blocks(weight, _BLOCK_FEATURES).contiguous()
        return blocks, lambda x: _blocked_matmul(x, blocks, bias)
    packed = pack_onednn_weight(weight)
    return packed, lambda x: onednn_linear(x, packed, bias)


def write_packed_rows(packed: Tensor, start: int, rows: Tensor) -> None:
    """Overwrites the output features from `start` of a weight from `pack_weight`, in place, with `rows` [count, in]."""
    weight = packed.to_dense() if packed.is_mkldnn else torch.cat([*packed.mT]) if packed.dim() == 3 else packed
    weight[start : start + len(rows)].copy_(rows)
    if weight is not packed:
        packed.copy_(pack_onednn_weight(weight) if packed.is_mkldnn else _split_blocks(weight, _BLOCK_FEATURES))
