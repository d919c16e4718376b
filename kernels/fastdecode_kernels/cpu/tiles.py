"""The two tiles of the CPU kernels. Each keeps 3 x 4 values in registers, which fills AVX2's sixteen."""

from typing import Any

import numba

from fastdecode_kernels.cpu.memory import load_float
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS
from fastdecode_kernels.cpu.vector_loops import VECTOR_WIDTH, compute_vector_dots


@numba.njit(inline="always", **JIT_OPTIONS)
def compute_dot_tile(streamed: Any, resident: Any, length: int, prefetch_offset: int, prefetch_step: int) -> Any:
    """The dot products of 3 `streamed` vectors with each of 4 `resident` ones, as 4 triples."""
    (w0, w1, w2), (x0, x1, x2, x3) = streamed, resident
    sums = compute_vector_dots(streamed, resident, length // VECTOR_WIDTH, prefetch_offset, prefetch_step)
    a0, a1, a2, a3, b0, b1, b2, b3, c0, c1, c2, c3 = sums
    for k in range(length - length % VECTOR_WIDTH, length):
        a, b, c = load_float(w0[k]), load_float(w1[k]), load_float(w2[k])
        a0, b0, c0 = a0 + a * x0[k], b0 + b * x0[k], c0 + c * x0[k]
        a1, b1, c1 = a1 + a * x1[k], b1 + b * x1[k], c1 + c * x1[k]
        a2, b2, c2 = a2 + a * x2[k], b2 + b * x2[k], c2 + c * x2[k]
        a3, b3, c3 = a3 + a * x3[k], b3 + b * x3[k], c3 + c * x3[k]
    return (a0, b0, c0), (a1, b1, c1), (a2, b2, c2), (a3, b3, c3)


@numba.njit(inline="always", **JIT_OPTIONS)
def accumulate_tile(streamed: Any, factors: Any, outputs: Any, length: int) -> None:
    """Adds to each of 4 `outputs` the 3 `streamed` vectors times its triple of `factors`."""
    (w0, w1, w2), (y0, y1, y2, y3) = streamed, outputs
    (a0, b0, c0), (a1, b1, c1), (a2, b2, c2), (a3, b3, c3) = factors
    for n in range(length):
        a, b, c = load_float(w0[n]), load_float(w1[n]), load_float(w2[n])
        y0[n] += a0 * a + b0 * b + c0 * c
        y1[n] += a1 * a + b1 * b + c1 * c
        y2[n] += a2 * a + b2 * b + c2 * c
        y3[n] += a3 * a + b3 * b + c3 * c
