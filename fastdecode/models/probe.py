"""The numeric probe: a model takes the shared cache only if that gives transformers' results for its config."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.cache.recurrent_states import RecurrentStateCache
from fastdecode.models import families
from fastdecode.models.attention import PagedAttend
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.compat import torch_internals
from fastdecode.models.compat.transformers_internals import get_attention_implementation, run_prompt
from fastdecode.models.layers.layouts import UnsupportedModelError
from fastdecode.models.recurrent_pass import RecurrentPass
from fastdecode.models.structure import ModelStructure, draw_token_ids, run_cached_check
from fastdecode.models.view import create_view
from fastdecode.ops.paged_attention import build_synthetic_metadata

# Three sequences of 7 tokens; the last two share their first 5. Each pass has its decode rows as (context length,
# subtree ends), its prefill rows as (context length, token count), and its tokens' indices in the [3, 7] sequences.
_SHAPE, _SHARED_LENGTH = (3, 7), 5
_PASSES: list[tuple[list[Any], list[tuple[int, int]], list[int]]] = [
    ([], [(0, 4), (0, 3)], [0, 1, 2, 3, 7, 8, 9]),
    ([(4, [1])], [(3, 2)], [4, 10, 11]),
    ([(5, [2, 2]), (5, [2, 2, 4, 4])], [], [5, 6, 12, 13, 19, 20]),
]

# Of the median relative error. Rounding differs between batch shapes, and can change which expert a token selects.
_TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.05}
_FLOAT32_TOLERANCES = {"cpu": 1e-3, "accelerator": 1e-2}  # an accelerator may multiply in TF32
_QUANTIZED_TOLERANCE = 0.15  # activations may be scaled by the maximum of their batch

_results: dict[Hashable, bool | str] = {}


def verify_model(model: Any, structure: ModelStructure, key: Hashable) -> None:
    """Raises `UnsupportedModelError` if the results differ. It runs the model once per `compute_model_key`."""
    run_cached_check(_results, key, lambda: _compare_results(model, structure), "on a ragged batch")


def check_logits(model: Any, actual: Tensor, expected: Tensor) -> None:
    is_suppressed = expected.amax(0) < -1e4  # some models give tokens the lowest float, which would dominate the norm
    _check_close(model, "logits", actual.masked_fill(is_suppressed, 0), expected.masked_fill(is_suppressed, 0))


def _check_close(model: Any, name: str, actual: Tensor, expected: Tensor) -> None:
    """Compares the tokens, which are the first dimension, except those for which `expected` is not finite."""
    if actual.shape != expected.shape:
        raise UnsupportedModelError(f"its {name} have shape {list(expected.shape)}, not {list(actual.shape)}")
    is_finite = expected.isfinite().all(1)
    if not is_finite.any():
        raise FloatingPointError(f"its {name} are not finite")
    actual, expected = actual[is_finite].double(), expected[is_finite].double()
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    if (error := errors.nan_to_num(torch.inf).median().item()) > _get_tolerance(model):
        raise UnsupportedModelError(f"its {name} on the shared cache differ from transformers' by {error:.1%}")


def _get_tolerance(model: Any) -> float:
    modules = torch_internals.iterate_modules(model)
    if getattr(model, "is_quantized", False) or any("quant" in type(module).__module__ for module in modules):
        return _QUANTIZED_TOLERANCE
    return _TOLERANCES.get(model.dtype) or _FLOAT32_TOLERANCES["cpu" if model.device.type == "cpu" else "accelerator"]


def _compare_results(model: Any, structure: ModelStructure) -> bool:
    token_ids = draw_token_ids(model, _SHAPE)
    token_ids[2, :_SHARED_LENGTH] = token_ids[1, :_SHARED_LENGTH]
    causal_lm = CausalLM(torch_internals.copy_module_tree(model).eval(), structure=structure)
    hidden_states = torch.cat(list(_run_passes(causal_lm, token_ids.flatten())))
    # Flash and flex attention would be compiled for this call, and compute what eager attention does.
    attention = None if get_attention_implementation(causal_lm.text_config) in ("sdpa", "eager") else "eager"
    expected = run_prompt(create_view(model, attention).eval(), token_ids, None, output_hidden_states=True)
    indices = [index for _, _, token_indices in _PASSES for index in token_indices]
    check_logits(model, causal_lm.reference_head(hidden_states), expected.logits.flatten(0, 1)[indices])
    if not families.get_contrastive_unsupported_reason(model.config.model_type):
        _check_close(model, "last hidden states", hidden_states, expected.hidden_states[-1].flatten(0, 1)[indices])
    return True


def _run_passes(causal_lm: CausalLM, token_ids: Tensor) -> Iterator[Tensor]:
    spec = causal_lm.cache_spec
    kv_cache, state_cache = PagedKVCache(spec, [3] * len(spec.group_windows)), RecurrentStateCache(spec, 2)
    slots = torch.arange(2, device=spec.device)
    for trees, chains, token_indices in _PASSES:
        metadata = build_synthetic_metadata(trees, chains, spec.device)
        attention = PagedAttend(kv_cache, [metadata] * len(spec.group_windows), uses_kernel=False)
        lengths = [token_count for _, token_count in chains]
        attention.recurrent_pass = RecurrentPass(state_cache, metadata, slots, lengths, metadata.max_tree_size > 1)
        yield causal_lm.run_layers(causal_lm.layers, token_ids[token_indices], metadata.positions, attention)
        updates, prefill_states = attention.recurrent_pass.collect_results()
        if chains:
            state_cache.write_states(prefill_states, range(len(trees), 2))
        if len(trees) == 1:
            state_cache.append_tokens(updates, slots[:1], [0])
