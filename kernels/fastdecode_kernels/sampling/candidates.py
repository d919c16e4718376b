"""The k most likely tokens of each row, in order: the candidates of contrastive search, and the top logprobs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from fastdecode_kernels.dependent_launch import get_launch_options
from fastdecode_kernels.row_access import is_row_aligned
from fastdecode_kernels.runtime import launch_kernel
from fastdecode_kernels.sampling.bitmask import pack_bitmask
from fastdecode_kernels.sampling.groups import (
    compute_total_mass,
    compute_weights,
    load_logits,
    load_row_state,
    unpack_token,
)
from fastdecode_kernels.sampling.shortlist import (
    SHORTLIST_SIZE,
    allocate_scratch,
    bound_kth_logit,
    collect_shortlist,
    rank_shortlist,
)
from fastdecode_kernels.sampling.summaries import LOGIT_ARGUMENTS, summarize_groups
from fastdecode_kernels.sampling.threshold import bisect_keys, get_upper_key
from fastdecode_kernels.sort_keys import INF, MIN_KEY, pack_key, unpack_value

RANK_WIDTH = tl.constexpr(64)
CANDIDATE_WARPS = 16


@triton.jit(do_not_specialize=[*LOGIT_ARGUMENTS, "k", "query_tokens", "query_count"])
def candidates_kernel(
    logits: tl.tensor,
    row_stride: tl.int64,
    token_stride: tl.tensor,
    vocab_size: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.int64,
    word_stride: tl.tensor,
    summaries: tl.tensor,
    group_count: tl.tensor,
    k: tl.tensor,
    group_lists: tl.tensor,
    shortlist_keys: tl.tensor,
    shortlist_weights: tl.tensor,
    probs: tl.tensor,
    tokens: tl.tensor,
    invalid_flags: tl.tensor,
    query_tokens: tl.tensor,
    query_logprobs: tl.tensor,
    query_count: tl.tensor,
    LOGPROBS: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One program owns one row.
    # It reads the row's summaries, and the groups that may contain one of its top k tokens.
    # It writes those tokens in order, their probabilities, and is_invalid.
    # With LOGPROBS those are log-probabilities, and it also writes those of the row's `query_tokens`.
    row_index = tl.program_id(0).to(tl.int64)
    probs += row_index * k
    tokens += row_index * k
    capacity = 2 * k + SHORTLIST_SIZE
    if PDL:
        gdc_wait()
    source = logits, row_stride, token_stride, vocab_size, bitmask, bitmask_stride, word_stride, summaries, group_count
    scratch = group_lists, shortlist_keys, shortlist_weights
    row, set_maxima = load_row_state(source, row_index, scratch, capacity, 1.0, True, MASKED, ALIGNED)
    is_invalid = tl.abs(row.row_max) == INF
    tl.store(invalid_flags + row_index, is_invalid)
    mass = compute_total_mass(row)
    if LOGPROBS:
        log_mass = tl.where(is_invalid, float("nan"), tl.log(mass))
        for start in range(0, query_count, RANK_WIDTH):
            columns = start + tl.arange(0, RANK_WIDTH)
            offsets = row_index * query_count + columns
            queries = tl.load(query_tokens + offsets, mask=columns < query_count, other=-1)
            is_defined = (queries >= 0) & (queries < vocab_size)
            logprobs = load_logits(row, tl.where(is_defined, queries, 0).to(tl.int32)) - row.row_max - log_mass
            tl.store(query_logprobs + offsets, tl.where(is_defined, logprobs, float("nan")), mask=columns < query_count)
    if is_invalid:
        for start in range(0, k, SHORTLIST_SIZE):
            indices = start + tl.arange(0, SHORTLIST_SIZE)
            tl.store(probs + indices, float("nan") if LOGPROBS else -1.0, mask=indices < k)
            tl.store(tokens + indices, 0, mask=indices < k)
    elif k > 0:
        kth_bound = bound_kth_logit(set_maxima, k)
        size = collect_shortlist(row, kth_bound, None, capacity)
        if (size < k) | (size > capacity):
            # With fewer than k finite logits, only the masked tokens among the first k ids can be needed.
            low = tl.where(size < k, (vocab_size - k).to(tl.int64) + MIN_KEY, pack_key(kth_bound, 0))
            if size > capacity:
                low, _high, _count, _mass = bisect_keys(row, low, k, False)
            size = collect_shortlist(row, low, get_upper_key(row), capacity)
        for start in range(0, size, RANK_WIDTH):
            is_valid, keys, ranks, _masses = rank_shortlist(row, start, size, RANK_WIDTH)
            values = unpack_value(keys)
            mask = is_valid & (ranks < k)
            if LOGPROBS:
                results = values - row.row_max - log_mass
            else:
                results = tl.where(values > -INF, compute_weights(row, values) / mass, -1.0)
            tl.store(probs + ranks, results, mask=mask)
            tl.store(tokens + ranks, unpack_token(row, keys), mask=mask)


def _launch_passes(
    logits: Tensor, k: int, token_bitmask: Tensor | None, queries: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    row_count, vocab_size = logits.shape
    probs = logits.new_empty((row_count, k), dtype=torch.float32)
    tokens = logits.new_empty((row_count, k), dtype=torch.int64)
    invalid_flags = logits.new_empty(row_count, dtype=torch.bool)
    summaries, _ = summarize_groups(logits, token_bitmask, temperature=1.0, top_k=0)
    launch_kernel(
        candidates_kernel,
        row_count,
        *(
            logits,
            *logits.stride(),
            vocab_size,
            *pack_bitmask(token_bitmask, summaries),
            summaries,
            summaries.shape[2],
            k,
        ),
        *(*allocate_scratch(summaries, 2 * k + SHORTLIST_SIZE.value), probs, tokens, invalid_flags),
        *((*queries, queries[0].shape[1]) if queries else (tokens, probs, 0)),
        LOGPROBS=queries is not None,
        MASKED=token_bitmask is not None,
        ALIGNED=is_row_aligned(logits),
        num_warps=CANDIDATE_WARPS,
        **get_launch_options(logits.device),
    )
    return probs, tokens, invalid_flags


def select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities [B, K] (-1 if masked) and tokens [B, K], by descending logit and ascending id, and is_invalid."""
    return _launch_passes(logits, k, token_bitmask)


def compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities of int64 `token_ids` [B, K], then those and the ids of the `top_n` best tokens."""
    token_logprobs = logits.new_empty(token_ids.shape, dtype=torch.float32)
    top_logprobs, top_tokens, _ = _launch_passes(logits, top_n, None, (token_ids.contiguous(), token_logprobs))
    return token_logprobs, top_logprobs, top_tokens
