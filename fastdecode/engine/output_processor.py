"""Turns a step's output into updates, and tells the scheduler what the step has confirmed."""

import itertools
import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.engine.params import Logprob, Update
from fastdecode.engine.request import Request
from fastdecode.engine.scheduler import Scheduler
from fastdecode.models.causal_lm import CausalLM
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.runtime.step_output import AsyncStepOutput, StepOutput
from fastdecode.sampling.logprobs import compute_logprobs
from fastdecode.sampling.sampler import INVALID_LOGITS

logger = logging.getLogger(__name__)

_LOGITS_CHUNK = 64  # prompt tokens whose logits exist at once


class LaunchedStep(NamedTuple):
    requests: list[Request]
    rows: list[ScheduledRow]
    final_lengths: list[int]
    output: AsyncStepOutput
    hidden_states: Tensor | None  # [T, H], if the step has prefill rows


def _build_logprobs(token_ids: list[int], values: list[float], top_start: int, top_count: int) -> dict[int, Logprob]:
    """The `Logprob` of each token before `top_start`, from a row of `LogprobTensors`."""
    top = dict(zip(token_ids[top_start:][:top_count], values[top_start:], strict=False))
    return {token: Logprob(value, top) for token, value in zip(token_ids[:top_start], values, strict=False)}


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, model: CausalLM) -> None:
        self._scheduler, self._model = scheduler, model
        self._updates: list[Update] = []
        self._last_updates: dict[int, Update] = {}  # of those, by request

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def take_updates(self) -> list[Update]:
        updates, self._updates, self._last_updates = self._updates, [], {}
        return updates

    def discard_updates(self, request_id: int) -> None:
        """Updates remain between steps only after `Engine.update_weights`."""
        self._updates = [update for update in self._updates if update.request_id != request_id]

    def fail_request(self, request: Request, error: BaseException) -> None:
        logger.error("Request %d failed: %s", request.id, error, exc_info=error if error.__traceback__ else None)
        self._emit_update(request, Update(request.id, finish_reason="error", error=f"{type(error).__name__}: {error}"))

    def process_step(self, step: LaunchedStep) -> None:
        """Waits for `step`. A request that has finished since its launch is skipped."""
        output, token_end = step.output.get_result(), 0
        top_start = max(request.sampling_params.candidate_count for request in step.requests)
        for index, (request, row, length) in enumerate(zip(*step[:3], strict=True)):
            token_end += row.token_count
            if request.is_finished:
                continue
            try:
                if request.needs_prompt_logprobs and step.hidden_states is not None:
                    self._append_prompt_logprobs(
                        request, step.hidden_states[token_end - row.token_count : token_end], length
                    )
                self._process_row(request, row, length, output, index, top_start)
            except Exception as error:
                self.fail_request(request, error)

    def process_path(self, request: Request, sequence: SequenceState, output: StepOutput, path: list[int]) -> None:
        """Emits the tokens of the accepted nodes `path`, which are rows of `output`, until the request finishes."""
        try:
            for node in itertools.takewhile(lambda _: not request.is_finished, path):
                self._process_row(request, ScheduledRow(sequence, 1), len(request.token_ids), output, node, 1)
        except Exception as error:
            self.fail_request(request, error)

    def _process_row(
        self, request: Request, row: ScheduledRow, length: int, output: StepOutput, index: int, top_start: int
    ) -> None:
        is_contrastive, token_id = request.sampling_params.candidate_count > 1, None
        if is_contrastive and row.prefill_inputs is None:
            request.token_ids.append(token_id := output.accepted_token_ids[index])
        request.is_cacheable &= not output.is_invalid[index]
        if request.sequence is row.sequence:  # unless it was preempted after the launch
            self._scheduler.confirm_step(request, length)
        if token_id is not None:
            self._emit_token(request, token_id)
        if request.is_finished or length < len(request.token_ids):  # or more prefill chunks follow
            return
        if not request.params.max_new_tokens:
            self._emit_update(request, Update(request.id, finish_reason="length"))
            return
        if output.is_invalid[index]:
            prefix = f"Cannot sample output token {request.output_length + 1}"
            if request.grammar is not None and request.grammar.error is not None:
                raise ValueError(f"{prefix}. {request.grammar.error}")
            raise ValueError(f"{prefix}: the logits {INVALID_LOGITS}")
        if (top_count := request.params.logprobs) is not None:
            token_ids, values = output.logprob_token_ids[index], output.logprobs[index]
            request.candidate_logprobs = _build_logprobs(token_ids, values, top_start, top_count)
        if not is_contrastive:
            request.token_ids.append(output.sampled_token_ids[index])
            self._emit_token(request, request.token_ids[-1])

    def _append_prompt_logprobs(self, request: Request, hidden_states: Tensor, end: int) -> None:
        """`hidden_states` are those of the prompt positions before `end`. Each predicts the token after it."""
        first, top_count = end - len(hidden_states), request.params.prompt_logprobs or 0
        end = min(end, request.prompt_length - 1)
        for start in range(len(request.prompt_logprobs), end, _LOGITS_CHUNK):
            stop = min(start + _LOGITS_CHUNK, end)
            logits = self._model.lm_head(hidden_states[start - first : stop - first]).float()
            targets = torch.tensor(request.token_ids[start + 1 : stop + 1], device=logits.device)
            rows = (tensor.tolist() for tensor in compute_logprobs(logits, targets[:, None], top_count))
            for token_ids, values in zip(*rows, strict=True):
                if math.isnan(values[0]):
                    raise ValueError(f"Cannot compute prompt_logprobs: the logits {INVALID_LOGITS}")
                request.prompt_logprobs += _build_logprobs(token_ids, values, 1, top_count).values()

    def _emit_token(self, request: Request, token_id: int) -> None:
        update = Update(request.id, [token_id])
        if request.grammar is not None:
            request.grammar.accept_token(token_id, request.output_length - 1)
        if request.params.logprobs is not None:
            update.logprobs = [request.candidate_logprobs[token_id]]
        if token_id in request.sampling_params.eos_token_ids:
            update.finish_reason = "stop"
        elif len(request.token_ids) == request.max_length:
            update.finish_reason = "length"
        if request.detokenizer is not None:
            request.detokenizer.decode_tokens(update.token_ids, update.finish_reason)
            if request.detokenizer.finish_reason == "stop":
                update.finish_reason = "stop"
        self._emit_update(request, update)

    def _emit_update(self, request: Request, update: Update) -> None:
        if not request.has_emitted and update.error is None:
            update.cached_token_count = request.cached_token_count
            if request.params.prompt_logprobs is not None:
                update.prompt_logprobs = request.prompt_logprobs
        request.has_emitted, update.output_index = True, request.output_index
        if (earlier := self._last_updates.get(request.id)) is None or update.error is not None:
            self._updates.append(update)
            self._last_updates[request.id] = update
        else:
            earlier.token_ids += update.token_ids
            earlier.finish_reason = update.finish_reason
            if earlier.logprobs is not None:
                earlier.logprobs += update.logprobs or ()
        if update.finish_reason is not None:
            self._scheduler.remove_request(request)
