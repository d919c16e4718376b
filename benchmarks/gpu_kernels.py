"""Timings of the sampler and penalty kernels beside their peers. Every implementation runs in a CUDA graph.

gpu_report.py includes them. To run only these: `python benchmarks/gpu_kernels.py`. On a CPU the same code runs eagerly
at small sizes, as a smoke test.
"""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import ops
from fastdecode.bench.harness import measure_min_seconds
from fastdecode.bench.sampler import build_transformers_sampler
from fastdecode.ops import step
from fastdecode_kernels.constants import BLOCK_SIZE

COPY_COUNT = 8  # of the logits, used in rotation: at 128 rows they are 260 MB, which no L2 cache holds
ALPHA = 0.6

type Function = Callable[[int], Any]  # takes the index of the call


class KernelCase(NamedTuple):
    operation: str
    byte_count: int  # the input that every implementation must read
    implementations: dict[str, Function]


def measure_call_seconds(function: Function, device: torch.device, call_count: int = 16) -> float:
    """The time per call: the median over 15 replays of a CUDA graph of `call_count` calls, by CUDA events."""
    function(0)
    if device.type != "cuda":
        return measure_min_seconds(partial(function, 0), device, 1)
    graph, durations = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for index in range(call_count):
            function(index)
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the host launches the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        durations.append(start.elapsed_time(end) / 1e3 / call_count)
    return statistics.median(durations)


def measure_bandwidth(device: torch.device) -> float:
    """Bytes per second: the faster of a sum and a copy (bytes read plus bytes written) of 1 GiB of random data."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**20, device=device)
    destination = torch.empty_like(source)
    sum_seconds = measure_call_seconds(lambda _: source.sum(), device, 2)
    copy_seconds = measure_call_seconds(lambda _: destination.copy_(source), device, 2)
    return source.nbytes / min(sum_seconds, copy_seconds / 2)


def measure_kernel(case: KernelCase, implementation: str, device: torch.device, bandwidth: float) -> dict[str, Any]:
    seconds = measure_call_seconds(case.implementations[implementation], device)
    return {
        "operation": case.operation,
        "implementation": implementation,
        "us": round(1e6 * seconds, 1),
        "bandwidth_percent": round(100 * case.byte_count / seconds / bandwidth, 1),
    }


def _compile_function(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, backend="inductor" if device.type == "cuda" else "eager")


def build_sampler_cases(row_count: int, vocab_size: int, device: torch.device) -> Iterator[KernelCase]:
    # Probabilities follow a power law of the rank, as a language model's do.
    ranks = torch.rand(COPY_COUNT, row_count, vocab_size, device=device).argsort(2) + 1
    logits = (-1.3 * ranks.log()).bfloat16()
    seeds = torch.arange(row_count, device=device)
    offsets = torch.arange(16, device=device)[:, None].expand(-1, row_count)  # top-p's time depends on the noise

    def build_case(operation: str, functions: dict[str, Callable[[Tensor, int], Any]]) -> KernelCase:
        implementations = {
            name: lambda index, function=function: function(logits[index % COPY_COUNT], index % len(offsets))
            for name, function in functions.items()
        }
        return KernelCase(f"{operation}, {row_count} x {vocab_size}", logits[0].nbytes, implementations)

    def build_sampling_case(**filters: Any) -> KernelCase:
        sample_eager = build_transformers_sampler(**filters)
        sample_compiled = _compile_function(sample_eager, device)
        functions: dict[str, Callable[[Tensor, int], Any]] = {
            "fastdecode": lambda batch, index: ops.sample(batch, **filters, seeds=seeds, offsets=offsets[index]),
            "fastdecode, generator": lambda batch, _: ops.sample(batch, **filters),
            "PyTorch": lambda batch, _: sample_eager(batch),
        }
        if "top_k" in filters:
            functions["torch.compile"] = lambda batch, _: sample_compiled(batch)
            if device.type == "cuda" and importlib.util.find_spec("flashinfer"):
                sample = importlib.import_module("flashinfer.sampling").top_k_top_p_sampling_from_logits
                functions["FlashInfer"] = lambda batch, _: sample(batch.float(), filters["top_k"], filters["top_p"])
        return build_case(f"sample, {', '.join(f'{name} {value}' for name, value in filters.items())}", functions)

    yield build_sampling_case(top_k=50, top_p=0.9)
    yield build_sampling_case(top_p=0.9)
    yield build_case(
        "argmax",
        {"fastdecode": lambda batch, _: ops.sample(batch, temperature=0), "PyTorch": lambda batch, _: batch.argmax(1)},
    )
    yield build_case(
        "top 4 candidates",
        {
            "fastdecode": lambda batch, _: step.select_top_candidates(batch, 4),
            "PyTorch": lambda batch, _: batch.softmax(1, dtype=torch.float32).topk(4),
        },
    )


def _select_dense(probs: Tensor, candidates: Tensor, context: Tensor) -> Tensor:
    penalties = (F.normalize(candidates, dim=2) @ F.normalize(context, dim=2).mT).amax(2)
    return ((1 - ALPHA) * probs - ALPHA * penalties).argmax(1)


def build_penalty_case(row_count: int, k: int, length: int, hidden_size: int, device: torch.device) -> KernelCase:
    """fastdecode reads shuffled blocks and appends the winner. The peers only read a contiguous context."""
    block_count = row_count * (length // BLOCK_SIZE + 1)
    hidden_states = torch.randn(block_count * BLOCK_SIZE, hidden_size, dtype=torch.bfloat16, device=device)
    block_tables = torch.randperm(block_count, dtype=torch.int32, device=device).view(row_count, -1)
    lengths = torch.full((row_count,), length, dtype=torch.int32, device=device)
    cache = hidden_states, step.compute_inverse_norms(hidden_states), block_tables, lengths
    context = hidden_states[: row_count * length].view(row_count, length, hidden_size)
    candidates = torch.randn(row_count, k, hidden_size, dtype=torch.bfloat16, device=device)
    probs, alpha = torch.rand(row_count, k, device=device), torch.full((row_count,), ALPHA, device=device)
    select_compiled = _compile_function(_select_dense, device)
    implementations: dict[str, Function] = {
        "fastdecode": lambda _: step.select_and_append(probs, candidates, *cache, alpha),
        "PyTorch": lambda _: _select_dense(probs, candidates, context),
        "torch.compile": lambda _: select_compiled(probs, candidates, context),
    }
    return KernelCase(f"penalty, {row_count} rows, k {k}, {length} x {hidden_size}", context.nbytes, implementations)


def build_kernel_cases(device: torch.device) -> Iterator[KernelCase]:
    """Builds each case on demand, so that the inputs of earlier ones can be freed."""
    is_gpu = device.type == "cuda"
    for row_count in (1, 128) if is_gpu else (2,):
        yield from build_sampler_cases(row_count, 128256 if is_gpu else 500, device)
    for shape in [(32, 8, 2048, 4096), (1, 4, 200, 2048)] if is_gpu else [(2, 8, 32, 64)]:
        yield build_penalty_case(*shape, device)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    bandwidth = measure_bandwidth(device)
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}: {bandwidth / 1e9:.0f} GB/s")
    for case in build_kernel_cases(device):
        for implementation in case.implementations:
            print(*measure_kernel(case, implementation, device, bandwidth).values(), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
