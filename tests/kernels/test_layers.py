"""The matmul and norm kernels against float64 formulas, with outliers in their inputs."""

import pytest
import torch
import torch.nn.functional as F

from fastdecode_kernels.layers.linear import (
    COUNTER_COUNT,
    CUBLAS_TILES,
    LinearTiles,
    compute_linear,
    compute_linear_add_norm,
)
from fastdecode_kernels.layers.norm import compute_add_norm
from fastdecode_kernels.layers.rotary import compute_rotary_table
from fastdecode_kernels.layers.spec import Linear, Norm, Rotary

pytestmark = pytest.mark.usefixtures("nan_filled_outputs")

HALF, BFLOAT = torch.float16, torch.bfloat16
PLAIN, WARP_SPLIT = (
    LinearTiles(64, 32, prefetch_mib=1, preload_k=64),
    LinearTiles(16, 128, warp_split=4, prefetch_mib=1),
)
GRID_SPLIT = LinearTiles(32, 64, warp_split=2, grid_split=4, num_warps=2, prefetch_mib=1, preload_k=64)
ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


@pytest.fixture
def draw_normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype, std=1.0: (torch.randn(shape, generator=generator) * std).to(device, dtype)


@pytest.fixture
def counters(device):
    counters = torch.zeros(COUNTER_COUNT, dtype=torch.int32, device=device)
    yield counters
    assert not counters.any()


def assert_rows_close(actual, expected, rounding_count=1):
    """Each token's error is within `rounding_count` roundings to the dtype of `actual`, relative to its own norm."""
    assert actual.shape == expected.shape
    errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < max(rounding_count * torch.finfo(actual.dtype).eps / 2, 2e-6)


def apply_norm(values, norm):
    values = values.double()
    if norm is None:
        return values
    if norm.is_centered:
        values = values - values.mean(1, keepdim=True)
    values = values / (values.square().mean(1, keepdim=True) + norm.epsilon).sqrt()
    values = values if norm.weight is None else values * (norm.weight.double() + norm.weight_offset)
    return values if norm.bias is None else values + norm.bias.double()


def apply_linear(inputs, linear):
    biases = linear.biases or [torch.zeros(())] * len(linear.weights)
    parts = [inputs.double() @ w.double().T + bias.double() for w, bias in zip(linear.weights, biases, strict=True)]
    parts = [part if linear.clip is None else part.clamp(-linear.clip, linear.clip) for part in parts]
    activate = ACTIVATIONS[linear.activation]
    return activate(parts[0]) * parts[1] if linear.is_gated else activate(torch.cat(parts, 1))


@pytest.mark.parametrize("tiles", [PLAIN, WARP_SPLIT, GRID_SPLIT, CUBLAS_TILES])
@pytest.mark.parametrize(
    ("dtype", "token_count", "in_features", "sizes", "options"),
    [
        (BFLOAT, 1, 256, (64, 16, 16), {}),
        (HALF, 17, 75, (33, 1, 70), {"has_bias": True, "clip": 1.5}),
        (HALF, 5, 136, (41, 41), {"has_bias": True, "activation": "silu", "is_gated": True}),
        (BFLOAT, 64, 128, (48, 48), {"activation": "gelu", "is_gated": True}),
        (HALF, 3, 96, (80,), {"has_bias": True, "activation": "gelu_tanh", "is_transposed": True}),
        (torch.float32, 2, 1, (9,), {"activation": "relu"}),
    ],
)
def test_linear(draw_normal, counters, tiles, dtype, token_count, in_features, sizes, options):
    options = dict(options)
    weights = [draw_normal(size, in_features, dtype=dtype, std=in_features**-0.5) for size in sizes]
    if options.pop("is_transposed", False):
        weights = [weight.T.contiguous().T for weight in weights]
    biases = tuple(draw_normal(size, dtype=dtype) for size in sizes) if options.pop("has_bias", False) else None
    linear, inputs = Linear(tuple(weights), biases, **options), draw_normal(token_count, in_features, dtype=dtype)
    inputs[0, 0] = 100 if linear.is_gated else 3e4
    assert_rows_close(compute_linear(inputs, linear, tiles, counters), apply_linear(inputs, linear))


@pytest.mark.parametrize("tiles", [PLAIN, WARP_SPLIT, GRID_SPLIT, CUBLAS_TILES])
@pytest.mark.parametrize(
    ("dtype", "token_count", "size", "outlier", "weight_offset"),
    [(HALF, 4, 200, 6e4, 0.0), (BFLOAT, 4, 128, 1e12, 1.0), (HALF, 40, 1040, 1e4, 1.0)],
)
def test_norm_that_is_split_between_two_matmuls(
    draw_normal, counters, tiles, dtype, token_count, size, outlier, weight_offset
):
    first = Linear((draw_normal(size, 40, dtype=dtype, std=0.2),))
    second = Linear((draw_normal(48, size, dtype=dtype, std=size**-0.5),), (draw_normal(48, dtype=dtype),))
    norm = Norm(draw_normal(size, dtype=dtype, std=3.0), None, 1e-5, weight_offset)
    inputs, residual = draw_normal(token_count, 40, dtype=dtype), draw_normal(token_count, size, dtype=torch.float32)
    residual[0, 7], norm.weight[7] = outlier, 20.0  # their product is outside float16's range
    inputs[1], residual[1] = inputs[1] * 0.003, residual[1] * 0.003  # epsilon is as large as the variance
    inputs[2], residual[2] = 0, 0
    expected_residual = residual + apply_linear(inputs, first)

    normed = compute_linear_add_norm(inputs, first, tiles, counters, residual, norm)
    actual = compute_linear(normed, second, tiles, counters)

    torch.testing.assert_close(residual.double(), expected_residual, rtol=1e-6, atol=1e-5)
    assert_rows_close(actual, apply_linear(apply_norm(expected_residual, norm), second), rounding_count=2)


@pytest.mark.parametrize(("dtype", "size"), [(HALF, 100), (BFLOAT, 256)])
@pytest.mark.parametrize(
    ("kind", "delta_kind"), [("rms", "rms"), ("layer", None), ("no parameters", None), (None, "layer")]
)
def test_add_norm(draw_normal, dtype, size, kind, delta_kind):
    def make_norm(name):
        weight, bias = draw_normal(2, size, dtype=dtype)
        return {
            "rms": Norm(weight, None, 1e-6, weight_offset=1.0),
            "layer": Norm(weight, bias, 1e-2, is_centered=True),
            "no parameters": Norm(None, None, 1e-5, is_centered=True),
        }.get(name)

    source, delta = draw_normal(3, 2 * size, dtype=dtype)[:, size:], draw_normal(3, size, dtype=torch.float32)
    source[0, 5], delta[1, 6] = 5e4, 1e6
    norm, delta_norm = make_norm(kind), make_norm(delta_kind)
    output, residual = compute_add_norm(source, norm, dtype, delta, delta_norm, keep_residual=True)
    expected_residual = source.double() + apply_norm(delta, delta_norm)
    assert_rows_close(residual, expected_residual)
    assert_rows_close(output, apply_norm(expected_residual, norm))


def test_rotary_table_at_large_positions(device):
    positions = torch.tensor([0, 1, 4097, 1_000_003], device=device)
    frequencies = 1e4 ** -torch.linspace(0, 1, 6, device=device)
    angles = (positions[:, None] * frequencies).double().repeat(1, 2)
    expected = 1.25 * torch.stack([angles.cos(), angles.sin()], 1)
    actual = compute_rotary_table(positions, Rotary(frequencies, 1.25))
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-6)


def test_invalid_arguments_are_refused(draw_normal):
    linear = Linear((draw_normal(16, 16, dtype=HALF),))
    with pytest.raises(ValueError, match="at most 64 tokens, got 65"):
        compute_linear(draw_normal(65, 16, dtype=HALF), linear, PLAIN)
    with pytest.raises(ValueError, match="grid_split=4 needs counters"):
        compute_linear(draw_normal(1, 16, dtype=HALF), linear, GRID_SPLIT)
