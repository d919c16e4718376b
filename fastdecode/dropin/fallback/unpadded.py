"""Contrastive search on a padded batch, for models whose results padding would change."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdecode.dropin.fallback.adapter import ModelAdapter, PrefillOutput
from fastdecode.models.compat.transformers_internals import CACHE_NAMES

_PER_TOKEN_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "inputs_embeds")


class UnpaddedAdapter(ModelAdapter):
    """Runs each group of equally long rows, without padding, on an adapter from `create_adapter`. It has no cache."""

    def __init__(
        self,
        create_adapter: Callable[[Tensor, dict[str, Any]], ModelAdapter],
        input_ids: Tensor,
        kwargs: dict[str, Any],
    ) -> None:
        mask = kwargs["attention_mask"].bool()
        lengths = mask.sum(1)
        self.groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
        self.row_order = torch.cat(self.groups).argsort()

        def select_rows(name: str, value: Any, rows: Tensor) -> Any:
            if name in CACHE_NAMES:
                return copy.deepcopy(value)
            if not isinstance(value, Tensor) or len(value) != len(input_ids):
                return value
            if name in _PER_TOKEN_INPUTS and value.shape[1]:
                return value[rows][mask[rows]].unflatten(0, (len(rows), -1))
            return value[rows]

        self.adapters = [
            create_adapter(
                select_rows(_PER_TOKEN_INPUTS[0], input_ids, rows),
                {name: select_rows(name, value, rows) for name, value in kwargs.items()},
            )
            for rows in self.groups
        ]

    def _map_groups(self, function: Callable[[ModelAdapter, Tensor], Tensor]) -> Tensor:
        return torch.cat([function(*pair) for pair in zip(self.adapters, self.groups, strict=True)])[self.row_order]

    def run_prefill(self, returns_states: bool) -> PrefillOutput:
        outputs = [adapter.run_prefill(returns_states=True) for adapter in self.adapters]
        row_states = [
            states for output in outputs if output.states is not None for states in output.states.split(output.lengths)
        ]
        row_states = [row_states[row] for row in self.row_order.tolist()]
        return PrefillOutput(
            torch.cat([output.logits for output in outputs])[self.row_order],
            torch.cat(row_states),
            list(map(len, row_states)),
        )

    def forward_candidates(self, token_ids: Tensor) -> Tensor:
        return self._map_groups(lambda adapter, rows: adapter.forward_candidates(token_ids[rows]))

    def accept_winners(self, winners: Tensor | None) -> Tensor:
        return self._map_groups(
            lambda adapter, rows: adapter.accept_winners(None if winners is None else winners[rows])
        )

    def reorder_rows(self, rows: Tensor) -> None:
        raise NotImplementedError("Beam search pads as transformers does, so it never takes this adapter.")
