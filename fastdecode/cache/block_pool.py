"""Allocation and reference counting of one group's blocks. No tensors."""

from collections.abc import Iterable

from fastdecode.cache.prefix_cache import PrefixCache

NULL_BLOCK = 0  # no sequence owns it: it takes the writes of padding, and marks a freed entry of a block table

_FREE, _OCCUPIED, _RESERVED = range(3)


class BlockPool:
    """Allocates runs of consecutive blocks where it can, since attention on a CPU reads a run without a copy.

    The blocks after a sequence's last one are reserved for its growth. A reservation is only a preference: reserved
    blocks count as available, and another sequence takes them when no other block is left.
    """

    def __init__(self, block_count: int) -> None:
        """`block_count` includes the null block."""
        self.prefix_cache = PrefixCache()
        self.reference_counts = [0]
        self.used_count = 0  # blocks with a reference
        self._states = bytearray([_OCCUPIED])
        self.grow_to(block_count)

    @property
    def block_count(self) -> int:
        return len(self._states)

    @property
    def available_count(self) -> int:
        return self.block_count - 1 - self.used_count

    def grow_to(self, block_count: int) -> None:
        self.reference_counts += [0] * (block_count - self.block_count)
        self._states += bytes(block_count - self.block_count)

    def append_blocks(self, table: list[int], count: int, expected_count: int) -> None:
        """Appends `count` available blocks to `table`, which is expected to grow by `expected_count` in all."""
        for index in range(count):
            block = table[-1] + 1 if table and table[-1] != NULL_BLOCK else NULL_BLOCK
            if block == self.block_count or self._states[block] != _RESERVED:
                block = self._reserve_run(block, max(expected_count, count) - index)
            self._states[block], self.reference_counts[block] = _OCCUPIED, 1
            self.used_count += 1
            table.append(block)

    def add_references(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NULL_BLOCK:
                if not self.reference_counts[block]:
                    del self.prefix_cache.evictable[block]
                    self.used_count += 1
                self.reference_counts[block] += 1

    def release_blocks(self, blocks: list[int]) -> None:
        """Drops a reference to each. The last block is evicted first, since a prefix hit needs those before it."""
        for block in reversed(blocks):
            if block == NULL_BLOCK:
                continue
            self.reference_counts[block] -= 1
            if self.reference_counts[block]:
                continue
            self.used_count -= 1
            if block in self.prefix_cache.keys:
                self.prefix_cache.evictable[block] = None
            else:
                self._states[block] = _FREE
            while (block := block + 1) < self.block_count and self._states[block] == _RESERVED:
                self._states[block] = _FREE

    def evict_blocks(self, count: int) -> None:
        """Frees the `count` least recently used of the cached blocks that have no reference."""
        for _ in range(count):
            self._states[self.prefix_cache.evict_block()] = _FREE

    def _reserve_run(self, preferred_start: int, length: int) -> int:
        """The first block of a run of `length` free blocks, or of a shorter run if there is none."""
        evictable = self.prefix_cache.evictable
        if evictable:
            self.evict_blocks(min(len(evictable), length - self._states.count(_FREE)))
        while length:
            run = bytes(length)
            start = preferred_start if self._states.startswith(run, preferred_start) else self._states.find(run)
            if start >= 0:
                self._states[start : start + length] = bytes([_RESERVED]) * length
                return start
            length //= 2
        return self._states.rindex(_RESERVED)
