"""Logit bias and the repetition, frequency and presence penalties, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode_kernels.row_access import get_row_pointer, is_row_aligned
from fastdecode_kernels.runtime import ceil_div, launch_kernel

BLOCK_V = tl.constexpr(1024)


@triton.jit(
    do_not_specialize=[
        *("logits", "row_stride", "row_indices", "index_stride", "repetition_penalties", "repetition_stride"),
        *("presence_penalties", "presence_stride", "frequency_penalties", "frequency_stride"),
    ]
)
def apply_penalties_kernel(
    logits: tl.tensor,
    row_stride: tl.int64,
    token_stride: tl.tensor,
    vocab_size: tl.tensor,
    row_indices: tl.tensor,
    index_stride: tl.tensor,
    token_counts: tl.tensor,
    count_strides: tl.tuple,
    logit_bias: tl.tensor,
    bias_strides: tl.tuple,
    repetition_penalties: tl.tensor,
    repetition_stride: tl.tensor,
    presence_penalties: tl.tensor,
    presence_stride: tl.tensor,
    frequency_penalties: tl.tensor,
    frequency_stride: tl.tensor,
    output: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    # One program owns BLOCK_V logits of one row.
    # It reads them, and their counts and biases unless the row's table index is negative.
    # It writes the penalized logits in float32.
    block_count = tl.cdiv(vocab_size, BLOCK_V)
    row_index = (tl.program_id(0) // block_count).to(tl.int64)
    tokens = (tl.program_id(0) % block_count * BLOCK_V + tl.arange(0, BLOCK_V)).to(tl.int64)
    mask = tokens < vocab_size
    row_logits = get_row_pointer(logits, row_index, row_stride, ALIGNED)
    values = tl.load(row_logits + tokens * token_stride, mask=mask).to(tl.float32)
    table_index = tl.load(row_indices + row_index * index_stride).to(tl.int64)
    if table_index >= 0:
        if logit_bias is not None:
            values += tl.load(logit_bias + table_index * bias_strides[0] + tokens * bias_strides[1], mask=mask)
        if token_counts is not None:
            counts = tl.load(token_counts + table_index * count_strides[0] + tokens * count_strides[1], mask=mask)
            repetition = tl.load(repetition_penalties + row_index * repetition_stride).to(tl.float32)
            presence = tl.load(presence_penalties + row_index * presence_stride).to(tl.float32)
            frequency = tl.load(frequency_penalties + row_index * frequency_stride).to(tl.float32)
            values = tl.where(
                counts > 0, tl.where(values < 0, values * repetition, tl.div_rn(values, repetition)), values
            )
            values -= frequency * (counts >> 1).to(tl.float32) + tl.where(counts > 1, presence, 0.0)
    tl.store(output + row_index * vocab_size + tokens, values, mask=mask)


def apply_penalties(
    logits: Tensor,
    row_indices: Tensor,
    token_counts: Tensor | None,
    logit_bias: Tensor | None,
    repetition_penalty: Tensor,
    presence_penalty: Tensor,
    frequency_penalty: Tensor,
) -> Tensor:
    """[B, V] float32, as `fastdecode.ops.step.apply_penalties` specifies."""
    row_count, vocab_size = logits.shape
    output = logits.new_empty((row_count, vocab_size), dtype=torch.float32)
    launch_kernel(
        apply_penalties_kernel,
        row_count * ceil_div(vocab_size, BLOCK_V.value),
        *(logits, *logits.stride(), vocab_size, row_indices, row_indices.stride(0)),
        *(token_counts, None if token_counts is None else token_counts.stride()),
        *(logit_bias, None if logit_bias is None else logit_bias.stride()),
        *(repetition_penalty, repetition_penalty.stride(0), presence_penalty, presence_penalty.stride(0)),
        *(frequency_penalty, frequency_penalty.stride(0), output),
        ALIGNED=is_row_aligned(logits),
        enable_fp_fusion=False,  # a fused multiply-add would round differently from PyTorch
    )
    return output
