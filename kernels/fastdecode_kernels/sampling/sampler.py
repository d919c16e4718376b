"""Argmax, sampling and filtering: the second pass over a row of logits, and the launchers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from fastdecode_kernels.constants import TRUNCATION_FILTERS
from fastdecode_kernels.dependent_launch import get_launch_options
from fastdecode_kernels.row_access import get_row_pointer, is_row_aligned, load_parameter, pack_parameter
from fastdecode_kernels.runtime import ceil_div, launch_kernel
from fastdecode_kernels.sampling.bitmask import apply_bitmask, pack_bitmask
from fastdecode_kernels.sampling.groups import (
    RUN_SIZE,
    RowState,
    compute_total_mass,
    compute_weights,
    find_argmax,
    load_row_state,
)
from fastdecode_kernels.sampling.gumbel import (
    RowNoise,
    compute_gumbel_argmax,
    load_row_noise,
    sample_nucleus,
    sample_shortlist,
)
from fastdecode_kernels.sampling.shortlist import (
    SHORTLIST_SIZE,
    allocate_scratch,
    bound_kth_logit,
    collect_shortlist,
    rank_shortlist,
)
from fastdecode_kernels.sampling.summaries import (
    LOGIT_ARGUMENTS,
    TEMPERATURE_ARGUMENTS,
    TOP_K_ARGUMENTS,
    load_temperature,
    load_top_k,
    summarize_groups,
)
from fastdecode_kernels.sampling.threshold import (
    compute_min_key,
    compute_target_mass,
    find_top_k_key,
    find_top_p_key,
    get_upper_key,
    measure_partition,
)
from fastdecode_kernels.sampling.truncation import find_kept_interval
from fastdecode_kernels.sort_keys import FLOAT32_MIN, INF, MAX_INDEX, pack_key, unpack_value

# The modes of `sample_kernel`.
ARGMAX = tl.constexpr(0)
FILTER = tl.constexpr(1)
SAMPLE = tl.constexpr(2)
SAMPLE_SEEDED = tl.constexpr(3)

MAX_KEY = tl.constexpr(2**63 - 1)
BLOCK_V = tl.constexpr(2048)  # logits per program of `mask_kernel`
SAMPLE_WARPS = 16
EXTENDED_WARPS = 8  # a bitmask or a truncation filter needs more than the 128 registers of a thread in 16 warps
SAMPLE_ARGUMENTS = (
    *(*LOGIT_ARGUMENTS, *TEMPERATURE_ARGUMENTS, *TOP_K_ARGUMENTS),
    *("top_ps", "top_p_stride", "min_ps", "min_p_stride", "noise", "noise_stride", "offsets", "offset_stride"),
)
TRUNCATION_ARGUMENTS = tuple(name + suffix for name in TRUNCATION_FILTERS for suffix in ("s", "_stride"))


@triton.jit
def _filter_shortlist(
    row: RowState,
    size: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_key: tl.tensor,
    noise: RowNoise,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`_filter_and_sample` for a row whose shortlist contains the top k tokens and has at most WIDTH entries."""
    is_valid, keys, counts, masses = rank_shortlist(row, 0, size, WIDTH)
    ordinals = (keys >> 32).to(tl.int32)
    keep_mask = is_valid & (ordinals >= tl.min(tl.where(is_valid & (counts < top_k), ordinals, MAX_INDEX)))
    top_k_mass = tl.sum(tl.where(keep_mask, compute_weights(row, unpack_value(keys)), 0.0))
    keep_mask &= (keys >= min_key) & (masses < compute_target_mass(top_p, top_k_mass))
    if MODE == FILTER:
        result = tl.min(tl.where(keep_mask, keys, get_upper_key(row)))
    else:
        result = sample_shortlist(row, noise, keys, keep_mask, MODE == SAMPLE_SEEDED).to(tl.int64)
    return result


@triton.jit
def _filter_and_sample(
    row: RowState,
    set_maxima: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    noise: RowNoise,
    MODE: tl.constexpr,
) -> tl.tensor:
    """For FILTER the lowest key that is kept, and otherwise the sampled token."""
    min_key = pack_key(tl.full([], FLOAT32_MIN, tl.float32), 0)
    if min_p > 0:
        min_key = compute_min_key(row, tl.minimum(min_p, 1.0))
    size = tl.full([], SHORTLIST_SIZE + 1, tl.int32)
    kth_bound = tl.full([], -INF, tl.float32)
    if top_k > 0:
        kth_bound = bound_kth_logit(set_maxima, top_k)
        size = collect_shortlist(row, kth_bound, None, SHORTLIST_SIZE)
    if size <= SHORTLIST_SIZE // 2:  # the usual case, for a top_k up to about 70
        result = _filter_shortlist(row, size, top_k, top_p, min_key, noise, MODE, SHORTLIST_SIZE // 2)
    elif size <= SHORTLIST_SIZE:
        result = _filter_shortlist(row, size, top_k, top_p, min_key, noise, MODE, SHORTLIST_SIZE)
    else:
        if top_k > 0:
            kth_key = find_top_k_key(row, kth_bound, top_k)
            _count, mass, _min_above, _max_below = measure_partition(row, kth_key)
            min_key = tl.maximum(min_key, kth_key)
        else:
            mass = compute_total_mass(row)
        if MODE == FILTER:
            result = min_key
            if top_p < 1:
                result = find_top_p_key(row, min_key, top_p, mass)
        else:
            target_mass = compute_target_mass(top_p, mass)
            result = sample_nucleus(row, noise, min_key, mass, target_mass, MODE == SAMPLE_SEEDED).to(tl.int64)
    return result


@triton.jit(do_not_specialize=SAMPLE_ARGUMENTS)
def sample_kernel(
    logits: tl.tensor,
    row_stride: tl.int64,
    token_stride: tl.tensor,
    vocab_size: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.int64,
    word_stride: tl.tensor,
    summaries: tl.tensor,
    group_count: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: tl.tensor,
    temperature_scalar: tl.tensor,
    top_k_words: tl.tensor,
    top_k_stride: tl.tensor,
    top_k_is_int64: tl.tensor,
    top_k_scalar: tl.tensor,
    top_ps: tl.tensor,
    top_p_stride: tl.tensor,
    top_p_scalar: tl.tensor,
    min_ps: tl.tensor,
    min_p_stride: tl.tensor,
    min_p_scalar: tl.tensor,
    noise: tl.tensor,
    noise_stride: tl.int64,
    offsets: tl.tensor,
    offset_stride: tl.tensor,
    group_lists: tl.tensor,
    shortlist_keys: tl.tensor,
    shortlist_weights: tl.tensor,
    results: tl.tensor,
    flags: tl.tensor,
    MODE: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns one row.
    # It reads the row's summaries, and the groups that they do not rule out.
    # It writes a token and is_invalid; for FILTER, the lowest key that is kept and a key above the highest.
    row_index = tl.program_id(0).to(tl.int64)
    temperature, is_greedy = load_temperature(temperatures, temperature_stride, temperature_scalar, row_index)
    top_k = load_top_k(top_k_words, top_k_stride, top_k_is_int64, top_k_scalar, row_index, vocab_size)
    top_p = load_parameter(top_ps, top_p_stride, top_p_scalar, row_index)
    min_p = load_parameter(min_ps, min_p_stride, min_p_scalar, row_index)
    row_noise = load_row_noise(noise, noise_stride, offsets, offset_stride, row_index, MODE == SAMPLE_SEEDED)
    if PDL:  # the inputs above are complete: `summarize_kernel` waits before it triggers this kernel
        gdc_wait()
    source = logits, row_stride, token_stride, vocab_size, bitmask, bitmask_stride, word_stride, summaries, group_count
    scratch = group_lists, shortlist_keys, shortlist_weights
    row, set_maxima = load_row_state(source, row_index, scratch, SHORTLIST_SIZE, temperature, False, MASKED, ALIGNED)
    is_invalid = tl.abs(row.row_max) == INF
    is_greedy |= top_k == 1
    result = tl.full([], -(2**63) if MODE == FILTER else 0, tl.int64)
    if not is_invalid:
        if MODE == ARGMAX:
            result = find_argmax(row).to(tl.int64)
        elif is_greedy:
            token = find_argmax(row)
            result = pack_key(row.row_max, token) if MODE == FILTER else token.to(tl.int64)
        else:
            result = _filter_and_sample(row, set_maxima, top_k, top_p, min_p, row_noise, MODE)
    tl.store(results + row_index, result)
    upper_key = tl.where(is_greedy & ~is_invalid, result + 1, MAX_KEY)
    tl.store(flags + row_index, upper_key if MODE == FILTER else is_invalid)


@triton.jit(do_not_specialize=[*SAMPLE_ARGUMENTS, *TRUNCATION_ARGUMENTS])
def truncate_kernel(
    logits: tl.tensor,
    row_stride: tl.int64,
    token_stride: tl.tensor,
    vocab_size: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.int64,
    word_stride: tl.tensor,
    summaries: tl.tensor,
    group_count: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: tl.tensor,
    temperature_scalar: tl.tensor,
    top_k_words: tl.tensor,
    top_k_stride: tl.tensor,
    top_k_is_int64: tl.tensor,
    top_k_scalar: tl.tensor,
    top_ps: tl.tensor,
    top_p_stride: tl.tensor,
    top_p_scalar: tl.tensor,
    min_ps: tl.tensor,
    min_p_stride: tl.tensor,
    min_p_scalar: tl.tensor,
    typical_ps: tl.tensor,
    typical_p_stride: tl.tensor,
    typical_p_scalar: tl.tensor,
    epsilon_cutoffs: tl.tensor,
    epsilon_cutoff_stride: tl.tensor,
    epsilon_cutoff_scalar: tl.tensor,
    eta_cutoffs: tl.tensor,
    eta_cutoff_stride: tl.tensor,
    eta_cutoff_scalar: tl.tensor,
    top_n_sigmas: tl.tensor,
    top_n_sigma_stride: tl.tensor,
    top_n_sigma_scalar: tl.tensor,
    noise: tl.tensor,
    noise_stride: tl.int64,
    offsets: tl.tensor,
    offset_stride: tl.tensor,
    group_lists: tl.tensor,
    shortlist_keys: tl.tensor,
    shortlist_weights: tl.tensor,
    results: tl.tensor,
    flags: tl.tensor,
    MODE: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns one row. This replaces `sample_kernel` in a batch that may use a truncation filter.
    # It reads the row's summaries, and the groups that they do not rule out.
    # It writes what `sample_kernel` does.
    row_index = tl.program_id(0).to(tl.int64)
    temperature, is_greedy = load_temperature(temperatures, temperature_stride, temperature_scalar, row_index)
    top_k = load_top_k(top_k_words, top_k_stride, top_k_is_int64, top_k_scalar, row_index, vocab_size)
    filters = (
        top_k,
        load_parameter(top_ps, top_p_stride, top_p_scalar, row_index),
        load_parameter(min_ps, min_p_stride, min_p_scalar, row_index),
        load_parameter(typical_ps, typical_p_stride, typical_p_scalar, row_index),
        load_parameter(epsilon_cutoffs, epsilon_cutoff_stride, epsilon_cutoff_scalar, row_index),
        load_parameter(eta_cutoffs, eta_cutoff_stride, eta_cutoff_scalar, row_index),
        load_parameter(top_n_sigmas, top_n_sigma_stride, top_n_sigma_scalar, row_index),
    )
    row_noise = load_row_noise(noise, noise_stride, offsets, offset_stride, row_index, MODE == SAMPLE_SEEDED)
    if PDL:
        gdc_wait()
    source = logits, row_stride, token_stride, vocab_size, bitmask, bitmask_stride, word_stride, summaries, group_count
    scratch = group_lists, shortlist_keys, shortlist_weights
    row, set_maxima = load_row_state(source, row_index, scratch, SHORTLIST_SIZE, temperature, False, MASKED, ALIGNED)

    is_invalid = tl.abs(row.row_max) == INF
    low, high = tl.full([], -(2**63), tl.int64), tl.full([], MAX_KEY, tl.int64)
    token = tl.zeros([], tl.int32)
    if not is_invalid:
        if is_greedy | (top_k == 1):
            token = find_argmax(row)
            low = pack_key(row.row_max, token)
            high = low + 1
        else:
            low, high, mass = find_kept_interval(row, set_maxima, filters)
            if MODE != FILTER:
                token = compute_gumbel_argmax(row, row_noise, low, high, mass, MODE == SAMPLE_SEEDED)
    tl.store(results + row_index, low if MODE == FILTER else token.to(tl.int64))
    tl.store(flags + row_index, high if MODE == FILTER else is_invalid)


@triton.jit(do_not_specialize=[*LOGIT_ARGUMENTS, *TEMPERATURE_ARGUMENTS])
def mask_kernel(
    logits: tl.tensor,
    row_stride: tl.int64,
    token_stride: tl.tensor,
    vocab_size: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.int64,
    word_stride: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: tl.tensor,
    temperature_scalar: tl.tensor,
    min_keys: tl.tensor,
    upper_keys: tl.tensor,
    output: tl.tensor,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # One program owns BLOCK_V logits of one row.
    # It reads them and the row's interval of kept keys.
    # It writes logit / temperature, or -inf.
    programs_per_row = tl.cdiv(vocab_size, BLOCK_V)
    row_index = (tl.program_id(0) // programs_per_row).to(tl.int64)
    first_token = tl.program_id(0) % programs_per_row * BLOCK_V
    tokens = first_token + tl.arange(0, BLOCK_V)
    pointers = get_row_pointer(logits, row_index, row_stride, ALIGNED) + tokens.to(tl.int64) * token_stride
    values = tl.load(pointers, mask=tokens < vocab_size, other=0.0).to(tl.float32)
    if MASKED:
        run_starts = first_token + tl.arange(0, BLOCK_V // RUN_SIZE) * RUN_SIZE
        bitmask += row_index * bitmask_stride
        values = apply_bitmask(values, run_starts, bitmask, word_stride, vocab_size, RUN_SIZE)
    temperature, _is_greedy = load_temperature(temperatures, temperature_stride, temperature_scalar, row_index)
    keys = pack_key(values, tokens)
    keep_mask = (keys >= tl.load(min_keys + row_index)) & (keys < tl.load(upper_keys + row_index))
    filtered = tl.where(keep_mask, tl.div_rn(values, temperature), -INF)
    tl.store(output + row_index * vocab_size + tokens, filtered, mask=tokens < vocab_size)


def _launch_passes(
    logits: Tensor,
    token_bitmask: Tensor | None,
    mode: tl.constexpr,
    filters: tuple[Any, ...],
    noise_arguments: tuple[Any, ...] | None = None,
) -> tuple[Tensor, Tensor]:
    temperature, top_k, *other_filters = filters
    row_count, has_truncation = len(logits), len(filters) > 4
    results = logits.new_empty(row_count, dtype=torch.int64)
    flags = logits.new_empty(row_count, dtype=torch.int64 if mode is FILTER else torch.bool)
    # Any dtype conversion must be launched before the first pass: the second reads its parameters before it waits.
    placeholder = logits.new_empty(1, dtype=torch.float32)
    filter_arguments = [argument for value in other_filters for argument in pack_parameter(value, placeholder)]
    noise = noise_arguments[0] if noise_arguments and mode is SAMPLE else None
    summaries, shared_arguments = summarize_groups(logits, token_bitmask, temperature, top_k, noise)
    launch_kernel(
        truncate_kernel if has_truncation else sample_kernel,
        row_count,
        *(*shared_arguments, *filter_arguments, *(noise_arguments or (placeholder, 0, results, 0))),
        *(*allocate_scratch(summaries, SHORTLIST_SIZE.value), results, flags),
        MODE=mode.value,
        MASKED=token_bitmask is not None,
        ALIGNED=is_row_aligned(logits),
        num_warps=EXTENDED_WARPS if has_truncation or token_bitmask is not None else SAMPLE_WARPS,
        **get_launch_options(logits.device),
    )
    return results, flags


def compute_argmax(logits: Tensor, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's first maximum [B] int64, and is_invalid [B]: the row has NaN or +inf or is all -inf, and gives 0."""
    return _launch_passes(logits, token_bitmask, ARGMAX, (0.0, 0, 1.0, 0.0))


def sample_with_noise(
    logits: Tensor, filters: tuple[Any, ...], noise: Tensor, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `compute_argmax`, but of weight / `noise` (float32 exponentials [B, V]) over the tokens that `filters` keep.

    `filters` are temperature, top_k, top_p, min_p and optionally TRUNCATION_FILTERS, each a scalar or a [B] tensor.
    """
    return _launch_passes(logits, token_bitmask, SAMPLE, filters, (noise, noise.stride(0), noise, noise.stride(1)))


def sample_with_seeds(
    logits: Tensor, filters: tuple[Any, ...], seeds: Tensor, offsets: Tensor, token_bitmask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `sample_with_noise`, with the noise generated from int64 `seeds` and `offsets` [B]."""
    return _launch_passes(
        logits, token_bitmask, SAMPLE_SEEDED, filters, (seeds, seeds.stride(0), offsets, offsets.stride(0))
    )


def filter_logits(logits: Tensor, filters: tuple[Any, ...], token_bitmask: Tensor | None = None) -> Tensor:
    """[B, V] float32: logits / temperature, and -inf for the tokens that `filters` drop."""
    row_count, vocab_size = logits.shape
    min_keys, upper_keys = _launch_passes(logits, token_bitmask, FILTER, filters)
    output = logits.new_empty((row_count, vocab_size), dtype=torch.float32)
    launch_kernel(
        mask_kernel,
        row_count * ceil_div(vocab_size, BLOCK_V.value),
        *(logits, *logits.stride(), vocab_size, *pack_bitmask(token_bitmask, output)),
        *(*pack_parameter(filters[0], output), min_keys, upper_keys, output),
        MASKED=token_bitmask is not None,
        ALIGNED=is_row_aligned(logits),
    )
    return output
