"""Reads a transformers model into the `StackSpec` that the fused layer kernels run."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from fastdecode.models.compat.transformers_internals import get_attention_implementation, has_plain_gated_experts
from fastdecode.models.layers.experts import is_experts_module
from fastdecode.models.layers.layouts import (
    ACTIVATIONS,
    LAYOUTS,
    LayerLayout,
    UnsupportedModelError,
    check_class,
    get_attribute,
    get_delta_rule_module,
    get_layers,
    has_experts,
)
from fastdecode.models.layers.linear import PackedLinear, PackedLinearSlice, get_linear_weight
from fastdecode.ops.attention import AttentionConfig
from fastdecode_kernels.constants import MAX_HEAD_SIZE
from fastdecode_kernels.layers.spec import Activation, DeltaRule, Experts, LayerSpec, Linear, Norm, Rotary, StackSpec


def _read_norm(module: Any, layout: LayerLayout) -> Norm:
    if type(module) is nn.LayerNorm:
        return Norm(module.weight, module.bias, module.eps, is_centered=True)
    if type(module).__name__ == "OlmoLayerNorm":
        return Norm(None, None, 1e-5, is_centered=True)
    check_class(module, f"{layout.class_prefix}RMSNorm")
    epsilon = module.variance_epsilon if "variance_epsilon" in vars(module) else module.eps
    return Norm(module.weight, None, float(epsilon), layout.norm_weight_offset)


def _read_weight(module: Any) -> Tensor:
    weight = module.weight if isinstance(module, PackedLinear) else get_linear_weight(module)
    if weight is None or weight.is_mkldnn or weight.dim() != 2:
        raise UnsupportedModelError(f"its {type(module).__name__} is not a plain linear layer")
    return weight


def read_linear(modules: Sequence[Any], activation: Activation | None = None, is_gated: bool = False) -> Linear:
    """`modules` take one input. The result refers to their own weights."""
    if isinstance(modules[0], PackedLinearSlice):
        modules = modules[0].joined
    weights = tuple(_read_weight(module) for module in modules)
    biases = tuple(module.bias for module in modules if module.bias is not None)
    if len({(weight.stride(), weight.dtype) for weight in weights}) > 1 or 0 < len(biases) < len(weights):
        raise UnsupportedModelError("linear layers with one input differ in their strides, dtype or bias")
    if is_gated and len(weights) == 1:
        weights, biases = weights[0].chunk(2), biases and biases[0].chunk(2)
    return Linear(weights, biases or None, activation, is_gated)


def _read_attention(
    layer: Any, layout: LayerLayout, config: Any, window: int, rotary_index: int | None
) -> dict[str, Any]:
    """The fields of a `LayerSpec` that describe its attention."""

    def get_part(path: str | None) -> Any:
        return None if path is None else get_attribute(layer, path)

    attention = get_part(layout.attention)
    if attention.head_dim > MAX_HEAD_SIZE:
        raise UnsupportedModelError(f"its head size is {attention.head_dim}, above {MAX_HEAD_SIZE}")
    softcap, clip = get_part(layout.softcap), get_part(layout.clip)
    if softcap and get_attention_implementation(config) == "sdpa":  # transformers' SDPA ignores the cap
        softcap = None
    return {
        "qkv": read_linear([*map(get_part, layout.qkv)])._replace(clip=None if clip is None else float(clip)),
        "out": read_linear([get_part(layout.out)]),
        "kv_head_count": getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        "head_size": attention.head_dim,
        "attention": AttentionConfig(attention.scaling, window, softcap or 0.0),
        "rotary_index": rotary_index if layout.uses_rope is None or get_part(layout.uses_rope) else None,
        "is_norm_per_head": layout.is_norm_per_head,
        "has_query_gates": layout.has_query_gates,
    }


def _read_delta_rule(module: Any, layout: LayerLayout) -> dict[str, Any]:
    """The same fields, for a layer that has transformers' `GatedDeltaNet` instead."""
    convolution, norm = module.conv1d, module.norm
    check_class(convolution, "Conv1d")
    check_class(norm, f"{layout.class_prefix}RMSNormGated")
    if (activations := {module.activation, getattr(norm, "activation", "silu")}) != {"silu"}:
        raise UnsupportedModelError(f"its delta rule has the activations {sorted(activations)}")
    if convolution.bias is not None:
        raise UnsupportedModelError("its convolution has a bias")
    return {
        "qkv": read_linear([module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a]),
        "out": read_linear([module.out_proj]),
        "kv_head_count": module.num_k_heads,
        "head_size": module.head_k_dim,
        "delta_rule": DeltaRule(convolution.weight[:, 0], module.A_log, module.dt_bias, module.head_v_dim),
        "delta_output_norm": Norm(norm.weight, None, float(norm.variance_epsilon)),
        "attention": None,
        "rotary_index": None,
    }


def _read_activation(module: Any) -> Activation:
    if (name := type(module).__name__) not in ACTIVATIONS:
        raise UnsupportedModelError(f"its activation is {name}")
    return ACTIVATIONS[name]


def _read_mlp(layer: Any, layout: LayerLayout) -> dict[str, Any]:
    """The fields of a `LayerSpec` that describe its MLP."""
    activation = _read_activation(get_attribute(layer, layout.activation))
    up = read_linear([get_attribute(layer, path) for path in layout.up], activation, layout.is_gated)
    return {"up": up, "down": read_linear([get_attribute(layer, layout.down)])}


def _read_experts(block: Any, layout: LayerLayout) -> dict[str, Any]:
    """The same fields, for a layer that has transformers' `SparseMoeBlock` instead."""
    router, experts = block.gate, block.experts
    check_class(router, f"{layout.class_prefix}TopKRouter")
    check_class(experts, f"{layout.class_prefix}Experts")
    if not is_experts_module(experts) or not has_plain_gated_experts(experts):
        raise UnsupportedModelError("its experts are not plain gated MLPs")
    if hasattr(block, "shared_expert"):
        check_class(block.shared_expert, f"{layout.class_prefix}MLP")
        fields = _read_mlp(SimpleNamespace(mlp=block.shared_expert), layout)
        shared_gate = _read_weight(block.shared_expert_gate)
    else:
        shared_gate = empty = router.weight[:0]
        up = Linear((empty, empty), None, _read_activation(experts.act_fn), is_gated=True)
        fields = {"up": up, "down": Linear((empty.t(),))}
    weights, normalizes_scores = (experts.gate_up_proj, experts.down_proj), getattr(router, "norm_topk_prob", True)
    return fields | {"experts": Experts(router.weight, *weights, router.top_k, normalizes_scores, shared_gate)}


def _read_layer(
    layer: Any, layout: LayerLayout, config: Any, windows: Iterator[int], rotary_index: int | None
) -> LayerSpec:
    """An attention layer consumes one of `windows`."""
    norm_paths = layout.norms
    if (module := get_delta_rule_module(layer, layout)) is None:
        fields = _read_attention(layer, layout, config, next(windows), rotary_index)
    else:
        fields = _read_delta_rule(module, layout)
        norm_paths = {name: path for name, path in norm_paths.items() if not path.startswith(f"{layout.attention}.")}
    fields |= {name: _read_norm(get_attribute(layer, path), layout) for name, path in norm_paths.items()}
    fields |= _read_experts(layer.mlp, layout) if has_experts(layer, layout) else _read_mlp(layer, layout)
    return LayerSpec(**fields)


def _read_rotaries(module: Any, config: Any) -> tuple[tuple[Rotary, ...], Callable[[int], int | None]]:
    """The model's rotary embeddings, and the function from a layer's index to the index of its embedding.

    Dynamic RoPE rewrites `inv_freq` for long sequences. Below that limit it equals `original_inv_freq`.
    """
    if module is None:
        return (), lambda _: None
    if not isinstance(module.rope_type, dict):
        return (Rotary(module.original_inv_freq, float(module.attention_scaling)),), lambda _: 0
    kinds = list(module.rope_type)
    rotaries = tuple(
        Rotary(getattr(module, f"{kind}_original_inv_freq"), float(getattr(module, f"{kind}_attention_scaling")))
        for kind in kinds
    )
    return rotaries, lambda index: kinds.index(config.layer_types[index])


def build_stack_spec(model: Any, windows: Sequence[int]) -> StackSpec:
    """Refers to the model's own tensors, and copies none. Raises `UnsupportedModelError`."""
    layers, base, config = get_layers(model), model.base_model, model.config
    layout, position_embeddings = LAYOUTS[config.model_type], None
    if layout.position_embeddings is not None:
        check_class(embedding := get_attribute(base, layout.position_embeddings), "Embedding")
        position_embeddings = embedding.weight
    rotaries, get_rotary_index = _read_rotaries(getattr(base, "rotary_emb", None), config)
    remaining_windows = iter(windows)
    specs = tuple(
        _read_layer(layer, layout, config, remaining_windows, get_rotary_index(index))
        for index, layer in enumerate(layers)
    )
    weights = (linear.weights[0] for spec in specs for linear in (spec.qkv, spec.out, spec.up, spec.down))
    if len({(weight.dtype, weight.device) for weight in weights}) != 1:
        raise UnsupportedModelError("its linear layers do not share one dtype and one device")
    return StackSpec(specs, _read_norm(get_attribute(base, layout.final_norm), layout), rotaries, position_embeddings)
