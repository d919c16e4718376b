"""The tensors that describe one forward pass."""

from typing import NamedTuple

from torch import Tensor

from fastdecode.ops.paged_attention import AttentionMetadata


class ForwardBatch(NamedTuple):
    """T tokens in B ragged rows. Each row is a token tree that extends the row's context.

    The D decode rows come first, and their trees are their candidates or their drafts. A prefill row's tree is a chain
    of prompt tokens. `AttentionMetadata` defines the fields that it shares with this class.
    """

    candidate_indices: Tensor | None  # [decode tokens] int64, in the sampler's flattened table of candidates
    draft_token_ids: Tensor | None  # [decode tokens] int64; -1 for a candidate
    prefill_inputs: Tensor | None  # the prefill rows' token ids [N] or embeddings [N, H]
    positions: Tensor  # [T] int64
    subtree_ends: Tensor  # [T] int32
    query_starts: Tensor  # [B + 1] int32
    context_lengths: Tensor  # [B] int32
    block_tables: Tensor  # [groups, B, N] int32
    slots: Tensor  # [groups, T] int64
    # [B] int64: the last token of a prefill row, and the first of a decode row, followed by all draft tokens.
    # None if every row is one token.
    logit_indices: Tensor | None
    # For contrastive selection. [D, K] int64: each decode row's candidates, padded with its first one.
    tree_indices: Tensor | None
    hidden_state_lengths: Tensor | None  # [D] int32; -1 for a row that caches no hidden states
    hidden_state_slots: Tensor | None  # [N] int64, for the prefill tokens; slot 0 if the row caches none
    decode_row_count: int
    max_tree_size: int
    max_chunk_length: int

    def get_attention_metadata(self, group: int) -> AttentionMetadata:
        return AttentionMetadata(
            self.query_starts,
            self.context_lengths,
            self.block_tables[group],
            self.positions,
            self.slots[group],
            self.subtree_ends,
            self.decode_row_count,
            self.max_tree_size,
            self.max_chunk_length,
        )
