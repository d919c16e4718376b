"""Multiplies rows that are sorted by expert with their experts' weights, and reads no other weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.runtime import accumulate_dot, ceil_div, launch_kernel, round_to_dtype


@triton.jit(do_not_specialize=["row_count"])
def grouped_matmul_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    expert_ids: tl.tensor,
    output: tl.tensor,
    weight_strides: tl.tuple,
    row_count: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # A program owns BLOCK_N output features of a segment: the rows of one expert within an aligned tile of BLOCK_M.
    # There is one for each row, and those that start no segment exit. It reads those features of the expert's weight.
    # It writes the segment's outputs.
    FEATURE_BLOCKS: tl.constexpr = (OUT_FEATURES + BLOCK_N - 1) // BLOCK_N
    first_row = tl.program_id(0) // FEATURE_BLOCKS
    expert = tl.load(expert_ids + first_row)
    if tl.load(expert_ids + first_row - 1, first_row % BLOCK_M != 0, -1) != expert:
        rows = (first_row // BLOCK_M * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        row_mask = tl.load(expert_ids + rows, rows < row_count, -1) == expert
        features = (tl.program_id(0) % FEATURE_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
        feature_mask, offsets = features < OUT_FEATURES, tl.arange(0, BLOCK_K).to(tl.int64)
        weight_rows = weight + expert.to(tl.int64) * weight_strides[0] + features[:, None] * weight_strides[1]
        total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # the weights are the M side of the dot
        for start in range(0, IN_FEATURES, BLOCK_K):
            columns = start + offsets
            is_inside = columns < IN_FEATURES
            weights = tl.load(
                weight_rows + columns[None, :] * weight_strides[2], feature_mask[:, None] & is_inside[None, :], 0.0
            )
            values = tl.load(
                inputs + rows[None, :] * IN_FEATURES + columns[:, None], row_mask[None, :] & is_inside[:, None], 0.0
            )
            total = accumulate_dot(weights, values, total)
        tl.store(
            output + rows[None, :] * OUT_FEATURES + features[:, None],
            round_to_dtype(total, output.dtype.element_ty),
            feature_mask[:, None] & row_mask[None, :],
        )


def compute_grouped_matmul(inputs: Tensor, weight: Tensor, expert_ids: Tensor) -> Tensor:
    """`inputs` [P, K], `weight` [E, N, K] with any strides, and ascending `expert_ids` [P] below E -> [P, N]"""
    (_, out_features, in_features), row_count, block_n = weight.shape, len(inputs), 64
    output = inputs.new_empty(row_count, out_features)
    launch_kernel(
        grouped_matmul_kernel,
        row_count * ceil_div(out_features, block_n),
        *(inputs.contiguous(), weight, expert_ids.contiguous(), output, weight.stride(), row_count),
        OUT_FEATURES=out_features,
        IN_FEATURES=in_features,
        BLOCK_M=16,
        BLOCK_N=block_n,
        BLOCK_K=32 if inputs.dtype == torch.float32 else 128,
        num_warps=4,
        num_stages=3,
    )
    return output
