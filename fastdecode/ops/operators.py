"""The `torch.library` operators: their schemas, their fake implementations, and the call to a backend.

A schema has no type for "a scalar or a tensor", so such a parameter is passed as both, and the tensor takes precedence.
The backend is selected inside the operator, where no tracer sees it.
"""

from typing import Any

import torch
from torch import Tensor

from fastdecode.ops.dispatch import get_implementation
from fastdecode.ops.filters import SamplingFilters
from fastdecode.ops.library import register_operator
from fastdecode.ops.noise import NoiseSource

_FILTER_SCHEMA = ", ".join(
    f"{'SymInt' if name == 'top_k' else 'float'} {name}, Tensor? {name}s" for name in SamplingFilters._fields
)


def flatten_parameters(*parameters: float | Tensor) -> list[Any]:
    """Each parameter as the scalar and the optional tensor that a schema takes."""
    flattened: list[Any] = []
    for value in parameters:
        flattened += (0, value) if isinstance(value, Tensor) else (value, None)
    return flattened


def _unflatten_parameters(flattened: tuple[Any, ...]) -> list[Any]:
    pairs = zip(flattened[::2], flattened[1::2], strict=True)
    return [scalar if tensor is None else tensor for scalar, tensor in pairs]


def _get_variant(token_bitmask: Tensor | None, has_truncation: bool = False) -> list[str]:
    return ["masked"] * (token_bitmask is not None) + ["truncated"] * has_truncation


def _filter_logits(logits: Tensor, token_bitmask: Tensor | None, backend: str, *parameters: Any) -> Tensor:
    filters = SamplingFilters(*_unflatten_parameters(parameters))
    function = get_implementation(
        "filter_logits", logits, backend, *_get_variant(token_bitmask, filters.has_truncation)
    )
    return function(logits, filters, token_bitmask)


def _sample_tokens(
    logits: Tensor,
    token_bitmask: Tensor | None,
    noise: Tensor | None,
    seeds: Tensor | None,
    offsets: Tensor | None,
    backend: str,
    *parameters: Any,
) -> tuple[Tensor, Tensor]:
    filters = SamplingFilters(*_unflatten_parameters(parameters))
    mode = "argmax" if filters.is_all_greedy else "seeded" if noise is None else "generator"
    variant = _get_variant(token_bitmask, mode != "argmax" and filters.has_truncation)
    function = get_implementation("sample_tokens", logits, backend, mode, *variant)
    return function(logits, filters, NoiseSource(noise, seeds, offsets), token_bitmask)


def _select_top_candidates(logits: Tensor, k: int, token_bitmask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    function = get_implementation("select_top_candidates", logits, "auto", *_get_variant(token_bitmask))
    return function(logits, k, token_bitmask)


def _compute_logprobs(logits: Tensor, token_ids: Tensor, top_n: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return get_implementation("compute_logprobs", logits, backend)(logits, token_ids, top_n)


def _apply_penalties(
    logits: Tensor, row_indices: Tensor, token_counts: Tensor | None, logit_bias: Tensor | None, *penalties: Tensor
) -> Tensor:
    variant = [name for name, table in (("counts", token_counts), ("bias", logit_bias)) if table is not None]
    function = get_implementation("apply_penalties", logits, "auto", *variant)
    return function(logits, row_indices, token_counts, logit_bias, *penalties)


def _compute_max_cosine_similarity(candidates: Tensor, context: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    return get_implementation("max_cosine_similarity", context, backend)(candidates, context, mask)


def _select_contrastive_winners(
    probs: Tensor, candidates: Tensor, context: Tensor, mask: Tensor | None, backend: str, *alpha: Any
) -> Tensor:
    function = get_implementation("contrastive_select", context, backend)
    return function(probs, candidates, context, *_unflatten_parameters(alpha), mask)


def _select_and_append(probs: Tensor, candidates: Tensor, hidden_states: Tensor, *arguments: Tensor | None) -> Tensor:
    variant = () if arguments[-1] is None else ("standardized",)
    function = get_implementation("select_and_append", hidden_states, "auto", *variant)
    return function(probs, candidates, hidden_states, *arguments)


def _allocate_rows(batch: Tensor, dtype: torch.dtype, *row_shape: int) -> Tensor:
    return batch.new_empty((batch.shape[0], *row_shape), dtype=dtype)


filter_logits = register_operator(
    f"filter_logits(Tensor logits, Tensor? token_bitmask, str backend, {_FILTER_SCHEMA}) -> Tensor",
    _filter_logits,
    lambda logits, *_: _allocate_rows(logits, torch.float32, logits.shape[1]),
)
sample_tokens = register_operator(
    "sample_tokens(Tensor logits, Tensor? token_bitmask, Tensor? noise, Tensor? seeds, Tensor? offsets, "
    f"str backend, {_FILTER_SCHEMA}) -> (Tensor, Tensor)",
    _sample_tokens,
    lambda logits, *_: (_allocate_rows(logits, torch.int64), _allocate_rows(logits, torch.bool)),
)
select_top_candidates = register_operator(
    "select_top_candidates(Tensor logits, SymInt k, Tensor? token_bitmask) -> (Tensor, Tensor, Tensor)",
    _select_top_candidates,
    lambda logits, k, _: (
        _allocate_rows(logits, torch.float32, k),
        _allocate_rows(logits, torch.int64, k),
        _allocate_rows(logits, torch.bool),
    ),
)
compute_logprobs = register_operator(
    "compute_logprobs(Tensor logits, Tensor token_ids, SymInt top_n, str backend) -> (Tensor, Tensor, Tensor)",
    _compute_logprobs,
    lambda logits, token_ids, top_n, _: (
        _allocate_rows(logits, torch.float32, token_ids.shape[1]),
        _allocate_rows(logits, torch.float32, top_n),
        _allocate_rows(logits, torch.int64, top_n),
    ),
)
apply_penalties = register_operator(
    "apply_penalties(Tensor logits, Tensor row_indices, Tensor? token_counts, Tensor? logit_bias, "
    "Tensor repetition_penalty, Tensor presence_penalty, Tensor frequency_penalty) -> Tensor",
    _apply_penalties,
    lambda logits, *_: _allocate_rows(logits, torch.float32, logits.shape[1]),
)
max_cosine_similarity = register_operator(
    "max_cosine_similarity(Tensor candidates, Tensor context, Tensor? mask, str backend) -> Tensor",
    _compute_max_cosine_similarity,
    lambda candidates, *_: _allocate_rows(candidates, torch.float32, candidates.shape[1]),
)
contrastive_select = register_operator(
    "contrastive_select(Tensor probs, Tensor candidates, Tensor context, Tensor? mask, str backend, "
    "float alpha, Tensor? alphas) -> Tensor",
    _select_contrastive_winners,
    lambda probs, *_: _allocate_rows(probs, torch.int64),
)
select_and_append = register_operator(
    "select_and_append(Tensor probs, Tensor candidates, Tensor(a!) hidden_states, Tensor(b!) inverse_norms, "
    "Tensor block_tables, Tensor lengths, Tensor alpha, Tensor? mean, Tensor? inverse_std) -> Tensor",
    _select_and_append,
    lambda probs, *_: _allocate_rows(probs, torch.int64),
)
