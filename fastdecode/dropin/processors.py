"""Divides transformers' logits processors and stopping criteria into those that the step fuses and the others."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fastdecode.ops.filters import SamplingFilters

# The warpers that the sampler fuses, last first, with each one's attribute and the name of its filter.
_FUSED_WARPERS = (
    (transformers.EtaLogitsWarper, "epsilon", "eta_cutoff"),
    (transformers.EpsilonLogitsWarper, "epsilon", "epsilon_cutoff"),
    (transformers.TypicalLogitsWarper, "mass", "typical_p"),
    (transformers.MinPLogitsWarper, "min_p", "min_p"),
    (transformers.TopPLogitsWarper, "top_p", "top_p"),
    (transformers.TopKLogitsWarper, "top_k", "top_k"),
    (transformers.TemperatureLogitsWarper, "temperature", "temperature"),
)


def create_filters(values: Mapping[str, Any]) -> SamplingFilters:
    """transformers accepts any `top_k`, and takes a `top_p` of 0 as the most likely token."""
    converters = {"top_k": lambda top_k: min(top_k, 2**31 - 1), "top_p": lambda top_p: max(float(top_p), 1e-30)}
    return SamplingFilters(**{name: converters.get(name, float)(value) for name, value in values.items()})


def split_filters(processors: list[Any]) -> tuple[list[Any], SamplingFilters]:
    """The processors before the trailing warpers, and the sampler's filters for those warpers."""
    remaining, values = list(processors), {}
    for warper_type, attribute, name in _FUSED_WARPERS:
        if remaining and type(last := remaining[-1]) is warper_type:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", -math.inf) != -math.inf:
                break
            values[name] = getattr(remaining.pop(), attribute)
    return remaining, create_filters(values)


class FusedPenalties(NamedTuple):
    fields: dict[str, Any]  # of `SamplingParams`
    penalized_prompts: list[list[int]]  # for each row, the prompt tokens that the repetition penalty applies to


def convert_penalties(processors: list[Any], input_ids: Tensor) -> FusedPenalties | None:
    """What replaces all of `processors` in the sampler, or None if it cannot."""
    fields: dict[str, Any] = {}
    prompts: list[list[int]] = []
    for processor in processors:
        if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
            starts = torch.as_tensor(0 if (length := processor.prompt_ignore_length) is None else length)
            if prompts or starts.shape not in ((), input_ids.shape[:1]) or starts.max() > input_ids.shape[1]:
                return None
            rows = zip(input_ids.tolist(), starts.expand(len(input_ids)).tolist(), strict=True)
            fields["repetition_penalty"], prompts = processor.penalty, [row[start:] for row, start in rows]
            continue
        if type(processor) is transformers.MinLengthLogitsProcessor:
            min_length = processor.min_length
        elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
            min_length = processor.min_new_tokens + processor.prompt_length_to_skip
        else:
            return None
        eos_token_ids = tuple(processor.eos_token_id.flatten().tolist())
        if fields.setdefault("eos_token_ids", eos_token_ids) != eos_token_ids:
            return None
        fields["min_new_tokens"] = max(fields.get("min_new_tokens", 0), min_length - input_ids.shape[1])
    return FusedPenalties(fields, prompts)


class StopConditions(NamedTuple):
    max_length: int
    eos_token_ids: frozenset[int]
    pads_finished_rows: bool
    other_criteria: Any  # a StoppingCriteriaList, which the host runs after each token


def split_criteria(criteria: list[Any]) -> StopConditions:
    max_length, eos_token_ids, other_criteria = sys.maxsize, set(), transformers.StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            max_length = min(max_length, math.ceil(criterion.max_length))
        elif type(criterion) is transformers.EosTokenCriteria:
            eos_token_ids.update(criterion.eos_token_id.flatten().tolist())
        else:
            other_criteria.append(criterion)
    pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    return StopConditions(max_length, frozenset(eos_token_ids), pads_finished_rows, other_criteria)
