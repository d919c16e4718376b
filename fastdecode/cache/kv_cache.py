"""The tensors of the paged KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode.cache.memory import allocate_zeros, grow_tensor
from fastdecode.cache.spec import BLOCK_SIZE, KVCacheSpec


class PagedKVCache:
    """One tensor [planes, Hkv, slots, D] for each layer group. A plane holds one layer's keys or its values.

    Slots come after heads, so that a run of consecutive blocks is a dense [tokens, D] matrix for each head.
    """

    def __init__(self, spec: KVCacheSpec, block_counts: Sequence[int]) -> None:
        self.spec = spec
        self.tensors = [
            allocate_zeros((plane_count, head_count, blocks * BLOCK_SIZE, head_size), spec.dtype, spec.device)
            for (plane_count, head_count, head_size), blocks in zip(spec.group_shapes, block_counts, strict=True)
        ]
        self._index_layers()

    @property
    def block_counts(self) -> list[int]:
        return [tensor.shape[2] // BLOCK_SIZE for tensor in self.tensors]

    def grow_to(self, block_counts: Sequence[int]) -> None:
        self.tensors = [
            tensor if tensor.shape[2] == blocks * BLOCK_SIZE else grow_tensor(tensor, 2, blocks * BLOCK_SIZE)
            for tensor, blocks in zip(self.tensors, block_counts, strict=True)
        ]
        self._index_layers()

    def copy_slots(self, group: int, sources: Tensor, targets: Tensor, slot_count: int = 1) -> None:
        """Copies in every layer of `group`. The indices are in units of `slot_count` slots."""
        if len(tensor := self.tensors[group]):
            units = tensor.view(len(tensor) * tensor.shape[1], -1, slot_count * tensor.shape[3])
            units.index_copy_(1, targets, units.index_select(1, sources))

    def _index_layers(self) -> None:
        planes = [iter(tensor.unbind()) for tensor in self.tensors]
        # For each layer: its group, its keys and its values [Hkv, slots, D].
        self.layers: list[tuple[int, Tensor, Tensor]] = []
        for layer in self.spec.layers:
            group = self.spec.group_windows.index(layer.window)
            own = [next(planes[group])[: layer.head_count] for _ in range(layer.plane_count)]
            self.layers.append((group, own[0], own[-1]) if layer.source is None else self.layers[layer.source])


def compute_slots(block_tables: Tensor, positions: Tensor) -> Tensor:
    """The slots [B, N] of `positions` [B, N] in the rows of `block_tables`."""
    return block_tables.gather(1, positions // BLOCK_SIZE).to(torch.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
