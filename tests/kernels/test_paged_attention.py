"""Paged tree attention, in Triton and in static-shape PyTorch, against a float64 formula."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.paged_attention import compute_kernel_attention, compute_static_attention, uses_attention_kernel
from fastdecode_kernels.attention.paged import (
    AttentionTiles,
    QueryKeyTransform,
    compute_fused_attention,
    get_counter_count,
)
from fastdecode_kernels.constants import BLOCK_SIZE
from tests.kernels.attention_reference import (
    build_metadata,
    compute_reference,
    get_visible_slots,
    make_chain,
    make_siblings,
    make_tree,
)

pytestmark = pytest.mark.usefixtures("nan_filled_outputs")

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def build_inputs(
    device,
    dtype,
    trees,
    chains=(),
    heads=(4, 2),
    sizes=(16, 16),
    window=0,
    softcap=0.0,
    sinks=False,
    is_chunked=False,
    **padding,
):
    rows, generator = [*trees, *chains], torch.Generator().manual_seed(0)
    metadata, slot_count = build_metadata(trees, chains, device, **padding)

    def draw_normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    shapes = [(heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])]
    query, key, value = (draw_normal(count, len(metadata.slots), size).transpose(0, 1) for count, size in shapes)
    caches = [torch.full((heads[1], slot_count, size), math.nan, dtype=dtype, device=device) for size in sizes]
    for cache in caches:  # every other slot stays NaN
        for row, table in zip(rows, metadata.block_tables, strict=True):
            slots = get_visible_slots(table, row, window)
            cache[:, slots] = draw_normal(heads[1], len(slots), cache.shape[2])
    config = AttentionConfig(
        sizes[0] ** -0.5, window, softcap, 3 * draw_normal(heads[0]) if sinks else None, is_chunked
    )
    return (query, key, value), caches, rows, metadata, config


def assert_matches_reference(device, dtype, *arguments, **options):
    (query, key, value), caches, rows, metadata, config = build_inputs(device, dtype, *arguments, **options)
    expected = compute_reference(query, key, value, *caches, rows, metadata, config)
    expected_caches = [
        cache.index_copy(1, metadata.slots, new.transpose(0, 1))[:, BLOCK_SIZE:]
        for cache, new in zip(caches, (key, value), strict=True)
    ]

    for compute_attention in (compute_kernel_attention, compute_static_attention):
        actual_caches = [cache.clone() for cache in caches]
        actual = compute_attention(query, key, value, *actual_caches, metadata, config)
        assert (actual.shape, actual.dtype) == ((*query.shape[:2], value.shape[2]), dtype)
        torch.testing.assert_close(actual[: len(expected)].double().cpu(), expected, rtol=0, atol=TOLERANCE[dtype])
        assert not actual[len(expected) :].any()  # padding tokens
        actual_caches = [cache[:, BLOCK_SIZE:] for cache in actual_caches]
        torch.testing.assert_close(actual_caches, expected_caches, rtol=0, atol=0, equal_nan=True)


@settings(
    max_examples=16,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    dtype=st.sampled_from(list(TOLERANCE)),
    trees=st.lists(
        st.builds(make_tree, st.integers(0, 90), st.integers(1, 9), st.integers(0, 99)), min_size=1, max_size=2
    ),
    chains=st.lists(st.builds(make_chain, st.integers(0, 40), st.integers(0, 20)), max_size=2),
    heads=st.sampled_from([(4, 2), (1, 1), (3, 1)]),
    sizes=st.sampled_from([(64, 64), (8, 8), (80, 80), (192, 128), (24, 256)]),
    window=st.sampled_from([0, 1, 3, 20, 1000]),
    softcap=st.sampled_from([0.0, 2.0, 50.0]),
    sinks=st.booleans(),
    padding=st.sampled_from([0, 3]),
)
def test_random_batches(device, dtype, trees, chains, heads, sizes, window, softcap, sinks, padding):
    assert_matches_reference(device, dtype, trees, chains, heads, sizes, window, softcap, sinks, padding=padding)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 0), (torch.float16, 400), (torch.float32, 258)])
def test_split_context_with_a_wide_table_and_empty_rows(device, dtype, window):
    trees = [make_tree(1400, 7), make_tree(0, 0), make_tree(65, 2), make_tree(0, 0)]
    options = {"window": window, "softcap": 30.0, "sinks": True, "table_width": 256, "padding": 5}
    assert_matches_reference(device, dtype, trees, heads=(2, 1), **options)


@pytest.mark.parametrize("window", [0, 100, 1090])
def test_prefill_chains_of_several_tiles(device, window):
    chains = [make_chain(1100, 150), make_chain(0, 45)]
    assert_matches_reference(device, torch.float16, [], chains, heads=(3, 1), window=window)


@pytest.mark.parametrize("sizes", [(100, 100), (200, 120)])
def test_head_sizes_that_prevent_vector_loads(device, sizes):
    assert_matches_reference(device, torch.bfloat16, [make_tree(150, 5)], [make_chain(20, 70)], (2, 1), sizes)


@pytest.mark.parametrize(
    ("dtype", "window", "head_size", "rotary_size", "tiles"),
    [
        (torch.float16, 0, 64, 64, AttentionTiles(16, 64, 4, 2, max_unsplit_length=64, preload_n=64)),
        (torch.bfloat16, 200, 24, 12, AttentionTiles(16, 32, 4, 2, max_unsplit_length=256, preload_n=128)),
        (torch.float32, 150, 32, 32, None),
        (torch.float16, 0, 100, 100, None),
    ],
)
def test_fused_launch_with_norm_and_rope(device, dtype, window, head_size, rotary_size, tiles):
    trees, chains = [make_tree(330, 19), make_tree(0, 0), make_tree(70, 1)], [make_chain(5, 3)]
    inputs = build_inputs(device, dtype, trees, chains, (2, 1), (head_size, head_size), window)
    (query, key, value), caches, rows, metadata, config = inputs
    query[0, 0, 1] = key[1, 0, 2] = 3e4
    generator = torch.Generator().manual_seed(1)
    weights = (0.3 * torch.randn(2, head_size, generator=generator)).to(device, dtype)
    angles = (6 * torch.rand(len(query), rotary_size // 2, generator=generator)).to(device)

    def transform_heads(heads, weight):
        heads = torch.nn.functional.rms_norm(heads.double(), [head_size], 1 + weight.double(), 1e-2)
        pairs = torch.complex(*heads[..., :rotary_size].chunk(2, 2)) * (1j * angles[:, None]).exp()
        return torch.cat([pairs.real, pairs.imag, heads[..., rotary_size:]], 2)

    expected_query, expected_key = map(transform_heads, (query, key), weights)
    expected = compute_reference(expected_query, expected_key, value, *caches, rows, metadata, config)
    transform = QueryKeyTransform(torch.stack([angles.cos(), angles.sin()], 1).repeat(1, 1, 2), *weights, 1e-2, 1.0)
    counters = torch.zeros(get_counter_count(query.device), dtype=torch.int32, device=device)

    actual = compute_fused_attention((query, key, value, *caches), metadata, config, transform, counters, tiles)

    torch.testing.assert_close(actual.double().cpu(), expected, rtol=0, atol=TOLERANCE[dtype])
    torch.testing.assert_close(caches[0][:, metadata.slots].transpose(0, 1), expected_key.to(dtype))
    assert caches[1][:, metadata.slots].transpose(0, 1).equal(value)
    assert not counters.any()


@pytest.mark.parametrize("sizes", [(16, 16), (272, 16)])
def test_chunked_attention_in_trees_and_chains_that_cross_a_chunk(device, sizes):
    trees, chains = [make_tree(46, 9)], [make_chain(19, 40)]
    assert_matches_reference(device, torch.float32, trees, chains, (1, 1), sizes, window=24, is_chunked=True)


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.bfloat16, (576, 512), {"padding": 2}),
        (torch.float16, (512, 512), {"window": 140, "softcap": 2.0, "sinks": True}),
    ],
)
def test_wide_heads_with_a_split_context(device, dtype, sizes, options):
    trees, chains = [make_tree(200, 5), make_tree(0, 0)], [make_chain(3, 4)]
    assert_matches_reference(device, dtype, trees, chains, (4, 1), sizes, **options)


def test_large_trees(device):
    assert_matches_reference(device, torch.float16, [make_siblings(9, 1024), make_tree(30, 200)], heads=(1, 1))


def test_more_query_heads_per_kv_head_than_a_tile_holds(device):
    assert_matches_reference(device, torch.float16, [make_tree(20, 3)], heads=(40, 1))


def test_empty_batch(device):
    metadata, slot_count = build_metadata([make_tree(0, 0)], [], device)
    empty, cache = torch.empty(0, 1, 16, device=device), torch.zeros(1, slot_count, 16, device=device)
    assert compute_kernel_attention(empty, empty, empty, cache, cache, metadata, AttentionConfig(1.0)).shape == (
        0,
        1,
        16,
    )


def test_first_use_check_accepts_supported_caches_only(device, monkeypatch):
    monkeypatch.setenv("FASTDECODE_BACKEND", "triton")
    assert uses_attention_kernel(torch.empty(1, 16, 8, dtype=torch.bfloat16, device=device))
    assert not uses_attention_kernel(torch.empty(1, 16, 8, dtype=torch.float64, device=device))
    assert not uses_attention_kernel(torch.empty(1, 16, 1024, device=device))


def test_oversized_heads_are_refused(device):
    with pytest.raises(ValueError, match=r"head size up to 512, got 1024"):
        assert_matches_reference(device, torch.float32, [make_tree(1, 1)], sizes=(64, 1024))
