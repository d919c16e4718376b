"""The float64 uniforms of torch's CPU generator. Its Mersenne Twister is vectorized here, and scalar in torch."""

import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fastdecode_kernels.cpu.memory import FLOAT64, INT32, INT64, to_row_pointer
from fastdecode_kernels.cpu.parallel import JIT_OPTIONS, launch_kernel

_STATE_WORDS, _TAP = 624, 397
_RUN_WORDS = 208  # a word depends on none of the 226 before it
_CHUNK_SIZE = 2048  # uniforms
_UINT32 = np.uint32(0)

# `Generator.get_state` has the seed, `left` (int32), a flag, `next` (int64), then each word as an int64.
_STATE_BYTES, _LEFT_OFFSET, _NEXT_OFFSET, _WORDS_OFFSET = 5056, 8, 16, 24
_lock = threading.Lock()


@numba.njit(**JIT_OPTIONS)
def _extend_stream(address: int, count: int) -> None:
    """Appends `count` words, a multiple of the state's length, to the state at `address`."""
    for start in range(0, count, _RUN_WORDS):
        words, results = (
            to_row_pointer(address, start, 1, _UINT32),
            to_row_pointer(address, start + _STATE_WORDS, 1, _UINT32),
        )
        for index in range(min(_RUN_WORDS, count - start)):
            mixed = np.uint32((words[index] & 0x80000000) | (words[index + 1] & 0x7FFFFFFF))
            results[index] = words[index + _TAP] ^ np.uint32((mixed >> 1) ^ (0x9908B0DF if mixed & 1 else 0))


@numba.njit(**JIT_OPTIONS)
def _convert_to_uniforms(words: Any, output: int, count: int) -> None:
    """Tempers `2 * count` words into `output`, then converts the low 53 bits of each pair in place."""
    tempered, pairs = to_row_pointer(output, 0, 0, _UINT32), to_row_pointer(output, 0, 0, INT64)
    for index in range(2 * count):
        word = np.uint32(words[index] ^ (words[index] >> 11))
        word = np.uint32(word ^ ((word << 7) & 0x9D2C5680))
        word = np.uint32(word ^ ((word << 15) & 0xEFC60000))
        tempered[index] = word ^ (word >> 18)
    uniforms = to_row_pointer(output, 0, 0, FLOAT64)
    for index in range(count):  # the first word is the more significant; AVX2 converts only signed integers
        high, low = np.int32(pairs[index] & 0x1FFFFF), np.int32((pairs[index] >> 32) ^ -(2**31))
        uniforms[index] = np.float64(high) * 2.0**-21 + (np.float64(low) * 2.0**-53 + 2.0**-22)


def _generate_uniforms(arguments: Any) -> None:
    # One thread owns the stream, since each word depends on earlier ones.
    # It reads a generator's state.
    # It writes the uniforms, of two words each, and the state after them.
    state, output, count = arguments[0], arguments[1], arguments[2]
    state_words, left = (
        to_row_pointer(state + _WORDS_OFFSET, 0, 0, INT64),
        to_row_pointer(state + _LEFT_OFFSET, 0, 0, INT32),
    )
    stream = np.empty(2 * _STATE_WORDS + 2 * _CHUNK_SIZE, np.uint32)
    address = np.int64(stream.ctypes.data)
    words, position = to_row_pointer(address, 0, 0, _UINT32), _STATE_WORDS + 1 - left[0]
    for index in range(_STATE_WORDS):
        words[index] = state_words[index]
    for start in range(0, count, _CHUNK_SIZE):
        size = min(_CHUNK_SIZE, count - start)
        last_block = (position + 2 * size - 1) // _STATE_WORDS * _STATE_WORDS
        last_words = to_row_pointer(address, last_block, 1, _UINT32)
        _extend_stream(address, last_block)
        _convert_to_uniforms(to_row_pointer(address, position, 1, _UINT32), output + 8 * start, size)
        for index in range(_STATE_WORDS):
            words[index] = last_words[index]
        position += 2 * size - last_block
    for index in range(_STATE_WORDS):
        state_words[index] = stream[index]
    left[0], to_row_pointer(state + _NEXT_OFFSET, 0, 0, INT64)[0] = _STATE_WORDS + 1 - position, position


def fill_uniforms(output: Tensor, generator: torch.Generator) -> None:
    """`output.uniform_(generator=generator)`, for a contiguous float64 `output` that is not empty."""
    with _lock:
        state = generator.get_state()
        if len(state) != _STATE_BYTES:
            raise ValueError(f"The generator's state must have {_STATE_BYTES} bytes, got {len(state)}.")
        initial_state = state.numpy().tobytes()
        launch_kernel(_generate_uniforms, state.data_ptr(), output.data_ptr(), output.numel(), max_threads=1)
        if generator.get_state().numpy().tobytes() == initial_state:
            generator.set_state(state)
        else:  # another thread used the generator, and `set_state` would undo that
            output.uniform_(generator=generator)
