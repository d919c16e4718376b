"""Plans attention on a CPU, where gathering the context at every step would cost more than attending to it.

Rows are batched into groups, and a group's context is cut into segments. A segment is a strided view where each
row's blocks are consecutive and the rows are evenly spaced, which includes a shared prefix. The rest is gathered.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.cache.spec import BLOCK_SIZE, count_blocks
from fastdecode.ops.attention import AttentionConfig, get_first_visible_positions
from fastdecode.ops.paged_attention import AttentionMetadata

_MIN_VIEW_TOKENS = 256  # over all rows; gathering fewer costs less than another SDPA call
_MAX_GATHERED_TOKENS = 128  # in each row; with more, the rows are planned separately


class Segment(NamedTuple):
    """`length` keys of each of R rows."""

    length: int
    first_slot: int = 0
    row_stride: int = 0  # in slots
    slots: Tensor | None = None  # to gather: [R * length], or [length] if the rows share them
    mask: Tensor | None = None  # additive, [R, 1, groups * Q, length]
    is_causal: bool = False


class RowGroup(NamedTuple):
    row_count: int
    query_length: int
    segments: list[Segment]


class AttentionPlanner:
    """`has_finite_padding` says that the slots past a row's end hold no NaN, so rows of any lengths can be batched."""

    def __init__(
        self,
        metadata: AttentionMetadata,
        config: AttentionConfig,
        head_group_size: int,
        dtype: torch.dtype,
        has_finite_padding: bool,
    ) -> None:
        self._starts, self._lengths = metadata.query_starts.tolist(), metadata.context_lengths.tolist()
        self._tables, self._decode_row_count = metadata.block_tables.numpy(), metadata.decode_row_count
        self._positions, self._subtree_ends = metadata.positions.numpy(), metadata.subtree_ends.numpy()
        self._window, self._head_group_size, self._dtype = config.window, head_group_size, dtype
        self._config, self._has_finite_padding = config, has_finite_padding
        self._can_merge = not config.softcap and config.sinks is None  # SDPA supports neither

    def plan_row_groups(self) -> list[RowGroup]:
        def get_shape(row: int) -> tuple[int, bool, int]:
            is_decode = row < self._decode_row_count
            length = 0 if is_decode and self._has_finite_padding else self._lengths[row]
            return self._starts[row + 1] - self._starts[row], is_decode, length

        runs = itertools.groupby(range(len(self._lengths)), get_shape)
        return [group for _, rows in runs for group in self._plan_rows(list(rows))]

    def _plan_rows(self, rows: list[int]) -> list[RowGroup]:
        """`rows` are consecutive, and have one query length."""
        query_length, lengths = self._starts[rows[0] + 1] - self._starts[rows[0]], [self._lengths[r] for r in rows]
        first = max(0, min(lengths) - self._window + 1) if self._window else 0
        end = max(lengths) + query_length
        is_chain = rows[0] >= self._decode_row_count and query_length > 1
        tables = self._tables[rows[0] : rows[-1] + 1]
        views, scattered = self._find_runs(tables, first, end)
        shared = np.zeros(len(scattered), bool)
        if len(scattered) and len(rows) > 1:
            if self._can_merge and len(set(lengths)) == 1:
                shared = (tables[1:] == tables[0]).all(0)[scattered // BLOCK_SIZE]
                shared &= shared.sum() * len(rows) >= _MIN_VIEW_TOKENS
            if (~shared).sum() > _MAX_GATHERED_TOKENS:
                parts = [list(part) for _, part in itertools.groupby(rows, lambda row: self._tables[row, 0])]
                parts = parts if len(parts) > 1 else [[row] for row in rows]
                return [group for part in parts for group in self._plan_rows(part)]

        segments = []
        for start, stop in views:
            # A chain's own tokens are a causal segment, which needs no mask and skips half of the products.
            if is_chain and self._can_merge and start <= lengths[0] < end == stop and not 0 < self._window < end:
                segments.append(self._create_view(tables, lengths[0], end)._replace(is_causal=True))
                stop = lengths[0]
            if start < stop:
                needs_mask = min(lengths) + (query_length == 1) < stop or 0 < self._window < end
                mask = self._build_mask(rows, np.arange(start, stop)) if needs_mask else None
                segments.append(self._create_view(tables, start, stop)._replace(mask=mask))
        for indices, row_count in ((scattered[shared], 1), (scattered[~shared], len(rows))):
            if len(indices):
                slots = self._find_slots(rows[:row_count], indices, query_length)
                segments.append(Segment(len(indices), slots=slots, mask=self._build_mask(rows, indices)))
        return [RowGroup(len(rows), query_length, segments)]

    def _find_runs(self, tables: np.ndarray, first: int, end: int) -> tuple[list[tuple[int, int]], np.ndarray]:
        """Splits the indices from `first` to `end` into ranges to view and indices to gather."""
        first_column = first // BLOCK_SIZE
        tables = tables[:, first_column : count_blocks(end)]
        breaks = ((tables[:, 1:] - tables[:, :-1]) != 1).any(0).nonzero()[0] + 1
        columns = [0, *breaks.tolist()]
        is_strided = [True] * len(columns)
        if len(tables) > 1:
            strides = tables[1:, columns] - tables[:-1, columns]
            is_strided = ((strides == strides[0]) & (strides >= 0)).all(0).tolist()
        bounds = [first, *((first_column + column) * BLOCK_SIZE for column in columns[1:]), end]
        views, others = [], []
        for (start, stop), can_view in zip(itertools.pairwise(bounds), is_strided, strict=True):
            if can_view and self._can_merge and (stop - start) * len(tables) >= _MIN_VIEW_TOKENS:
                views.append((start, stop))
            else:
                others.append((start, stop, can_view))
        if len(others) == 1 and others[0][2]:  # gathering it would save no SDPA call
            views.append(others.pop()[:2])
        return views, np.concatenate([np.arange(start, stop) for start, stop, _ in [*others, (0, 0, False)]])

    @staticmethod
    def _create_view(tables: np.ndarray, start: int, stop: int) -> Segment:
        blocks = tables[:2, start // BLOCK_SIZE].tolist()
        return Segment(stop - start, blocks[0] * BLOCK_SIZE + start % BLOCK_SIZE, (blocks[-1] - blocks[0]) * BLOCK_SIZE)

    def _find_slots(self, rows: list[int], indices: np.ndarray, query_length: int) -> Tensor:
        # A mask does not stop NaN, so an index that a row cannot see reads one of the row's own slots.
        lengths = np.array([self._lengths[row] for row in rows])[:, None]
        indices = np.clip(indices, lengths - self._window + 1 if self._window else 0, lengths + query_length - 1)
        blocks = self._tables[np.array(rows)[:, None], indices // BLOCK_SIZE].astype(np.int64)
        return torch.from_numpy((blocks * BLOCK_SIZE + indices % BLOCK_SIZE).ravel())

    def _build_mask(self, rows: list[int], indices: np.ndarray) -> Tensor | None:
        """The mask of the keys at the table `indices`, or None if every query sees all of them."""
        tokens = slice(self._starts[rows[0]], self._starts[rows[-1] + 1])
        positions, ends = (array[tokens].reshape(len(rows), -1) for array in (self._positions, self._subtree_ends))
        query_nodes, row_numbers = np.arange(positions.shape[1])[:, None], np.arange(len(rows))[:, None]
        key_nodes = indices - np.array([self._lengths[row] for row in rows])[:, None]  # [R, N]; negative in context
        key_tokens = row_numbers, key_nodes.clip(0, positions.shape[1] - 1)
        key_ends = np.where(key_nodes < 0, positions.shape[1], ends[key_tokens])
        visible = (key_nodes[:, None] <= query_nodes) & (query_nodes < key_ends[:, None])  # [R, Q, N]
        if self._window:
            key_positions = np.where(key_nodes < 0, indices, positions[key_tokens])
            visible &= key_positions[:, None] >= get_first_visible_positions(positions, self._config)[:, :, None]
        if visible.all():
            return None
        # Finite, because a query that sees no key of a segment would get a log-sum-exp of 0 from a mask of -inf.
        mask = torch.zeros(visible.shape, dtype=self._dtype, device="cpu")
        mask.masked_fill_(torch.from_numpy(~visible), torch.finfo(self._dtype).min)
        return mask.repeat(1, self._head_group_size, 1)[:, None]
