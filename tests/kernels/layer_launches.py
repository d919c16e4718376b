"""Calls of the attention and layer launchers on meta tensors, for offline_compiler.py."""

import itertools
from functools import partial

import torch

from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.paged_attention import AttentionMetadata
from fastdecode_kernels.attention.paged import QueryKeyTransform, compute_fused_attention, compute_paged_attention
from fastdecode_kernels.experts.grouped_matmul import compute_grouped_matmul
from fastdecode_kernels.layers.candidates import list_candidates, list_head_candidates
from fastdecode_kernels.layers.linear import COUNTER_COUNT, NormedInput, compute_linear, compute_linear_add_norm
from fastdecode_kernels.layers.norm import compute_add_norm
from fastdecode_kernels.layers.rotary import compute_rotary_table
from fastdecode_kernels.layers.spec import Linear, Norm, Rotary, get_block_m

HIDDEN_SIZE, INTERMEDIATE_SIZE = 4096, 14336


def allocate_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def build_attention_calls(dtype, head_size, row_count=1, length=2048, tree_size=4):
    """Decode rows and prefill rows, then the fused launch. Heads of 256 are Gemma's, so they have every option."""
    allocate, allocate_int32 = partial(allocate_meta, dtype=dtype), partial(allocate_meta, dtype=torch.int32)
    token_count, has_options = row_count * (tree_size + length), head_size == 256
    tensors = [allocate(token_count, head_count, head_size) for head_count in (32, 8, 8)]
    tensors += [allocate(8, 16 * (length + 1), head_size)] * 2
    positions, lengths = (
        allocate_meta(token_count + 1, dtype=torch.int64)[row_count % 2 :],
        allocate_int32(2 * row_count),
    )
    block_tables, subtree_ends = allocate_int32(2 * row_count, length // 16 + 1), allocate_int32(token_count)
    metadata = AttentionMetadata(
        lengths, lengths, block_tables, positions, positions, subtree_ends, row_count, tree_size, length
    )
    config = AttentionConfig(0.1, 4096, 50.0, allocate(32)) if has_options else AttentionConfig(0.1)
    transform = QueryKeyTransform(allocate_meta(token_count, 2, head_size), *[allocate(head_size)] * 2 * has_options)
    calls = [partial(compute_paged_attention, *tensors, metadata, config)]
    if dtype != torch.float32:
        calls.append(
            partial(compute_fused_attention, tensors, metadata, config, transform, allocate_int32(COUNTER_COUNT))
        )
    return calls


def build_wide_attention_calls(dtype):
    """Latent attention with and without a split context, and chunked attention."""
    calls = []
    for head_size, value_size, length, window in ((576, 512, 2048, 0), (576, 512, 0, 0), (128, 128, 2048, 8192)):
        *tensors, metadata, _ = build_attention_calls(dtype, head_size, length=2048)[0].args
        tensors[2], tensors[4] = tensors[2][..., :value_size], tensors[4][..., :value_size]
        metadata = metadata._replace(max_chunk_length=length)
        config = AttentionConfig(0.1, window, is_chunked=bool(window))
        calls.append(partial(compute_paged_attention, *tensors, metadata, config))
    return calls


def build_experts_calls(dtype):
    """Weights stored as [out, in], and as [in, out]."""
    weight, expert_ids = allocate_meta(64, 2048, 2048, dtype=dtype), allocate_meta(32, dtype=torch.int64)
    inputs = allocate_meta(32, 2048, dtype=dtype)
    return [partial(compute_grouped_matmul, inputs, layout, expert_ids) for layout in (weight, weight.mT)]


def build_layer_calls(dtype, token_counts=(1, 64), is_exhaustive=False):
    """Every candidate, with the projections in rotation unless `is_exhaustive`; then the norm and rotary kernels."""
    allocate, counters = partial(allocate_meta, dtype=dtype), allocate_meta(COUNTER_COUNT, dtype=torch.int32)
    norm, sizes = Norm(allocate(HIDDEN_SIZE), None, 1e-5), (HIDDEN_SIZE, 1024, 1024)
    qkv = Linear(tuple(allocate(size, HIDDEN_SIZE) for size in sizes), tuple(map(allocate, sizes)))
    up = Linear((allocate(INTERMEDIATE_SIZE, HIDDEN_SIZE),) * 2, None, "silu", is_gated=True)
    down, head = Linear((allocate(HIDDEN_SIZE, INTERMEDIATE_SIZE),)), Linear((allocate(128256, HIDDEN_SIZE),))
    for token_count in token_counts:
        hidden, residual = allocate(token_count, HIDDEN_SIZE), allocate_meta(token_count, HIDDEN_SIZE)
        inner, block_m = allocate(token_count, INTERMEDIATE_SIZE), get_block_m(token_count)
        for rotation, (name, linear) in enumerate({"qkv": qkv, "up": up, "down": down, "out": down}.items()):
            candidates = list_candidates(name, linear, block_m)
            for tiles in candidates if is_exhaustive else candidates[rotation % 2 :: 2]:
                if linear is down:
                    yield partial(compute_linear_add_norm, inner, linear, tiles, counters, residual, norm)
                else:
                    yield partial(compute_linear, NormedInput(hidden), linear, tiles, counters)
        for tiles in itertools.islice(list_head_candidates(head, block_m), None if is_exhaustive else 1):
            yield partial(compute_linear, hidden, head, tiles)
        layer_norm = Norm(norm.weight, norm.weight, 1e-5, is_centered=True)
        yield partial(compute_add_norm, residual, layer_norm, dtype, residual, norm, keep_residual=True)
        yield partial(compute_rotary_table, allocate_meta(token_count, dtype=torch.int64), Rotary(allocate_meta(64)))
