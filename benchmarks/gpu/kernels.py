"""The kernels of gpu_kernels.py, and the paged attention beside SDPA. Every implementation runs in a CUDA graph."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.gpu.context import JobContext
from benchmarks.gpu_kernels import COPY_COUNT, KernelCase, build_kernel_cases, measure_kernel
from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.paged_attention import build_synthetic_metadata, compute_kernel_attention, compute_static_attention
from fastdecode_kernels.constants import BLOCK_SIZE

_HEAD_COUNT, _KV_HEAD_COUNT, _HEAD_SIZE = 32, 8, 128  # of Llama 8B
_COMPILED = "torch.compile"


def build_attention_case(row_count: int, length: int, is_prefill: bool, device: torch.device) -> KernelCase:
    """fastdecode appends to interleaved blocks and reads them. SDPA only reads contiguous keys and values."""
    trees, chains = ([], [(0, length)] * row_count) if is_prefill else ([(length - 1, [1])] * row_count, [])
    metadata, config = build_synthetic_metadata(trees, chains, device), AttentionConfig(_HEAD_SIZE**-0.5)

    def sample_normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, _HEAD_SIZE, dtype=torch.bfloat16, device=device)

    query = sample_normal(len(metadata.slots), _HEAD_COUNT)
    key, value = sample_normal(2, len(metadata.slots), _KV_HEAD_COUNT)
    paged = sample_normal(COPY_COUNT, 2, _KV_HEAD_COUNT, (metadata.block_tables.numel() + 1) * BLOCK_SIZE)
    dense = sample_normal(COPY_COUNT, 2, row_count, _KV_HEAD_COUNT, length)
    dense_query = query.unflatten(0, (row_count, -1)).transpose(1, 2)
    attend = compute_kernel_attention if device.type == "cuda" else compute_static_attention
    implementations = {
        "fastdecode": lambda index: attend(query, key, value, *paged[index % COPY_COUNT], metadata, config),
        "PyTorch": lambda index: F.scaled_dot_product_attention(
            dense_query, *dense[index % COPY_COUNT], is_causal=is_prefill, enable_gqa=True
        ),
    }
    operation = f"attention, {'prefill' if is_prefill else 'decode'}, {row_count} x {length} tokens"
    return KernelCase(operation, 0 if is_prefill else dense[0].nbytes, implementations)  # prefill is compute-bound


def _build_attention_cases(context: JobContext) -> Iterator[KernelCase]:
    shapes = [(1, 2048, False), (32, 2048, False), (1, 4096, True)]
    for shape in [(2, 20, False), (1, 20, True)] if context.is_toy else shapes:
        yield build_attention_case(*shape, context.device)


def _measure_cases(context: JobContext, cases: Iterator[KernelCase], is_compiled: bool) -> None:
    for case in cases:
        for name in case.implementations:
            if (name == _COMPILED) == is_compiled:
                with context.record_errors(f"{case.operation}, {name}"):
                    context.write_row(measure_kernel(case, name, context.device, context.bandwidth))


def measure_kernels(context: JobContext) -> None:
    context.wait_for_gpu()
    _measure_cases(context, itertools.chain(build_kernel_cases(context.device), _build_attention_cases(context)), False)


def measure_compiled_baselines(context: JobContext) -> None:
    """A job of its own and without a warm-up, since Inductor tunes its kernels by timing them."""
    context.wait_for_gpu()
    _measure_cases(context, build_kernel_cases(context.device), True)
