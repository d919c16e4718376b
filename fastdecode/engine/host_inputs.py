"""The sampler's inputs that the host computes from each request's latest token: grammar masks and repeat biases."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdecode.config import ParameterValueError, check_integer
from fastdecode.engine.grammar import build_step_bitmask
from fastdecode.engine.params import DecodingParams
from fastdecode.engine.request import Request
from fastdecode.runtime.sequence import ScheduledRow
from fastdecode.sampling.metadata import HostInputs
from fastdecode.sampling.repeats import RepeatSettings, RepeatTracker
from fastdecode.tokenization.token_decoder import TokenDecoder

_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_MAX_CACHED_BREAKERS = 256


class RepeatTrackerFactory:
    """Any thread may call it, so that no step waits for a pass over a prompt or the vocabulary."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._find_tokens = functools.lru_cache(_MAX_CACHED_BREAKERS)(self._search_vocabulary)

    def create_tracker(self, params: DecodingParams, prompt: Sequence[int]) -> RepeatTracker | None:
        if not params.dry_multiplier and not params.no_repeat_ngram_size:
            return None
        breakers = self._resolve_breakers(params.dry_sequence_breakers) if params.dry_multiplier else frozenset()
        dry_settings = params.dry_multiplier, params.dry_base, params.dry_allowed_length, breakers
        return RepeatTracker(RepeatSettings(params.no_repeat_ngram_size, *dry_settings), prompt)

    def _resolve_breakers(self, breakers: Sequence[str | int] | None) -> frozenset[int]:
        name, token_ids = "dry_sequence_breakers", set()
        for breaker in _DEFAULT_BREAKERS if breakers is None else breakers:
            if not isinstance(breaker, str):
                token_ids.add(check_integer(name, breaker, 0, self._vocab_size - 1))
                continue
            if self._tokenizer is None:
                message = f"The strings of {name} need Engine(model, tokenizer=tokenizer). Or pass token ids, or []."
                raise ParameterValueError(message, name)
            if not (matches := self._find_tokens(breaker)) and breakers is not None:
                raise ParameterValueError(f"{name} has {breaker!r:.80}, which no token contains. Shorten it.", name)
            token_ids.update(matches)
        return frozenset(token_ids)

    def _search_vocabulary(self, text: str) -> list[int]:
        data = text.encode(errors="surrogatepass")
        return [token_id for token_id, token_bytes in enumerate(self._token_bytes) if data in token_bytes]

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return list(map(TokenDecoder(self._tokenizer).get_bytes, range(min(len(self._tokenizer), self._vocab_size))))


def build_host_inputs(
    requests: Sequence[Request], rows: Sequence[ScheduledRow], accepted_token_ids: Tensor | None, vocab_size: int
) -> HostInputs:
    """The earlier steps must have been processed. Only a contrastive row makes this wait for the forward pass."""
    token_bitmask = build_step_bitmask(requests, rows, accepted_token_ids, vocab_size)
    indices: list[int] = []
    biases: list[float] = []
    winners: list[int] = []
    for index, (request, row) in enumerate(zip(requests, rows, strict=True)):
        if (tracker := request.repeat_tracker) is None or request.is_finished:
            continue
        for token_id in request.token_ids[tracker.length :]:
            tracker.append_token(token_id)
        if request.sampling_params.candidate_count > 1 and row.prefill_inputs is None:
            assert accepted_token_ids is not None
            winners = winners or accepted_token_ids.tolist()
            tracker.append_token(winners[index])  # it reaches `token_ids` when this step is processed
        row_biases = tracker.compute_biases()
        indices += (index * vocab_size + token_id for token_id in row_biases)
        biases += row_biases.values()
    if not indices:
        return HostInputs(token_bitmask)
    arrays = np.array(indices, np.int64), np.array(biases, np.float32)
    return HostInputs(token_bitmask, *map(torch.from_numpy, arrays))
