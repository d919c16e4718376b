"""Tile operations of the attention kernel: loads with q/k norm and RoPE, and the online softmax.

A softmax state is a tuple of the row maximum [M], the denominator [M] and the weighted sum of values [M, Dv]. Scores
are in base 2.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fastdecode_kernels.runtime import INTERPRETED, accumulate_dot, round_to_dtype

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a fully masked tile gives weights of 0 and not NaN


@triton.jit
def get_head_pointers(
    tensor: tl.tensor, strides: tl.tuple, tokens: tl.tensor, heads: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Pointers [len(tokens), BLOCK_D] into a tensor whose `strides` are by token, head and dimension."""
    starts = tokens.to(tl.int64) * strides[0] + heads.to(tl.int64) * strides[1]
    return tensor + starts[:, None] + tl.arange(0, BLOCK_D).to(tl.int64)[None, :] * strides[2]


@triton.jit
def mask_heads(token_mask: tl.tensor, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    return token_mask[:, None] & (tl.arange(0, BLOCK_D) < HEAD_SIZE)[None, :]


@triton.jit
def _pin_layout(values: tl.tensor) -> tl.tensor:
    """The identity on float32, opaque to Triton's layout passes.

    They would convert every load that `values` depends on to the layout of `tl.dot`, with barriers between the loads.
    """
    if not INTERPRETED and is_cuda():
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, is_pure=False, pack=1)
    return values


@triton.jit
def load_heads(
    tensor: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    token_mask: tl.tensor,
    rotary_table: tl.tensor,
    norm_weight: tl.tensor,
    norm_epsilon: tl.tensor,
    norm_offset: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Queries or keys [len(tokens), BLOCK_D], after RMSNorm and RoPE unless their tensors are None."""
    pointers = get_head_pointers(tensor, strides, tokens, heads, BLOCK_D)
    mask = mask_heads(token_mask, HEAD_SIZE, BLOCK_D)
    result = tl.load(pointers, mask, 0.0)
    if rotary_table is not None or norm_weight is not None:
        dims = tl.arange(0, BLOCK_D)[None, :]
        original = result.to(tl.float32)
        values = original
        if norm_weight is not None:
            values *= tl.load(norm_weight + dims, dims < HEAD_SIZE, 0.0).to(tl.float32) + norm_offset
        if rotary_table is not None:
            HALF: tl.constexpr = ROTARY_SIZE // 2
            is_low, is_high = dims < HALF, (dims >= HALF) & (dims < ROTARY_SIZE)
            # Two contiguous loads: one load of the permuted dimensions would not be vectorized.
            high = tl.load(pointers + HALF * strides[2], mask & is_low, 0.0).to(tl.float32)
            low = tl.load(pointers - HALF * strides[2], mask & is_high, 0.0).to(tl.float32)
            if norm_weight is not None:
                high *= tl.load(norm_weight + HALF + dims, is_low, 0.0).to(tl.float32) + norm_offset
                low *= tl.load(norm_weight - HALF + dims, is_high, 0.0).to(tl.float32) + norm_offset
            table = rotary_table + tokens[:, None] * (2 * ROTARY_SIZE) + dims
            cos = tl.load(table, mask & (dims < ROTARY_SIZE), 1.0)
            sin = tl.load(table + ROTARY_SIZE, mask & (dims < ROTARY_SIZE), 0.0)
            values = values * cos + (low - high) * sin
        if norm_weight is not None:
            values *= tl.rsqrt(tl.sum(original * original, 1) / HEAD_SIZE + norm_epsilon)[:, None]
        result = round_to_dtype(_pin_layout(values), result.dtype)
    return result


@triton.jit
def update_softmax(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tuple:
    """Adds a tile of `keys` and `values` to `state`. `visible` broadcasts to [M, N], or is None if all are."""
    scores = accumulate_dot(queries, tl.trans(keys), tl.zeros([queries.shape[0], keys.shape[0]], tl.float32))
    return add_scores(state, scores, values, visible, scale, softcap)


@triton.jit
def add_scores(
    state: tl.tuple, scores: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tuple:
    """`update_softmax` for the unscaled products `scores` [M, N] of queries and keys."""
    maximum, denominator, total = state
    if softcap is None:
        scores *= scale * LOG2_E
    else:
        scores = softcap * LOG2_E * (1 - 2 / (tl.exp2(scores * (2 * LOG2_E * scale / softcap)) + 1))  # tanh
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
    total = accumulate_dot(round_to_dtype(weights, values.dtype), values, total * decay[:, None])
    return new_maximum, denominator * decay + tl.sum(weights, 1), total


@triton.jit
def merge_splits(
    means: tl.tensor,
    log_sums: tl.tensor,
    split_count: tl.tensor,
    pair_mask: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Combines `means` [split_count, BLOCK_M, BLOCK_D] by `log_sums` [split_count, BLOCK_M], in a fixed order."""
    UNROLL: tl.constexpr = min(8, (8192 + BLOCK_M * BLOCK_D - 1) // (BLOCK_M * BLOCK_D))  # independent loads in flight
    pairs, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    maximum = tl.full([BLOCK_M, 1], MIN_SCORE, tl.float32)
    denominator, total = tl.zeros([BLOCK_M, 1], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first_split in tl.range(0, split_count, UNROLL, num_stages=1):
        for index in tl.static_range(UNROLL):
            rows = (first_split + index) * BLOCK_M + pairs
            mask = pair_mask[:, None] & (rows < split_count * BLOCK_M)
            # ".cg" bypasses L1, which is not coherent with other multiprocessors' writes.
            log_sum = tl.load(log_sums + rows, mask, float("-inf"), cache_modifier=".cg")
            mean = tl.load(means + rows * BLOCK_D + dims, mask, 0.0, cache_modifier=".cg")
            new_maximum = tl.maximum(maximum, log_sum)
            weight, decay = tl.exp2(log_sum - new_maximum), tl.exp2(maximum - new_maximum)
            maximum, denominator, total = new_maximum, denominator * decay + weight, total * decay + mean * weight
    return total / denominator
