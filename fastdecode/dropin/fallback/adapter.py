"""What a fallback session needs from a model."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class PrefillOutput(NamedTuple):
    logits: Tensor  # [B, V], of each row's next token
    states: Tensor | None  # [sum(lengths), H]: the rows' last hidden states, concatenated without padding
    lengths: list[int]

    def repeat_rows(self, count: int) -> "PrefillOutput":
        if count == 1:
            return self
        states = self.states
        if states is not None:
            states = torch.cat([row for row in states.split(self.lengths) for _ in range(count)])
        lengths = [length for length in self.lengths for _ in range(count)]
        return PrefillOutput(self.logits.repeat_interleave(count, 0), states, lengths)


class ModelAdapter(Protocol):
    """A batch of sequences on one model."""

    def run_prefill(self, returns_states: bool) -> PrefillOutput:
        """Runs the prompts."""

    def forward_candidates(self, token_ids: Tensor) -> Tensor:
        """[B, K] -> [B, K, H]: the last hidden state that each token would have as its row's next."""

    def accept_winners(self, winners: Tensor | None) -> Tensor:
        """Keeps candidate `winners[b]` of each row, or its only one if None. Returns the next logits [B, V]."""

    def reorder_rows(self, source_rows: Tensor) -> None:
        """Row i continues the sequence of row `source_rows[i]`, which has the same prompt."""

    def export_cache(self) -> Any:
        """A transformers cache of all but the last output token, or None if the model has none."""
        return None

    def get_layer_outputs(self) -> dict[str, Any]:
        """The hidden states and attentions behind the latest logits, if they were requested."""
        return {}


def gather_winners(candidates: Tensor, winners: Tensor | None) -> Tensor:
    """[B, K, ...] -> [B, ...]"""
    if winners is None:
        return candidates[:, 0]
    index = winners.view(-1, *[1] * (candidates.dim() - 1)).expand(-1, 1, *candidates.shape[2:])
    return candidates.gather(1, index)[:, 0]


def build_repeated_indices(row_count: int, repeat_count: int, device: torch.device) -> Tensor:
    """0, 0, 1, 1, ... for `repeat_count=2`."""
    return torch.arange(row_count * repeat_count, device=device) // repeat_count
