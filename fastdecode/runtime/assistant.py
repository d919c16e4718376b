"""Drafts a chain of tokens for each sequence with a smaller model, which has its own runner and cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fastdecode.cache.manager import KVCacheManager
from fastdecode.models import families
from fastdecode.ops.step import select_top_candidates
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.speculative.config import SpeculationConfig
from fastdecode.speculative.context import DraftContext
from fastdecode.speculative.ngram_table import TOP_COUNT, sharpen_probs
from fastdecode.speculative.tree import DraftHint

_PREFILL_CHUNK = 1024
_TYPICAL_ACCEPTANCE = 0.75  # of an assistant's token, before its probability is known
_MAX_PROB = 0.95


@dataclass(slots=True)
class _AssistedSequence:
    sequence: SequenceState
    token_ids: list[int]  # in the cache, the last drafts included
    verified_length: int = 0  # of those, the ones that are not drafts


class AssistantDrafter:
    """`relative_cost` is the time of one of the assistant's passes over that of the model's."""

    def __init__(self, runner: ModelRunner, config: SpeculationConfig, vocab_size: int, relative_cost: float) -> None:
        self.runner, self._config, self._relative_cost = runner, config, relative_cost
        self._vocab_size = min(vocab_size, runner.model.vocab_size)
        self._manager = KVCacheManager(runner.model.cache_spec.group_windows, runner.kv_cache.block_counts)
        limits = families.get_context_limit(runner.model.config), families.get_static_rope_limit(runner.model.config)
        self._max_length = min(filter(None, limits), default=2**63)
        self._states: dict[DraftContext, _AssistedSequence] = {}
        self._free_rows = list(range(runner.sampler.row_count))

    def release_sequences(self, kept_contexts: Sequence[DraftContext | None]) -> None:
        for context in self._states.keys() - set(kept_contexts):
            sequence = self._states.pop(context).sequence
            self._manager.release_tables(sequence.block_tables)
            self._free_rows.append(sequence.row_index)

    def set_hints(self, contexts: Sequence[DraftContext], token_price: float, max_count: int | None = None) -> None:
        """Each chain has at least one token, and grows while the next one is expected to pay for its two passes."""
        max_count = min(self._config.assistant_token_count, max_count or self._config.assistant_token_count)
        contexts = [c for c in contexts if c.hint is None and len(c.token_ids) + max_count <= self._max_length]
        chains: dict[DraftContext, tuple[list[int], list[float]]] = {context: ([], []) for context in contexts}
        path_probs = dict.fromkeys(contexts, 1.0)
        rows = [self._schedule_new_tokens(context) for context in contexts]
        for count in itertools.count(1):
            if not rows:
                break
            logits = self.runner.execute_forward(rows)[0][:, : self._vocab_size].float().contiguous()
            top_probs, top_token_ids = (tensor.cpu().numpy() for tensor in select_top_candidates(logits, TOP_COUNT)[:2])
            extended = []
            for context, probs, token_id in zip(contexts, top_probs, top_token_ids[:, 0].tolist(), strict=True):
                prob = _MAX_PROB * float(sharpen_probs(probs, context.exponent)[0])
                chains[context][0].append(token_id)
                chains[context][1].append(prob)
                path_probs[context] *= prob
                price = token_price and context.speedup * (token_price + self._relative_cost / len(contexts))
                is_useful = path_probs[context] * _TYPICAL_ACCEPTANCE > price
                if (
                    is_useful
                    and probs[0] >= self._config.assistant_min_prob
                    and count < min(max_count, context.max_depth)
                ):
                    extended.append(context)
            contexts = extended
            rows = [self._schedule_draft(context, chains[context][0][-1]) for context in contexts]
        for context, chain in chains.items():
            context.hint = DraftHint(*chain)

    def _schedule_new_tokens(self, context: DraftContext) -> ScheduledRow:
        """Drops the rejected drafts, and schedules the tokens that the cache lacks. The last is always among them."""
        if context not in self._states:
            sequence = SequenceState(self._free_rows.pop(), self._manager.create_tables(), 0, SamplingParams())
            self._states[context] = _AssistedSequence(sequence, [])
        state, token_ids = self._states[context], context.token_ids
        length, end = state.verified_length, min(len(state.token_ids), len(token_ids) - 1)
        while length < end and state.token_ids[length] == token_ids[length]:
            length += 1
        state.sequence.length = length = min(length, end)
        state.token_ids[length:], state.verified_length = token_ids[length:], len(token_ids)
        # A model may have more embeddings than its assistant, as padding or for added tokens.
        new_ids = [min(token_id, self.runner.model.vocab_size - 1) for token_id in token_ids[length:]]
        self._allocate_slots(state.sequence, len(token_ids))
        *chunks, last_chunk = map(list, itertools.batched(new_ids, _PREFILL_CHUNK))
        for chunk in chunks:
            self.runner.execute_forward([ScheduledRow(state.sequence, len(chunk), chunk)])
        return ScheduledRow(state.sequence, len(last_chunk), last_chunk)

    def _schedule_draft(self, context: DraftContext, token_id: int) -> ScheduledRow:
        state = self._states[context]
        state.token_ids.append(token_id)
        self._allocate_slots(state.sequence, len(state.token_ids))
        self.runner.sampler.candidates[state.sequence.row_index, :1].fill_(token_id)
        return ScheduledRow(state.sequence, 1)

    def _allocate_slots(self, sequence: SequenceState, length: int) -> None:
        while not self._manager.allocate_slots(sequence.block_tables, length, length + 256):
            for pool in self._manager.pools:
                pool.grow_to(2 * pool.block_count)
            self.runner.grow_cache([pool.block_count for pool in self._manager.pools])
