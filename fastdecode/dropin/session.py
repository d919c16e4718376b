"""What the decode loop and beam search need from the rows of one call, on any model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.runtime.cuda_graph import CAPTURE_LOCK
from fastdecode.runtime.step_output import AsyncStepOutput, pack_step_output
from fastdecode.runtime.transfer import upload_batches
from fastdecode.sampling.grammar.matcher import GrammarMatcher
from fastdecode.sampling.metadata import SamplingMetadata, SamplingParams, build_sampling_metadata
from fastdecode.sampling.sampler import Sampler, SamplerOutput


class SamplingSchedule(NamedTuple):
    """Contrastive search may start with `initial_step_count` sampled tokens."""

    params: SamplingParams
    initial_params: SamplingParams | None = None
    initial_step_count: int = 0
    penalized_prompts: Sequence[Sequence[int]] = ()  # for each row, if there is a repetition penalty

    def get_params(self, output_index: int) -> SamplingParams:
        return self.initial_params if self.initial_params and output_index < self.initial_step_count else self.params

    def limit_to_vocabulary(self, vocab_size: int) -> "SamplingSchedule":
        """Without the candidates and token ids that exceed `vocab_size`, which only the logits show on some models."""

        def limit_params(params: SamplingParams) -> SamplingParams:
            eos_token_ids = tuple(token for token in params.eos_token_ids if 0 <= token < vocab_size)
            return replace(params, candidate_count=min(params.candidate_count, vocab_size), eos_token_ids=eos_token_ids)

        prompts = [[token for token in prompt if token < vocab_size] for prompt in self.penalized_prompts]
        initial_params = self.initial_params and limit_params(self.initial_params)
        return SamplingSchedule(limit_params(self.params), initial_params, self.initial_step_count, prompts)


class Session(ABC):
    """Between steps each row has pending candidates: `sample` chooses them, and `forward` accepts one of them.

    The caller runs every method but `export_cache` under `get_autograd_mode()`.
    """

    sampler: Sampler  # exists once `run_prefill` has run
    grammars: Sequence[GrammarMatcher] = ()  # one for each row, if the call has a grammar
    is_asynchronous = False  # whether a step may still be running when its method returns

    def __init__(self, input_ids: Tensor, schedule: SamplingSchedule) -> None:
        self.input_ids, self.row_count, self.schedule = input_ids, len(input_ids), schedule
        self.accepted_count = 0  # the output index of the pending candidates

    def get_autograd_mode(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    @abstractmethod
    def run_prefill(self) -> Tensor:
        """The logits [B, V] after the prompts."""

    @abstractmethod
    def forward(self) -> tuple[Tensor, Tensor | None]:
        """The logits [B, V] after the accepted candidates and, in contrastive search, those tokens [B]."""

    @abstractmethod
    def reorder_rows(self, source_rows: Tensor) -> None:
        """Row i continues the sequence of row `source_rows[i]`, which has the same prompt."""

    @abstractmethod
    def export_cache(self, output_length: int) -> Any:
        """A transformers cache of the prompts and of all but the last of `output_length` tokens."""

    def get_layer_outputs(self) -> dict[str, Any]:
        """The hidden states and attentions behind the latest logits, if they were requested."""
        return {}

    def close(self) -> None:  # noqa: B027 - optional
        """Called after the last use of a session that raised no error."""

    def sample(self, scores: Tensor, token_bitmask: Tensor | None = None) -> SamplerOutput:
        self._generate_noise(self.accepted_count)
        return self.sampler.sample(scores, self._build_metadata(token_bitmask))

    def execute_step(self) -> AsyncStepOutput:
        """`forward`, and then `sample` on its logits."""
        logits, accepted_token_ids = self.forward()
        return AsyncStepOutput(pack_step_output(self.sample(logits), accepted_token_ids), self.row_count)

    def get_pending_tokens(self) -> Tensor:
        """[B, K]: a view of the pending candidates, which the caller may overwrite."""
        return self.sampler.candidates[
            : self.row_count, : self.schedule.get_params(self.accepted_count).candidate_count
        ]

    def _initialize_sampler_rows(self) -> None:
        for index, prompt in enumerate(self.schedule.penalized_prompts):
            self.sampler.initialize_row(index, self.schedule.params, prompt, ())

    def _generate_noise(self, output_index: int) -> None:
        if self.schedule.get_params(output_index).filters is not None:
            with CAPTURE_LOCK:
                self.sampler.generate_noise(self.row_count)

    def _build_metadata(self, token_bitmask: Tensor | None = None) -> SamplingMetadata:
        count, params = self.row_count, self.schedule.get_params(self.accepted_count)
        metadata = build_sampling_metadata([params] * count, range(count), [self.accepted_count] * count)
        return upload_batches([metadata._replace(token_bitmask=token_bitmask)], self.sampler.device)[0]
