"""Sampling with top-k, top-p and min-p, and the top candidates, without a sort of the vocabulary."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels import constants
from fastdecode_kernels.constants import GROUP_SIZE, GROUPS_PER_SPAN, RUN_SIZE, SPAN_SIZE
from fastdecode_kernels.cpu.logit_rows import (
    INF,
    LANES_PER_SPAN,
    allocate_scratch,
    collect_shortlist,
    compute_weights,
    get_lane_tokens,
    get_slice,
    load_row,
    summarize_groups,
)
from fastdecode_kernels.cpu.memory import FLOAT32, FLOAT64, INT64, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, get_thread_count, get_thread_index, launch_kernel

MAX_TOP_K = 128  # the shortlist is an insertion sort
UNSUPPORTED, INVALID = -1, -2  # in place of a token

_SHORTLIST_SIZE = 512
_FILTER_COUNT = 4 + len(constants.TRUNCATION_FILTERS)
_MIN_NOISE, _MAX_NOISE = np.float32(constants.MIN_NOISE), np.float32(1 / constants.MIN_NOISE)
_MIN_TEMPERATURE = np.float32(constants.MIN_TEMPERATURE)
_GAMMA, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (
    np.uint64(value % 2**64) for value in (constants.GAMMA, constants.FIRST_MULTIPLIER, constants.SECOND_MULTIPLIER)
)


@numba.njit(**JIT_OPTIONS)
def _hash_counter(key: Any, counter: int) -> Any:
    """SplitMix64, in uint64: Numba assumes that signed arithmetic does not overflow."""
    bits = np.uint64(key) + np.uint64(counter) * _GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))


@numba.njit(**JIT_OPTIONS)
def _convert_to_uniform(bits: Any) -> float:
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@numba.njit(**JIT_OPTIONS)
def _convert_to_exponential(uniform: float) -> Any:
    return np.float32(-math.log1p(-uniform))


@numba.njit(**JIT_OPTIONS)
def _compute_score(noise: Any, token: int, weight: Any) -> Any:
    """`noise` is the address of the row's uniforms, or 0, and the key of its seeded stream."""
    uniforms, stream_key = noise
    if uniforms:
        exponential = _convert_to_exponential(to_row_pointer(uniforms, 0, 0, FLOAT64)[token])
    else:
        group = token // SPAN_SIZE * GROUPS_PER_SPAN + token // RUN_SIZE % GROUPS_PER_SPAN
        bits = _hash_counter(stream_key, -1 - group)
        exponential = _convert_to_exponential(_convert_to_uniform(bits)) / np.float32(GROUP_SIZE)
        if token % SPAN_SIZE // LANES_PER_SPAN * RUN_SIZE + token % RUN_SIZE != np.int64(bits) & (GROUP_SIZE - 1):
            exponential += _convert_to_exponential(_convert_to_uniform(_hash_counter(stream_key, token)))
    return weight / min(max(exponential, _MIN_NOISE), _MAX_NOISE)


@numba.njit(**JIT_OPTIONS)
def _update_best(best: Any, noise: Any, token: int, weight: Any) -> Any:
    """`best` is a score and its token. The lower id wins a tie."""
    score = _compute_score(noise, token, weight)
    return (score, token) if score > best[0] or (score == best[0] and token < best[1]) else best


@numba.njit(**JIT_OPTIONS)
def _sample_shortlist(values: Any, tokens: Any, count: int, top_k: int, filters: Any, noise: Any) -> int:
    temperature, top_p, min_p = filters
    kth_value, row_max = values[min(top_k, count) - 1], values[0]
    if count == len(values) and values[count - 1] == kth_value:
        return UNSUPPORTED  # the ties with the k-th logit may not fit
    while values[count - 1] < kth_value:
        count -= 1
    mass = 0.0
    for index in range(count):
        mass += math.exp((values[index] - row_max) / temperature)
    target_mass, mass_above = max(top_p * mass, 0.5) if top_p < 1 else np.inf, 0.0
    best, start = (FLOAT32, tokens[0]), 0
    while start < count:
        end, weight = start + 1, math.exp((values[start] - row_max) / temperature)
        while end < count and values[end] == values[start]:
            end += 1
        for index in range(end - 1, start - 1, -1):  # top-p keeps the higher ids of a tie
            if mass_above >= target_mass or weight < min_p:
                return best[1]
            best = _update_best(best, noise, tokens[index], weight)
            mass_above += weight
        start = end
    return best[1]


@numba.njit(**JIT_OPTIONS)
def _compute_gumbel_argmax(weights: Any, row_max: Any, temperature: Any, group_maxima: Any, noise: Any) -> int:
    """A uniform is below its exponential, which rules out most tokens, or seeded groups, without a logarithm."""
    (uniforms, stream_key), best = noise, (FLOAT32, 0)
    if uniforms:
        for start in range(0, len(weights), 256):
            block_weights, block = get_slice(weights, start), to_row_pointer(uniforms, start, 1, FLOAT64)
            size, score_bound, match_count = min(256, len(weights) - start), 0.999 * best[0], 0
            for index in range(size):
                match_count += block_weights[index] > score_bound * block[index]
            for index in range(size if match_count else 0):
                if block_weights[index] > 0.999 * best[0] * block[index]:
                    best = _update_best(best, noise, start + index, block_weights[index])
        return best[1]
    for group in range(len(group_maxima)):
        noise_bound = 0.999 * _convert_to_uniform(_hash_counter(stream_key, -1 - group)) / GROUP_SIZE
        if math.exp((group_maxima[group] - row_max) / temperature) > best[0] * noise_bound:
            for lane in range(group * RUN_SIZE, (group + 1) * RUN_SIZE):
                for token in get_lane_tokens(lane, len(weights)):
                    if weights[token] > best[0] * noise_bound:
                        best = _update_best(best, noise, token, weights[token])
    return best[1]


@numba.njit(**JIT_OPTIONS)
def _keep_tokens_above(row: Any, weights: Any, token: int) -> float:
    """Zeroes the weights but those of higher logits than `token`'s, or equal ones at a higher id. Returns their sum."""
    mass, pivot = 0.0, row[token]
    for start in range(0, len(row), LANES_PER_SPAN):
        values, targets, partial_mass = get_slice(row, start), get_slice(weights, start), FLOAT32
        last_dropped = np.int32(token - start)
        for index in range(min(LANES_PER_SPAN, len(row) - start)):
            value, weight = values[index], targets[index]
            is_above = (value > pivot) | ((value == pivot) & (np.int32(index) > last_dropped))
            targets[index] = weight = weight * np.float32(is_above)  # a selection would become a masked store
            partial_mass += weight
        mass += float(partial_mass)
    return mass


@numba.njit(**JIT_OPTIONS)
def _sample_nucleus(row: Any, row_max: Any, weights: Any, group_maxima: Any, filters: Any, noise: Any) -> int:
    """By rejection: the best score of a superset of the nucleus wins if the mass above its token is below top-p."""
    temperature, top_p, min_p = filters
    target_mass = max(top_p * compute_weights(row, row_max, temperature, weights), 0.5)
    if min_p > 0:
        for index in range(len(weights)):
            weights[index] *= np.float32(weights[index] >= min_p)
    while True:
        token = _compute_gumbel_argmax(weights, row_max, temperature, group_maxima, noise)
        if top_p >= 1 or _keep_tokens_above(row, weights, token) < target_mass:
            return token


@numba.njit(**JIT_OPTIONS)
def _sample_row(row: Any, parameters: Any, noise: Any, scratch: Any, values: Any, tokens: Any) -> int:
    """`parameters` are the row's filters as the caller passed them, so they may be NaN or out of range."""
    _, weights, lane_maxima, group_maxima = scratch
    row_max = summarize_groups(row, lane_maxima, group_maxima)
    if abs(row_max) == INF:
        return INVALID
    temperature = np.float32(min(parameters[0], constants.MAX_TEMPERATURE) if parameters[0] == parameters[0] else 1)
    top_k = int(parameters[1]) if 0 < parameters[1] < len(row) else 0
    if temperature < _MIN_TEMPERATURE or top_k == 1:
        collect_shortlist(row, lane_maxima, group_maxima, 1, values[:1], tokens)
        return tokens[0]
    if top_k > MAX_TOP_K or parameters[4] < 1 or parameters[5] > 0 or parameters[6] > 0 or parameters[7] > 0:
        return UNSUPPORTED
    top_p, min_p = parameters[2] if parameters[2] < 1 else 1.0, min(parameters[3], 1.0) if parameters[3] > 0 else 0.0
    filters = temperature, top_p, np.float32(min_p)
    if not top_k:
        return _sample_nucleus(row, row_max, weights, group_maxima, filters, noise)
    count = collect_shortlist(row, lane_maxima, group_maxima, top_k, values, tokens)
    return _sample_shortlist(values, tokens, count, top_k, filters, noise)


def _sample_rows(arguments: Any) -> None:
    # One thread owns every `thread_count`-th row.
    # It reads their logits, filters and noise.
    # It writes their tokens.
    row_count, vocab_size, parameters, uniforms, seeds = (
        arguments[3],
        arguments[4],
        arguments[5],
        arguments[6],
        arguments[7],
    )
    scratch, results = allocate_scratch(vocab_size), to_row_pointer(arguments[8], 0, 0, INT64)
    values, tokens = np.empty(_SHORTLIST_SIZE, np.float32), np.empty(_SHORTLIST_SIZE, np.int64)
    for index in range(get_thread_index(), row_count, get_thread_count()):
        row = load_row(arguments[0], arguments[1], arguments[2], index, scratch[0])
        seed_and_offset = to_row_pointer(seeds, index, 2, INT64)
        stream_key = _hash_counter(_hash_counter(np.uint64(seed_and_offset[0]), 1), seed_and_offset[1])
        noise = uniforms and uniforms + 8 * index * vocab_size, stream_key
        row_parameters = to_row_pointer(parameters, index, _FILTER_COUNT, FLOAT64)
        results[index] = _sample_row(row, row_parameters, noise, scratch, values, tokens)


def _rank_rows(arguments: Any) -> None:
    # One thread owns every `thread_count`-th row.
    # It reads their logits.
    # It writes the k highest logits with their tokens, then the maximum and the mass, which is NaN if invalid.
    row_count, vocab_size, k = arguments[3], arguments[4], arguments[5]
    masked_row, weights, lane_maxima, group_maxima = allocate_scratch(vocab_size)
    for index in range(get_thread_index(), row_count, get_thread_count()):
        row = load_row(arguments[0], arguments[1], arguments[2], index, masked_row)
        values = numba.carray(to_row_pointer(arguments[6], index, k + 2, FLOAT32), k + 2)
        tokens = numba.carray(to_row_pointer(arguments[7], index, k, INT64), k)
        row_max = summarize_groups(row, lane_maxima, group_maxima)
        if abs(row_max) == INF:
            values[:], tokens[:] = np.nan, 0
            continue
        values[k], values[k + 1] = row_max, compute_weights(row, row_max, np.float32(1), weights)
        count, token = collect_shortlist(row, lane_maxima, group_maxima, k, values[:k], tokens) if k else 0, 0
        while count < k:
            if row[token] == -INF:
                values[count], tokens[count] = -INF, token
                count += 1
            token += 1


def _launch_rows(kernel: Any, logits: Tensor, token_bitmask: Tensor | None, *arguments: int) -> None:
    if logits.dtype != torch.float32 or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    if token_bitmask is not None and token_bitmask.shape != (shape := (len(logits), (logits.shape[1] + 31) // 32)):
        raise ValueError(f"token_bitmask must have shape {list(shape)}, got {list(token_bitmask.shape)}.")
    token_bitmask = None if token_bitmask is None else token_bitmask.contiguous()
    bitmask_address = 0 if token_bitmask is None else token_bitmask.data_ptr()
    source = logits.data_ptr(), logits.stride(0), bitmask_address, *logits.shape
    launch_kernel(kernel, *source, *arguments, max_threads=max(logits.shape[0], 1))


def sample_rows(
    logits: Tensor, token_bitmask: Tensor | None, filters: np.ndarray, uniforms: Tensor | None, seeds: np.ndarray
) -> np.ndarray:
    """Each row's token [B], or INVALID, or UNSUPPORTED for a truncation filter, a large top_k or too many ties.

    `filters` is [B, 8] float64. The noise is contiguous float64 `uniforms` [B, V], or else `seeds` with offsets [B, 2].
    """
    tokens, uniforms_address = np.empty(len(filters), np.int64), 0 if uniforms is None else uniforms.data_ptr()
    addresses = filters.ctypes.data, uniforms_address, seeds.ctypes.data, tokens.ctypes.data
    _launch_rows(_sample_rows, logits, token_bitmask, *addresses)
    return tokens


def rank_rows(logits: Tensor, token_bitmask: Tensor | None, k: int) -> tuple[np.ndarray, ...]:
    """The k highest logits [B, k], their tokens, each row's maximum [B, 1], and its sum of exp(logit - maximum).

    An invalid row has NaN, and the tokens 0.
    """
    values, tokens = np.empty((logits.shape[0], k + 2), np.float32), np.empty((logits.shape[0], k), np.int64)
    _launch_rows(_rank_rows, logits, token_bitmask, k, values.ctypes.data, tokens.ctypes.data)
    return values[:, :k], tokens, values[:, k : k + 1], values[:, k + 1 :]
