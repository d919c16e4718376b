"""Attention whose indexer selects the top keys is dense while a sequence is no longer than the indexer's budget."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from fastdecode.models import families
from fastdecode.models.attention_masks import MaskSpec
from fastdecode.models.compat import torch_internals
from fastdecode.models.compat.transformers_internals import replace_globals, unwrap_function

_MASK_BUILDER = "build_attention_mask_from_topk"
_CAUSAL_MASK = MaskSpec(mask_function=causal_mask_function)


def _select_no_keys(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states.new_empty(0, dtype=torch.int32)


@functools.cache
def _build_dense_forward(forward: Any) -> Any:
    function = unwrap_function(forward)
    if _MASK_BUILDER not in function.__code__.co_names:
        return None
    return replace_globals(function, {_MASK_BUILDER: lambda *_, **__: _CAUSAL_MASK})


def bypass_indexers(view: Any) -> bool:
    """Modifies `view`, which is then right up to `get_dense_attention_limit`. Returns whether it has an indexer."""
    has_indexer = False
    for module in torch_internals.iterate_modules(view) if families.get_dense_attention_limit(view.config) else ():
        if hasattr(module, "indexer") and (forward := _build_dense_forward(type(module).forward)) is not None:
            vars(module)["forward"], has_indexer = types.MethodType(forward, module), True
            if isinstance(module.indexer, nn.Module):
                vars(module.indexer)["forward"] = _select_no_keys
    return has_indexer
