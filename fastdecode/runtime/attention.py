"""The attention of one forward pass, from its `ForwardBatch`."""

from torch import Tensor

from fastdecode.cache.kv_cache import PagedKVCache
from fastdecode.models.attention import PagedAttend
from fastdecode.ops.attention import AttentionConfig
from fastdecode.runtime.forward_batch import ForwardBatch
from fastdecode.runtime.host_attention import HostAttention


class PagedAttention(PagedAttend):
    def __init__(self, cache: PagedKVCache, batch: ForwardBatch, uses_kernel: bool) -> None:
        metadata = [batch.get_attention_metadata(group) for group in range(len(cache.tensors))]
        super().__init__(cache, metadata, uses_kernel)


class HostPagedAttention(PagedAttention):
    """For a CPU, where shapes may depend on the block tables."""

    def __init__(self, cache: PagedKVCache, batch: ForwardBatch, has_finite_padding: bool) -> None:
        super().__init__(cache, batch, uses_kernel=False)
        self._groups = [HostAttention(metadata, has_finite_padding) for metadata in self._metadata]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        group, key_cache, value_cache = next(self._layers)
        return self._groups[group].compute_attention(query, key, value, key_cache, value_cache, config)
