"""The layers of GPT-2, Llama, Mistral and Qwen in few PyTorch calls.

On a small model, transformers' modules spend as long in Python as in their matmuls.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdecode.models.attention import Attend
from fastdecode.models.layers.layouts import (
    ACTIVATIONS,
    LAYOUTS,
    LayerLayout,
    UnsupportedModelError,
    get_attribute,
    get_layers,
)
from fastdecode.models.layers.linear import get_linear_weight, join_linears, wrap_linear
from fastdecode.models.layers.matmul import Layer
from fastdecode.ops.attention import AttentionConfig

Stack = Callable[[Tensor, Tensor, Attend], Tensor]  # embeddings [B, Q, H], positions [B, Q] -> last hidden states

_MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")  # pre-norm, with one RoPE or none, and a plain LM head
_ACTIVATION_FUNCTIONS: dict[str | None, Layer] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def _apply_rms_norm(weight: Tensor, epsilon: Tensor, x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (x * torch.addcmul(epsilon, length, length, value=1 / x.shape[-1]).rsqrt_()).mul_(weight)


def _wrap_norm(module: Any, layout: LayerLayout) -> Layer:
    if type(module) is nn.LayerNorm:
        shape, weight, bias, epsilon = module.normalized_shape, module.weight, module.bias, module.eps
        return lambda x: torch.layer_norm(x, shape, weight, bias, epsilon)
    if type(module).__name__ == f"{layout.class_prefix}RMSNorm":
        weight, epsilon = module.weight, module.variance_epsilon
        if not weight.is_cpu:  # one launch; the weight is applied after rounding, as in transformers
            return lambda x: F.rms_norm(x, x.shape[-1:], None, epsilon).mul_(weight)
        if weight.dtype == torch.float32:
            return functools.partial(_apply_rms_norm, weight, weight.new_tensor(epsilon))
        return module.forward
    return module


def _wrap_linears(layer: Any, *paths: str) -> Layer:
    modules = [get_attribute(layer, path) for path in paths]
    return wrap_linear(modules[0]) if len(modules) == 1 else join_linears(*modules)


class _TunedLayer:
    def __init__(self, layer: Any, layout: LayerLayout, config: Any, window: int) -> None:
        attention, activation = get_attribute(layer, layout.attention), get_attribute(layer, layout.activation)
        norms = {name: _wrap_norm(get_attribute(layer, path), layout) for name, path in layout.norms.items()}
        self.attention_norm, self.mlp_norm = norms["attention_norm"], norms["mlp_norm"]
        self.head_norms = [norms[name] for name in ("query_norm", "key_norm") if name in norms]
        self.qkv, self.out = _wrap_linears(layer, *layout.qkv), _wrap_linears(layer, layout.out)
        self.up, self.down = _wrap_linears(layer, *layout.up), _wrap_linears(layer, layout.down)
        self.activation = _ACTIVATION_FUNCTIONS.get(ACTIVATIONS.get(type(activation).__name__), activation)
        self.is_gated, self.head_size = layout.is_gated, attention.head_dim
        kv_head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self.head_counts = [config.num_attention_heads, kv_head_count]
        self.attention_config = AttentionConfig(attention.scaling, window)

    def __call__(self, x: Tensor, cos_sin: tuple[Tensor, Tensor] | None, attend: Attend) -> Tensor:
        head_counts = self.head_counts
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.head_size)).transpose(1, 2)
        if cos_sin is None:
            query, key, value = qkv.split_with_sizes([*head_counts, head_counts[1]], 1)
        else:
            query_key, value = qkv.split_with_sizes([head_counts[0] + head_counts[1], head_counts[1]], 1)
            if self.head_norms:
                parts = zip(self.head_norms, query_key.split(head_counts, 1), strict=True)
                query_key = torch.cat([norm(part) for norm, part in parts], 1)
            halves = query_key.unflatten(3, (2, -1))
            rotated = (halves * cos_sin[0]).addcmul_(halves.flip(3), cos_sin[1])
            query, key = rotated.flatten(3).split_with_sizes(head_counts, 1)
        x = x + self.out(attend(query, key, value, self.attention_config).flatten(2))
        inner = self.up(self.mlp_norm(x))
        if not self.is_gated:
            return x.add_(self.down(self.activation(inner)))
        gate, up = inner.chunk(2, 2)
        return x.add_(self.down(self.activation(gate).mul_(up)))


class TunedStack:
    """A `Stack` for a model that passes `has_tuned_stack`. `freeze_rope` wraps its rotary embedding."""

    def __init__(self, model: Any, freeze_rope: Callable[[Any], Any], windows: Sequence[int]) -> None:
        base, layout = model.base_model, LAYOUTS[model.config.model_type]
        self.position_embeddings = (
            get_attribute(base, layout.position_embeddings) if layout.position_embeddings else None
        )
        self.rotary = None if layout.position_embeddings else freeze_rope(base.rotary_emb)
        self.final_norm = _wrap_norm(get_attribute(base, layout.final_norm), layout)
        layers = zip(get_layers(model), windows, strict=True)
        self.layers = [_TunedLayer(layer, layout, model.config, window) for layer, window in layers]

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        cos_sin = None
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(positions)
        if self.rotary is not None:
            cos, sin = (part[:, None].unflatten(3, (2, -1)) for part in self.rotary(x, positions))  # [B, 1, Q, 2, D/2]
            sin[:, :, :, 0].neg_()
            cos_sin = cos, sin
        for layer in self.layers:
            x = layer(x, cos_sin, attend)
        return self.final_norm(x)


def has_tuned_stack(model: Any) -> bool:
    try:
        return model.config.model_type in _MODEL_TYPES and bool(get_layers(model))
    except UnsupportedModelError:
        return False


def iterate_joinable_linears(model: Any) -> Iterator[list[Any]]:
    """The groups of plain linear layers that the model's `TunedStack` can run as one."""
    if has_tuned_stack(model):
        layout = LAYOUTS[model.config.model_type]
        for layer in get_layers(model):
            for group in ([get_attribute(layer, path) for path in paths] for paths in (layout.qkv, layout.up)):
                is_plain = all(get_linear_weight(linear) is not None for linear in group)
                if len(group) > 1 and is_plain and len({linear.bias is None for linear in group}) == 1:
                    yield group
