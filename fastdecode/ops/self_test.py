"""The first-use self-test: small inputs on which a kernel must match the PyTorch implementation on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import NoiseSource

_CPU = torch.device("cpu")


def _build_sampling_arguments(
    name: str, variant: tuple[str, ...], dtype: torch.dtype, vocab_size: int, generator: torch.Generator
) -> tuple[Any, ...]:
    # Ties, a masked range and a NaN. No filter's threshold is close enough to a token for rounding to matter.
    logits = torch.randint(-40, 40, (6, vocab_size), generator=generator).to(dtype) / 8
    logits[:, : vocab_size // 4] = -math.inf
    logits[5, -1] = math.nan
    filters = SamplingFilters(
        temperature=torch.tensor([0.7, 1.0, 0.0, 1.3, 1.0, 1.0], dtype=torch.float32),
        top_k=torch.tensor([20, 0, 0, 300, 0, 0]),
        top_p=torch.tensor([0.9, 0.3, 1.0, 0.8, 1.0, 0.9], dtype=torch.float32),
        min_p=torch.tensor([0, 0, 0, 0, 0.1, 0], dtype=torch.float32),
    )
    if "truncated" in variant:
        filters = filters._replace(
            typical_p=torch.tensor([0.5, 1.0, 0.5, 0.3, 1.0, 0.9], dtype=torch.float32),
            epsilon_cutoff=torch.tensor([0, 0, 0, 0, 0.004, 0], dtype=torch.float32),
            eta_cutoff=torch.tensor([0, 0.03, 0, 0.01, 0, 0], dtype=torch.float32),
            top_n_sigma=torch.tensor([0, 1.0, 0, 0, 0.5, 0], dtype=torch.float32),
        )
    if name == "compute_logprobs":
        return logits, torch.randint(vocab_size, (6, 3), generator=generator), 5
    if name == "select_top_candidates":
        return logits, 5
    if name == "filter_logits":
        return logits, filters
    if name == "apply_penalties":
        counts = torch.randint(6, (3, vocab_size), generator=generator, dtype=torch.int32)
        bias = torch.rand(3, vocab_size, generator=generator, dtype=torch.float32)
        tables = counts if "counts" in variant else None, bias if "bias" in variant else None
        penalties = torch.rand(3, 6, generator=generator, dtype=torch.float32) + 0.5
        return logits, torch.tensor([2, -1, 0, 1, 1, 0]), *tables, *penalties
    if "argmax" in variant:
        return logits, SamplingFilters(temperature=0.0), NoiseSource()
    if "seeded" in variant:
        return logits, filters, NoiseSource(None, *torch.randint(2**62, (2, 6), generator=generator))
    return logits, filters, NoiseSource(torch.rand(6, vocab_size, generator=generator, dtype=torch.float64))


def _build_contrastive_arguments(
    name: str, variant: tuple[str, ...], dtype: torch.dtype, hidden_size: int, generator: torch.Generator
) -> tuple[Any, ...]:
    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    probs, mask = sample_normal(4, 5).softmax(1), sample_normal(4, 80) > 0
    candidates, context = sample_normal(4, 5, hidden_size).to(dtype), sample_normal(4, 80, hidden_size).to(dtype)
    if name == "max_cosine_similarity":
        return candidates, context, mask
    if name == "contrastive_select":
        return probs, candidates, context, 0.9, mask
    hidden_states = context.flatten(0, 1)
    block_tables = torch.randperm(20, generator=generator, dtype=torch.int32).view(4, 5)
    lengths, alpha = torch.tensor([0, 7, 79, -1], dtype=torch.int32), probs.new_full((4,), 0.9)
    statistics = sample_normal(2, hidden_size).abs() if "standardized" in variant else (None, None)
    inverse_norms = 1 / hidden_states.float().norm(dim=1)
    return probs, candidates, hidden_states, inverse_norms, block_tables, lengths, alpha, *statistics


def build_arguments(name: str, variant: tuple[str, ...], dtype: torch.dtype, is_aligned: bool) -> tuple[Any, ...]:
    """CPU arguments for the operator `name`.

    `variant`, `dtype` and `is_aligned` (the last dimension is a multiple of 16) are those of the pending call, so the
    self-test compiles and runs the same specialization as that call.
    """
    generator = torch.Generator(_CPU).manual_seed(0)
    with _CPU:
        if name in ("max_cosine_similarity", "contrastive_select", "select_and_append"):
            return _build_contrastive_arguments(name, variant, dtype, 160 if is_aligned else 150, generator)
        arguments = _build_sampling_arguments(name, variant, dtype, 1200 if is_aligned else 1201, generator)
        if "masked" in variant:
            return *arguments, torch.randint(-(2**31), 2**31, (6, 38), generator=generator, dtype=torch.int32)
        return arguments


def _copy_argument(value: Any, device: torch.device) -> Any:
    if isinstance(value, SamplingFilters | NoiseSource):
        return type(value)(*(_copy_argument(item, device) for item in value))
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _run_on_copies(function: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> list[Tensor]:
    """The results of a call on copies of `arguments`, followed by those copies, which the call may have mutated."""
    copies = [_copy_argument(argument, device) for argument in arguments]
    results = function(*copies)
    values = [*(results if isinstance(results, tuple) else [results]), *copies]
    return [value.cpu().double() for value in values if isinstance(value, Tensor)]


def compare_results(
    launcher: Callable[..., Any], reference: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device
) -> bool:
    """Whether `launcher` on `device` matches `reference` on a CPU."""
    pairs = zip(_run_on_copies(launcher, arguments, device), _run_on_copies(reference, arguments, _CPU), strict=True)
    return all(torch.allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True) for actual, expected in pairs)
