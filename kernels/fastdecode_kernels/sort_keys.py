"""Sort keys: a float32 value and an index packed into one int64, so that one comparison orders by both."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)
MIN_KEY = tl.constexpr(-0x7F800000 * 2**32)  # the key of -inf at index 0
MAX_INDEX = tl.constexpr(0x7FFFFFFF)  # index ^ MAX_INDEX reverses the order of indices


@triton.jit
def encode_ordinal(values: tl.tensor) -> tl.tensor:
    """An int32 with the order of float32 `values`. A warp reduces integers in one instruction, and floats in five."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def decode_ordinal(ordinals: tl.tensor) -> tl.tensor:
    return tl.where(ordinals < 0, -ordinals | -0x80000000, ordinals).to(tl.float32, bitcast=True)


@triton.jit
def pack_key(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """An int64 that orders by value, then by index. Keys of distinct tokens differ, so a threshold can split a tie."""
    return (encode_ordinal(values).to(tl.int64) << 32) + indices


@triton.jit
def unpack_value(keys: tl.tensor) -> tl.tensor:
    return decode_ordinal((keys >> 32).to(tl.int32))
