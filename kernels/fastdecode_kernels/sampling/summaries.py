"""The first pass over the logits: the maximum, sum of exponentials and minimum noise of each group of 128 tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fastdecode_kernels import constants
from fastdecode_kernels.dependent_launch import get_launch_options
from fastdecode_kernels.row_access import get_row_pointer, is_row_aligned, load_parameter, pack_parameter
from fastdecode_kernels.runtime import INTERPRETED, ceil_div, launch_kernel
from fastdecode_kernels.sampling.bitmask import apply_bitmask, pack_bitmask
from fastdecode_kernels.sampling.groups import GROUPS_PER_SPAN, RUN_SIZE, RUNS_PER_GROUP, SUMMARY_COUNT, get_run_start
from fastdecode_kernels.sort_keys import INF

MIN_TEMPERATURE = tl.constexpr(constants.MIN_TEMPERATURE)
MAX_TEMPERATURE = tl.constexpr(constants.MAX_TEMPERATURE)
LOG2_E = tl.constexpr(1.4426950408889634)
SUMMARY_GROUPS = tl.constexpr(64)  # groups per program
SUMMARY_WARPS = 4

# These vary with the batch and with the length of a sliced [B, T, V], so no kernel is specialized on them.
LOGIT_ARGUMENTS = ("logits", "row_stride", "bitmask", "bitmask_stride")
TEMPERATURE_ARGUMENTS = ("temperatures", "temperature_stride")
TOP_K_ARGUMENTS = ("top_k_words", "top_k_stride", "top_k_is_int64", "top_k_scalar")


@triton.jit
def load_temperature(
    temperatures: tl.tensor, stride: tl.tensor, scalar: tl.tensor, row_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The temperature to divide by, and whether it selects the argmax."""
    temperature = load_parameter(temperatures, stride, scalar, row_index)
    divisor = tl.where(temperature >= MIN_TEMPERATURE, tl.minimum(temperature, MAX_TEMPERATURE), 1.0)
    return divisor, temperature < MIN_TEMPERATURE


def pack_top_k(top_k: int | Tensor, placeholder: Tensor, vocab_size: int) -> tuple[Tensor, int, int, int]:
    """The arguments of `load_top_k`. For a scalar, the 32-bit tensor `placeholder` is passed and never read."""
    if not isinstance(top_k, Tensor):
        return placeholder.view(torch.int32), -1, 0, min(max(top_k, 0), vocab_size + 1)
    words = top_k[:, None].view(torch.int32)
    return words, words.stride(0), words.shape[1] - 1, 0


@triton.jit
def load_top_k(
    words: tl.tensor,
    stride: tl.tensor,
    is_int64: tl.tensor,
    scalar: tl.tensor,
    row_index: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tensor:
    """The row's top_k, or 0 if it drops nothing. Reading int32 words lets one kernel serve int32 and int64."""
    high_word = tl.load(words + row_index * stride + 1, mask=is_int64 != 0, other=0)
    top_k = load_parameter(words, stride, scalar, row_index)
    return tl.where((high_word == 0) & (top_k > 0) & (top_k < vocab_size), top_k, 0)


@triton.jit
def _propagate_maximum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _reduce_maximum(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum along `axis`, or +inf if there is a NaN."""
    if INTERPRETED:  # the interpreter runs a custom reduction one element at a time
        maxima = tl.max(tl.where(values == values, values, INF), axis)
    else:
        maxima = tl.reduce(values, axis, _propagate_maximum)
    return maxima


@triton.jit(do_not_specialize=[*LOGIT_ARGUMENTS, *TEMPERATURE_ARGUMENTS, *TOP_K_ARGUMENTS, "noise", "noise_stride"])
def summarize_kernel(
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
    noise: tl.tensor,
    noise_stride: tl.int64,
    noise_token_stride: tl.tensor,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns SUMMARY_GROUPS groups of one row.
    # It reads their logits. A thread holds a part of all of a group's runs, so most of a reduction needs no shuffle.
    # It writes each group's maximum (+inf for NaN) and, without top-k, its sum of exp((logit - maximum) / temperature).
    # With `noise`, it also writes a lower bound on each group's noise: the minimum, or 0 for a row with top-k.
    programs_per_row = group_count // SUMMARY_GROUPS
    row_index = (tl.program_id(0) // programs_per_row).to(tl.int64)
    first_group = tl.program_id(0) % programs_per_row * SUMMARY_GROUPS
    run_starts = get_run_start(first_group, tl.arange(0, RUNS_PER_GROUP))
    tokens = run_starts[:, None] + tl.arange(0, SUMMARY_GROUPS * RUN_SIZE)[None, :]
    pointers = get_row_pointer(logits, row_index, row_stride, ALIGNED) + tokens.to(tl.int64) * token_stride
    summaries += row_index * SUMMARY_COUNT * group_count + first_group + tl.arange(0, SUMMARY_GROUPS)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    values = tl.load(pointers, mask=tokens < vocab_size, other=-INF).to(tl.float32)
    top_k = load_top_k(top_k_words, top_k_stride, top_k_is_int64, top_k_scalar, row_index, vocab_size)
    temperature, is_greedy = load_temperature(temperatures, temperature_stride, temperature_scalar, row_index)
    values = tl.reshape(values, [RUNS_PER_GROUP, SUMMARY_GROUPS, RUN_SIZE])
    if MASKED:
        first_tokens = run_starts[:, None] + tl.arange(0, SUMMARY_GROUPS)[None, :] * RUN_SIZE
        bitmask += row_index * bitmask_stride
        values = apply_bitmask(values, first_tokens, bitmask, word_stride, vocab_size, RUN_SIZE)
    maxima = _reduce_maximum(_reduce_maximum(values, 0), 1)
    tl.store(summaries, tl.where(maxima == maxima, maxima, INF))
    is_dense = (top_k == 0) & ~is_greedy
    if is_dense:
        shifts = tl.where(maxima > -INF, maxima, 0.0)[None, :, None]
        tl.store(summaries + group_count, tl.sum(tl.sum(tl.exp2((values - shifts) * (LOG2_E / temperature)), 0), 1))
    if noise is not None:
        min_noise = tl.zeros([SUMMARY_GROUPS], tl.float32)
        if is_dense:
            noise_pointers = noise + row_index * noise_stride + tokens.to(tl.int64) * noise_token_stride
            run_minima = tl.min(tl.load(noise_pointers, mask=tokens < vocab_size, other=INF), 0)
            min_noise = tl.min(tl.reshape(run_minima, [SUMMARY_GROUPS, RUN_SIZE]), 1)
        tl.store(summaries + 2 * group_count, min_noise)


def summarize_groups(
    logits: Tensor,
    token_bitmask: Tensor | None,
    temperature: float | Tensor,
    top_k: int | Tensor,
    noise: Tensor | None = None,
) -> tuple[Tensor, tuple]:
    """Launches the first pass. Returns [B, 3, groups] float32, and the kernel's arguments up to `top_k_scalar`.

    The second pass takes the same arguments: converting a parameter again would launch a kernel between the two.
    """
    row_count, vocab_size = logits.shape
    group_count = ceil_div(vocab_size, constants.SPAN_SIZE) * GROUPS_PER_SPAN.value
    summaries = logits.new_empty((row_count, SUMMARY_COUNT.value, group_count), dtype=torch.float32)
    arguments = (
        *(logits, *logits.stride(), vocab_size, *pack_bitmask(token_bitmask, summaries), summaries, group_count),
        *pack_parameter(temperature, summaries),
        *pack_top_k(top_k, summaries, vocab_size),
    )
    launch_kernel(
        summarize_kernel,
        row_count * group_count // SUMMARY_GROUPS.value,
        *arguments,
        *((None, 0, 1) if noise is None else (noise, *noise.stride())),
        MASKED=token_bitmask is not None,
        ALIGNED=is_row_aligned(logits),
        num_warps=SUMMARY_WARPS,
        **get_launch_options(logits.device),
    )
    return summaries, arguments
