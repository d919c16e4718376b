"""Norms, activations and RoPE on one token's float32 values."""

import math
from typing import Any

import numba
import numpy as np

from fastdecode_kernels.cpu.memory import FLOAT32, get_row, load_float
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS

ACTIVATIONS = ("silu", "gelu_tanh")

_ONE, _MIN_EXPONENT, _MAX_EXPONENT = np.float32(1), np.float32(-87), np.float32(88)
_LOG2_E, _LN2_HIGH, _LN2_LOW = np.float32(1 / math.log(2)), np.float32(355 / 512), np.float32(math.log(2) - 355 / 512)
_TAYLOR_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
_GELU_LINEAR, _GELU_CUBIC = np.float32(math.sqrt(8 / math.pi)), np.float32(0.044715 * math.sqrt(8 / math.pi))


@numba.njit(**JIT_OPTIONS | {"fastmath": {"contract"}})  # reordering would merge the two parts of ln 2
def compute_exp(x: Any) -> Any:
    """exp to float32 precision, in operations that LLVM vectorizes. It is 0 below -87, and stays finite above 88."""
    clamped = _MIN_EXPONENT if x < _MIN_EXPONENT else _MAX_EXPONENT if x > _MAX_EXPONENT else x
    exponent = np.rint(clamped * _LOG2_E)
    remainder, result = clamped - exponent * _LN2_HIGH - exponent * _LN2_LOW, FLOAT32
    for coefficient in _TAYLOR_COEFFICIENTS:
        result = result * remainder + coefficient
    power = load_float(np.int32((np.int32(exponent if exponent == exponent else FLOAT32) + 127) << 23))
    return FLOAT32 if x < _MIN_EXPONENT else result * power


@numba.njit(**JIT_OPTIONS)
def apply_norm(norm: Any, source: Any, target: Any, length: int) -> None:
    """`norm` is a `NORM` record. An absent norm copies."""
    mean, scale = FLOAT32, _ONE
    if norm.is_centered:
        for index in range(length):
            mean += source[index]
        mean /= np.float32(length)
    if norm.is_present:
        square_sum = FLOAT32
        for index in range(length):
            square_sum += (source[index] - mean) * (source[index] - mean)
        scale = _ONE / np.sqrt(square_sum / np.float32(length) + norm.epsilon)
    for index in range(length):
        target[index] = (source[index] - mean) * scale
    if norm.weight:
        weight, offset = get_row(norm.weight, 0, 0), norm.weight_offset
        for index in range(length):
            target[index] *= weight[index] + offset
    if norm.bias:
        add_vector(get_row(norm.bias, 0, 0), target, length)


@numba.njit(**JIT_OPTIONS)
def add_vector(source: Any, target: Any, length: int) -> None:
    for index in range(length):
        target[index] += source[index]


@numba.njit(**JIT_OPTIONS)
def apply_activation(activation: int, is_gated: bool, source: Any, target: Any, length: int) -> None:
    """`activation` indexes `ACTIVATIONS`. Both are x * sigmoid(p(x)). A gate's other factor follows it in `source`."""
    linear, cubic = (_GELU_LINEAR, _GELU_CUBIC) if activation else (_ONE, FLOAT32)
    for index in range(length):
        x = source[index]
        target[index] = x / (_ONE + compute_exp(-x * (linear + cubic * x * x)))
    if is_gated:
        for index in range(length):
            target[index] *= source[length + index]


@numba.njit(**JIT_OPTIONS)
def compute_sigmoid(x: Any) -> Any:
    return _ONE / (_ONE + compute_exp(-x))


@numba.njit(**JIT_OPTIONS)
def apply_silu_gate(gate: Any, target: Any, length: int) -> None:
    for index in range(length):
        target[index] *= gate[index] * compute_sigmoid(gate[index])


@numba.njit(**JIT_OPTIONS)
def apply_rope(head: Any, cos_sin: Any, pair_count: int) -> None:
    """`cos_sin` has `pair_count` cosines and then as many sines."""
    for index in range(pair_count):
        first, second, cos, sin = head[index], head[pair_count + index], cos_sin[index], cos_sin[pair_count + index]
        head[index], head[pair_count + index] = first * cos - second * sin, second * cos + first * sin
