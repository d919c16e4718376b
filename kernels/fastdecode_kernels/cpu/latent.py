"""The per-head projections around latent attention, for a few float32 tokens. A batched BLAS call repacks each head."""

from typing import Any

from torch import Tensor

from fastdecode_kernels.cpu.matmul import compute_out_in_columns
from fastdecode_kernels.cpu.memory import FLOAT32, get_four_rows, get_row
from fastdecode_kernels.cpu.parallel import get_thread_count, get_thread_index, launch_kernel


def _absorb_queries(arguments: Any) -> None:
    # One thread owns whole heads. It reads a head's key weights four rows at a time, and writes its queries.
    head_count, token_count, query_size, content_size = arguments[4], arguments[5], arguments[6], arguments[7]
    rank, rotary_size = arguments[8], query_size - content_size
    for head in range(get_thread_index(), head_count, get_thread_count()):
        for row in range(0, content_size, 4):
            w0, w1, w2, w3 = get_four_rows(arguments[1] + head * arguments[3], row, row + 3, rank)
            for token in range(head * token_count, (head + 1) * token_count):
                query, output = (
                    get_row(arguments[0], token, query_size),
                    get_row(arguments[2], token, rank + rotary_size),
                )
                if row == 0:
                    for index in range(rank + rotary_size):
                        output[index] = FLOAT32 if index < rank else query[content_size + index - rank]
                q0, q1, q2, q3 = query[row], query[row + 1], query[row + 2], query[row + 3]
                for index in range(rank):
                    output[index] += q0 * w0[index] + q1 * w1[index] + q2 * w2[index] + q3 * w3[index]


def absorb_queries(query: Tensor, weight: Tensor) -> Tensor:
    """Multiplies the first C dimensions of `query` [H, T, D] by `weight` [H, C, R], and keeps the rest after them.

    Each head of `weight` is contiguous, and C is a multiple of 4.
    """
    query, (_, content_size, rank) = query.contiguous(), weight.shape
    output = query.new_empty(*query.shape[:2], rank + query.shape[2] - content_size)
    addresses = query.data_ptr(), weight.data_ptr(), output.data_ptr()
    launch_kernel(_absorb_queries, *addresses, 4 * weight.stride(0), *query.shape, content_size, rank)
    return output


def _expand_values(arguments: Any) -> None:
    # One thread owns the same range of value features in every head. It reads their weights, and writes them.
    head_count, token_count, rank, value_size = arguments[4], arguments[5], arguments[6], arguments[7]
    for head in range(head_count):
        inputs, output = arguments[0] + 4 * head * token_count * rank, arguments[2] + 4 * head * value_size
        weight, shape = arguments[1] + head * arguments[3], (token_count, value_size, rank)
        compute_out_in_columns(inputs, weight, output, shape, head_count * value_size, FLOAT32)


def expand_values(latents: Tensor, weight: Tensor) -> Tensor:
    """`latents` [T, H, R] by `weight` [H, V, R], each of whose heads is contiguous -> [T, H, V]"""
    output, latents = latents.new_empty(*latents.shape[:2], weight.shape[1]), latents.transpose(0, 1).contiguous()
    addresses = latents.data_ptr(), weight.data_ptr(), output.data_ptr()
    launch_kernel(_expand_values, *addresses, 4 * weight.stride(0), *latents.shape, weight.shape[1])
    return output
