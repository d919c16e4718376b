"""Copies keys, values and states between a transformers cache, which is padded on the left, and the paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from fastdecode.cache.kv_cache import PagedKVCache, compute_slots
from fastdecode.models.causal_lm import CausalLM
from fastdecode.models.compat.transformers_internals import is_standard_cache_layer, set_recurrent_length
from fastdecode.models.structure import AttentionCall, ModelStructure
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.runtime.recurrent_runner import RecurrentModelRunner
from fastdecode.runtime.sequence import SequenceState


def is_plain_dynamic_cache(cache: Any) -> bool:
    """Whether `cache` holds nothing but keys, values and recurrent states on the model's device."""
    return type(cache) is DynamicCache and not cache.offloading and all(map(is_standard_cache_layer, cache.layers))


def get_cached_length(cache: Any) -> int:
    """-1 if `cache` is filled but only has recurrent layers, which do not count tokens before transformers 5.27."""
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:
        return -int(cache.has_previous_state())


def _list_cached_calls(structure: ModelStructure) -> list[tuple[int, int, AttentionCall]]:
    """The attention calls that store keys and values, with their indices in the paged and the transformers cache."""
    calls = enumerate(structure.attention_calls)
    return [(index, call.cache_index, call) for index, call in calls if call.cache_index is not None]


def _list_states(cache: Any, structure: ModelStructure) -> list[Any]:
    """Each recurrent state [B, ...] as transformers stores it, or None if `cache` lacks it."""
    return [
        getattr(layer, "conv_states" if call.state.is_convolution else "recurrent_states", {}).get(call.state_index)
        for call in structure.state_calls
        for layer in cache.layers[call.cache_index : call.cache_index + 1] or [None]
    ]


def can_export_cache(cache: Any, structure: ModelStructure) -> bool:
    return structure.is_cache_convertible and (not structure.state_calls or is_plain_dynamic_cache(cache))


def can_import_cache(cache: Any, model: CausalLM, row_count: int) -> bool:
    """Whether a plain dynamic `cache` that is not empty has all that `row_count` rows attend to, and nothing else."""
    spec, calls = model.cache_spec, _list_cached_calls(model.structure)
    filled = [index for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]
    if not model.structure.is_cache_convertible or filled != sorted(cache_index for _, cache_index, _ in calls):
        return False
    if any(state is None or len(state) != row_count for state in _list_states(cache, model.structure)):
        return False
    length = get_cached_length(cache)
    return length > 0 and all(
        (layer := cache.layers[cache_index]).get_seq_length() == length
        and layer.keys.shape[2] >= (min(length, call.layer.window - 1) if call.layer.window else length)
        and (*layer.keys.shape[:2], layer.keys.shape[3]) == (row_count, call.layer.head_count, call.cached_sizes[0])
        and (layer.keys.dtype, layer.keys.device) == (spec.dtype, spec.device)
        for _, cache_index, call in calls
    )


def _get_cached_columns(cache: PagedKVCache, index: int, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Views [Hkv, slots, D] of what transformers calls the layer's keys and values. A latent layer joins the two."""
    (_, keys, values), (key_size, value_size) = cache.layers[index], call.cached_sizes
    return keys.narrow(2, 0, key_size), values.narrow(2, key_size if call.layer.is_latent else 0, value_size)


def _find_slots(
    cache: PagedKVCache, sequences: Sequence[SequenceState], padded_length: int, columns: range
) -> list[Tensor]:
    """For each group, the slots [B, N] of the padded `columns`. Padding has slot 0, which no row owns."""
    paddings = torch.tensor([padded_length - sequence.prompt_length for sequence in sequences], device="cpu")
    positions = torch.arange(columns.start, columns.stop, device="cpu") - paddings[:, None]
    width = 1 + max(len(sequence.block_tables[0]) for sequence in sequences)
    rows = [[table + [0] * (width - len(table)) for table in sequence.block_tables] for sequence in sequences]
    return [
        (compute_slots(tables, positions.clamp(min=0)) * (positions >= 0)).to(cache.spec.device)
        for tables in torch.tensor(rows, device="cpu").unbind(1)
    ]


def import_cache(source: Any, target: ModelRunner, sequences: Sequence[SequenceState], padded_length: int) -> None:
    """Writes all of `source` to the blocks of `sequences`, whose prompts are padded to `padded_length`."""
    kv_cache = target.kv_cache
    group_slots = _find_slots(kv_cache, sequences, padded_length, range(source.get_seq_length()))
    for index, cache_index, call in _list_cached_calls(target.model.structure):
        layer, slots = source.layers[cache_index], group_slots[kv_cache.layers[index][0]]
        slots = slots[:, slots.shape[1] - layer.keys.shape[2] :].flatten()
        for cache, states in zip(_get_cached_columns(kv_cache, index, call), (layer.keys, layer.values), strict=True):
            cache.index_copy_(1, slots, states.transpose(0, 1).flatten(1, 2))
            cache[:, 0].zero_()  # what padding wrote may be NaN
    if isinstance(target, RecurrentModelRunner):
        structure = target.model.structure
        layers = zip(
            structure.state_calls, _list_states(source, structure), target.get_state_cache().layers, strict=True
        )
        for state_call, states, (_, tensor) in layers:
            tensor[: len(states)].copy_(states.mT if state_call.state.is_convolution else states)


def export_cache(
    source: ModelRunner, target: Any, sequences: Sequence[SequenceState], padded_length: int, columns: range
) -> None:
    """Appends the padded `columns` of `sequences` to `target`, with zeros at padding."""
    kv_cache = source.kv_cache
    group_slots = _find_slots(kv_cache, sequences, padded_length, columns)
    for index, cache_index, call in _list_cached_calls(source.model.structure):
        slots = group_slots[kv_cache.layers[index][0]]
        keys, values = (
            cache[:, slots].transpose(0, 1).masked_fill(slots[:, None, :, None] == 0, 0)
            for cache in _get_cached_columns(kv_cache, index, call)
        )
        target.update(keys, values, cache_index)


def export_states(states: Sequence[Tensor], structure: ModelStructure, target: Any, length: int) -> None:
    """Replaces the recurrent states of `target` by `states` [B, ...], which follow `length` padded tokens."""
    for call, state in zip(structure.state_calls, states, strict=True):
        state, indices = state.to(call.cached_dtype, copy=True), (call.cache_index, call.state_index)
        if call.state.is_convolution:
            target.update_conv_state(state.mT, *indices, conv_kernel_size=state.shape[1])
        else:
            target.update_recurrent_state(state, *indices)
        set_recurrent_length(target.layers[call.cache_index], length)


def create_empty_cache(cache: Any, config: Any) -> Any:
    """An empty dynamic cache from which `refill_cache` can fill `cache`."""
    if isinstance(cache, EncoderDecoderCache):
        parts = cache.self_attention_cache, cache.cross_attention_cache
        return EncoderDecoderCache(*(create_empty_cache(part, config) for part in parts))
    if isinstance(cache, DynamicCache):
        return DynamicCache(config=config.get_text_config(decoder=True))
    if any(getattr(cache, "is_linear", ())) or not getattr(cache, "is_compileable", False):
        raise ValueError(f"Contrastive search cannot fill this {type(cache).__name__}. Pass a DynamicCache, or none.")
    return DynamicCache()  # without windows, since the static cache applies its own


def refill_cache(cache: Any, source: Any) -> Any:
    """Replaces the content of the caller's `cache` with that of the dynamic cache `source`."""
    if isinstance(cache, EncoderDecoderCache):
        refill_cache(cache.self_attention_cache, source.self_attention_cache)
        refill_cache(cache.cross_attention_cache, source.cross_attention_cache)
        cache.is_updated = source.is_updated
    elif isinstance(cache, DynamicCache):
        cache.layers = source.layers
    else:
        cache.reset()
        for index, layer in enumerate(source.layers):
            cache.update(layer.keys, layer.values, index)
    return cache
