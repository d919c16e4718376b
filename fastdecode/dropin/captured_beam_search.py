"""Beam search whose step is one CUDA graph. The host collects the finished hypotheses one step behind the device.

The running beams do not depend on the finished hypotheses, so the device never waits for the host.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.dropin import processors
from fastdecode.dropin.paged_session import PagedSession
from fastdecode.models.compat.transformers_internals import get_beam_fill_token
from fastdecode.runtime.beam_scorer import BeamShape
from fastdecode.runtime.input_batch import get_padded_table_width
from fastdecode.runtime.transfer import AsyncHostCopy
from fastdecode.sampling.metadata import SamplingParams


class _TokenNode(NamedTuple):
    """An output as a linked list, so that extending a beam copies nothing."""

    token_id: int
    parent: "_TokenNode | None"


class _PromptSearch:
    """The hypotheses of one prompt, with the length penalty and the stopping rules of transformers."""

    def __init__(self, config: Any, shape: BeamShape, vocab_size: int, max_output_length: int) -> None:
        self._config, self._shape, self._vocab_size = config, shape, vocab_size
        self._max_output_length = max_output_length
        self._running: list[_TokenNode | None] = [None] * shape.beam_count
        self._finished: list[tuple[np.float32, _TokenNode]] = []  # by descending score
        self.is_done = False

    def record_step(self, scores: list[float], indices: list[int], length: int) -> None:
        """Takes a row of a `BeamSelection`, whose continuations have `length` tokens."""
        config, beam_count, is_last = self._config, self._shape.beam_count, length == self._max_output_length
        pairs = (divmod(index, self._vocab_size) for index in indices[: len(scores)])
        nodes, ranks = [_TokenNode(token_id, self._running[beam]) for beam, token_id in pairs], indices[len(scores) :]
        self._running = [nodes[rank] for rank in ranks]
        for score, node in zip(scores[:beam_count], nodes, strict=False):
            if is_last or node.token_id in self._shape.eos_token_ids:
                self._finished.append((self._normalize_score(score, length), node))
        self._finished = sorted(self._finished, key=lambda hypothesis: -hypothesis[0])[:beam_count]
        if len(self._finished) == beam_count:
            best_length = self._max_output_length
            if config.early_stopping != "never" or config.length_penalty <= 0:
                best_length = length
            can_improve = self._normalize_score(scores[ranks[0]], best_length) > self._finished[-1][0]
            self.is_done = is_last or config.early_stopping is True or not can_improve

    def get_outputs(self) -> Iterator[list[int]]:
        for _, last_node in self._finished[: self._config.num_return_sequences]:
            token_ids: list[int] = []
            node: _TokenNode | None = last_node
            while node is not None:
                token_ids.append(node.token_id)
                node = node.parent
            yield token_ids[::-1]

    def _normalize_score(self, score: float, length: int) -> np.float32:
        return np.float32(score) / np.float32(length**self._config.length_penalty)


def convert_beam_processors(
    config: Any, logits_processors: list[Any], stop: processors.StopConditions, input_ids: Tensor
) -> SamplingParams | None:
    """What replaces `logits_processors` in the graph, or None if the search needs the host between its steps."""
    if config.do_sample or config.low_memory or config.return_dict_in_generate or stop.other_criteria:
        return None
    if stop.max_length != config.max_length or stop.eos_token_ids != set(_get_eos_token_ids(config)):
        return None  # the caller passed a stopping criterion of a standard type
    penalties = processors.convert_penalties(logits_processors, input_ids)
    return None if penalties is None or penalties.penalized_prompts else SamplingParams(**penalties.fields)


def _get_eos_token_ids(config: Any) -> tuple[int, ...]:
    return () if config.eos_token_id is None else tuple(torch.as_tensor(config.eos_token_id).flatten().tolist())


def get_beam_shape(session: PagedSession, config: Any) -> BeamShape | None:
    """None if a step gains nothing from a graph, or one beam has too few tokens for the first continuations."""
    if not session.is_asynchronous or session.has_recurrent_states:  # the device reorders only blocks
        return None
    beam_count, table_width = config.num_beams, get_padded_table_width(session.max_block_count)
    shape = BeamShape(session.row_count // beam_count, beam_count, _get_eos_token_ids(config), table_width)
    return shape if shape.continuation_count + len(shape.eos_token_ids) <= session.sampler.vocab_size else None


def search_beams(session: PagedSession, shape: BeamShape, config: Any, context_error: Exception | None) -> Tensor:
    """The prompts and their best outputs. `context_error` is raised if the search outgrows the session's length."""
    input_ids = session.input_ids
    max_output_length = max(1, config.max_length - input_ids.shape[1])
    vocab_size = session.sampler.vocab_size
    searches = [_PromptSearch(config, shape, vocab_size, max_output_length) for _ in range(shape.prompt_count)]
    with session.get_autograd_mode():
        for length, selection in enumerate(_read_steps(session.launch_beam_steps(shape)), 1):
            for search, scores, indices in zip(searches, *selection, strict=True):
                if not search.is_done:
                    search.record_step(scores, indices, length)
            if all(search.is_done for search in searches):
                break
        else:
            assert context_error is not None, "every search is done after max_output_length steps"
            raise context_error
    outputs = [output for search in searches for output in search.get_outputs()]
    width, fill_token = max(map(len, outputs)), get_beam_fill_token(config)
    padded = torch.tensor(
        [output + [fill_token] * (width - len(output)) for output in outputs], device=input_ids.device
    )
    prompts = input_ids[:: shape.beam_count].repeat_interleave(config.num_return_sequences, 0)
    return torch.cat([prompts, padded], 1)


def _read_steps(steps: Iterator[AsyncHostCopy]) -> Iterator[list[Any]]:
    """Launches each step before it waits for the previous one."""
    pending = next(steps)
    for step in steps:
        yield pending.get_lists()
        pending = step
    yield pending.get_lists()
