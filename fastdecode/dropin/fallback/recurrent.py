"""The adapter for `Recurrent` models, whose state takes the role of a cache."""

from typing import Any

import torch
from torch import Tensor

from fastdecode.dropin.fallback.adapter import ModelAdapter, PrefillOutput, build_repeated_indices, gather_winners
from fastdecode.models.compat.torch_internals import concatenate_trees, tree_map_only
from fastdecode.models.recurrent import Recurrent


class RecurrentAdapter(ModelAdapter):
    def __init__(self, model: Recurrent, input_ids: Tensor, mask: Tensor | None, repeat_count: int) -> None:
        self.model, self.repeat_count = model, repeat_count
        self.input_ids, self.mask = input_ids[::repeat_count], None if mask is None else mask[::repeat_count].bool()
        self.state: Any = None
        self.candidate_hidden_states = torch.empty(0)

    def run_prefill(self, returns_states: bool) -> PrefillOutput:
        if self.mask is None or self.mask.all():
            hidden_states, self.state = self.model.body(self.input_ids, None)
            rows = list(hidden_states)
        else:  # a state cannot skip padding, so each row runs alone
            pairs = zip(self.input_ids, self.mask, strict=True)
            outputs = [self.model.body(token_ids[mask][None], None) for token_ids, mask in pairs]
            rows = [hidden_states[0] for hidden_states, _ in outputs]
            self.state = concatenate_trees([state for _, state in outputs], self.model.state_batch_dim)
        if self.repeat_count > 1:
            self.reorder_rows(build_repeated_indices(len(rows), self.repeat_count, self.input_ids.device))
        logits = self.model.head(torch.stack([row[-1] for row in rows]))
        output = PrefillOutput(logits, torch.cat(rows) if returns_states else None, [len(row) for row in rows])
        return output.repeat_rows(self.repeat_count)

    def forward_candidates(self, token_ids: Tensor) -> Tensor:
        row_count, candidate_count = token_ids.shape
        if candidate_count > 1:
            self.reorder_rows(build_repeated_indices(row_count, candidate_count, token_ids.device))
        hidden_states, self.state = self.model.body(token_ids.reshape(-1, 1), self.state)
        self.candidate_hidden_states = hidden_states.reshape(row_count, candidate_count, -1)
        return self.candidate_hidden_states

    def accept_winners(self, winners: Tensor | None) -> Tensor:
        row_count, candidate_count, _ = self.candidate_hidden_states.shape
        if winners is not None:
            self.reorder_rows(winners + candidate_count * torch.arange(row_count, device=winners.device))
        return self.model.head(gather_winners(self.candidate_hidden_states, winners))

    def reorder_rows(self, source_rows: Tensor) -> None:
        dim = self.model.state_batch_dim
        self.state = tree_map_only(Tensor, lambda tensor: tensor.index_select(dim, source_rows), self.state)
