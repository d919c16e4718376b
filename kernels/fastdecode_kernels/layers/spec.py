"""The arguments of the layer kernels. Importing this needs no Triton."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

MAX_TOKEN_COUNT = 64

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if `is_centered`, with the gain `weight + weight_offset`. Tensors are contiguous."""

    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    weight_offset: float = 0.0
    is_centered: bool = False


class Linear(NamedTuple):
    """Linear layers on one input, whose outputs are concatenated, clamped to [-clip, clip] and activated.

    If `is_gated`, there are two of one size, and the output is `activation(first) * second`.
    """

    weights: tuple[Tensor, ...]  # each [out_features, in_features], all with the same strides
    biases: tuple[Tensor, ...] | None = None  # contiguous
    activation: Activation | None = None
    is_gated: bool = False
    clip: float | None = None


class Rotary(NamedTuple):
    """RoPE over the first `2 * len(inverse_frequencies)` dimensions of a head. `scale` multiplies cos and sin."""

    inverse_frequencies: Tensor  # contiguous
    scale: float = 1.0


class DeltaRule(NamedTuple):
    """The gated delta rule. The layer's `qkv` gives the convolution's inputs, output gates, betas and time steps."""

    convolution_weight: Tensor  # [channels, kernel size], followed by SiLU
    log_decay_rates: Tensor  # [value heads]
    time_step_biases: Tensor  # [value heads]
    value_size: int


class Experts(NamedTuple):
    """Gated MLPs, of which a softmax router selects `top_k`. They have the activation of the layer's `up`."""

    router: Tensor  # [E, H]
    gate_up: Tensor  # [E, 2 * I, H]
    down: Tensor  # [E, H, I]
    top_k: int
    normalizes_scores: bool
    shared_gate: Tensor  # [1, H], of the sigmoid that scales the shared expert; [0, H] without one


class LayerSpec(NamedTuple):
    """A transformer layer, in which a norm of None is the identity:

    x += attention_output_norm(out(attention(qkv(attention_norm(x)))))
    x += mlp_output_norm(down(up(mlp_norm(x))))

    Only the Numba kernel implements `has_query_gates`, `delta_rule` and `experts`.
    """

    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    kv_head_count: int
    head_size: int
    attention: Any  # fastdecode's `AttentionConfig`
    rotary_index: int | None  # into `StackSpec.rotaries`
    attention_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    query_norm: Norm | None = None  # this and `key_norm` are RMSNorms that differ only in their weights
    key_norm: Norm | None = None
    is_norm_per_head: bool = True  # else `query_norm` and `key_norm` span all heads
    has_query_gates: bool = False  # each query head is followed by the sigmoid gate of its attention output
    delta_rule: DeltaRule | None = None  # replaces the attention; `kv_head_count` and `head_size` describe its keys
    delta_output_norm: Norm | None = None  # of each value head, before its SiLU gate
    experts: Experts | None = None  # then `up` and `down` are the shared expert, which may have 0 inner features


class StackSpec(NamedTuple):
    layers: tuple[LayerSpec, ...]
    final_norm: Norm
    rotaries: tuple[Rotary, ...] = ()
    position_embeddings: Tensor | None = None  # [max positions, H], added to the inputs

    @property
    def attention_layers(self) -> tuple[LayerSpec, ...]:
        """The layers that have a KV cache."""
        return tuple(layer for layer in self.layers if layer.delta_rule is None)


def get_block_m(token_count: int) -> int:
    """The tile height for `token_count` tokens. Kernels are compiled and tuned once for each."""
    if token_count > MAX_TOKEN_COUNT:
        raise ValueError(f"inputs must have at most {MAX_TOKEN_COUNT} tokens, got {token_count}.")
    return max(16, 1 << (token_count - 1).bit_length())
