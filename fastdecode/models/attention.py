"""The attention that a model's layers call, and its implementation on the paged cache."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.models.recurrent_pass import RecurrentPass
from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.paged_attention import (
    AttentionMetadata,
    compute_kernel_attention,
    compute_static_attention,
    uses_attention_kernel,
)

_thread_state = threading.local()


class Attend(Protocol):
    """The attention of one forward pass. Each layer calls it once, in order."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        """[1, heads, T, D] each -> [1, T, heads, D]"""


class PagedAttend:
    """Appends each layer's keys and values to `cache`, and attends. It needs no tensor's values on the host.

    `metadata` has one entry for each layer group. With `uses_kernel`, a layer uses Triton if that serves it.
    """

    recurrent_pass: RecurrentPass | None = None  # for a model with recurrent layers

    def __init__(self, cache: PagedKVCache, metadata: Sequence[AttentionMetadata], uses_kernel: bool) -> None:
        self._cache, self._layers, self._metadata = cache, iter(cache.layers), metadata
        self._uses_kernel = uses_kernel

    def get_layer(self, index: int) -> tuple[Tensor, Tensor, AttentionMetadata]:
        """The key cache, value cache and metadata of a layer, for a kernel that includes the attention."""
        group, key_cache, value_cache = self._cache.layers[index]
        return key_cache, value_cache, self._metadata[group]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        """[1, heads, T, D] each -> [1, T, heads, D]. The values, and so the result, may have a smaller D."""
        group, key_cache, value_cache = next(self._layers)
        if value.shape[3] < value_cache.shape[2]:
            value_cache = value_cache[:, :, : value.shape[3]]
        uses_kernel = self._uses_kernel and uses_attention_kernel(key_cache, value.shape[3])
        compute_attention = compute_kernel_attention if uses_kernel else compute_static_attention
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return compute_attention(query, key, value, key_cache, value_cache, self._metadata[group], config)[None]


@contextlib.contextmanager
def activate_attention(attend: Attend) -> Iterator[None]:
    """Makes `attend` this thread's attention, for layers that do not pass extra arguments down."""
    previous, _thread_state.attend = getattr(_thread_state, "attend", None), attend
    try:
        yield
    finally:
        _thread_state.attend = previous


def get_active_attention() -> Any:
    return _thread_state.attend
