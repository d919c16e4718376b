"""The float32 layers of a pass on a CPU, as one Numba kernel."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastdecode.cache.recurrent_states import RecurrentStateCache
from fastdecode.cache.spec import KVCacheSpec
from fastdecode.models.layers import autotune, matmul
from fastdecode.models.layers.fused import FusedLayers
from fastdecode.models.layers.fused_spec import build_stack_spec
from fastdecode.models.layers.layouts import UnsupportedModelError
from fastdecode.models.recurrent_pass import RecurrentPass
from fastdecode.ops.backend import check_self_test, should_use_triton
from fastdecode.ops.paged_attention import AttentionMetadata
from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.layers.spec import StackSpec

_MAX_PREFILL_SCORES = 2**16  # per head and row; for more, SDPA's blocked attention is faster
_SELF_TEST_TOKEN_COUNT = 8


class CpuFusedLayers(FusedLayers):
    """It has no tiles to tune."""

    def __init__(
        self,
        model: Any,
        spec: StackSpec,
        cache_spec: KVCacheSpec,
        reference_layers: Callable[..., Tensor],
        max_token_count: int,
    ) -> None:
        from fastdecode_kernels.cpu.records import StackRecords

        super().__init__(model, spec, reference_layers)
        self._records, self._max_token_count = StackRecords(spec), max_token_count
        self._cache_spec = cache_spec

    def __call__(self, embeddings: Tensor, positions: Tensor, attention: Any) -> Tensor:
        from fastdecode_kernels.cpu.delta_layer import RecurrentBatch
        from fastdecode_kernels.cpu.stack import run_stack

        recurrent_batch = None
        if self._cache_spec.states:
            (convolution_states, matrix_states), slots = attention.recurrent_pass.get_all_states()
            parents = attention.recurrent_pass.parents
            recurrent_batch = RecurrentBatch(convolution_states, matrix_states, slots, parents, len(embeddings))
            attention.recurrent_pass.set_all_updates(recurrent_batch.updates)
        return run_stack(self._records, embeddings, positions, attention.get_layer, recurrent_batch)

    def _create_recurrent_pass(self, metadata: AttentionMetadata) -> RecurrentPass:
        cache, generator = RecurrentStateCache(self._cache_spec, 1), torch.Generator().manual_seed(0)
        for states in cache.tensors:
            states.normal_(std=0.1, generator=generator)
        prefill_lengths = [] if metadata.decode_row_count else [len(metadata.positions)]
        return RecurrentPass(cache, metadata, slice(0, 1), prefill_lengths, has_drafts=True)

    def _run_kernels(
        self, embeddings: Tensor, metadata: AttentionMetadata, caches: Any, tiles: autotune.Choice
    ) -> Tensor:
        attention = SimpleNamespace(
            get_layer=lambda index: (*caches[index], metadata), recurrent_pass=self._create_recurrent_pass(metadata)
        )
        return self(embeddings, metadata.positions, attention)

    def accepts_pass(self, embeddings: Tensor, attention: Any) -> bool:
        metadata = attention.get_layer(0)[2]
        return (
            embeddings.dtype == torch.float32
            and 0 < len(embeddings) <= self._max_token_count
            and metadata.max_chunk_length * metadata.block_tables.shape[1] * BLOCK_SIZE <= _MAX_PREFILL_SCORES
            and int(metadata.query_starts[-1]) == len(embeddings)  # no padding
            and (not self._cache_spec.states or attention.recurrent_pass.has_uniform_trees)
            and check_self_test(
                f"Numba {self._name} ({self._description})",
                self._device,
                lambda _: self._matches_reference(_SELF_TEST_TOKEN_COUNT, {}),
            )
        )


def _has_expected_caches(spec: StackSpec, cache_spec: KVCacheSpec) -> bool:
    """The kernel takes raw addresses, and the shapes of the recurrent states are transformers' choice."""
    shapes: list[tuple[int, ...]] = []
    for layer in spec.layers:
        if (rule := layer.delta_rule) is not None:
            shapes += [
                rule.convolution_weight.shape[::-1],
                (len(rule.log_decay_rates), layer.head_size, rule.value_size),
            ]
    states = [(state.shape, state.dtype) for state in cache_spec.states]
    is_uniform = len(set(shapes)) <= 2  # so that the cache has one tensor for each kind of state
    return bool(cache_spec.layers) and is_uniform and states == [(shape, torch.float32) for shape in shapes]


def fuse_cpu_layers(
    model: Any, windows: Sequence[int], cache_spec: KVCacheSpec, layers: Callable[..., Tensor]
) -> CpuFusedLayers | None:
    """None unless the kernel runs on the model's device and dtype, and implements all of its layers."""
    if model.dtype != torch.float32 or model.device.type != "cpu" or should_use_triton(model.device):
        return None
    try:
        spec = build_stack_spec(model, windows)
        max_token_count = matmul.get_kernel_row_limit(spec.layers[0].out.weights)
        if not max_token_count or not _has_expected_caches(spec, cache_spec):
            return None
        return CpuFusedLayers(model, spec, cache_spec, layers, max_token_count)
    except (UnsupportedModelError, NotImplementedError):
        return None
