"""The block tables of sequences, over the pools of all layer groups. No tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdecode.cache.block_pool import NULL_BLOCK, BlockPool
from fastdecode.cache.spec import BLOCK_SIZE, count_blocks
from fastdecode.cache.state_snapshots import StateSnapshots

BlockTables = list[list[int]]  # one table for each group
STATE_GROUP = -1  # a `BlockCopy` of this group copies a slot of recurrent states


class BlockCopy(NamedTuple):
    group: int
    source: int
    target: int


def get_first_visible_block(window: int, length: int) -> int:
    """The first table index that the token after `length` tokens attends to."""
    return max(0, length - window + 1) // BLOCK_SIZE if window else 0


class KVCacheManager:
    """Only full blocks are shared, so a sequence never writes to a block that another one reads.

    With `snapshots`, the model has recurrent layers, and a prefix is a hit only where their state was saved.
    """

    def __init__(
        self, windows: Sequence[int], block_counts: Sequence[int], snapshots: StateSnapshots | None = None
    ) -> None:
        self.snapshots = snapshots
        self.windows = windows
        self.pools = [BlockPool(block_count) for block_count in block_counts]
        self.pending_copies: list[BlockCopy] = []  # the model runner applies them before its next pass

    def create_tables(self) -> BlockTables:
        return [[] for _ in self.pools]

    def allocate_slots(self, tables: BlockTables, length: int, expected_length: int = 0) -> bool:
        """Extends `tables` to `length` tokens. Returns False, and changes nothing, if a pool has too few blocks."""
        count = count_blocks(length) - len(tables[0])
        if count <= 0:
            return True
        if any(pool.available_count < count for pool in self.pools):
            return False
        for group, table in enumerate(tables):
            self._append_blocks(group, table, count, expected_length)
        return True

    def release_tables(self, tables: BlockTables) -> None:
        for pool, table in zip(self.pools, tables, strict=True):
            pool.release_blocks(table)
            table.clear()

    def release_behind_windows(self, tables: BlockTables, length: int) -> None:
        """Releases the blocks that no token after the first `length` attends to."""
        for pool, window, table in zip(self.pools[1:], self.windows[1:], tables[1:], strict=True):
            start = end = get_first_visible_block(window, length)
            while start and table[start - 1] != NULL_BLOCK:
                start -= 1
            pool.release_blocks(table[start:end])
            table[start:end] = [NULL_BLOCK] * (end - start)

    def fork_tables(self, tables: BlockTables, length: int, expected_length: int = 0) -> BlockTables | None:
        """Tables that share the first `length` tokens of `tables`, with a copy of the last partial block.

        Returns None if a pool has no block for the copy, or a window has already moved past `length`.
        """
        full_count, has_partial_block = length // BLOCK_SIZE, length % BLOCK_SIZE != 0
        for pool, window, table in zip(self.pools, self.windows, tables, strict=True):
            visible = table[get_first_visible_block(window, length) : count_blocks(length)]
            if pool.available_count < has_partial_block or NULL_BLOCK in visible[:1]:
                return None
        forked = [table[:full_count] for table in tables]
        for group, table in enumerate(forked):
            self.pools[group].add_references(table)
            if has_partial_block:
                self._append_blocks(group, table, 1, expected_length)
                self.pending_copies.append(BlockCopy(group, tables[group][full_count], table[-1]))
        return forked

    def clear_prefix_cache(self) -> None:
        """No sequence may hold a block."""
        for pool in self.pools:
            pool.evict_blocks(len(pool.prefix_cache.evictable))
        if self.snapshots is not None:
            self.snapshots.clear_slots()

    def count_cached_blocks(self, block_keys: Sequence[bytes]) -> int:
        """The length, in blocks, of the longest prefix whose visible blocks are cached in every group."""
        longest_count, last_misses = 0, [-1] * len(self.pools)
        for index, key in enumerate(block_keys):
            for group, pool in enumerate(self.pools):
                if key not in pool.prefix_cache.blocks:
                    last_misses[group] = index
            if last_misses[0] >= 0:
                break
            if self.snapshots is not None and key not in self.snapshots:
                continue
            firsts = (get_first_visible_block(window, (index + 1) * BLOCK_SIZE) for window in self.windows)
            if all(miss < first for miss, first in zip(last_misses, firsts, strict=True)):
                longest_count = index + 1
        return longest_count

    def acquire_cached_blocks(self, block_keys: Sequence[bytes]) -> BlockTables:
        """Tables over the longest cached prefix."""
        count, tables = self.count_cached_blocks(block_keys), []
        for pool, window in zip(self.pools, self.windows, strict=True):
            first = get_first_visible_block(window, count * BLOCK_SIZE)
            tables.append([NULL_BLOCK] * first + [pool.prefix_cache.blocks[key] for key in block_keys[first:count]])
            pool.add_references(tables[-1])
        return tables

    def cache_blocks(self, tables: BlockTables, block_keys: Sequence[bytes], indices: range) -> None:
        """Makes the full blocks at the table `indices` available to prefix hits."""
        for pool, table in zip(self.pools, tables, strict=True):
            for index in indices:
                if table[index] != NULL_BLOCK:
                    pool.prefix_cache.insert_block(block_keys[index], table[index])

    def save_state(self, block_key: bytes, slot: int) -> None:
        """Snapshots the state in `slot`, whose last token ends the block with `block_key`."""
        if self.snapshots is not None and (target := self.snapshots.allocate_slot(block_key)) is not None:
            self.pending_copies.append(BlockCopy(STATE_GROUP, slot, target))

    def restore_state(self, block_key: bytes, slot: int) -> None:
        if self.snapshots is not None:
            self.pending_copies.append(BlockCopy(STATE_GROUP, self.snapshots.get_slot(block_key), slot))

    def _append_blocks(self, group: int, table: list[int], count: int, expected_length: int) -> None:
        expected_count, window = count_blocks(expected_length) - len(table), self.windows[group]
        if window:
            expected_count = min(expected_count, count + count_blocks(window))
        self.pools[group].append_blocks(table, count, expected_count)
