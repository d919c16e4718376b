"""The device's share of beam search: it scores and reorders the running beams, and never reads from the device.

Each row writes only to blocks of its own, and the host never reorders the block tables. The device tracks which row
owns each block of a beam's history, so a reorder copies only the last, partial block.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.spec import BLOCK_SIZE
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.input_batch import get_padded_count
from fastdecode.sampling.metadata import SamplingMetadata

MASKED_SCORE = -1e9  # transformers' score for a beam that must not be selected


class BeamShape(NamedTuple):
    prompt_count: int
    beam_count: int
    eos_token_ids: tuple[int, ...]
    table_width: int  # at least that of any step's padded block tables

    @property
    def continuation_count(self) -> int:
        """Per prompt: enough that `beam_count` of them do not end with an EOS token."""
        return max(2, 1 + len(self.eos_token_ids)) * self.beam_count


class BeamSelection(NamedTuple):
    """One step's result for P prompts, with C continuations and K beams each."""

    scores: Tensor  # [P, C] float32, descending
    indices: Tensor  # [P, C + K] int64: each continuation's `beam * V + token`, then the ranks of the running ones


class BeamScorer:
    """Its tensors never move, since graphs hold them."""

    def __init__(self, shape: BeamShape, device: torch.device) -> None:
        self.shape, self._row_count = shape, shape.prompt_count * shape.beam_count
        self._rows = torch.arange(get_padded_count(self._row_count), device=device)
        self._columns = torch.arange(shape.table_width, device=device)
        self._eos_token_ids = torch.tensor(shape.eos_token_ids, dtype=torch.int64, device=device)
        self._scores = torch.empty(shape.prompt_count, shape.beam_count, dtype=torch.float32, device=device)
        self._block_owners = self._rows.new_empty(len(self._rows), len(self._columns))

    def get_mutable_state(self) -> list[Tensor]:
        return [self._scores, self._block_owners]

    def reset_beams(self) -> None:
        """After the prefill a prompt's beams are identical, so only the first one may be continued."""
        self._scores.fill_(MASKED_SCORE)[:, 0].zero_()
        self._block_owners.copy_(self._rows[:, None])

    def resolve_block_tables(self, batch: ForwardBatch) -> ForwardBatch:
        """`batch` with the blocks of each beam's history instead of each row's own."""
        tables = batch.block_tables  # [groups, B, N]
        owners = self._block_owners[: tables.shape[1], : tables.shape[2]]
        return batch._replace(block_tables=tables.gather(1, owners.expand_as(tables)))

    def select_beams(
        self, logits: Tensor, metadata: SamplingMetadata, candidates: Tensor
    ) -> tuple[BeamSelection, Tensor]:
        """Writes each row's next token to the sampler's `candidates`. Also returns the row [P * K] that it extends."""
        shape, row_count, vocab_size = self.shape, self._row_count, logits.shape[1]
        logprobs = logits[:row_count].float().log_softmax(1)
        if metadata.eos_token_ids is not None and metadata.eos_biases is not None:
            logprobs.scatter_add_(1, metadata.eos_token_ids[:row_count], metadata.eos_biases[:row_count])
        logprobs += self._scores.view(-1, 1)
        scores, indices = logprobs.view(shape.prompt_count, -1).topk(shape.continuation_count)
        is_eos = ((indices % vocab_size)[:, :, None] == self._eos_token_ids).any(2)
        running_scores, ranks = scores.add(is_eos, alpha=MASKED_SCORE).topk(shape.beam_count)
        self._scores.copy_(running_scores)
        running_indices = indices.gather(1, ranks)
        candidates[:row_count, 0].copy_(running_indices.view(-1) % vocab_size)
        source_rows = running_indices // vocab_size + self._rows[: row_count : shape.beam_count, None]
        return BeamSelection(scores, torch.cat([indices, ranks], 1)), source_rows.view(-1)

    def reorder_blocks(self, batch: ForwardBatch, source_rows: Tensor) -> tuple[Tensor, Tensor]:
        """After the pass of `batch`. Returns the sources and targets [groups, P * K] of the partial blocks' copies."""
        rows, lengths = self._rows[: self._row_count], batch.context_lengths[: self._row_count] + 1
        is_full = self._columns < (lengths // BLOCK_SIZE)[:, None]
        self._block_owners[: self._row_count] = torch.where(is_full, self._block_owners[source_rows], rows[:, None])
        last_blocks = batch.slots[:, : self._row_count] // BLOCK_SIZE
        return last_blocks[:, torch.where(lengths % BLOCK_SIZE == 0, rows, source_rows)], last_blocks
