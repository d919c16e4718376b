"""Prompts with images or audio: transformers prefills them, and decoding continues on the shared cache."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from fastdecode.dropin import cache_conversion
from fastdecode.dropin.fallback.copied_cache import CopiedCacheAdapter
from fastdecode.dropin.paged_session import ImportedPrefill, PagedPrompts, PagedSession
from fastdecode.dropin.session import SamplingSchedule
from fastdecode.models import probe
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD
from fastdecode.models.layers.layouts import UnsupportedModelError
from fastdecode.models.structure import ModelStructure
from fastdecode.runtime.runner_pool import ModelRunnerPool
from fastdecode.sampling.metadata import SamplingParams

_MEDIA_INPUT = re.compile("pixel|image|video|audio|feature|patch|grid|input_values|token_type_ids|mm_encoder_outputs")

# By model class, structure and input names: whether a decode step on the shared cache equals transformers'.
_verified_inputs: dict[tuple[Any, ...], bool] = {}


def _is_multimodal(config: Any) -> bool:
    return any(re.search("text|vision|audio", name) for name in config.sub_configs)


def is_media_input(name: str) -> bool:
    return _MEDIA_INPUT.search(name) is not None


def accepts_media(config: Any, structure: ModelStructure | None) -> bool:
    """Whether the shared cache can continue from transformers' prefill of a prompt with images or audio."""
    can_import = structure is not None and structure.is_cache_convertible and not structure.has_cross_attention
    return can_import and _is_multimodal(config)


def _get_media_names(model_kwargs: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in model_kwargs.items() if is_media_input(name) and value is not None)


def needs_media_prefill(config: Any, model_kwargs: dict[str, Any]) -> bool:
    """A filled cache may hold images, which shift the positions of all later tokens."""
    cache = model_kwargs.get(CACHE_KEYWORD)
    return _is_multimodal(config) and bool(_get_media_names(model_kwargs) or cache_conversion.get_cached_length(cache))


def run_media_prefill(adapter: Any, pool: ModelRunnerPool, prompts: PagedPrompts) -> PagedPrompts:
    """`prompts` with their `prefill`. Without one, decoding must continue on `adapter`, which keeps its prefill."""
    model, key = pool.model, (type(adapter.model), pool.model.structure, _get_media_names(adapter.kwargs))
    with torch.no_grad():
        logits, states, lengths = adapter.run_prefill(returns_states=adapter.is_contrastive)
    cache, offsets = adapter.cache, _find_position_offsets(adapter.kwargs.get("position_ids"), lengths)
    if offsets is None or (any(offsets) and any(model.windows)):  # a window needs the positions in the cache
        return prompts
    is_plain = cache_conversion.is_plain_dynamic_cache(cache) and cache.get_seq_length() == adapter.prompt_width
    if not is_plain or not cache_conversion.can_import_cache(cache, model, len(logits)):
        return prompts
    # Only drafts read the inputs from here on, and a placeholder may be outside the vocabulary.
    inputs = prompts.inputs if prompts.inputs.is_floating_point() else prompts.inputs.clamp(max=model.vocab_size - 1)
    imported = prompts._replace(inputs=inputs, repeat_count=1, prefill=ImportedPrefill(cache, logits, states, offsets))
    if key not in _verified_inputs:
        try:
            _compare_first_step(
                adapter, PagedSession(pool, adapter.ids, imported, SamplingSchedule(SamplingParams()), None)
            )
        except UnsupportedModelError:
            _verified_inputs[key] = False
        except FloatingPointError:
            return prompts
    return imported if _verified_inputs.setdefault(key, True) else prompts


def _find_position_offsets(position_ids: Tensor | None, lengths: list[int]) -> list[int] | None:
    """Each row's next position minus its length. Under M-RoPE an image takes fewer positions than tokens."""
    if position_ids is None:
        return [0] * len(lengths)
    positions = position_ids[..., -1].cpu()
    axes = positions.view(-1, positions.shape[-1])[-3:]  # time, height and width, after an axis for the mask
    return (axes[0] - torch.tensor(lengths, device="cpu")).tolist() if (axes == axes[0]).all() else None


def _compare_first_step(adapter: CopiedCacheAdapter, session: PagedSession) -> None:
    with session.get_autograd_mode():
        token_ids = session.run_prefill().argmax(1, keepdim=True)
        session.get_pending_tokens().copy_(token_ids)
        logits = session.forward()[0].clone()
    session.close()
    reference = copy.copy(adapter)
    reference.kwargs = {
        name: copy.deepcopy(value) if value is adapter.cache else value for name, value in adapter.kwargs.items()
    }
    with torch.no_grad():
        reference.forward_candidates(token_ids.to(adapter.ids.device, copy=True))
    probe.check_logits(adapter.model, logits, reference.accept_winners(None).to(logits.device))
