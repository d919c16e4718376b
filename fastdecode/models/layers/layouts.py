"""Where each model type keeps the parts of a transformer layer. The tuned and the fused stacks are built from it."""

import operator
from typing import Any, NamedTuple

from fastdecode_kernels.layers.spec import Activation

_PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_POST_NORMS = {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
_SANDWICH_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm", **_POST_NORMS}
_QUERY_KEY_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


class LayerLayout(NamedTuple):
    """Where a family keeps the parts of a `LayerSpec`, as attribute paths. The defaults are Llama's."""

    class_prefix: str
    norms: dict[str, str] = _PRE_NORMS
    norm_weight_offset: float = 0.0
    is_norm_per_head: bool = True
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    activation: str = "mlp.act_fn"
    is_gated: bool = True
    softcap: str | None = None
    clip: str | None = None
    uses_rope: str | None = None  # of a flag; without one, every layer uses the model's rotary embedding
    attention: str = "self_attn"
    has_query_gates: bool = False
    delta_rule: str | None = None  # of the module that some layers have instead of `attention`
    has_experts: bool = False  # a layer's `mlp` may be a `SparseMoeBlock` with a softmax router
    layer_class_suffix: str = "DecoderLayer"
    layers: str = "layers"  # this path and the following ones start at the base model
    final_norm: str = "norm"
    position_embeddings: str | None = None

    @property
    def is_cpu_only(self) -> bool:
        """Whether it has parts that only the Numba stack kernel implements."""
        return self.has_query_gates or self.delta_rule is not None or self.has_experts


_QWEN3_5 = LayerLayout("Qwen3_5", _PRE_NORMS | _QUERY_KEY_NORMS, 1.0, has_query_gates=True, delta_rule="linear_attn")

LAYOUTS = {
    "llama": LayerLayout("Llama"),
    "mistral": LayerLayout("Mistral"),
    "qwen2": LayerLayout("Qwen2"),
    "qwen3": LayerLayout("Qwen3", _PRE_NORMS | _QUERY_KEY_NORMS),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(class_prefix="Qwen3_5Moe", has_experts=True),
    "qwen3_moe": LayerLayout("Qwen3Moe", _PRE_NORMS | _QUERY_KEY_NORMS, has_experts=True),
    "mixtral": LayerLayout("Mixtral", has_experts=True),
    "gemma2": LayerLayout("Gemma2", _SANDWICH_NORMS, 1.0, softcap="self_attn.attn_logit_softcapping"),
    "gemma3_text": LayerLayout("Gemma3", _SANDWICH_NORMS | _QUERY_KEY_NORMS, 1.0),
    "phi3": LayerLayout("Phi3", qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",), activation="mlp.activation_fn"),
    "smollm3": LayerLayout("SmolLM3", uses_rope="self_attn.use_rope"),
    "olmo": LayerLayout("Olmo", clip="self_attn.config.clip_qkv"),
    "olmo2": LayerLayout("Olmo2", _POST_NORMS | _QUERY_KEY_NORMS, is_norm_per_head=False),
    "olmo3": LayerLayout("Olmo3", _POST_NORMS | _QUERY_KEY_NORMS, is_norm_per_head=False),
    "gpt2": LayerLayout(
        "GPT2",
        {"attention_norm": "ln_1", "mlp_norm": "ln_2"},
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        activation="mlp.act",
        is_gated=False,
        attention="attn",
        layer_class_suffix="Block",
        layers="h",
        final_norm="ln_f",
        position_embeddings="wpe",
    ),
}

ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


class UnsupportedModelError(Exception):
    """The model has a part that a `LayerLayout` does not describe, or that the fused kernels do not implement."""


def get_attribute(module: Any, path: str) -> Any:
    return operator.attrgetter(path)(module)


def get_delta_rule_module(layer: Any, layout: LayerLayout) -> Any:
    """None for an attention layer."""
    return None if layout.delta_rule is None else getattr(layer, layout.delta_rule, None)


def has_experts(layer: Any, layout: LayerLayout) -> bool:
    return layout.has_experts and hasattr(layer.mlp, "experts")


def get_layers(model: Any) -> list[Any]:
    """The decoder layers of a model whose type is in `LAYOUTS`, if they have that type's own classes."""
    if (layout := LAYOUTS.get(model.config.model_type)) is None:
        raise UnsupportedModelError(f"its model type is {model.config.model_type!r}")
    layers = list(get_attribute(model.base_model, layout.layers))[: model.config.num_hidden_layers]
    for layer in layers:
        check_class(layer, layout.class_prefix + layout.layer_class_suffix)
        if (module := get_delta_rule_module(layer, layout)) is not None:
            check_class(module, f"{layout.class_prefix}GatedDeltaNet")
        else:
            check_class(get_attribute(layer, layout.attention), f"{layout.class_prefix}Attention")
        check_class(layer.mlp, layout.class_prefix + ("SparseMoeBlock" if has_experts(layer, layout) else "MLP"))
    return layers


def check_class(module: Any, expected_name: str) -> None:
    if type(module).__name__ != expected_name:
        raise UnsupportedModelError(f"it has a {type(module).__name__} in place of {expected_name}")
