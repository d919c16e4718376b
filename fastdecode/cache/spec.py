"""The shape of a model's KV cache, and the division of a memory budget among its layer groups."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fastdecode_kernels.constants import BLOCK_SIZE

if TYPE_CHECKING:
    import torch

__all__ = ["BLOCK_SIZE", "KVCacheSpec", "KVLayerSpec", "StateSpec", "count_blocks", "count_window_blocks"]


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_SIZE)


def count_window_blocks(window: int, row_count: int, new_token_count: int) -> int:
    """The most blocks that sliding-window rows hold while `new_token_count` tokens are in flight among them."""
    return row_count * (count_blocks(window) + 2) + count_blocks(new_token_count)


class KVLayerSpec(NamedTuple):
    """The keys and values of one attention call."""

    window: int  # 0 is full attention
    head_count: int
    head_size: int  # the larger of the keys' and the values'
    is_latent: bool = False  # the values are the first dimensions of the keys, so only the keys are stored
    source: int | None = None  # the earlier layer whose keys and values this one attends to

    @property
    def plane_count(self) -> int:
        return 0 if self.source is not None else 1 if self.is_latent else 2


class StateSpec(NamedTuple):
    """What a recurrent layer stores for one sequence."""

    is_convolution: bool  # its last inputs [kernel size, channels]; otherwise a matrix that each token updates
    shape: tuple[int, ...]
    dtype: "torch.dtype"


@dataclass(frozen=True)
class KVCacheSpec:
    """Layers with one window form a group, which has its own block pool and block tables.

    Group 0 has full attention and also holds the hidden states, so it exists even if it has no layer.
    """

    layers: tuple[KVLayerSpec, ...]
    states: tuple[StateSpec, ...]
    hidden_size: int
    dtype: "torch.dtype"
    device: "torch.device"

    @functools.cached_property
    def group_windows(self) -> tuple[int, ...]:
        return tuple(sorted({0, *(layer.window for layer in self.layers)}))

    @functools.cached_property
    def group_shapes(self) -> list[tuple[int, int, int]]:
        """For each group: its planes of keys or values, and the head count and head size of its largest layer."""
        groups = [[layer for layer in self.layers if layer.window == window] for window in self.group_windows]
        return [
            (
                sum(layer.plane_count for layer in layers),
                max((layer.head_count for layer in layers), default=1),
                max((layer.head_size for layer in layers), default=1),
            )
            for layers in groups
        ]

    @property
    def group_block_bytes(self) -> list[int]:
        """The keys and values of one block of each group."""
        return [math.prod(shape) * BLOCK_SIZE * self.dtype.itemsize for shape in self.group_shapes]

    @property
    def state_bytes(self) -> int:
        """The recurrent states of one sequence."""
        return sum(math.prod(state.shape) * state.dtype.itemsize for state in self.states)
