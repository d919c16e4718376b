"""Attention over dense keys and values in PyTorch, which the paged implementations call."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionConfig(NamedTuple):
    """A layer's attention parameters. A `window` or `softcap` of 0 disables it."""

    scale: float
    window: int = 0
    softcap: float = 0.0
    sinks: Tensor | None = None  # [Hq]: logits that are added to the softmax's denominator and have no value
    is_chunked: bool = False  # a token attends only within its own aligned chunk of `window` positions


def get_first_visible_positions(positions: Any, config: AttentionConfig) -> Any:
    """For queries at `positions`, a tensor or an array, in a layer with a window. The result may be negative."""
    return positions - (positions % config.window if config.is_chunked else config.window - 1)


def build_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def compute_grouped_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, config: AttentionConfig
) -> Tensor:
    """[B, Hq, Q, D] -> [B, Q, Hq, Dv]. A group's heads are folded into the query axis, so no key or value is copied.

    The additive `mask` has a row for each of the `group_size * Q` folded queries, and must include the window.
    """
    row_count, head_count, query_length, _ = query.shape
    is_grouped = head_count != keys.shape[1]
    if is_grouped:
        query = query.reshape(row_count, keys.shape[1], -1, query.shape[3])
    if not config.softcap and config.sinks is None:
        output = F.scaled_dot_product_attention(query, keys, values, mask, scale=config.scale)
    else:
        scores = (query @ keys.mT).float() * config.scale
        if config.softcap:
            scores = torch.tanh(scores / config.softcap) * config.softcap
        if mask is not None:
            scores = scores + mask
        if config.sinks is not None:
            sinks = config.sinks.float().repeat_interleave(query_length).view(1, keys.shape[1], -1, 1)
            scores = torch.cat([scores, sinks.expand(row_count, -1, -1, -1)], -1)
        output = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
    return (output.reshape(row_count, head_count, query_length, -1) if is_grouped else output).transpose(1, 2)
