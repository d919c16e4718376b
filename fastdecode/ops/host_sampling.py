"""Filtering and sampling on a CPU, where shapes may depend on the data.

A long row is first reduced to a shortlist that contains every kept token, and only that is sorted. The code operates
on NumPy views of the tensors: its argmax, partition and sort are vectorized, and PyTorch's are not.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops.device_sampling import gather_candidates, gather_logprobs
from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.host_truncation import find_sigma_tokens, find_truncated_indices
from fastdecode.ops.noise import NoiseSource, bound_seeded_noise, compute_seeded_noise, convert_to_exponentials
from fastdecode_kernels.constants import MIN_NOISE

_MIN_SHORTLIST_VOCAB = 4096  # from this size, a shortlist is faster despite its loop over rows
_BLOCK_ELEMENTS = 2**16  # shorter rows are batched up to this many logits
_MAX_UNPRUNED_SCORES = 1024
_FLOAT32_MIN = np.finfo(np.float32).min
# For each byte of a bitmask, the operands of `fmin` that mask its 8 tokens: NaN keeps the logit.
_BYTE_MASKS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32("nan"), np.float32("-inf"))


class _RowBlock(NamedTuple):
    """A slice of rows, reduced to a shortlist of N tokens."""

    rows: slice
    tokens: np.ndarray | None  # [N], ascending; None is the whole vocabulary
    logits: np.ndarray  # [R, N]
    row_max: Any  # a scalar or [R, 1]
    temperature: Any  # a scalar or [R, 1]
    keep_mask: np.ndarray | None  # [R, N] bool; None keeps every token


def _convert_to_array(logits: Tensor, token_bitmask: Tensor | None) -> np.ndarray:
    """Float32 logits, with -inf for masked tokens."""
    array = (logits if logits.dtype == torch.float32 else logits.float()).numpy(force=True)
    if token_bitmask is None:
        return array
    mask_bytes = np.ascontiguousarray(token_bitmask.numpy()).view(np.uint8)
    masks = _BYTE_MASKS.take(mask_bytes, axis=0).reshape(len(array), 8 * mask_bytes.shape[1])[:, : array.shape[1]]
    return np.fmin(array, masks, out=masks)


def _compute_argmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's argmax and maximum. NumPy's argmax selects NaN first, and the lowest index among ties."""
    best_indices = logits.argmax(1)
    return best_indices, logits[np.arange(len(best_indices)), best_indices]


def _is_any_true(condition: Any) -> bool:
    return bool(np.count_nonzero(condition)) if isinstance(condition, np.ndarray) else condition


def _compute_weights(logits: np.ndarray, row_max: Any, temperature: Any) -> np.ndarray:
    scaled = logits - row_max
    if _is_any_true(temperature != 1):
        scaled /= temperature
    return np.exp(scaled, out=scaled)


def _bound_kth_logit(row: np.ndarray, top_k: int) -> Any:
    """A lower bound on the k-th logit: the k-th among the maxima of interleaved groups of the row."""
    depth = len(row) // max(2048, 8 * top_k)
    if depth > 1:
        row = row[: len(row) - len(row) % depth].reshape(depth, -1).max(0)
    return np.partition(row, -top_k)[-top_k]


def _build_shortlist(row: np.ndarray, row_max: Any, filters: list[Any]) -> tuple[np.ndarray | None, float]:
    """Ascending ids that include every kept token, and the excluded mass that counts towards top-p."""
    (temperature, top_k, top_p, min_p), vocab_size = filters, len(row)
    if top_k < vocab_size:
        return (row >= max(_bound_kth_logit(row, top_k), _FLOAT32_MIN)).nonzero()[0], 0.0
    if top_p >= 1 and min_p <= 0:
        return None, 0.0
    weights = _compute_weights(row, row_max, temperature)
    total_mass = float(weights.sum())
    dropped_mass = (1 - top_p) * total_mass
    # Weights below dropped_mass / vocab_size sum to less than top-p drops. The loop tests higher bounds.
    min_weight = max(min(dropped_mass / vocab_size, 1.0) * 0.999, min_p)
    tokens = (weights >= min_weight).nonzero()[0]
    shortlist = weights.take(tokens)
    while len(tokens) > _MIN_SHORTLIST_VOCAB and top_p < 1 and min_weight < 0.25:
        min_weight *= 4
        kept_indices = (shortlist >= min_weight).nonzero()[0]
        if total_mass - float(shortlist.take(kept_indices).sum()) > dropped_mass:
            break
        tokens, shortlist = tokens.take(kept_indices), shortlist.take(kept_indices)
    return tokens, total_mass - float(shortlist.sum())


def _gather_columns(sorted_logits: np.ndarray, indices: Any) -> np.ndarray:
    """[R, 1]: each row's element at `indices`, a scalar or [R, 1]."""
    if not isinstance(indices, np.ndarray):
        return sorted_logits[:, indices, None]
    return sorted_logits[np.arange(len(sorted_logits))[:, None], indices]


def _compute_keep_mask(
    logits: np.ndarray, row_max: np.ndarray, excluded_mass: float, filters: list[Any]
) -> np.ndarray | None:
    """The mask of kept logits [R, N], or None if all are kept. Each filter is a scalar or [R, 1]."""
    (temperature, top_k, top_p, min_p), width = filters, logits.shape[1]
    has_top_k, has_top_p, keep_mask = _is_any_true(top_k < width), _is_any_true(top_p < 1), None
    if has_top_k or has_top_p:
        sorted_logits = np.sort(logits, axis=1)
        threshold = _gather_columns(sorted_logits, (width - top_k) * (top_k < width))
    if has_top_p:
        weights = _compute_weights(sorted_logits, row_max, temperature)
        cumulative_mass = (weights * (sorted_logits >= threshold) if has_top_k else weights).cumsum(1, dtype=np.float64)
        # Negative where top-p is disabled.
        dropped_mass = (1 - top_p) * cumulative_mass[:, -1:] - (top_p * excluded_mass + (top_p >= 1))
        cumulative_mass[:, -1] = np.inf  # the most likely token is always kept
        dropped_count = (cumulative_mass > dropped_mass).argmax(1, keepdims=True)
        threshold = np.maximum(threshold, _gather_columns(sorted_logits, dropped_count))
        keep_mask = logits >= threshold
        excess = keep_mask.sum(1, keepdims=True) + dropped_count
        if _is_any_true(excess > width):  # the threshold splits a tie, whose lower ids are dropped
            is_tied = logits == threshold
            keep_mask &= ~is_tied | (is_tied.cumsum(1) > excess - width)
    elif has_top_k:
        keep_mask = logits >= threshold
    if _is_any_true(min_p > 0):
        min_p_mask = _compute_weights(logits, row_max, temperature) >= min_p
        return min_p_mask if keep_mask is None else keep_mask & min_p_mask
    return keep_mask


def _filter_row(row: np.ndarray, index: int, row_max: Any, filters: list[Any]) -> _RowBlock:
    """The block of a valid row that is not greedy. `filters` are scalars."""
    basic_filters, (*cutoffs, top_n_sigma), sigma_tokens = filters[:4], filters[4:], None
    if top_n_sigma > 0:
        row = row.take(sigma_tokens := find_sigma_tokens(row, row_max, top_n_sigma))
    tokens, excluded_mass = _build_shortlist(row, row_max, basic_filters)
    shortlist = (row if tokens is None else row.take(tokens))[None]
    keep_mask = _compute_keep_mask(shortlist, row_max, excluded_mass, basic_filters)
    if cutoffs != [1, 0, 0]:
        shortlist = shortlist if keep_mask is None else np.where(keep_mask, shortlist, -np.inf)
        indices = find_truncated_indices((shortlist[0] - row_max) / filters[0], *cutoffs)
        tokens, shortlist, keep_mask = indices if tokens is None else tokens.take(indices), shortlist[:, indices], None
    if sigma_tokens is not None:
        tokens = sigma_tokens if tokens is None else sigma_tokens.take(tokens)
    return _RowBlock(slice(index, index + 1), tokens, shortlist, row_max, filters[0], keep_mask)


def _iterate_blocks(
    logits: np.ndarray, row_maxima: np.ndarray, filters: SamplingFilters, skip_mask: np.ndarray
) -> Iterator[_RowBlock]:
    """Yields the filtered rows in blocks. Its values for the rows in `skip_mask` are unspecified."""
    row_count, vocab_size = logits.shape
    values = [value.numpy(force=True) if isinstance(value, Tensor) else value for value in filters]
    if vocab_size >= _MIN_SHORTLIST_VOCAB or filters.has_truncation:
        for index in np.flatnonzero(~skip_mask).tolist():
            row_filters = [value[index].item() if isinstance(value, np.ndarray) else value for value in values]
            yield _filter_row(logits[index], index, row_maxima[index], row_filters)
        return
    rows_per_block = _BLOCK_ELEMENTS // vocab_size
    for start in range(0, row_count, rows_per_block):
        rows = slice(start, start + rows_per_block)
        row_filters = [value[rows, None] if isinstance(value, np.ndarray) else value for value in values[:4]]
        keep_mask = _compute_keep_mask(logits[rows], row_maxima[rows, None], 0.0, row_filters)
        yield _RowBlock(rows, None, logits[rows], row_maxima[rows, None], row_filters[0], keep_mask)


def _compute_skip_mask(is_invalid: np.ndarray, filters: SamplingFilters) -> np.ndarray:
    """The rows that need no filtering: those that are invalid or greedy."""
    is_greedy = filters.top_k == 1
    return is_invalid | (is_greedy.numpy() if isinstance(is_greedy, Tensor) else is_greedy)


def _compute_scores(weights: np.ndarray, noise_source: list[Any], rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    noise, seeds, offsets = noise_source
    exponentials = (
        compute_seeded_noise(seeds[rows], offsets[rows], tokens)
        if noise is None
        else convert_to_exponentials(noise[rows, tokens])
    )
    return weights / np.minimum(np.maximum(exponentials, MIN_NOISE), 1 / MIN_NOISE)


def _compute_gumbel_argmax(block: _RowBlock, noise_source: list[Any]) -> np.ndarray:
    """Each row's sampled token. `noise_source` holds only the block's rows."""
    weights = _compute_weights(block.logits, block.row_max, block.temperature)
    if block.keep_mask is not None:
        weights *= block.keep_mask
    (row_count, width), (noise, seeds, offsets) = weights.shape, noise_source
    tokens = np.arange(width) if block.tokens is None else block.tokens
    if weights.size > _MAX_UNPRUNED_SCORES:
        # The best score is mass / an exponential, so it nearly always exceeds this bound. A lower bound on the
        # noise (a uniform is below its exponential) rules out most tokens without a logarithm.
        score_bound = weights.sum(1, keepdims=True) / 8
        if noise is None:
            noise_bounds = bound_seeded_noise(seeds[:, None], offsets[:, None], tokens)
        else:
            noise_bounds = noise if block.tokens is None else noise.take(tokens, axis=1)
        rows, indices = np.divmod(
            np.flatnonzero(weights >= np.multiply(noise_bounds, 0.999 * score_bound, dtype=np.float32)), width
        )
        scores = np.zeros_like(weights)
        scores[rows, indices] = _compute_scores(weights[rows, indices], noise_source, rows, tokens[indices])
        indices, best_scores = _compute_argmax(scores)
        retry_rows = (best_scores < score_bound[:, 0]).nonzero()[0]
        if len(retry_rows):
            indices[retry_rows] = _compute_scores(
                weights[retry_rows], noise_source, retry_rows[:, None], tokens
            ).argmax(1)
        return tokens[indices]
    return tokens[_compute_scores(weights, noise_source, np.arange(row_count)[:, None], tokens).argmax(1)]


@np.errstate(all="ignore")
def filter_logits(logits: Tensor, filters: SamplingFilters, token_bitmask: Tensor | None = None) -> Tensor:
    array, filters = _convert_to_array(logits, token_bitmask), filters.normalize_values(logits.shape[1])
    best_indices, row_maxima = _compute_argmax(array)
    is_invalid = ~np.isfinite(row_maxima)
    skip_mask = _compute_skip_mask(is_invalid, filters)
    result = np.full(array.shape, -np.inf, np.float32)
    for block in _iterate_blocks(array, row_maxima, filters, skip_mask):
        columns = slice(None) if block.tokens is None else block.tokens
        result[block.rows, columns] = (
            block.logits if block.keep_mask is None else np.where(block.keep_mask, block.logits, -np.inf)
        )
    result[skip_mask] = -np.inf
    result[skip_mask, best_indices[skip_mask]] = row_maxima[skip_mask]
    result[is_invalid] = array[is_invalid]
    temperature = filters.temperature
    return torch.from_numpy(result).div_(temperature[:, None] if isinstance(temperature, Tensor) else temperature)


@np.errstate(all="ignore")
def sample_tokens(
    logits: Tensor, filters: SamplingFilters, noise_source: NoiseSource, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    array = _convert_to_array(logits, token_bitmask)
    tokens, row_maxima = _compute_argmax(array)
    is_invalid = ~np.isfinite(row_maxima)
    if not filters.is_all_greedy:
        filters = filters.normalize_values(array.shape[1])
        skip_mask = _compute_skip_mask(is_invalid, filters)
        sources = [None if source is None else source.numpy() for source in noise_source]
        for block in _iterate_blocks(array, row_maxima, filters, skip_mask):
            sampled_tokens = _compute_gumbel_argmax(
                block, [None if source is None else source[block.rows] for source in sources]
            )
            np.copyto(tokens[block.rows], sampled_tokens, where=~skip_mask[block.rows])
    tokens[is_invalid] = 0
    return torch.from_numpy(tokens), torch.from_numpy(is_invalid)


def _find_top_tokens(row: np.ndarray, k: int) -> np.ndarray:
    tokens = np.flatnonzero(row >= _bound_kth_logit(row, k))
    return tokens[np.argsort(-row[tokens], kind="stable")[:k]]


def select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    array = _convert_to_array(logits, token_bitmask)
    is_invalid = ~np.isfinite(array.max(1))
    best_indices = np.zeros((len(array), k), np.int64)
    for row in np.flatnonzero(~is_invalid):
        best_indices[row] = _find_top_tokens(array[row], k)
    return gather_candidates(torch.from_numpy(array), torch.from_numpy(best_indices), torch.from_numpy(is_invalid))


@np.errstate(all="ignore")
def compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    top_tokens, normalizers = np.zeros((len(logits), top_n), np.int64), np.full((len(logits), 2), np.nan, np.float32)
    for index, logits_row in enumerate(logits):
        row = _convert_to_array(logits_row, None)
        if np.isfinite(row_max := row.max()):
            normalizers[index] = row_max, np.log(_compute_weights(row, row_max, 1).sum())
            top_tokens[index] = _find_top_tokens(row, top_n) if top_n else 0
    return gather_logprobs(logits, token_ids, torch.from_numpy(top_tokens), *torch.from_numpy(normalizers).split(1, 1))
