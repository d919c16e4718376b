"""What a model's layers keep about earlier tokens, read from one instrumented forward pass.

A decode step can know earlier tokens only through the cache, the attention mask and the positions. The pass records
every use of the first two, and rejects a model if one of them has no equivalent on the paged cache. That also covers
behavior that starts at a length which no numeric probe reaches.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from fastdecode.cache.spec import KVLayerSpec, StateSpec
from fastdecode.models.attention_masks import MaskSpec
from fastdecode.models.compat import torch_internals
from fastdecode.models.compat import transformers_internals as internals
from fastdecode.models.layers.experts import is_experts_module
from fastdecode.models.layers.layouts import UnsupportedModelError
from fastdecode.models.layers.linear import get_linear_weight
from fastdecode.models.layers.sparse_attention import bypass_indexers
from fastdecode.models.view import create_view

_TRACED_ATTENTION = "fastdecode_traced"
_TOKEN_COUNT = 3
_MODALITIES = ("image", "video", "audio")

# Methods of the cache that only store or return keys, values and recurrent states.
_STORAGE_METHODS = frozenset(
    """update update_conv_state update_recurrent_state get_conv_state get_recurrent_state has_previous_state
    is_recording_past get_recurrent_states_to_keep increase_count""".split()
)


class AttentionCall(NamedTuple):
    path: str  # of its module, from the decoder
    layer: KVLayerSpec
    is_chunked: bool
    scales_by_position: bool
    cache_index: int | None  # the layer of a transformers cache that holds its keys and values
    cached_sizes: tuple[int, int]  # the head sizes of those keys and values


class StateCall(NamedTuple):
    path: str  # of its module, from the decoder
    state: StateSpec
    cache_index: int  # with `state_index`: where a transformers cache holds the state
    state_index: int
    cached_dtype: torch.dtype


@dataclass(frozen=True)
class ModelStructure:
    """Paths start at the model, unless they say otherwise. Calls are in the order of execution."""

    decoder_path: str  # takes token ids and positions, and returns the last hidden states
    base_model_path: str  # the decoder, or the wrapper around it whose parent has the LM head
    attention_calls: tuple[AttentionCall, ...]
    state_calls: tuple[StateCall, ...]
    experts_paths: tuple[str, ...]  # from the decoder
    packable_paths: frozenset[str]  # the modules that the model calls, and whose parameters it never accesses directly
    token_replacements: tuple[tuple[int, int], ...]  # a multimodal wrapper may embed a placeholder as another token
    is_cache_convertible: bool  # a transformers cache holds the same values as the paged cache
    has_cross_attention: bool  # in layers that only run with images
    hidden_size: int
    vocab_size: int


_results: dict[Hashable, ModelStructure | str] = {}  # by model key; a string is the reason for a rejection


def _describe_config(config: Any) -> str:
    return repr({k: _describe_config(v) if isinstance(v, PreTrainedConfig) else v for k, v in vars(config).items()})


def compute_model_key(model: Any, module_types: Iterable[type]) -> Hashable:
    """Equal for models that have the same modules, config and dtype, whatever their weights and device."""
    return tuple(module_types), _describe_config(model.config), model.dtype


def run_cached_check[T](results: dict[Hashable, T | str], key: Hashable, check: Callable[[], T], action: str) -> T:
    """The result of `check`, which runs once per key. Any exception from the model's code rejects the model."""
    if key not in results:
        try:
            with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                results[key] = check()
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except FloatingPointError as error:  # it depends on the weights
            raise UnsupportedModelError(str(error)) from error
        except (UnsupportedModelError, NotImplementedError) as error:
            results[key] = str(error)
        except Exception as error:
            results[key] = f"it fails {action} ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    if isinstance(result := results[key], str):
        raise UnsupportedModelError(result)
    return result


def get_model_structure(model: Any, key: Hashable = None) -> ModelStructure:
    """Raises `UnsupportedModelError`, whose message completes "because ...". `key` is from `compute_model_key`."""
    key = key or compute_model_key(model, map(type, torch_internals.iterate_modules(model)))
    return run_cached_check(_results, key, lambda: _Tracer(model).read_structure(), "without an attention mask tensor")


def draw_token_ids(model: Any, shape: tuple[int, ...]) -> Tensor:
    """From the part of the vocabulary that has no special tokens."""
    vocab_size, generator = model.config.get_text_config(decoder=True).vocab_size, torch.Generator().manual_seed(0)
    low = vocab_size // 4
    return torch.randint(low, max(vocab_size // 2, low + 1), shape, generator=generator, device="cpu").to(model.device)


def _takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(model).forward).parameters


def _is_same_tensor(first: Tensor, second: Tensor) -> bool:
    return (first.data_ptr(), first.shape, first.stride()) == (second.data_ptr(), second.shape, second.stride())


def _record_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    mask = args[0] if args else kwargs.pop("attention_mask", None)
    module.fastdecode_tracer.record_attention(module, key, value, mask, kwargs)
    return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


class _Tracer:
    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_TRACED_ATTENTION, _record_attention)
        AttentionMaskInterface.register(_TRACED_ATTENTION, MaskSpec)
        self._view = create_view(model, _TRACED_ATTENTION).eval()
        self._paths = {module: path for path, module in self._view.named_modules()}
        self._stack: list[nn.Module] = []  # the modules whose `forward` is running
        self._decoder: Any = None
        self._calls: list[AttentionCall] = []
        self._attended: list[tuple[Tensor, Tensor]] = []  # the keys and values of each call
        self._updates: list[tuple[int, Tensor, Tensor]] = []  # of the cache, since the last attention call
        self._states: list[tuple[str, bool, int, int]] = []  # path, is a convolution, cache index, state index
        self._position_readers: set[nn.Module] = set()
        self._unpackable_paths: set[str] = set()
        self._outputs: dict[nn.Module, Any] = {}
        self._has_indexer = bypass_indexers(self._view)
        self._is_cache_convertible = not (self._has_indexer or internals.has_custom_cache_preparation(model))
        self._is_in_cache_method = False
        for module, path in self._paths.items():
            vars(module)["fastdecode_tracer"] = self
            module.register_forward_pre_hook(lambda module, _: self._stack.append(module))
            module.register_forward_hook(self._leave_module)
            if get_linear_weight(module) is not None:
                torch_internals.watch_parameters(module, functools.partial(self._unpackable_paths.add, path))

    def read_structure(self) -> ModelStructure:
        view, cache, embedded = self._view, self._create_cache(), []
        names = (f"{modality}_token_{suffix}" for modality in _MODALITIES for suffix in ("id", "index"))
        embedding, values = view.get_input_embeddings(), {getattr(view.config, name, None) for name in names}
        placeholders = sorted(
            v for v in values if isinstance(v, int) and 0 <= v < getattr(embedding, "num_embeddings", 0)
        )
        embedding.register_forward_pre_hook(lambda _, args: embedded.append(args[0]))
        token_ids = draw_token_ids(view, (1, _TOKEN_COUNT))
        try:
            logits = internals.run_prompt(
                view, torch.cat([token_ids, token_ids.new_tensor([placeholders])], 1), cache
            ).logits
        except (AttributeError, TypeError) as error:
            if MaskSpec.__name__ not in str(error):
                raise
            raise UnsupportedModelError(
                "it applies its attention mask outside transformers' attention interface"
            ) from error
        if self._updates or self._decoder is None:
            raise UnsupportedModelError("its layers do not use transformers' attention interface and cache")
        if self._calls and not all(map(_takes_positions, (view, self._decoder))):
            raise UnsupportedModelError("it takes no position_ids")
        decoder_path, embedded_ids = self._paths[self._decoder], embedded[0][0, _TOKEN_COUNT:].tolist()
        replacements = zip(placeholders, embedded_ids, strict=False)
        return ModelStructure(
            decoder_path=decoder_path,
            base_model_path=self._find_base_model(decoder_path),
            attention_calls=tuple(self._calls),
            state_calls=tuple(self._describe_state(cache, *state) for state in self._states),
            experts_paths=tuple(path for path, module in self._decoder.named_modules() if is_experts_module(module)),
            packable_paths=frozenset(map(self._paths.__getitem__, self._outputs)) - self._unpackable_paths,
            token_replacements=tuple((token, other) for token, other in replacements if token != other),
            is_cache_convertible=self._is_cache_convertible,
            has_cross_attention=any("CrossAttention" in type(module).__name__ for module in self._decoder.modules()),
            hidden_size=self._outputs[self._decoder][0].shape[2],
            vocab_size=logits.shape[2],
        )

    def record_attention(self, module: Any, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> None:
        path, index = self._get_path_in_decoder(module), len(self._calls)
        min_length = getattr(self._decoder.config, "sliding_window", None)
        pattern = isinstance(mask, MaskSpec) and mask.classify_pattern(
            min_length if type(min_length) is int else 0, key.device
        )
        if not pattern:
            raise UnsupportedModelError(
                f"the attention mask of its layer {index} is not causal with an optional sliding window or chunks"
            )
        for name, argument in kwargs.items():
            if isinstance(argument, Tensor) and argument.is_floating_point() and name != "s_aux":
                raise UnsupportedModelError(f"its attention takes a {name} tensor")
        if len(self._updates) > 1:
            raise UnsupportedModelError(f"its layer {index} caches more than keys and values")
        layer = KVLayerSpec(mask.window, key.shape[1], max(key.shape[3], value.shape[3]))
        cache_index, cached = None, (key, value)
        if self._updates:
            cache_index, *updated = self._updates.pop()
            cached = updated[0], updated[1]
            if self._can_absorb_projection(module, *cached):
                layer = KVLayerSpec(mask.window, 1, cached[0].shape[3] + cached[1].shape[3], is_latent=True)
                self._unpackable_paths.add(self._paths[module.kv_b_proj])
            elif not all(map(_is_same_tensor, cached, (key, value))):
                self._is_cache_convertible = False
        else:
            layer = layer._replace(source=self._find_source_layer(layer, key, value))
            self._is_cache_convertible &= layer.source is not None
        sizes = cached[0].shape[3], cached[1].shape[3]
        call = AttentionCall(path, layer, pattern == "chunked", module in self._position_readers, cache_index, sizes)
        if any(
            (other.layer.window, other.is_chunked) != (layer.window, call.is_chunked)
            for other in self._calls
            if other.path == path
        ):
            raise UnsupportedModelError(f"its {type(module).__name__} is called with several attention masks")
        self._calls.append(call)
        self._attended.append((key, value))

    def _can_absorb_projection(self, module: Any, latent: Tensor, rotary_key: Tensor) -> bool:
        """Whether `module` caches a latent, which one plain linear layer expands to keys and values."""
        projection = getattr(module, "kv_b_proj", None)
        if not hasattr(module, "expand_kv") or get_linear_weight(projection) is None:
            return False
        return projection.bias is None and latent.shape[1] == rotary_key.shape[1] == 1  # type: ignore[union-attr]

    def _find_source_layer(self, layer: KVLayerSpec, key: Tensor, value: Tensor) -> int | None:
        for index, (call, attended) in enumerate(zip(self._calls, self._attended, strict=True)):
            if call.layer == layer and all(map(_is_same_tensor, attended, (key, value))):
                return index
        return None

    def _leave_module(self, module: nn.Module, _: Any, output: Any) -> None:
        self._outputs[self._stack.pop()] = output

    def _get_path_in_decoder(self, module: nn.Module) -> str:
        """The decoder is the innermost model that runs when a layer first uses its attention or its cache."""
        decoder = next(parent for parent in reversed(self._stack) if isinstance(parent, PreTrainedModel))
        if self._decoder not in (None, decoder) or decoder is self._view:
            raise UnsupportedModelError("its layers are not in one decoder")
        self._decoder = decoder
        return self._paths[module].removeprefix(f"{self._paths[decoder]}.")

    def _find_base_model(self, decoder_path: str) -> str:
        head_path, path = self._paths.get(self._view.get_output_embeddings(), ""), decoder_path
        while (parent_path := path.rpartition(".")[0]) and not head_path.startswith(f"{parent_path}."):
            path = parent_path
        return path

    def _create_cache(self) -> DynamicCache:
        cache = DynamicCache(config=self._view.config)
        for layer in cache.layers:
            is_indexed = self._has_indexer and type(layer).__name__ == "DynamicCompressedLayer"
            if not is_indexed and not internals.is_standard_cache_layer(layer):
                raise UnsupportedModelError(f"its cache has a {type(layer).__name__}")
        for name, _ in inspect.getmembers(Cache, inspect.isfunction):
            if not name.startswith("_"):
                setattr(cache, name, functools.partial(self._call_cache_method, name, getattr(cache, name)))
        return cache

    def _call_cache_method(self, name: str, method: types.MethodType, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_cache_method:
            return method(*args, **kwargs)
        self._is_in_cache_method = True
        result = method(*args, **kwargs)
        self._is_in_cache_method = False
        module = self._stack[-1] if self._stack else self._view
        if name.startswith("update"):
            arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        if name == "update":
            self._updates.append((arguments["layer_idx"], *result))
        elif name in ("update_conv_state", "update_recurrent_state"):
            indices = arguments["layer_idx"], arguments.get("state_idx", 0)
            self._states.append((self._get_path_in_decoder(module), name == "update_conv_state", *indices))
        elif name == "get_seq_length" and getattr(module, "attn_temperature_tuning", False):
            self._position_readers.add(module)
        elif name.startswith("update") or not (name in _STORAGE_METHODS or isinstance(module, PreTrainedModel)):
            raise UnsupportedModelError(f"its {type(module).__name__} calls the cache's {name}")
        return result

    @staticmethod
    def _describe_state(cache: Any, path: str, is_convolution: bool, cache_index: int, state_index: int) -> StateCall:
        layer = cache.layers[cache_index]
        tensor = (layer.conv_states if is_convolution else layer.recurrent_states)[state_index][0]
        shape, dtype = (tensor.mT.shape, tensor.dtype) if is_convolution else (tensor.shape, torch.float32)
        return StateCall(path, StateSpec(is_convolution, tuple(shape), dtype), cache_index, state_index, tensor.dtype)
