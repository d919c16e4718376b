"""The rows of one call on a model that runs through an adapter, with the same sampler as the paged cache."""

from typing import Any

import torch
from torch import Tensor

from fastdecode.cache.hidden_states import HiddenStateCache, HiddenStats
from fastdecode.cache.kv_cache import compute_slots
from fastdecode.cache.spec import BLOCK_SIZE, count_blocks
from fastdecode.config import check_contrastive_parameters
from fastdecode.dropin.fallback.adapter import ModelAdapter, gather_winners
from fastdecode.dropin.session import SamplingSchedule, Session
from fastdecode.sampling.sampler import Sampler

RESERVED_OUTPUT_LENGTH = 128  # of the hidden state cache, which doubles when it is full


class FallbackSession(Session):
    def __init__(
        self, adapter: ModelAdapter, input_ids: Tensor, schedule: SamplingSchedule, hidden_stats: HiddenStats | None
    ) -> None:
        super().__init__(input_ids, schedule)
        self._adapter, self._hidden_stats = adapter, hidden_stats
        self._hidden_state_cache: HiddenStateCache | None = None

    def run_prefill(self) -> Tensor:
        params = self.schedule.params
        logits, states, lengths = self._adapter.run_prefill(returns_states=params.penalty_alpha is not None)
        self.schedule = self.schedule.limit_to_vocabulary(logits.shape[1])
        candidate_count = self.schedule.params.candidate_count
        self.sampler = Sampler(self.row_count, candidate_count, logits.shape[1], logits.device)
        self._initialize_sampler_rows()
        if states is not None:
            check_contrastive_parameters(params.penalty_alpha, candidate_count)
            self._cache_prompt_states(states, lengths)
        return logits

    def forward(self) -> tuple[Tensor, Tensor | None]:
        candidates, metadata = self.get_pending_tokens().clone(), self._build_metadata()
        states, winners = self._adapter.forward_candidates(candidates), None
        if (cache := self._hidden_state_cache) is not None and metadata.penalty_alpha is not None:
            if self._max_prompt_length + self.accepted_count >= self._block_tables.shape[1] * BLOCK_SIZE:
                self._grow_block_tables(cache, 2 * self._block_tables.shape[1])
            probs = self.sampler.get_candidate_probs(metadata.row_indices, candidates.shape[1])
            lengths = self._prompt_lengths + self.accepted_count
            winners = cache.select_and_append(probs, states, self._block_tables, lengths, metadata.penalty_alpha)
        winners = winners if candidates.shape[1] > 1 else None
        accepted_token_ids = gather_winners(candidates, winners)
        self.sampler.record_tokens(accepted_token_ids, metadata)
        self.accepted_count += 1
        return self._adapter.accept_winners(winners), None if winners is None else accepted_token_ids

    def reorder_rows(self, source_rows: Tensor) -> None:
        self._adapter.reorder_rows(source_rows)

    def export_cache(self, output_length: int) -> Any:
        return self._adapter.export_cache()

    def get_layer_outputs(self) -> dict[str, Any]:
        return self._adapter.get_layer_outputs()

    def _cache_prompt_states(self, states: Tensor, lengths: list[int]) -> None:
        cache = self._hidden_state_cache = HiddenStateCache(0, states.shape[1], states.dtype, states.device)
        cache.set_stats(self._hidden_stats)
        self._max_prompt_length = max(lengths)
        self._prompt_lengths = torch.tensor(lengths, dtype=torch.int32, device=states.device)
        self._grow_block_tables(cache, count_blocks(max(lengths) + RESERVED_OUTPUT_LENGTH))
        positions = torch.arange(max(lengths), device=states.device).expand(self.row_count, -1)
        slots = compute_slots(self._block_tables, positions)[positions < self._prompt_lengths[:, None]]
        cache.write_states(slots, states)

    def _grow_block_tables(self, cache: HiddenStateCache, width: int) -> None:
        """The rows' blocks are interleaved, so that growing appends blocks and moves none."""
        cache.grow_to(self.row_count * width)
        blocks = torch.arange(self.row_count * width, dtype=torch.int32, device=cache.states.device)
        self._block_tables = blocks.view(width, self.row_count).t().contiguous()
