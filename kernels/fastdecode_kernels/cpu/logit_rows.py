"""The passes over one row of logits that sampling and the top candidates share.

Tokens form the groups of the seeded noise. A lane is 8 tokens of a group, one from each run, so that the maxima of all
lanes are an elementwise maximum.
"""

from typing import Any

import numba
import numpy as np

from fastdecode_kernels.constants import GROUPS_PER_SPAN, RUN_SIZE, SPAN_SIZE
from fastdecode_kernels.cpu.elementwise import compute_exp
from fastdecode_kernels.cpu.memory import FLOAT32, INT32, get_row, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS

LANES_PER_SPAN = GROUPS_PER_SPAN * RUN_SIZE
INF, FLOAT32_MIN = np.float32(np.inf), np.finfo(np.float32).min


@numba.njit(**JIT_OPTIONS)
def allocate_scratch(vocab_size: int) -> Any:
    """The masked logits, the weights, the lane maxima and the group maxima."""
    span_count = (vocab_size + SPAN_SIZE - 1) // SPAN_SIZE
    return (
        np.empty(vocab_size, np.float32),
        np.empty(vocab_size, np.float32),
        np.empty(span_count * LANES_PER_SPAN, np.float32),
        np.empty(span_count * GROUPS_PER_SPAN, np.float32),
    )


@numba.njit(**JIT_OPTIONS)
def get_slice(array: Any, start: int) -> Any:
    """A pointer, which unlike an array has no check for a negative index to prevent vectorization."""
    return get_row(np.int64(array.ctypes.data), start, 1)


@numba.njit(**JIT_OPTIONS)
def load_row(logits: int, row_stride: int, bitmask: int, index: int, masked_row: Any) -> Any:
    """Row `index` of `logits`. Unless the address `bitmask` is 0, it is masked into the scratch array `masked_row`."""
    vocab_size, source = len(masked_row), get_row(logits, index, row_stride)
    if not bitmask:
        return numba.carray(source, vocab_size)
    words = to_row_pointer(bitmask, index, (vocab_size + 31) // 32, INT32)
    for start in range(0, vocab_size, 32):
        word, run, target = (
            words[start // 32],
            get_row(logits, index * row_stride + start, 1),
            get_slice(masked_row, start),
        )
        for bit in range(min(32, vocab_size - start)):
            value = run[bit]
            target[bit] = value if np.int32(word & np.int32(1 << bit)) else -INF
    return masked_row


@numba.njit(**JIT_OPTIONS)
def summarize_groups(row: Any, lane_maxima: Any, group_maxima: Any) -> Any:
    """Fills both arrays, and returns the row's maximum. NaN counts as +inf."""
    lane_maxima[:] = -INF
    for start in range(0, len(row), LANES_PER_SPAN):
        values, maxima = get_slice(row, start), get_slice(lane_maxima, start // SPAN_SIZE * LANES_PER_SPAN)
        for lane in range(min(LANES_PER_SPAN, len(row) - start)):
            value = values[lane] if values[lane] < INF else INF
            # Without the addition this becomes a masked store, which is slow on AMD processors.
            maxima[lane] = (value if value > maxima[lane] else maxima[lane]) + FLOAT32
    row_max = -INF
    for group in range(len(group_maxima)):
        maximum, maxima = -INF, get_slice(lane_maxima, group * RUN_SIZE)
        for lane in range(RUN_SIZE):
            maximum = maxima[lane] if maxima[lane] > maximum else maximum
        group_maxima[group], row_max = maximum, max(row_max, maximum)
    return row_max


@numba.njit(**JIT_OPTIONS)
def get_lane_tokens(lane: int, vocab_size: int) -> Any:
    span_start = lane // LANES_PER_SPAN * SPAN_SIZE
    return range(span_start + lane % LANES_PER_SPAN, min(span_start + SPAN_SIZE, vocab_size), LANES_PER_SPAN)


@numba.njit(**JIT_OPTIONS)
def compute_weights(row: Any, row_max: Any, temperature: Any, weights: Any) -> float:
    """Fills `weights` with exp((row - row_max) / temperature), and returns their sum."""
    mass = 0.0
    for start in range(0, len(row), LANES_PER_SPAN):  # a long float32 sum would lose the smallest weights
        values, targets, partial_mass = get_slice(row, start), get_slice(weights, start), FLOAT32
        for index in range(min(LANES_PER_SPAN, len(row) - start)):
            targets[index] = weight = compute_exp((values[index] - row_max) / temperature)
            partial_mass += weight
        mass += float(partial_mass)
    return mass


@numba.njit(**JIT_OPTIONS)
def _insert_entry(values: Any, tokens: Any, count: int, value: Any, token: int) -> int:
    """Keeps the `count` entries in order of descending value and ascending token, and drops the last if full."""
    index = count
    while index and (value > values[index - 1] or (value == values[index - 1] and token < tokens[index - 1])):
        if index < len(values):
            values[index], tokens[index] = values[index - 1], tokens[index - 1]
        index -= 1
    if index < len(values):
        values[index], tokens[index] = value, token
    return min(count + 1, len(values))


@numba.njit(**JIT_OPTIONS)
def collect_shortlist(row: Any, lane_maxima: Any, group_maxima: Any, k: int, values: Any, tokens: Any) -> int:
    """Fills `values` and `tokens` with the highest finite logits, in order, and returns their count.

    If they fit, they include every finite logit that is at least the k-th.
    """
    set_maxima, count = group_maxima if len(group_maxima) >= 4 * k else lane_maxima, 0
    top_values, bound = values[:k], FLOAT32_MIN  # the k-th of the maxima of disjoint sets is a lower bound
    for index in range(len(set_maxima)):
        if set_maxima[index] > bound:
            count = _insert_entry(top_values, tokens, count, set_maxima[index], index)
            bound = top_values[k - 1] if count == k else bound
    count = 0
    for group in range(len(group_maxima)):
        if group_maxima[group] >= bound:
            for lane in range(group * RUN_SIZE, (group + 1) * RUN_SIZE):
                if lane_maxima[lane] >= bound:
                    for token in get_lane_tokens(lane, len(row)):
                        if row[token] >= bound:
                            count = _insert_entry(values, tokens, count, row[token], token)
    return count
