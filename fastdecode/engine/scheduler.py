"""Decides which tokens of which requests run in a step, and gives them blocks. No tensors."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

from fastdecode.cache.manager import BlockTables, KVCacheManager
from fastdecode.cache.spec import BLOCK_SIZE, count_blocks, count_window_blocks
from fastdecode.config import MAX_CANDIDATES
from fastdecode.engine.request import Request
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.speculative.context import SpeculationStats

MAX_SELECTION_SIZE = 2 * MAX_CANDIDATES  # rows x the largest candidate count; it bounds a step's activations
_RESERVED_OUTPUT_LENGTH = 1024  # tokens of output for which a run of consecutive blocks is preferred
_AGEING_DIVISOR = 8  # a step of waiting counts as this fraction of a prefill chunk off a prompt's length


@dataclass
class EngineStats(SpeculationStats):
    """Counters since the engine was created."""

    prefix_cache_query_token_count: int = 0  # prompt tokens that were looked up
    prefix_cache_hit_token_count: int = 0
    preemption_count: int = 0


class SchedulerOutput(NamedTuple):
    requests: list[Request]
    rows: list[ScheduledRow]  # the decode rows come first
    admitted: list[Request]


class Scheduler:
    """Every decoding request runs in each step, beside up to `prefill_chunk` prompt tokens.

    Prompts go shortest remaining first, with ageing. When blocks run out, the most recently admitted request is
    preempted and later recomputed.
    """

    def __init__(self, cache: KVCacheManager, max_batch: int, prefill_chunk: int, prefix_caching: bool) -> None:
        self.cache, self.stats = cache, EngineStats()
        self.running: list[Request] = []  # in order of admission
        self.waiting: dict[int, Request] = {}
        self._prefill_chunk, self._prefix_caching = prefill_chunk, prefix_caching
        self._queue: list[tuple[float, int]] = []  # a heap of priorities and ids; removed requests are skipped
        self._free_rows = list(reversed(range(max_batch)))
        self._step_index = 0
        self._has_preempted = False  # since the last step was scheduled
        self._saves_states = prefix_caching and cache.snapshots is not None

    @property
    def is_decoding_only(self) -> bool:
        """Whether the next step is sure to have no prefill row."""
        return not (self.waiting and self._free_rows) and not any(map(self._count_unprefilled, self.running))

    def add_request(self, request: Request) -> None:
        self.waiting[request.id], request.arrival_step, parent = request, self._step_index, request.parent
        if parent is not None and not parent.is_prefilled and (parent.id in self.waiting or parent in self.running):
            parent.children.append(request)
        else:
            self._enqueue_request(request)

    def remove_request(self, request: Request) -> None:
        request.is_finished = True
        if self.waiting.pop(request.id, None) is None:
            self._release_sequence(request)
        self._enqueue_children(request)

    def reset_cache(self) -> None:
        """Discards every cached key and value. The running requests are recomputed. No step may be in flight."""
        for request in list(self.running):
            self._release_sequence(request)
            self.waiting[request.id] = request
            heapq.heappush(self._queue, (-math.inf, request.id))  # ahead of the requests that have not started
        for request in self.waiting.values():
            if not request.has_emitted:
                request.prompt_logprobs.clear()
        self.cache.clear_prefix_cache()

    def confirm_step(self, request: Request, length: int) -> None:
        """Records that the first `length` tokens of the running `request` are in the cache, and on the host."""
        assert request.sequence is not None
        tables = request.sequence.block_tables
        if self._prefix_caching and request.is_cacheable and length // BLOCK_SIZE > request.cached_block_count:
            indices = range(request.cached_block_count, length // BLOCK_SIZE)
            self.cache.cache_blocks(tables, request.update_block_keys(), indices)
            request.cached_block_count = indices.stop
        if len(tables) > 1:
            self.cache.release_behind_windows(tables, length - bool(request.children))  # a fork needs one token more
        if length >= request.prompt_length:
            request.is_prefilled = True
            self._enqueue_children(request)

    def schedule_step(self) -> SchedulerOutput:
        self._step_index += 1
        output = SchedulerOutput([], [], [])
        if self._saves_states:
            self._save_states()
        self._schedule_decodes(output)
        # A preempted request may have a token in flight, so it is admitted again in a later step.
        while not self._schedule_prefills(output, can_admit=not self._has_preempted):
            self.preempt_newest_request()
        self._has_preempted = False
        return output

    def _save_states(self) -> None:
        """Snapshots the recurrent state of each prefill whose last chunk ended at a block boundary."""
        for request in self.running:
            sequence = request.sequence
            if sequence is not None and request.is_cacheable and self._count_unprefilled(request):
                block_count, remainder = divmod(sequence.length, BLOCK_SIZE)
                if block_count and not remainder:
                    self.cache.save_state(request.update_block_keys()[block_count - 1], sequence.row_index)

    def _schedule_decodes(self, output: SchedulerOutput) -> None:
        for request in list(self.running):
            sequence, candidate_count = request.sequence, request.sampling_params.candidate_count
            if sequence is None or sequence.length < request.prefill_length:
                continue
            if sequence.length + (candidate_count == 1) >= request.max_length:  # its last token is in flight
                continue
            while request.sequence is not None and not self.allocate_slots(request, sequence.length + candidate_count):
                self.preempt_newest_request()
            if request.sequence is not None:
                output.requests.append(request)
                output.rows.append(ScheduledRow(sequence, candidate_count))
                self.stats.decode_pass_count += candidate_count == 1

    def _schedule_prefills(self, output: SchedulerOutput, can_admit: bool) -> bool:
        """Returns False if the step is empty because the running prefills hold each other's blocks."""
        token_budget, is_blocked = self._prefill_chunk, False
        prefilling = sorted((r for r in self.running if self._count_unprefilled(r)), key=self._get_priority)
        while token_budget:
            waiting = self._peek_queue() if can_admit else None
            if waiting is not None and not (prefilling and self._get_priority(prefilling[0]) <= self._queue[0]):
                if not (can_admit := self._admit_request(waiting)):
                    continue
                output.admitted.append(request := waiting)
            elif prefilling:
                request = prefilling.pop(0)
            else:
                break
            sequence = request.sequence
            assert sequence is not None
            end = sequence.length + min(token_budget, self._count_unprefilled(request))
            boundary = min(end, request.prefill_length - 1) // BLOCK_SIZE * BLOCK_SIZE
            if self._saves_states and boundary > sequence.length:
                end = boundary
            if not self.allocate_slots(request, end):
                is_blocked, can_admit = True, False
                continue
            output.requests.append(request)
            output.rows.append(ScheduledRow(sequence, end - sequence.length, request.token_ids[sequence.length : end]))
            token_budget -= end - sequence.length
            request.arrival_step += 1
        return bool(output.rows) or not is_blocked or len(self.running) == 1

    @staticmethod
    def _count_unprefilled(request: Request) -> int:
        return 0 if request.sequence is None else max(0, request.prefill_length - request.sequence.length)

    def _get_priority(self, request: Request, token_count: int | None = None) -> tuple[float, int]:
        """Lower runs first. Every request ages at one rate, so the step of arrival stands in for the age."""
        token_count = self._count_unprefilled(request) if token_count is None else token_count
        return token_count + request.arrival_step * self._prefill_chunk / _AGEING_DIVISOR, request.id

    def _enqueue_request(self, request: Request) -> None:
        token_count = len(request.token_ids) - BLOCK_SIZE * self.cache.count_cached_blocks(self._get_hit_keys(request))
        heapq.heappush(self._queue, self._get_priority(request, 1 if self._can_fork(request) else token_count))

    def _enqueue_children(self, request: Request) -> None:
        children, request.children = request.children, []
        for child in children:
            if child.id in self.waiting:
                self._enqueue_request(child)

    def _peek_queue(self) -> Request | None:
        while self._queue and self._queue[0][1] not in self.waiting:
            heapq.heappop(self._queue)
        return self.waiting[self._queue[0][1]] if self._queue else None

    def _get_hit_keys(self, request: Request) -> list[bytes]:
        """The keys of the blocks that may come from the cache. The last token is always computed, for its logits."""
        if not self._prefix_caching or request.needs_prompt_logprobs:
            return []
        return request.update_block_keys()[: (len(request.token_ids) - 1) // BLOCK_SIZE]

    def _can_fork(self, request: Request) -> bool:
        if self.cache.snapshots is not None:  # the parent's recurrent state is past the prompt
            return False
        parent = request.parent
        if parent is None or parent.sequence is None or request.needs_prompt_logprobs:
            return False
        return parent.is_cacheable and parent.is_prefilled and parent.sequence.length >= request.prompt_length

    def _admit_request(self, request: Request) -> bool:
        """Starts the head of the queue if a row is free and the blocks suffice for all admitted prompts."""
        batch = [*self.running, request]
        selection_size = len(batch) * max(other.sampling_params.candidate_count for other in batch)
        if not self._free_rows or selection_size > max(MAX_SELECTION_SIZE, len(batch)):
            return False
        keys = self._get_hit_keys(request)
        tables, length = self.cache.acquire_cached_blocks(keys), request.prompt_length - 1
        can_fork = self._can_fork(request)
        if self.running and not self._has_blocks_for(request, length if can_fork else len(tables[0]) * BLOCK_SIZE):
            self.cache.release_tables(tables)
            return False
        if can_fork and (forked := self._fork_parent(request, length)) is not None:
            self.cache.release_tables(tables)
            tables = forked
        else:
            length = len(tables[0]) * BLOCK_SIZE
        if request.cached_token_count is None:
            request.cached_token_count = length
            self.stats.prefix_cache_query_token_count += request.prompt_length * self._prefix_caching
            self.stats.prefix_cache_hit_token_count += length * self._prefix_caching
        heapq.heappop(self._queue)
        self.running.append(self.waiting.pop(request.id))
        row_index, params = self._free_rows.pop(), request.sampling_params
        if tables[0] and not can_fork:
            self.cache.restore_state(keys[len(tables[0]) - 1], row_index)
        request.sequence = SequenceState(row_index, tables, request.prompt_length, params, length)
        request.prefill_length, request.cached_block_count = len(request.token_ids), length // BLOCK_SIZE
        request.parent = None
        return True

    def _fork_parent(self, request: Request, length: int) -> BlockTables | None:
        assert request.parent is not None and request.parent.sequence is not None
        return self.cache.fork_tables(request.parent.sequence.block_tables, length, self._get_expected_length(request))

    def _has_blocks_for(self, request: Request, cached_length: int) -> bool:
        """Whether `request` fits beside the prefills in progress, with a spare block for each running request."""
        token_counts = [len(request.token_ids) - cached_length, *map(self._count_unprefilled, self.running)]
        for pool, window in zip(self.cache.pools, self.cache.windows, strict=True):
            limit = count_window_blocks(window, 1, 2 * self._prefill_chunk) if window else pool.block_count
            if pool.available_count < sum(1 + min(count_blocks(count), limit) for count in token_counts):
                return False
        return True

    @staticmethod
    def _get_expected_length(request: Request) -> int:
        length = min(request.max_length, len(request.token_ids) + _RESERVED_OUTPUT_LENGTH)
        return length + request.sampling_params.candidate_count

    def allocate_slots(self, request: Request, length: int) -> bool:
        assert request.sequence is not None
        tables = request.sequence.block_tables
        if length <= len(tables[0]) * BLOCK_SIZE:
            return True
        return self.cache.allocate_slots(tables, length, self._get_expected_length(request))

    def preempt_newest_request(self) -> None:
        self._release_sequence(request := self.running[-1])
        self.stats.preemption_count += 1
        self._has_preempted = True
        self.waiting[request.id] = request
        self._enqueue_request(request)

    def _release_sequence(self, request: Request) -> None:
        assert request.sequence is not None
        self.running.remove(request)
        self.cache.release_tables(request.sequence.block_tables)
        self._free_rows.append(request.sequence.row_index)
        request.sequence = None
