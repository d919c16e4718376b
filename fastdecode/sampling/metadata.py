"""The sampling parameters of one row, and of a batch as tensors."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdecode.ops.filters import SamplingFilters

_GREEDY = SamplingFilters(temperature=0.0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Validated parameters of one row. Greedy by default."""

    candidate_count: int = 1  # above 1 for contrastive search
    penalty_alpha: float | None = None  # if set, the row's hidden states are cached
    filters: SamplingFilters | None = None  # if set, the row samples
    seed: int | None = None  # None draws from torch's default generator; a batch cannot mix the two
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    min_new_tokens: int = 0
    eos_token_ids: tuple[int, ...] = ()  # banned before `min_new_tokens`
    logprob_count: int | None = None
    has_grammar: bool = False  # the caller sets `HostInputs.token_bitmask`
    has_repeat_biases: bool = False  # DRY or `no_repeat_ngram_size`: the caller sets `HostInputs.biases`

    @functools.cached_property
    def has_truncation(self) -> bool:
        return self.filters is not None and self.filters.has_truncation

    @functools.cached_property
    def has_token_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @functools.cached_property
    def needs_host(self) -> bool:
        """Whether the host must read each of the row's tokens before the next one can be sampled."""
        return self.has_grammar or self.has_repeat_biases


class HostInputs(NamedTuple):
    """The fields of `SamplingMetadata` that the host computes from each row's latest token."""

    token_bitmask: Tensor | None = None  # [B, ceil(V / 32)] int32; a row without a grammar has every bit set
    bias_indices: Tensor | None = None  # [N] int64, distinct, into the flattened logits
    biases: Tensor | None = None  # [N] float32


class SamplingMetadata(NamedTuple):
    """Tensors hold a value for each of B rows. A field is None if no row needs it."""

    row_indices: Tensor  # int64, in the sampler's tables
    candidate_count: int = 1  # the largest of any row
    candidate_counts: Tensor | None = None  # only if the rows differ
    penalty_alpha: Tensor | None = None
    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    typical_p: Tensor | None = None  # this and the next three are set together
    epsilon_cutoff: Tensor | None = None
    eta_cutoff: Tensor | None = None
    top_n_sigma: Tensor | None = None
    seeds: Tensor | None = None
    output_indices: Tensor | None = None  # with `seeds`
    penalty_row_indices: Tensor | None = None  # -1 for a row without penalties and bias
    has_token_penalties: bool = False
    has_logit_bias: bool = False
    penalties: Tensor | None = None  # [3, B]: repetition, presence and frequency
    eos_token_ids: Tensor | None = None  # [B, E] int64
    eos_biases: Tensor | None = None  # [B, E]: -inf while the row is below its minimum length, else 0
    token_bitmask: Tensor | None = None  # this and the next two are `HostInputs`
    bias_indices: Tensor | None = None
    biases: Tensor | None = None
    logprob_count: int | None = None

    def get_filter_arguments(self) -> dict[str, Tensor]:
        """The filters that some row uses, as keyword arguments of `sample_tokens`."""
        return {name: value for name in SamplingFilters._fields if (value := getattr(self, name)) is not None}


def _to_tensor(values: Any, dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))


def _build_filter_fields(rows: Sequence[SamplingParams], output_indices: Sequence[int]) -> dict[str, Any]:
    if not any(row.filters for row in rows):
        return {}
    names = SamplingFilters._fields[: None if any(row.has_truncation for row in rows) else 4]
    filters = [row.filters or _GREEDY for row in rows]
    fields = {
        name: _to_tensor([values[index] for values in filters], np.int64 if name == "top_k" else np.float32)
        for index, name in enumerate(names)
    }
    if any(row.seed is not None for row in rows):
        fields["seeds"] = _to_tensor([row.seed or 0 for row in rows], np.int64)
        fields["output_indices"] = _to_tensor(output_indices, np.int64)
    return fields


def _build_penalty_fields(rows: Sequence[SamplingParams], row_indices: Sequence[int]) -> dict[str, Any]:
    has_token_penalties, has_logit_bias = [row.has_token_penalties for row in rows], [row.logit_bias for row in rows]
    if not any(has_token_penalties) and not any(has_logit_bias):
        return {}
    columns = zip(row_indices, has_token_penalties, has_logit_bias, strict=True)
    names = "repetition_penalty", "presence_penalty", "frequency_penalty"
    return {
        "penalties": _to_tensor([[getattr(row, name) for row in rows] for name in names]),
        "penalty_row_indices": _to_tensor([index if any(flags) else -1 for index, *flags in columns], np.int64),
        "has_token_penalties": any(has_token_penalties),
        "has_logit_bias": any(has_logit_bias),
    }


def _build_eos_fields(rows: Sequence[SamplingParams], output_indices: Sequence[int]) -> dict[str, Any]:
    # The fields stay after the minimum length is reached, so that the same CUDA graph serves the whole output.
    eos_count = max(len(row.eos_token_ids) if row.min_new_tokens else 0 for row in rows)
    if not eos_count:
        return {}
    token_ids, biases = np.zeros((len(rows), eos_count), np.int64), np.zeros((len(rows), eos_count), np.float32)
    for index, (row, output_index) in enumerate(zip(rows, output_indices, strict=True)):
        if output_index < row.min_new_tokens:
            token_ids[index, : len(row.eos_token_ids)] = row.eos_token_ids
            biases[index, : len(row.eos_token_ids)] = -math.inf
    return {"eos_token_ids": torch.from_numpy(token_ids), "eos_biases": torch.from_numpy(biases)}


def build_sampling_metadata(
    rows: Sequence[SamplingParams], row_indices: Sequence[int], output_indices: Sequence[int]
) -> SamplingMetadata:
    """CPU tensors for sampling the token at `output_indices[b]` of each row's output."""
    candidate_counts = [row.candidate_count for row in rows]
    has_alpha = any(row.penalty_alpha is not None for row in rows)
    return SamplingMetadata(
        row_indices=_to_tensor(row_indices, np.int64),
        candidate_count=max(candidate_counts),
        candidate_counts=_to_tensor(candidate_counts, np.int64) if len(set(candidate_counts)) > 1 else None,
        penalty_alpha=_to_tensor([row.penalty_alpha or 0 for row in rows]) if has_alpha else None,
        logprob_count=max((row.logprob_count for row in rows if row.logprob_count is not None), default=None),
        **_build_filter_fields(rows, output_indices),
        **_build_penalty_fields(rows, row_indices),
        **_build_eos_fields(rows, output_indices),
    )
