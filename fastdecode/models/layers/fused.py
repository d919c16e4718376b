"""The layers and the LM head of a pass over a few tokens, on the fused Triton kernels."""

import abc
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdecode.models.layers import autotune
from fastdecode.models.layers.fused_spec import build_stack_spec, read_linear
from fastdecode.models.layers.layouts import LAYOUTS, UnsupportedModelError
from fastdecode.models.recurrent_pass import RecurrentPass
from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.backend import should_use_triton, verify_kernel
from fastdecode.ops.paged_attention import (
    AttentionMetadata,
    build_synthetic_metadata,
    compute_kernel_attention,
    compute_static_attention,
)
from fastdecode_kernels.constants import BLOCK_SIZE
from fastdecode_kernels.layers.spec import MAX_TOKEN_COUNT, Linear, StackSpec, get_block_m

DTYPES = (torch.float16, torch.bfloat16)

_PROJECTIONS = ("up", "down", "qkv", "out")  # in tuning order: the largest first
_TUNING_BYTES = 384 << 20  # of weights in a timed pass: several times any GPU's L2 cache
_TUNING_CONTEXT_LENGTH = 200

# By the name and device of a self-test. None: the reference implementation is faster than the kernels.
_tuned_tiles: dict[tuple[str, torch.device], autotune.Choice | None] = {}


def _describe_linear(linear: Linear) -> tuple[Any, ...]:
    weight = linear.weights[0]
    shapes = [tuple(part.shape) for part in linear.weights]
    return shapes, weight.stride(), weight.dtype, linear.biases is None, linear.activation, linear.is_gated


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    """The median relative error of the tokens, which are the first dimension. Non-finite references are skipped."""
    is_compared = expected.isfinite().flatten(1).all(1)
    actual, expected = actual[is_compared].flatten(1).float(), expected[is_compared].flatten(1).float()
    if not actual.isfinite().all():
        return math.inf
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.median().item() if len(errors) else 0.0


class _TunedKernels(abc.ABC):
    """Tunes and tests its kernels on the first use of each tile height. Instances for one config share the results."""

    def __init__(self, name: str, weight: Tensor, workload: Any, config: Any) -> None:
        digest = hashlib.sha256(repr((workload, vars(config))).encode()).hexdigest()[:12]
        self._name, self._description = name, f"{config.model_type} {digest}, {weight.dtype}"
        self._workload, self._dtype, self._device = workload, weight.dtype, weight.device

    @abc.abstractmethod
    def _list_candidates(self, block_m: int) -> dict[str, list[Any]]: ...

    @abc.abstractmethod
    def _select_tiles(self, block_m: int) -> autotune.Choice | None:
        """The fastest candidates, or None if the reference implementation is faster."""

    @abc.abstractmethod
    def _matches_reference(self, block_m: int, tiles: autotune.Choice) -> bool: ...

    def _get_key(self, block_m: int) -> tuple[str, torch.device]:
        return f"{self._name} ({self._description}, up to {block_m} tokens)", self._device

    def _get_default_tiles(self, block_m: int) -> autotune.Choice:
        return {name: options[0] for name, options in self._list_candidates(block_m).items()}

    def _get_tiles(self, token_count: int) -> autotune.Choice:
        block_m = get_block_m(token_count)
        return _tuned_tiles.get(self._get_key(block_m)) or self._get_default_tiles(block_m)

    def _run_self_test(self, block_m: int, device: torch.device) -> bool:
        tiles = self._select_tiles(block_m) if device.type == "cuda" else self._get_default_tiles(block_m)
        _tuned_tiles[self._get_key(block_m)] = tiles
        return tiles is None or self._matches_reference(block_m, tiles)

    def accepts_inputs(self, inputs: Tensor) -> bool:
        """Whether the kernels serve `inputs` [T, H]. The first call for a tile height tunes and tests them."""
        if inputs.dim() != 2 or not 0 < len(inputs) <= MAX_TOKEN_COUNT or inputs.dtype != self._dtype:
            return False
        block_m = get_block_m(len(inputs))
        key = self._get_key(block_m)
        is_verified = verify_kernel(*key, functools.partial(self._run_self_test, block_m))
        return is_verified and _tuned_tiles.get(key, {}) is not None


class FusedLayers(_TunedKernels):
    """Holds no per-sequence state, so threads can share an instance."""

    def __init__(self, model: Any, spec: StackSpec, reference_layers: Callable[..., Tensor]) -> None:
        layer = spec.attention_layers[0]
        projections = [_describe_linear(getattr(layer, name)) for name in _PROJECTIONS]
        workload = (model.config.model_type, len(spec.layers), layer.head_size, layer.kv_head_count, projections)
        super().__init__("fused layers", layer.qkv.weights[0], workload, model.config)
        self._spec, self._reference_layers = spec, reference_layers
        self._embed_tokens, self._vocab_size = model.get_input_embeddings(), model.config.vocab_size

    def __call__(self, embeddings: Tensor, positions: Tensor, attention: Any) -> Tensor:
        """[T, H], [T] -> [T, H] after the final norm. `attention.get_layer(index)` gives a layer's paged cache."""
        from fastdecode_kernels.layers.stack import run_stack

        return run_stack(self._spec, embeddings, positions, attention.get_layer, self._get_tiles(len(embeddings)))

    def accepts_pass(self, embeddings: Tensor, attention: Any) -> bool:
        return self.accepts_inputs(embeddings)

    def _list_candidates(self, block_m: int) -> dict[str, list[Any]]:
        from fastdecode_kernels.layers.candidates import list_attention_candidates, list_candidates

        layer = self._spec.layers[0]
        candidates = {name: list_candidates(name, getattr(layer, name), block_m) for name in _PROJECTIONS}
        return {**candidates, "attention": list_attention_candidates(layer, block_m)}

    def _draw_embeddings(self, token_count: int) -> Tensor:
        generator = torch.Generator().manual_seed(token_count)
        token_ids = torch.randint(self._vocab_size, (token_count,), generator=generator, device="cpu")
        return self._embed_tokens(token_ids.to(self._device))

    def _allocate_caches(self, metadata: AttentionMetadata) -> Tensor:
        """[layers, 2, Hkv, slots, D]"""
        layers, slot_count = self._spec.attention_layers, (metadata.block_tables.numel() + 1) * BLOCK_SIZE
        shape = (len(layers), 2, layers[0].kv_head_count, slot_count, layers[0].head_size)
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def _run_kernels(
        self, embeddings: Tensor, metadata: AttentionMetadata, caches: Any, tiles: autotune.Choice
    ) -> Tensor:
        """Runs as many layers as `caches` has."""
        from fastdecode_kernels.layers.stack import run_stack

        spec = self._spec._replace(layers=self._spec.layers[: len(caches)])
        layer_caches = [(key_cache, value_cache, metadata) for key_cache, value_cache in caches]
        return run_stack(spec, embeddings, metadata.positions, layer_caches.__getitem__, tiles)

    def _run_reference(
        self, embeddings: Tensor, metadata: AttentionMetadata, caches: Any, compute_attention: Callable[..., Tensor]
    ) -> Tensor:
        layers = zip(self._spec.attention_layers, caches, strict=True)

        def attend_layer(query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
            layer, cache = next(layers)
            if config.sinks is not None or config != layer.attention:  # a short input would not reveal the window
                raise ValueError(f"the model attends with {config}, and the kernels with {layer.attention}")
            tokens = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
            return compute_attention(*tokens, *cache, metadata, config)[None]

        vars(attend_layer).update(recurrent_pass=self._create_recurrent_pass(metadata))
        return self._reference_layers(embeddings[None], metadata.positions[None], attend_layer)[0]

    def _create_recurrent_pass(self, metadata: AttentionMetadata) -> RecurrentPass | None:
        """For the self-test of a kernel that implements recurrent layers."""
        return None

    def _select_tiles(self, block_m: int) -> autotune.Choice | None:
        token_count, layer = 4 if block_m == 16 else block_m, self._spec.layers[0]
        metadata = build_synthetic_metadata([(_TUNING_CONTEXT_LENGTH, range(1, token_count + 1))], [], self._device)
        metadata.positions.zero_()  # the model may have fewer positions than the context
        inputs, caches = (self._draw_embeddings(token_count), metadata), self._allocate_caches(metadata)
        layer_bytes = sum(weight.nbytes for name in _PROJECTIONS for weight in getattr(layer, name).weights)
        run_first_layers = functools.partial(
            self._run_kernels, *inputs, caches[: max(_TUNING_BYTES // layer_bytes, 3)][:8]
        )
        key = (self._workload, block_m)
        tiles = autotune.select_fastest(key, self._list_candidates(block_m), run_first_layers, self._device)

        def run_all_layers(choice: autotune.Choice) -> Tensor:
            if choice["tiles"] is None:
                return self._run_reference(*inputs, caches, compute_kernel_attention)
            return self._run_kernels(*inputs, caches, tiles)

        return autotune.select_fastest(key, {"tiles": [tiles, None]}, run_all_layers, self._device)["tiles"]

    def _matches_reference(self, block_m: int, tiles: autotune.Choice) -> bool:
        """Compares every layer's new keys and values, and the output, for a tree that follows a short prompt."""
        prompt_length, node_count = 6, block_m // 2 + 1
        prompt = build_synthetic_metadata([], [(0, prompt_length)], self._device)
        tree = build_synthetic_metadata([(prompt_length, [node_count, *range(2, node_count + 1)])], [], self._device)
        expected_caches = self._allocate_caches(tree)
        self._run_reference(self._draw_embeddings(prompt_length), prompt, expected_caches, compute_static_attention)
        caches, embeddings = expected_caches.clone(), self._draw_embeddings(node_count)
        expected = self._run_reference(embeddings, tree, expected_caches, compute_static_attention)
        actual = self._run_kernels(embeddings, tree, caches, tiles)
        new_entries = [cache[:, :, :, tree.slots].movedim(3, 1) for cache in (caches, expected_caches)]
        pairs = [*zip(*new_entries, strict=True), (actual, expected)]
        tolerance = max(8 * torch.finfo(self._dtype).eps, 1e-4)  # rounding errors accumulate with depth
        return all(_compute_error(*pair) < min(tolerance * depth**0.5, 0.25) for depth, pair in enumerate(pairs, 1))


class FusedHead(_TunedKernels):
    """An LM head that uses the skinny matmul kernel where that is faster than `reference_head`."""

    def __init__(self, model: Any, linear: Linear, reference_head: Callable[[Tensor], Tensor]) -> None:
        super().__init__("LM head", linear.weights[0], _describe_linear(linear), model.config)
        self._linear, self._reference_head = linear, reference_head

    def __call__(self, hidden_states: Tensor) -> Tensor:
        tiles = self._get_tiles(len(hidden_states)) if self.accepts_inputs(hidden_states) else {"head": None}
        return self._compute_logits(hidden_states, tiles)

    def _compute_logits(self, hidden_states: Tensor, tiles: autotune.Choice) -> Tensor:
        from fastdecode_kernels.layers.linear import compute_linear

        if tiles["head"] is None:
            return self._reference_head(hidden_states)
        return compute_linear(hidden_states, self._linear, tiles["head"])

    def _list_candidates(self, block_m: int) -> dict[str, list[Any]]:
        from fastdecode_kernels.layers.candidates import list_head_candidates

        return {"head": [*list_head_candidates(self._linear, block_m), None]}

    def _draw_hidden_states(self, token_count: int) -> Tensor:
        shape = (token_count, self._linear.weights[0].shape[1])
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
            self._device, self._dtype
        )

    def _select_tiles(self, block_m: int) -> autotune.Choice:
        run = functools.partial(self._compute_logits, self._draw_hidden_states(1 if block_m == 16 else block_m))
        return autotune.select_fastest((self._workload, block_m), self._list_candidates(block_m), run, self._device)

    def _matches_reference(self, block_m: int, tiles: autotune.Choice) -> bool:
        hidden_states = self._draw_hidden_states(block_m - 1)
        error = _compute_error(self._compute_logits(hidden_states, tiles), self._reference_head(hidden_states))
        return error < max(2 * torch.finfo(self._dtype).eps, 1e-4)


def find_stack_spec(model: Any, windows: Sequence[int]) -> StackSpec | None:
    """None unless the kernels run on the model's device and dtype, and implement all of its layers."""
    if model.dtype not in DTYPES or model.device.type == "meta" or not should_use_triton(model.device):
        return None
    try:
        spec = build_stack_spec(model, windows)
    except UnsupportedModelError:
        return None
    return None if LAYOUTS[model.config.model_type].is_cpu_only else spec


def fuse_head(model: Any, reference_head: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a model that has a `StackSpec`. Returns `reference_head` unless that is one plain linear layer."""
    if getattr(model.config, "final_logit_softcapping", None):
        return reference_head
    try:
        return FusedHead(model, read_linear([model.lm_head]), reference_head)
    except UnsupportedModelError:
        return reference_head
