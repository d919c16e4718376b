"""What the model runner knows about a sequence, and what a step is asked to do for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdecode.cache.manager import BlockTables
from fastdecode.cache.spec import BLOCK_SIZE
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.speculative.tree import DraftTree


@dataclass(eq=False, slots=True)
class SequenceState:
    row_index: int  # in the sampler's tables
    block_tables: BlockTables
    prompt_length: int
    params: SamplingParams
    length: int = 0  # tokens in the cache once the steps that were launched have run
    position_offset: int = 0  # the position of a new token minus its index, which M-RoPE makes negative after images

    def get_slot(self, group: int, table_index: int) -> int:
        return self.block_tables[group][table_index // BLOCK_SIZE] * BLOCK_SIZE + table_index % BLOCK_SIZE


class ScheduledRow(NamedTuple):
    """A prefill row appends all of `prefill_inputs`. A decode row runs its pending candidates and appends one."""

    sequence: SequenceState
    token_count: int
    prefill_inputs: Any = None  # token ids as a list or a CPU tensor [N], or embeddings [N, H]
    draft: DraftTree | None = None  # of a decode row with one candidate; it has `token_count` nodes

    @property
    def final_length(self) -> int:
        """The sequence's length after the step."""
        return self.sequence.length + (1 if self.prefill_inputs is None else self.token_count)
