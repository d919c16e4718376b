"""The Numba sampling kernels behind the interface of the other backends. NumPy handles what they do not support."""

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops import host_sampling
from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import NoiseSource
from fastdecode_kernels.cpu.sampling import INVALID, MAX_TOP_K, UNSUPPORTED, rank_rows, sample_rows


def _select_rows[T](value: T, rows: Tensor) -> T | Tensor:
    return value[rows] if isinstance(value, Tensor) else value


def sample_tokens(
    logits: Tensor, filters: SamplingFilters, noise_source: NoiseSource, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if filters.is_all_greedy and token_bitmask is None:
        return host_sampling.sample_tokens(logits, filters, noise_source)
    (noise, seeds, offsets), row_count = noise_source, logits.shape[0]
    if noise is not None and (noise.dtype != torch.float64 or noise.shape != logits.shape or not noise.is_contiguous()):
        return host_sampling.sample_tokens(logits, filters, noise_source, token_bitmask)
    parameters, streams = np.empty((row_count, len(filters))), np.zeros((row_count, 2), np.int64)
    parameters[:] = [0 if isinstance(value, Tensor) else value for value in filters]
    for column, value in enumerate(filters):
        if isinstance(value, Tensor):
            parameters[:, column] = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if seeds is not None and offsets is not None:
        streams[:, 0], streams[:, 1] = seeds.numpy(), offsets.numpy()
    tokens = sample_rows(logits, token_bitmask, parameters, noise, streams)
    is_invalid = tokens == INVALID
    if UNSUPPORTED in tokens.tolist():
        rows = torch.from_numpy(np.flatnonzero(tokens == UNSUPPORTED))
        tokens[rows.numpy()] = host_sampling.sample_tokens(
            logits[rows],
            SamplingFilters._make(_select_rows(value, rows) for value in filters),
            NoiseSource._make(_select_rows(value, rows) for value in noise_source),
            _select_rows(token_bitmask, rows),
        )[0].numpy()
    return torch.from_numpy(np.maximum(tokens, 0)), torch.from_numpy(is_invalid)


@np.errstate(all="ignore")
def select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    if k > min(MAX_TOP_K, logits.shape[1]):
        return host_sampling.select_top_candidates(logits, k, token_bitmask)
    values, tokens, row_max, mass = rank_rows(logits, token_bitmask, k)
    probs = np.where(values > -np.inf, np.exp(values - row_max) / mass, np.float32(-1))
    return torch.from_numpy(probs), torch.from_numpy(tokens), torch.from_numpy(np.isnan(mass[:, 0]))


@np.errstate(all="ignore")
def compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    if top_n > min(MAX_TOP_K, logits.shape[1]) or logits.dtype != torch.float32 or logits.stride(1) != 1:
        return host_sampling.compute_logprobs(logits, token_ids, top_n)  # it converts one row at a time
    top_logits, top_tokens, row_max, mass = rank_rows(logits, None, top_n)
    array, ids, log_mass = logits.numpy(force=True), token_ids.numpy(), np.log(mass)
    is_in_range = (ids >= 0) & (ids < array.shape[1])
    token_logits = np.where(is_in_range, array[np.arange(len(array))[:, None], ids * is_in_range], np.float32("nan"))
    token_logprobs, top_logprobs = (torch.from_numpy(part - row_max - log_mass) for part in (token_logits, top_logits))
    return token_logprobs.contiguous(), top_logprobs, torch.from_numpy(top_tokens)
