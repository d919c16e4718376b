"""Continuous batching: requests join and leave between steps, and share each forward pass."""

import functools
import itertools
import logging
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.cache.hidden_states import HiddenStats
from fastdecode.cache.manager import KVCacheManager
from fastdecode.cache.state_snapshots import StateSnapshots
from fastdecode.config import MAX_CANDIDATES, ParameterValueError, check_integer
from fastdecode.engine.defaults import get_eos_token_ids
from fastdecode.engine.grammar import GrammarFactory
from fastdecode.engine.host_inputs import RepeatTrackerFactory, build_host_inputs
from fastdecode.engine.memory import CacheBudget, get_default_cache_bytes
from fastdecode.engine.output_processor import LaunchedStep, OutputProcessor
from fastdecode.engine.params import DecodingParams, Update
from fastdecode.engine.request import Request
from fastdecode.engine.scheduler import EngineStats, Scheduler
from fastdecode.engine.speculation import EngineSpeculation
from fastdecode.models import families
from fastdecode.models.weight_update import Weights
from fastdecode.runtime.loaded_model import LoadedModel
from fastdecode.runtime.recurrent_runner import create_model_runner
from fastdecode.runtime.sequence import ScheduledRow
from fastdecode.runtime.speculators import can_speculate
from fastdecode.sampling.metadata import HostInputs
from fastdecode.speculative.config import build_speculation_config
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.token_decoder import TokenDecoder

logger = logging.getLogger(__name__)

MAX_BATCH = 64
_STALE_CHECK_INTERVAL = 1.0  # seconds between two checks of the source model while the engine is busy
_CPU_PREFILL_CHUNK, _ACCELERATOR_PREFILL_CHUNK = 256, 2048


class Load(NamedTuple):
    running: int
    waiting: int
    cache_bytes: int  # of what requests hold: keys, values, hidden states and recurrent states


def _to_list(token_ids: Any) -> list[Any]:
    token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    return [] if token_ids is None else [token_ids] if isinstance(token_ids, int) else list(token_ids)


def _check_params(params: DecodingParams | None) -> DecodingParams:
    if not isinstance(params, DecodingParams | None):
        raise TypeError(f"params must be a DecodingParams, got {type(params).__name__}.")
    return DecodingParams() if params is None else params


class Engine:
    """Serves a snapshot of `model`, a decoder-only transformers model. For one thread at a time.

    At most `max_batch` requests run at once, and each step prefills at most `prefill_chunk` prompt tokens. A prompt
    and its output may have `max_length` tokens. `cache_bytes` is the budget for keys, values and hidden states.
    With `prefix_caching`, a request reuses the blocks of an earlier one with the same prefix and `cache_salt`.
    `hidden_stats` standardizes the penalty. `compile`, `max_graphs` and `speculate` are as for `Decoder`.
    `assistant_model` is a smaller model with the same tokenizer, which adds drafts.
    Grammars and stop strings need the `tokenizer`, whose EOS token then also ends an output.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        max_batch: int = MAX_BATCH,
        max_length: int | None = None,
        cache_bytes: int | None = None,
        prefill_chunk: int | None = None,
        prefix_caching: bool = True,
        hidden_stats: HiddenStats | None = None,
        compile: bool = False,
        max_graphs: int = 64,
        speculate: bool | int | None = None,
        assistant_model: Any = None,
    ) -> None:
        if not hasattr(inner_model := families.unwrap_model(model), "generation_config"):
            raise TypeError(f"model must be a transformers model that can generate, got {type(model).__name__}.")
        if not isinstance(prefix_caching, bool):
            raise TypeError(f"prefix_caching must be True or False, got {prefix_caching!r}.")
        check_integer("max_batch", max_batch, 1)
        check_integer("max_graphs", max_graphs, 0)
        speculation_config = build_speculation_config(speculate, assistant_model)
        context_limit = families.get_max_sequence_length(inner_model.config) or math.inf
        for name, value, maximum in (
            ("max_length", max_length, context_limit),
            ("cache_bytes", cache_bytes, math.inf),
            ("prefill_chunk", prefill_chunk, math.inf),
        ):
            if value is not None:
                check_integer(name, value, 1, maximum)
        self._loaded_model = loaded_model = LoadedModel(model, merges_adapters=True, compile=compile)
        self.model_support, self.generation_config = loaded_model.support, loaded_model.model.generation_config
        if (causal_lm := loaded_model.causal_lm) is None:
            reason = self.model_support.unsupported_reason
            raise ValueError(f"The engine cannot serve this model: {reason}. fastdecode.generate still runs it.")

        spec, length_limit = causal_lm.cache_spec, max_length or context_limit
        chunk = prefill_chunk or (_CPU_PREFILL_CHUNK if spec.device.type == "cpu" else _ACCELERATOR_PREFILL_CHUNK)
        self.vocab_size = causal_lm.vocab_size
        self.cache_bytes = cache_bytes or get_default_cache_bytes(spec.device)
        self._budget = CacheBudget(spec, self.cache_bytes, max_batch, length_limit, chunk)
        max_batch = self.max_batch = self._budget.row_count
        snapshot_slots = range(max_batch, max_batch + self._budget.snapshot_count * prefix_caching)
        self.max_length = int(min(length_limit, self._budget.get_max_length(1)))
        if not self.max_length:
            minimum = 2 * sum(self._budget.block_bytes) * (1 + 2 * bool(spec.states)) + 2 * spec.state_bytes
            raise ValueError(f"cache_bytes must be at least {minimum} for this model, got {self.cache_bytes}.")
        with torch.inference_mode():
            self._runner = create_model_runner(
                causal_lm,
                self._budget.block_counts,
                snapshot_slots.stop,
                max_rows=max_batch,
                max_candidate_count=MAX_CANDIDATES,
                max_graphs=max_graphs,
                has_finite_padding=False,
            )
            self._runner.enable_hidden_states(hidden_stats)
        snapshots = StateSnapshots(snapshot_slots) if spec.states else None
        cache_manager = KVCacheManager(spec.group_windows, self._budget.block_counts, snapshots)
        self._scheduler = Scheduler(cache_manager, max_batch, chunk, prefix_caching)
        self._output_processor = OutputProcessor(self._scheduler, causal_lm)
        self._launched_steps: list[LaunchedStep] = []
        self._speculation: EngineSpeculation | None = None
        if speculation_config is not None and can_speculate(causal_lm):
            with torch.inference_mode():
                parts = self._runner, self._scheduler, self._output_processor
                self._speculation = EngineSpeculation(speculation_config, *parts)
        elif assistant_model is not None:
            raise ValueError(f"assistant_model cannot draft for a vocabulary of {self.vocab_size} tokens.")
        self.tokenizer, self.model_type = tokenizer, inner_model.config.model_type
        self._grammar_factory = GrammarFactory(tokenizer)
        self._tracker_factory = RepeatTrackerFactory(tokenizer, self.vocab_size)
        eos_token_ids = _to_list(self.generation_config.eos_token_id)
        if tokenizer is not None:
            eos_token_ids = get_eos_token_ids(self.generation_config, tokenizer)
        self._eos_token_ids = [token for token in eos_token_ids if 0 <= token < self.vocab_size]
        self._request_ids = itertools.count()
        self._next_stale_check = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._output_processor.has_updates)

    @property
    def load(self) -> Load:
        scheduler = self._scheduler
        pools = zip(scheduler.cache.pools, self._budget.block_bytes, strict=True)
        used_bytes = sum(pool.used_count * block_bytes for pool, block_bytes in pools)
        used_bytes += len(scheduler.running) * self._budget.row_state_bytes
        return Load(len(scheduler.running), len(scheduler.waiting), used_bytes)

    @property
    def stats(self) -> EngineStats:
        return self._scheduler.stats

    def get_max_length(self, params: DecodingParams) -> int:
        """The most tokens, of prompt and output together, that a request with `params` may have."""
        return min(self.max_length, self._budget.get_max_length(params.count_candidates(self.vocab_size)))

    def add(self, token_ids: Sequence[int], params: DecodingParams | None = None) -> int:
        """Queues a request and returns its id. Raises for one that could never run."""
        return self.enqueue_request(self.create_request(token_ids, params))

    def add_group(self, token_ids: Sequence[int], params: DecodingParams | None = None) -> list[int]:
        """Queues a request for each of `params.n` outputs, and returns their ids. They share the prompt's blocks."""
        return [*map(self.enqueue_request, self.create_requests(token_ids, params))]

    def create_requests(self, token_ids: Sequence[int], params: DecodingParams | None = None) -> list[Request]:
        """The validation half of `add_group`. Any thread may call it."""
        first_params, *other_params = _check_params(params).split_outputs()
        requests = [self.create_request(token_ids, first_params)]
        for output_index, output_params in enumerate(other_params, 1):
            requests.append(self.create_request(token_ids, output_params, requests[0]))
            requests[-1].output_index = output_index
        return requests

    def create_request(
        self, token_ids: Sequence[int], params: DecodingParams | None = None, parent: Request | None = None
    ) -> Request:
        """The validation half of `add`. Any thread may call it.

        `parent` is an earlier request with the same prompt, whose blocks this one shares instead of prefilling.
        """
        params = _check_params(params)
        if params.n > 1:
            raise ParameterValueError(f"n={params.n} makes several requests, each with an id. Call add_group.", "n")
        if parent is None and (not self.has_work or time.monotonic() > self._next_stale_check):
            self._next_stale_check = time.monotonic() + _STALE_CHECK_INTERVAL
            self._loaded_model.warn_if_stale()
        if isinstance(token_ids, (str, bytes, int)):
            raise TypeError(f"token_ids must be a list of ids, got a {type(token_ids).__name__}. Tokenize the prompt.")
        if params.penalty_alpha and (reason := self.model_support.contrastive_unsupported_reason):
            raise ParameterValueError(f"penalty_alpha cannot be used with this model: {reason}.", "penalty_alpha")
        prompt = _to_list(token_ids)
        self._check_length(len(prompt), params)
        eos_token_ids = self._eos_token_ids if params.eos_token_id is None else _to_list(params.eos_token_id)
        for name, ids in (
            ("the prompt", prompt),
            ("eos_token_id", eos_token_ids),
            ("stop_token_ids", params.stop_token_ids or ()),
            ("logit_bias", params.logit_bias or ()),
        ):
            for token in ids:
                if type(token) is not int or not 0 <= token < self.vocab_size:
                    check_integer(f"A token id in {name}", token, 0, self.vocab_size - 1)
        seed = secrets.randbits(63) if params.seed is None else (int(params.seed) + 2**63) % 2**64 - 2**63
        sampling_params = params.build_sampling_params(self.vocab_size, seed, eos_token_ids)
        request = Request(next(self._request_ids), prompt, params, sampling_params, parent)
        request.grammar = self._grammar_factory.create_matcher(params, sampling_params.eos_token_ids)
        request.repeat_tracker = self._tracker_factory.create_tracker(params, prompt)
        if params.stop:
            request.detokenizer = IncrementalDetokenizer(
                self._token_decoder, prompt, params.stop, params.min_new_tokens
            )
        if parent is not None and (parent.token_ids[: parent.prompt_length], parent.root_key) != (
            prompt,
            request.root_key,
        ):
            raise ValueError("parent must have the same prompt, cache_salt and decoding method as the new request.")
        return request

    def enqueue_request(self, request: Request) -> int:
        """The queueing half of `add`."""
        self._scheduler.add_request(request)
        return request.id

    def abort(self, request_id: int) -> bool:
        """Frees a request's row and blocks at once; it gets no more updates. Returns False if it had already ended."""
        running = (request for request in self._scheduler.running if request.id == request_id)
        if (request := self._scheduler.waiting.get(request_id) or next(running, None)) is not None:
            self._scheduler.remove_request(request)
            self._output_processor.discard_updates(request_id)
        return request is not None

    def update_weights(self, weights: Weights) -> None:
        """Copies a model, a state dict or (name, tensor) pairs into the engine, in place. Invalid ones change nothing.

        The prefix cache is cleared. A running request keeps its tokens, and its context is recomputed.
        """
        with torch.inference_mode():
            self._process_steps(len(self._launched_steps))
        self._loaded_model.update_weights(weights)
        self._scheduler.reset_cache()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Runs one forward pass: one or more tokens for each decoding request, and the next chunks of prompts.

        On a GPU it launches that pass and returns the updates of the previous one, so the device is never idle.
        """
        if (speculation := self._speculation) is not None:
            if speculation.run_device_step(lambda: self._process_steps(len(self._launched_steps))):
                return self._output_processor.take_updates()
            if speculation.needs_latest_tokens():
                self._process_steps(len(self._launched_steps))
        requests, rows, admitted = self._scheduler.schedule_step()
        can_draft = bool(rows) and rows[-1].prefill_inputs is None and not self._launched_steps
        previous_steps = list(self._launched_steps)
        try:
            if not (speculation is not None and can_draft and speculation.run_host_step(requests, rows)):
                self._launch_step(requests, rows, admitted)
        except Exception:
            logger.exception("A step of %d requests failed. Running each of them separately.", len(rows))
            self._process_steps(len(self._launched_steps))
            self._launch_separately(requests, rows)
        else:
            previous_count = sum(step is previous for step in self._launched_steps for previous in previous_steps)
            self._process_steps(previous_count if self._runner.is_asynchronous else len(self._launched_steps))
        return self._output_processor.take_updates()

    @functools.cached_property
    def _token_decoder(self) -> TokenDecoder:
        if self.tokenizer is None:
            raise ParameterValueError("stop needs the tokenizer. Pass it: Engine(model, tokenizer=tokenizer).", "stop")
        return TokenDecoder(self.tokenizer)

    def _check_length(self, prompt_length: int, params: DecodingParams) -> None:
        if not prompt_length:
            raise ParameterValueError("The prompt has no tokens. Give at least one.", "prompt")
        if prompt_length + params.max_new_tokens > (max_length := self.get_max_length(params)):
            memory_limit = self._budget.get_max_length(params.count_candidates(self.vocab_size))
            raise ValueError(
                f"The prompt's {prompt_length} tokens and {params.max_new_tokens} new ones exceed the "
                f"{'context' if max_length < memory_limit else 'memory'} limit of {max_length} tokens. Shorten the "
                "prompt, or request fewer."
            )

    def _launch_step(self, requests: list[Request], rows: list[ScheduledRow], new_requests: list[Request]) -> None:
        """`new_requests` are those whose rows in the sampler must be initialized."""
        self._runner.copy_blocks(self._scheduler.cache.pending_copies)
        for request in new_requests:
            if (sequence := request.sequence) is not None:
                known_ids = request.token_ids[: max(sequence.length, request.prefill_length)]
                prompt, output = known_ids[: request.prompt_length], known_ids[request.prompt_length :]
                self._runner.sampler.initialize_row(sequence.row_index, request.sampling_params, prompt, output)
        final_lengths = [row.final_length for row in rows]
        if any(request.sampling_params.needs_host for request in requests):
            self._launch_masked_step(requests, rows, final_lengths)
        elif rows:
            self._launched_steps.append(LaunchedStep(requests, rows, final_lengths, *self._runner.execute_step(rows)))

    def _launch_masked_step(self, requests: list[Request], rows: list[ScheduledRow], final_lengths: list[int]) -> None:
        """While the forward pass runs, the host reads the previous step's tokens and computes masks and biases."""

        def build_inputs(accepted_token_ids: Tensor | None) -> HostInputs:
            self._process_steps(len(self._launched_steps))
            return build_host_inputs(requests, rows, accepted_token_ids, self.vocab_size)

        try:
            outputs = self._runner.execute_masked_step(rows, build_inputs)
        except Exception as error:
            if rows[0].sequence.length < final_lengths[0]:  # the pass has not run, so the rows can run again
                raise
            for request in requests:
                if not request.is_finished:
                    self._output_processor.fail_request(request, error)
        else:
            self._launched_steps.append(LaunchedStep(requests, rows, final_lengths, *outputs))

    def _launch_separately(self, requests: list[Request], rows: list[ScheduledRow]) -> None:
        """After a step has raised: runs each of its rows alone, so that only the requests that raise fail."""
        for request, row in zip(requests, rows, strict=True):
            if not request.is_finished:
                try:
                    self._launch_step([request], [row], [request])
                except Exception as error:
                    self._output_processor.fail_request(request, error)
                self._process_steps(len(self._launched_steps))

    def _process_steps(self, count: int) -> None:
        for _ in range(count):
            self._output_processor.process_step(self._launched_steps.pop(0))
