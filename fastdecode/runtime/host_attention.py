"""Paged attention on a CPU: SDPA over the segments of a plan, merged by their log-sum-exp."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.models.compat.torch_internals import compute_cpu_attention_with_lse
from fastdecode.ops.attention import AttentionConfig, compute_grouped_attention
from fastdecode.ops.paged_attention import AttentionMetadata
from fastdecode.runtime.attention_plan import AttentionPlanner, RowGroup, Segment


class HostAttention:
    """The attention of one pass for the layers of one cache group, which share their plans."""

    def __init__(self, metadata: AttentionMetadata, has_finite_padding: bool) -> None:
        self._metadata, self._has_finite_padding = metadata, has_finite_padding
        self._plans: dict[tuple[int, bool, bool], list[RowGroup]] = {}
        slots = metadata.slots.numpy()
        self._first_slot = int(slots[0]) if (slots[1:] - slots[:-1] == 1).all() else None

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, config: AttentionConfig
    ) -> Tensor:
        """[1, heads, T, D] each -> [1, T, heads, D]"""
        if (value_size := value.shape[3]) < key.shape[3]:  # SDPA's kernel needs equal head sizes
            value = key if value_cache is key_cache else F.pad(value, (0, key.shape[3] - value_size))
            return self.compute_attention(query, key, value, key_cache, value_cache, config)[..., :value_size]
        for cache, tokens in ((key_cache, key), (value_cache, value)):
            if self._first_slot is None:
                cache.index_copy_(1, self._metadata.slots, tokens[0])
            else:
                cache.narrow(1, self._first_slot, tokens.shape[2]).copy_(tokens[0])
        head_group_size = query.shape[1] // key.shape[1]
        plan_key = head_group_size, config.is_chunked, not config.softcap and config.sinks is None
        if (groups := self._plans.get(plan_key)) is None:
            planner = AttentionPlanner(self._metadata, config, head_group_size, query.dtype, self._has_finite_padding)
            groups = self._plans[plan_key] = planner.plan_row_groups()
        if len(groups) == 1:
            return _attend_rows(query, key_cache, value_cache, groups[0], config)
        queries = query.split_with_sizes([group.row_count * group.query_length for group in groups], 2)
        pairs = zip(queries, groups, strict=True)
        return torch.cat([_attend_rows(part, key_cache, value_cache, group, config) for part, group in pairs], 1)


def _read_segment(cache: Tensor, segment: Segment, row_count: int) -> Tensor:
    """[R, Hkv, N, D]"""
    head_count, slot_count, head_size = cache.shape
    shape = row_count, head_count, segment.length, head_size
    if segment.slots is not None:
        gathered = cache.index_select(1, segment.slots).view(head_count, -1, segment.length, head_size)
        return gathered.transpose(0, 1).expand(shape)
    strides = segment.row_stride * head_size, slot_count * head_size, head_size, 1
    return cache.as_strided(shape, strides, cache.storage_offset() + segment.first_slot * head_size)


def _attend_rows(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, group: RowGroup, config: AttentionConfig
) -> Tensor:
    """[1, Hq, R * Q, D] -> [1, R * Q, Hq, D]"""
    row_count, query_length, segments = group
    if row_count > 1:
        query = query[0].unflatten(1, (row_count, query_length)).transpose(0, 1)
    if len(segments) > 1:
        output = _attend_segments(query, key_cache, value_cache, segments, config.scale)
    else:
        (segment,) = segments
        keys, values = _read_segment(key_cache, segment, row_count), _read_segment(value_cache, segment, row_count)
        if segment.is_causal:
            output = F.scaled_dot_product_attention(
                query, keys, values, is_causal=True, scale=config.scale, enable_gqa=keys.shape[1] != query.shape[1]
            ).transpose(1, 2)
        else:
            output = compute_grouped_attention(query, keys, values, segment.mask, config)
    return output if row_count == 1 else output.flatten(0, 1)[None]


def _attend_segments(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, segments: list[Segment], scale: float
) -> Tensor:
    """[R, Hq, Q, D] -> [R, Q, Hq, D]"""
    row_count, head_size = len(query), query.shape[3]
    folded_query = query.reshape(row_count, len(key_cache), -1, head_size)  # grouped heads join the query axis
    outputs, log_sums = [], []
    for segment in segments:
        keys, values = _read_segment(key_cache, segment, row_count), _read_segment(value_cache, segment, row_count)
        output, log_sum = compute_cpu_attention_with_lse(
            query if segment.is_causal else folded_query, keys, values, segment.mask, segment.is_causal, scale
        )
        outputs.append(output.reshape(query.shape))
        log_sums.append(log_sum.reshape(*query.shape[:3], 1))
    weights = torch.stack(log_sums).softmax(0)
    return (torch.stack(outputs) * weights).sum(0).to(query.dtype).transpose(1, 2)
