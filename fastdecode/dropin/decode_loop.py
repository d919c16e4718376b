"""The loop of greedy search, sampling and contrastive search in `generate`: the host's share of each token."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.dropin import grammar
from fastdecode.dropin.session import Session
from fastdecode.runtime.step_output import AsyncStepOutput, pack_step_output
from fastdecode.runtime.transfer import AsyncHostCopy
from fastdecode.sampling.sampler import INVALID_LOGITS


@dataclass(kw_only=True)
class LoopOptions:
    max_output_length: int
    eos_token_ids: frozenset[int]
    pad_token_id: int | None  # what a finished row outputs; None if it continues with its own tokens
    process_logits: Callable[[Tensor, Tensor], Tensor] | None  # input ids and logits -> scores
    find_finished_rows: Callable[[Tensor], Tensor] | None  # input ids -> [B] bool
    stream_tokens: Callable[[Tensor], None] | None  # takes each step's tokens [B] on the CPU
    overlap_host: bool  # whether to launch a step before reading the previous one, which may run one step too many


class _PendingStep(NamedTuple):
    output: AsyncStepOutput | AsyncHostCopy  # the latter has the accepted tokens of a pass without sampling
    has_accepted_tokens: bool
    has_sampled_tokens: bool


def get_default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class DecodeLoop:
    def __init__(self, session: Session, options: LoopOptions) -> None:
        self._session, self._options = session, options
        self._input_ids = session.input_ids  # extended at each step only if a callback needs it
        self._columns: list[list[int]] = []  # the output, a list of B tokens for each step
        self._finish_indices: dict[int, int] = {}  # for each finished row, the output index of its last token
        self._padding_masks: dict[int, Tensor] = {}
        self._latest_tokens: AsyncHostCopy | None = None  # for the grammars
        self._generator_state: Tensor | None = None  # from before the latest step's noise

    @property
    def has_unfinished_rows(self) -> bool:
        return len(self._finish_indices) < self._session.row_count

    def generate_sequences(self) -> Tensor:
        """The input ids followed by the new tokens."""
        pending: list[_PendingStep] = []
        for step in self._launch_steps():
            pending.append(step)
            if len(pending) > self._options.overlap_host:
                self._process_step(pending.pop(0))
            if not self.has_unfinished_rows:
                if pending and self._generator_state is not None:
                    get_default_generator(self._session.sampler.device).set_state(self._generator_state)
                break
        else:
            for step in pending:
                self._process_step(step)
        return self._build_sequences()

    def _build_sequences(self) -> Tensor:
        input_ids = self._session.input_ids
        return torch.cat([input_ids, torch.tensor(self._columns, device=input_ids.device).t()], 1)

    def _launch_steps(self) -> Iterator[_PendingStep]:
        session, options = self._session, self._options
        with session.get_autograd_mode():
            logits = session.run_prefill()
        yield self._sample_next_token(logits)
        # Only contrastive search runs the model on its last token.
        while session.accepted_count + (self._count_candidates() == 1) < options.max_output_length:
            is_contrastive = self._count_candidates() > 1
            if not is_contrastive and (mask := self._get_padding_mask(session.accepted_count)) is not None:
                with session.get_autograd_mode():
                    session.get_pending_tokens()[:, 0].masked_fill_(mask, options.pad_token_id or 0)
            if options.process_logits is None and options.find_finished_rows is None and not session.grammars:
                self._save_generator_state(session.accepted_count + 1)
                with session.get_autograd_mode():
                    output = session.execute_step()
                yield _PendingStep(output, is_contrastive, self._count_candidates() == 1)
                continue
            with session.get_autograd_mode():
                logits, accepted_token_ids = session.forward()
            if is_contrastive and accepted_token_ids is not None:
                self._extend_input_ids(accepted_token_ids)
                yield _PendingStep(AsyncHostCopy([accepted_token_ids]), True, False)
            if session.accepted_count < options.max_output_length:
                yield self._sample_next_token(logits)

    def _count_candidates(self) -> int:
        return self._session.schedule.get_params(self._session.accepted_count).candidate_count

    def _sample_next_token(self, logits: Tensor) -> _PendingStep:
        session, process_logits = self._session, self._options.process_logits
        scores = logits if process_logits is None else process_logits(self._input_ids, logits)
        bitmask = self._compute_bitmask(logits.shape[1]) if session.grammars and process_logits is None else None
        self._save_generator_state(session.accepted_count)
        with session.get_autograd_mode():
            sampled = session.sample(scores, bitmask)
            output = AsyncStepOutput(pack_step_output(sampled, None), session.row_count)
        if has_sampled_tokens := self._count_candidates() == 1:
            self._extend_input_ids(sampled.token_ids)
        return _PendingStep(output, False, has_sampled_tokens)

    def _compute_bitmask(self, vocab_size: int) -> Tensor:
        """Waits for the previous token only, so on a GPU it runs during the forward pass."""
        session = self._session
        if self._latest_tokens is not None:
            grammar.accept_tokens(session.grammars, self._latest_tokens.get_lists()[0], session.accepted_count - 1)
        return grammar.compute_bitmask(session.grammars, vocab_size)

    def _save_generator_state(self, output_index: int) -> None:
        is_needed = self._options.overlap_host and self._session.schedule.get_params(output_index).filters is not None
        self._generator_state = get_default_generator(self._session.sampler.device).get_state() if is_needed else None

    def _get_padding_mask(self, output_index: int) -> Tensor | None:
        """[B]: the rows that are known to have finished before `output_index`, or None if none is padded."""
        rows = [row for row, index in self._finish_indices.items() if index < output_index]
        if not rows or self._options.pad_token_id is None:
            return None
        if len(rows) not in self._padding_masks:
            mask = torch.zeros(self._session.row_count, dtype=torch.bool, device="cpu")
            mask[rows] = True
            device = self._session.sampler.device
            self._padding_masks = {len(rows): mask.to(device, non_blocking=device.type == "cuda")}
        return self._padding_masks[len(rows)]

    def _extend_input_ids(self, token_ids: Tensor) -> None:
        if (mask := self._get_padding_mask(self._input_ids.shape[1] - self._session.input_ids.shape[1])) is not None:
            token_ids = token_ids.masked_fill(mask, self._options.pad_token_id or 0)
        if self._session.grammars:
            self._latest_tokens = AsyncHostCopy([token_ids])
        self._input_ids = torch.cat([self._input_ids, token_ids[:, None].to(self._input_ids.device)], 1)

    def _process_step(self, step: _PendingStep) -> None:
        if isinstance(step.output, AsyncHostCopy):
            self._append_tokens(step.output.get_lists()[0])
            return
        output = step.output.get_result()
        if step.has_accepted_tokens:
            self._append_tokens(output.accepted_token_ids)
        if len(self._columns) < self._options.max_output_length:
            for row in range(self._session.row_count):
                if output.is_invalid[row] and row not in self._finish_indices:
                    number = len(self._columns) + 1
                    raise ValueError(f"Cannot sample output token {number}: the logits of row {row} {INVALID_LOGITS}")
        if step.has_sampled_tokens:
            self._append_tokens(output.sampled_token_ids)

    def _append_tokens(self, token_ids: list[int]) -> None:
        options, token_ids = self._options, token_ids[: self._session.row_count]
        if options.pad_token_id is not None:
            for row in self._finish_indices:
                token_ids[row] = options.pad_token_id
        if options.stream_tokens is not None:
            options.stream_tokens(torch.tensor(token_ids, device="cpu"))
        is_finished = [token in options.eos_token_ids for token in token_ids]
        if options.find_finished_rows is not None:
            is_stopped = options.find_finished_rows(self._input_ids).tolist()
            is_finished = [any(flags) for flags in zip(is_finished, is_stopped, strict=True)]
        for row, has_finished in enumerate(is_finished):
            if has_finished:
                self._finish_indices.setdefault(row, len(self._columns))
        self._columns.append(token_ids)
