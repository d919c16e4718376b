"""Noise for Gumbel-max sampling in its exponential form: the sampled token is the argmax of weight / noise."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops.backend import check_self_test, import_cpu_kernels, should_use_numba_sampler
from fastdecode.ops.library import register_operator
from fastdecode_kernels.constants import (
    FIRST_MULTIPLIER,
    GAMMA,
    GROUP_SIZE,
    GROUPS_PER_SPAN,
    RUN_SIZE,
    SECOND_MULTIPLIER,
    SPAN_SIZE,
)


class NoiseSource(NamedTuple):
    """Either `noise` [B, V] from `generate_sampling_noise`, or `seeds` and `offsets` [B]. An argmax needs neither."""

    noise: Tensor | None = None
    seeds: Tensor | None = None
    offsets: Tensor | None = None


@functools.cache
def _load_uniform_kernel() -> Callable[[Tensor, torch.Generator], None] | None:
    """None unless the kernel is available and reproduces torch's generator, whose state has no documented layout."""
    if (kernels := import_cpu_kernels("mersenne_twister")) is None:
        return None

    def check_kernel(device: torch.device) -> bool:
        generators = [torch.Generator(device).manual_seed(0) for _ in range(2)]
        actual, expected = torch.empty(2, 1500, dtype=torch.float64, device=device)
        for _ in range(2):
            kernels.fill_uniforms(actual, generators[0])
            expected.uniform_(generator=generators[1])
        return actual.equal(expected) and generators[0].get_state().equal(generators[1].get_state())

    is_verified = check_self_test("Numba fill_uniforms", torch.device("cpu"), check_kernel, "torch")
    return kernels.fill_uniforms if is_verified else None


def _fill_uniforms(output: Tensor, generator: torch.Generator | None) -> None:
    is_supported = output.dtype == torch.float64 and output.is_contiguous() and output.numel() > 0
    if is_supported and (kernel := _load_uniform_kernel()) is not None:
        kernel(output, generator or torch.default_generator)
    else:
        output.uniform_(generator=generator)


_fill_uniforms_operator = register_operator(
    "fill_uniforms(Tensor(a!) output, Generator? generator) -> ()", _fill_uniforms, lambda *_: None
)


def generate_sampling_noise(
    row_count: int,
    vocab_size: int,
    device: torch.device,
    generator: torch.Generator | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The [row_count, vocab_size] noise that `torch.multinomial(float32 probs, 1)` would take from the generator.

    On a CPU these are the float64 uniforms behind its exponentials, so that only kept tokens cost a logarithm.
    On other devices they are the float32 exponentials. The sampler tells the two apart by dtype.
    """
    is_cpu = device.type == "cpu"
    if out is None:
        out = torch.empty(row_count, vocab_size, dtype=torch.float64 if is_cpu else torch.float32, device=device)
    if is_cpu and not torch.compiler.is_compiling() and should_use_numba_sampler(vocab_size, backend):
        _fill_uniforms_operator(out, generator)
        return out
    return out.uniform_(generator=generator) if is_cpu else out.exponential_(generator=generator)


def convert_to_exponentials[Array: (Tensor, np.ndarray)](noise: Array) -> Array:
    """Elements of `generate_sampling_noise` as float32 exponentials."""
    if isinstance(noise, np.ndarray):
        return noise if noise.dtype == np.float32 else -np.log1p(-noise).astype(np.float32)
    return noise if noise.dtype == torch.float32 else -torch.log1p(-noise).float()


def _mix_bits[Array: (Tensor, np.ndarray)](bits: Array) -> Array:
    # SplitMix64. The masks make the shifts of these signed integers logical.
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * SECOND_MULTIPLIER
    return bits ^ ((bits >> 31) & (2**33 - 1))


def _convert_bits_to_exponentials[Array: (Tensor, np.ndarray)](bits: Array) -> Array:
    mantissa = (bits >> 11) & (2**53 - 1)
    if isinstance(bits, np.ndarray):
        return convert_to_exponentials(mantissa * 2.0**-53)
    uniform, complement = mantissa * 2.0**-53, (2**53 - mantissa) * 2.0**-53  # float32: not every device has float64
    return torch.where(uniform < 0.5, -torch.log1p(-uniform), -complement.log()).float()


def _compute_stream_keys[Array: (Tensor, np.ndarray)](seeds: Array, offsets: Array) -> Array:
    return _mix_bits(_mix_bits(seeds + GAMMA) + offsets * GAMMA)


def _get_groups[Array: (Tensor, np.ndarray)](tokens: Array) -> Array:
    return tokens // SPAN_SIZE * GROUPS_PER_SPAN + (tokens // RUN_SIZE & (GROUPS_PER_SPAN - 1))


def _compute_min_noise[Array: (Tensor, np.ndarray)](stream_keys: Array, groups: Array) -> tuple[Array, Array]:
    """Each group's minimum noise, and the slot that has it."""
    bits = _mix_bits(stream_keys + (-1 - groups) * GAMMA)
    return _convert_bits_to_exponentials(bits) / GROUP_SIZE, bits & (GROUP_SIZE - 1)


def compute_seeded_noise[Array: (Tensor, np.ndarray)](seeds: Array, offsets: Array, tokens: Array) -> Array:
    """Independent float32 exponentials for int64 `seeds`, `offsets` and `tokens`, which broadcast.

    A group's minimum and its slot are generated first, and each other token adds an independent exponential to it.
    The distribution is unchanged, and one hash bounds the noise of a whole group.
    """
    stream_keys = _compute_stream_keys(seeds, offsets)
    min_noise, min_slots = _compute_min_noise(stream_keys, _get_groups(tokens))
    slots = (tokens & (SPAN_SIZE - 1)) // (GROUPS_PER_SPAN * RUN_SIZE) * RUN_SIZE + (tokens & (RUN_SIZE - 1))
    return min_noise + _convert_bits_to_exponentials(_mix_bits(stream_keys + tokens * GAMMA)) * (slots != min_slots)


def bound_seeded_noise(seeds: np.ndarray, offsets: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """[B, N] lower bounds on the noise of `tokens` [N], for `seeds` and `offsets` [B, 1], at one hash per group."""
    groups = _get_groups(tokens)
    min_noise, _ = _compute_min_noise(_compute_stream_keys(seeds, offsets), np.arange(groups.max() + 1))
    return min_noise.take(groups, axis=1)
