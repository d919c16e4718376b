"""A layer's sliding window or chunk size, determined from the attention mask that the model passes to it.

The config and the `sliding_window` argument of the attention call are both unreliable: Qwen2-MoE masks with a window
and omits the argument, and OLMoE passes the argument and masks without a window.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdecode.models.compat.transformers_internals import remove_empty_overlay

_MIN_PROBE_LENGTH = 1024


class MaskSpec:
    """Passed through the model instead of a mask tensor. It is constructed as a mask function is called."""

    def __init__(self, *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> None:
        self.mask_function = mask_function  # (batch, head, query position, key position) -> whether the key is visible
        self.window = local_size or 0

    def __getitem__(self, indices: tuple[slice, ...]) -> "MaskSpec":
        if not all(index in (slice(None), slice(0, None)) for index in indices):
            raise TypeError(f"A MaskSpec can only be sliced whole, got {indices}.")
        return self

    def classify_pattern(self, min_length: int, device: torch.device) -> str | None:
        """Returns "causal", within the stated window if there is one, or "chunked". None for any other mask."""
        if _holds_token_data(mask_function := remove_empty_overlay(self.mask_function)):
            return None
        window, length = self.window, max(min_length, 2 * self.window, _MIN_PROBE_LENGTH) + 8
        queries = torch.tensor([0, max(window - 1, 0), window, window + 1, length - 2], device=device)[:, None]
        keys, zero = torch.arange(length, device=device), torch.zeros((), dtype=torch.int64, device=device)
        visible, span = mask_function(zero, zero, queries, keys), window or length
        for pattern, first_keys in (("causal", queries - span + 1), ("chunked", queries - queries % span)):
            if visible.equal((keys <= queries) & (keys >= first_keys)):
                return pattern
        return None


def _holds_token_data(value: Any) -> bool:
    """Whether a mask function depends on a tensor per token. It would be indexed out of bounds at other positions."""
    if isinstance(value, types.FunctionType):
        return any(_holds_token_data(cell.cell_contents) for cell in value.__closure__ or ())
    if isinstance(value, (tuple, list)):
        return any(map(_holds_token_data, value))
    return isinstance(value, Tensor) and value.numel() > 1
