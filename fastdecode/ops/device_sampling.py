"""Filtering and sampling in PyTorch, with static shapes and no host synchronization."""

import math

import torch
from torch import Tensor

from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.noise import NoiseSource, compute_seeded_noise, convert_to_exponentials
from fastdecode_kernels.constants import MIN_NOISE

_CHUNK_SIZE = 8192  # tokens whose temporaries exist at once in `compute_logprobs`


def _apply_bitmask(logits: Tensor, token_bitmask: Tensor | None) -> Tensor:
    if token_bitmask is None:
        return logits
    bits = token_bitmask[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -math.inf)


def _expand_value(logits: Tensor, value: float | Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A parameter as [B, 1]. `new_full` copies nothing from the host, so a graph can capture it."""
    return value[:, None] if isinstance(value, Tensor) else logits.new_full((len(logits), 1), value, dtype=dtype)


def _is_active(value: float | Tensor, neutral_value: float) -> bool:
    return isinstance(value, Tensor) or value != neutral_value


def _apply_top_n_sigma(logits: Tensor, row_max: Tensor, top_n_sigma: Tensor) -> Tensor:
    shifted = torch.where(logits > -math.inf, logits - row_max, math.nan)
    deviation = (shifted - shifted.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    return logits.masked_fill((logits < row_max - top_n_sigma * deviation) & (top_n_sigma > 0), -math.inf)


def _measure_distribution(shifted: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The total mass [B, 1], and the expected value of `shifted`, the weights' logarithms."""
    mass = weights.sum(1, keepdim=True)
    return mass, (weights * shifted).nansum(1, keepdim=True) / mass


def _compute_typical_mask(shifted: Tensor, weights: Tensor, typical_p: Tensor) -> Tensor:
    """Finds the smallest radius around the expected logit that holds `typical_p` of the mass, one bit at a time."""
    mass, center = _measure_distribution(shifted, weights)
    distances = (shifted - center).abs().view(torch.int32)  # the bits of a positive float have its order
    radius, target_mass = torch.zeros_like(mass, dtype=torch.int32), (typical_p * mass).clamp(min=1e-30)
    for bit in reversed(range(31)):
        is_short = (weights * (distances < radius + 2**bit)).sum(1, keepdim=True) < target_mass
        radius.add_(is_short, alpha=2**bit)
    return (distances <= radius) | (typical_p >= 1)


def _apply_truncation(keep_mask: Tensor, shifted: Tensor, weights: Tensor, filters: SamplingFilters) -> Tensor:
    """`keep_mask` after the typical, epsilon and eta filters."""
    if _is_active(filters.typical_p, 1):
        keep_mask &= _compute_typical_mask(shifted, weights * keep_mask, _expand_value(shifted, filters.typical_p))
    for value, is_eta in ((filters.epsilon_cutoff, False), (filters.eta_cutoff, True)):
        if _is_active(value, 0):
            cutoff, kept_weights = _expand_value(shifted, value), weights * keep_mask
            mass, center = _measure_distribution(shifted, kept_weights)
            min_weight = torch.minimum(cutoff * mass, cutoff.sqrt() * center.exp()) if is_eta else cutoff * mass
            keep_mask &= weights >= torch.minimum(min_weight, kept_weights.amax(1, keepdim=True))
    return keep_mask


def _compute_keep_mask(logits: Tensor, filters: SamplingFilters) -> tuple[Tensor, Tensor, Tensor]:
    """The mask of kept tokens [B, V], the weights [B, V], and the temperatures [B, 1]."""
    vocab_size = logits.shape[1]
    normalized = filters.normalize_values(vocab_size)
    temperature, top_p, min_p = (_expand_value(logits, normalized[index]) for index in (0, 2, 3))
    top_k = _expand_value(logits, normalized.top_k, torch.int64)
    row_max, argmax = logits.max(1, keepdim=True)
    if _is_active(filters.top_n_sigma, 0):
        logits = _apply_top_n_sigma(logits, row_max, _expand_value(logits, normalized.top_n_sigma))
    shifted = (logits - row_max) / temperature
    weights = shifted.exp()
    keep_mask = (weights >= min_p) & (logits > -math.inf)
    if any(isinstance(value, Tensor) for value in filters[1:3]) or filters.top_k > 1 or filters.top_p < 1:
        values, order = (logits + 0.0).sort(dim=1, stable=True)  # + 0.0: a radix sort orders -0.0 before 0.0
        in_top_k = values >= values.gather(1, vocab_size - top_k)
        sum_dtype = torch.float32 if logits.device.type == "mps" else torch.float64
        cumulative_mass = (weights.gather(1, order) * in_top_k).cumsum(1, dtype=sum_dtype)
        in_nucleus = (cumulative_mass > (1 - top_p.to(sum_dtype)) * cumulative_mass[:, -1:]) | (top_p >= 1)
        in_nucleus[:, -1].fill_(True)
        keep_mask &= torch.empty_like(keep_mask).scatter_(1, order, in_top_k & in_nucleus)
    keep_mask = _apply_truncation(keep_mask, shifted, weights, normalized)
    keep_mask = torch.where(top_k == 1, torch.arange(vocab_size, device=logits.device) == argmax, keep_mask)
    return keep_mask, weights, temperature


def _compute_exponentials(noise_source: NoiseSource, logits: Tensor) -> Tensor:
    noise, seeds, offsets = noise_source
    if noise is not None:
        return convert_to_exponentials(noise)
    assert seeds is not None and offsets is not None
    return compute_seeded_noise(seeds[:, None], offsets[:, None], torch.arange(logits.shape[1], device=logits.device))


def filter_logits(logits: Tensor, filters: SamplingFilters, token_bitmask: Tensor | None = None) -> Tensor:
    logits = _apply_bitmask(logits, token_bitmask).float()
    keep_mask, _, temperature = _compute_keep_mask(logits, filters)
    is_invalid = ~logits.amax(1, keepdim=True).isfinite()
    return torch.where(keep_mask | is_invalid, logits / temperature, -math.inf).contiguous()


def sample_tokens(
    logits: Tensor, filters: SamplingFilters, noise_source: NoiseSource, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    logits = _apply_bitmask(logits, token_bitmask)
    row_max, tokens = logits.max(1)
    if not filters.is_all_greedy:
        keep_mask, weights, _ = _compute_keep_mask(logits.float(), filters)
        scores = weights / _compute_exponentials(noise_source, logits).clamp(min=MIN_NOISE)
        tokens = torch.where(keep_mask, scores, -1).argmax(1)
    is_invalid = ~row_max.isfinite()
    return tokens.masked_fill(is_invalid, 0), is_invalid


def _find_top_keys(logits: Tensor, k: int, first_token: int = 0) -> Tensor:
    """[B, k]: the float32 logit's ordinal, then the id's complement. Keys are distinct, so their order is defined."""
    bits = (logits + 0.0).view(torch.int32).long()  # -0.0 ties with 0.0
    tokens = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
    return (((bits ^ ((bits >> 31) & (2**31 - 1))) << 32) - tokens).topk(k).values


def _unpack_tokens(keys: Tensor) -> Tensor:
    return -keys & (2**32 - 1)


def select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    logits = _apply_bitmask(logits, token_bitmask).float()
    return gather_candidates(logits, _unpack_tokens(_find_top_keys(logits, k)), ~logits.amax(1).isfinite())


def compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    row_max, keys = logits.amax(1, keepdim=True).float(), [token_ids[:, :0]]
    mass = torch.zeros_like(row_max)
    for start in range(0, logits.shape[1], _CHUNK_SIZE):
        chunk = logits[:, start : start + _CHUNK_SIZE].float()
        mass += (chunk - row_max).exp_().sum(1, keepdim=True)  # NaN in an invalid row
        if top_n:
            keys.append(_find_top_keys(chunk, min(top_n, chunk.shape[1]), start))
    top_tokens = _unpack_tokens(torch.cat(keys, 1).topk(top_n).values).masked_fill_(mass.isnan(), 0)
    return gather_logprobs(logits, token_ids, top_tokens, row_max, mass.log())


def gather_logprobs(
    logits: Tensor, token_ids: Tensor, top_tokens: Tensor, row_max: Tensor, log_mass: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The result of `compute_logprobs`, given its tokens and the two terms [B, 1] of each row's log-sum-exp."""
    clamped_ids = token_ids.clamp(0, logits.shape[1] - 1)
    token_logprobs, top_logprobs = (logits.gather(1, ids) - row_max - log_mass for ids in (clamped_ids, top_tokens))
    return token_logprobs.masked_fill_(clamped_ids != token_ids, math.nan).contiguous(), top_logprobs, top_tokens


def gather_candidates(logits: Tensor, tokens: Tensor, is_invalid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result of `select_top_candidates`, given its tokens. An invalid row has tokens 0 and probabilities -1."""
    tokens = tokens.masked_fill(is_invalid[:, None], 0).contiguous()
    is_masked = logits.gather(1, tokens).isneginf() | is_invalid[:, None]
    return logits.softmax(1).gather(1, tokens).masked_fill_(is_masked, -1), tokens, is_invalid
