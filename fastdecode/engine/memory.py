"""Divides the engine's memory budget among the block pools."""

import math

import psutil
import torch

from fastdecode.cache.hidden_states import get_hidden_state_dtype
from fastdecode.cache.spec import BLOCK_SIZE, KVCacheSpec, count_blocks, count_window_blocks
from fastdecode.config import MAX_CANDIDATES

_MEMORY_FRACTION = 0.4  # of the free memory
_PREFIX_CACHE_BLOCKS = 2**16  # a pool is not made larger than this for cached prefixes alone
_ROW_STATE_FRACTION, _SNAPSHOT_FRACTION = 0.5, 0.125  # the most of the budget that recurrent states take
_MAX_SNAPSHOT_COUNT = 1024


def get_default_cache_bytes(device: torch.device) -> int:
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return int(_MEMORY_FRACTION * free_bytes)


class CacheBudget:
    """`block_counts` has the size of each group's pool, and `block_bytes` the size of its blocks.

    A model with recurrent layers also has `row_count` state slots, at most `max_batch`, and `snapshot_count` more.
    """

    def __init__(
        self, spec: KVCacheSpec, cache_bytes: int, max_batch: int, max_length: float, prefill_chunk: int
    ) -> None:
        self.row_count, self.snapshot_count, self.row_state_bytes = max_batch, 0, spec.state_bytes
        if spec.states:
            self.row_count = min(max_batch, max(1, int(_ROW_STATE_FRACTION * cache_bytes) // spec.state_bytes))
            self.snapshot_count = min(_MAX_SNAPSHOT_COUNT, int(_SNAPSHOT_FRACTION * cache_bytes) // spec.state_bytes)
            cache_bytes = max(0, cache_bytes - (self.row_count + self.snapshot_count) * spec.state_bytes)
        state_bytes = spec.hidden_size * get_hidden_state_dtype(spec.dtype, spec.device).itemsize + 4  # and its norm
        self.block_bytes = spec.group_block_bytes
        self.block_bytes[0] += BLOCK_SIZE * state_bytes
        # A block is released once the host has read the step after its last use, so two chunks are in flight.
        in_flight = 2 * prefill_chunk + MAX_CANDIDATES
        windows = spec.group_windows[1:]
        self._single_request_counts = [math.inf, *(count_window_blocks(window, 1, in_flight) for window in windows)]
        equal_count = cache_bytes // sum(self.block_bytes)
        window_counts = [min(equal_count, 1 + count_window_blocks(w, 2 * max_batch, in_flight)) for w in windows]
        window_bytes = sum(map(math.prod, zip(window_counts, self.block_bytes[1:], strict=True)))
        self.block_counts = [(cache_bytes - window_bytes) // self.block_bytes[0], *window_counts]
        if max_length < math.inf:
            max_count = max(_PREFIX_CACHE_BLOCKS, 1 + max_batch * count_blocks(int(max_length) + MAX_CANDIDATES))
            self.block_counts = [min(count, max_count) for count in self.block_counts]

    def get_max_length(self, candidate_count: int) -> int:
        """The most tokens that a request can reach when it runs alone."""
        pairs = zip(self.block_counts, self._single_request_counts, strict=True)
        block_count = min(count - 1 for count, enough in pairs if count - 1 < enough)
        return max(0, block_count * BLOCK_SIZE - (candidate_count - 1))
