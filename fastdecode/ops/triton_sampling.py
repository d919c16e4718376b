"""The sampling kernels behind the interface of the PyTorch backends. Importing this imports Triton."""

from torch import Tensor

from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import NoiseSource, convert_to_exponentials
from fastdecode_kernels.sampling import sampler


def _get_kernel_filters(filters: SamplingFilters) -> tuple[float | Tensor, ...]:
    return filters if filters.has_truncation else filters[:4]


def filter_logits(logits: Tensor, filters: SamplingFilters, token_bitmask: Tensor | None = None) -> Tensor:
    return sampler.filter_logits(logits, _get_kernel_filters(filters), token_bitmask)


def sample_tokens(
    logits: Tensor, filters: SamplingFilters, noise_source: NoiseSource, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    noise, seeds, offsets = noise_source
    if filters.is_all_greedy:
        return sampler.compute_argmax(logits, token_bitmask)
    kernel_filters = _get_kernel_filters(filters)
    if noise is not None:
        return sampler.sample_with_noise(logits, kernel_filters, convert_to_exponentials(noise), token_bitmask)
    assert seeds is not None and offsets is not None
    return sampler.sample_with_seeds(logits, kernel_filters, seeds, offsets, token_bitmask)
