"""The drafter's state on the device, and its kernels as operators. `NgramDrafter` is their reference."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops.library import register_operator
from fastdecode.ops.step import select_top_candidates
from fastdecode.speculative import ngram_table
from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.ngram_table import RECYCLED_SLOT_COUNT, TOP_COUNT, NgramTable
from fastdecode_kernels.speculative import constants
from fastdecode_kernels.speculative.constants import SUFFIX_LENGTH

_HISTORY_SLOT_COUNT = 2**constants.HISTORY_SLOT_BITS


def _call_launcher(module: str, name: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(f"fastdecode_kernels.speculative.{module}"), name)(*arguments)


_build_trees = register_operator(
    "build_trees(Tensor row_inputs, Tensor states, Tensor histories, Tensor recycled_table, Tensor warm_table, "
    "Tensor multipliers, Tensor weights, Tensor block_tables, int node_count, int vocab_size) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    functools.partial(_call_launcher, "draft", "build_trees"),
    lambda *arguments: _call_launcher("draft", "allocate_trees", *arguments[7:9]),
)
_accept_paths = register_operator(
    "accept_paths(Tensor row_inputs, Tensor(a!) states, Tensor(b!) histories, Tensor(c!) candidates, "
    "Tensor multipliers, Tensor node_suffixes, Tensor subtree_ends, Tensor context_lengths, Tensor slots, "
    "Tensor sampled_token_ids, Tensor is_invalid) -> (Tensor, Tensor)",
    functools.partial(_call_launcher, "accept", "accept_paths"),
    lambda *arguments: _call_launcher("accept", "allocate_results", arguments[8]),
)
_recycle_outputs = register_operator(
    "recycle_outputs(Tensor row_inputs, Tensor exponents, Tensor(a!) table, Tensor multipliers, Tensor node_suffixes, "
    "Tensor results, Tensor top_token_ids, Tensor top_probs) -> ()",
    functools.partial(_call_launcher, "accept", "recycle_outputs"),
    lambda *arguments: None,
)


class DraftInputs(NamedTuple):
    """What the host knows about each of B rows when it launches a step."""

    row_inputs: Tensor  # [B, INPUT_WIDTH] int64
    exponents: Tensor  # [B] float32


class DeviceTrees(NamedTuple):
    """B trees of N nodes each; T = B * N."""

    node_columns: Tensor  # [3, T] int64: token ids, positions, and the output index that each node's logits decide
    node_suffixes: Tensor  # [T, SUFFIX_LENGTH] int64: the node's token, then those before it
    subtree_ends: Tensor  # [T] int32
    context_lengths: Tensor  # [B] int32
    slots: Tensor  # [groups, T] int64


def build_draft_inputs(
    rows: Sequence[tuple[int, int]], contexts: Sequence[DraftContext], max_lengths: Sequence[int], *limits: int
) -> DraftInputs:
    """Each of `rows` is a row index and a prompt length. `limits` are the depth and the size of every tree."""
    columns = [
        (row_index, context.salt - (context.salt >> 63 << 64), context.label, prompt_length, length, *limits)
        for (row_index, prompt_length), context, length in zip(rows, contexts, max_lengths, strict=True)
    ]
    exponents = np.array([context.exponent for context in contexts], np.float32)
    return DraftInputs(torch.from_numpy(np.array(columns, np.int64)), torch.from_numpy(exponents))


class DeviceDrafter:
    """Row `row_count` is a scratch row for padding. Only `warm_table` ever moves, since graphs hold the tensors."""

    def __init__(self, row_count: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._states = torch.zeros(row_count + 1, constants.STATE_WIDTH, dtype=torch.int64, device=device)
        self._histories = self._states.new_zeros(row_count + 1, _HISTORY_SLOT_COUNT)
        self.recycled_table = self._states.new_zeros(RECYCLED_SLOT_COUNT, constants.ROW_WIDTH, dtype=torch.int32)
        self.warm_table = self.recycled_table.new_zeros(1, constants.ROW_WIDTH)
        self._warm_source: NgramTable | None = None
        self._multipliers = self._upload_array(np.array(constants.KEY_MULTIPLIERS, np.uint64).view(np.int64))
        levels = zip(*constants.RECYCLED_WEIGHTS, *constants.WARM_WEIGHTS, strict=True)
        self._weights = self._upload_array(np.array([constants.HISTORY_WEIGHTS, *levels], np.float32))

    def get_mutable_state(self) -> list[Tensor]:
        return [self._states, self._histories, self.recycled_table]

    def set_warm_table(self, table: NgramTable | None) -> None:
        if table is not None and table is not self._warm_source:
            self.warm_table, self._warm_source = self._upload_array(table.rows.copy()), table

    def upload_rows(self, row_indices: Sequence[int], contexts: Sequence[DraftContext], starts: Sequence[int]) -> None:
        """Sets each row's state, and indexes its tokens from `starts` on. A start of 0 clears the row's history."""
        states, offsets, entries = np.zeros((len(contexts), constants.STATE_WIDTH), np.int64), [], []
        for state, row_index, context, start in zip(states, row_indices, contexts, starts, strict=True):
            if not start:
                self._histories[row_index].zero_()
            length = len(token_ids := context.token_ids)
            start = min(length, max(1, start, length - constants.HISTORY_LENGTH))
            suffixes = ngram_table.get_suffixes([*token_ids, 0], start, SUFFIX_LENGTH)
            state[:SUFFIX_LENGTH], state[constants.LENGTH_COLUMN] = suffixes[-1], length - 1
            keys = ngram_table.compute_keys(suffixes[:-1]).view(np.int64)
            offsets.append(row_index * _HISTORY_SLOT_COUNT + (keys >> constants.SLOT_SHIFT & _HISTORY_SLOT_COUNT - 1))
            successors = np.arange(start, length) << constants.POSITION_SHIFT | np.array(token_ids[start:], np.int64)
            entries.append(
                (keys >> constants.TAG_SHIFT & constants.TAG_MASK) << constants.TOKEN_BITS | successors[:, None]
            )
        self._states[self._upload_array(np.array(row_indices))] = self._upload_array(states)
        index, source = (self._upload_array(np.concatenate(arrays).ravel()) for arrays in (offsets, entries))
        self._histories.view(-1).scatter_reduce_(0, index, source, "amax")

    def build_trees(self, inputs: DraftInputs, block_tables: Tensor, node_count: int) -> DeviceTrees:
        tables = self._states, self._histories, self.recycled_table, self.warm_table, self._multipliers, self._weights
        return DeviceTrees(*_build_trees(inputs.row_inputs, *tables, block_tables, node_count, self._vocab_size))

    def accept_paths(
        self, inputs: DraftInputs, trees: DeviceTrees, candidates: Tensor, token_ids: Tensor, is_invalid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Results [3, T]: `token_ids`, `is_invalid` and the statuses. Moves [groups, 2, T]: source and target slots."""
        state = self._states, self._histories, candidates
        return _accept_paths(inputs.row_inputs, *state, self._multipliers, *trees[1:], token_ids, is_invalid)

    def recycle_outputs(self, inputs: DraftInputs, trees: DeviceTrees, results: Tensor, logits: Tensor) -> None:
        top_probs, top_token_ids, _ = select_top_candidates(logits, TOP_COUNT)
        table = self.recycled_table, self._multipliers
        _recycle_outputs(*inputs, *table, trees.node_suffixes, results, top_token_ids, top_probs)

    def _upload_array(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
