"""The arguments of the stack kernel as NumPy records, in which a tensor is its address and 0 is no tensor."""

from typing import Any

import numpy as np
from torch import Tensor

from fastdecode_kernels.cpu.elementwise import ACTIVATIONS
from fastdecode_kernels.layers.spec import LayerSpec, Linear, Norm, StackSpec


def _define_record(integer_fields: str, float_fields: str = "") -> np.dtype:
    fields = [(name, np.int64) for name in integer_fields.split()]
    return np.dtype(fields + [(name, np.float32) for name in float_fields.split()], align=True)


NORM = _define_record("is_present is_centered weight bias", "epsilon weight_offset")
WEIGHT = _define_record("address bias out_features")
LINEAR = _define_record("first_weight weight_count in_features out_features is_transposed")
LAYER = _define_record(
    "head_count kv_head_count head_size activation is_gated is_norm_per_head query_stride window "
    "convolution_weight log_decay_rates time_step_biases kernel_size value_size "
    "expert_gate_up expert_down expert_count expert_size top_k normalizes_scores",
    "scale softcap",
)
LAYER_CACHE = _define_record("keys values head_bytes block_tables table_width slots cos_sin pair_count")
BATCH = _define_record(
    "layer_count layers norms linears weights caches token_count row_count query_starts context_lengths positions "
    "subtree_ends split_count residual inputs outputs scores score_stride head_sums "
    "delta_kernel recurrent_batch expert_kernel expert_workspace"
)
# From `convolution_states` on, each is the address of a tensor with one entry for each recurrent layer.
RECURRENT_BATCH = _define_record(
    "slot_count slots parents convolution_outputs betas head_outputs "
    "convolution_states matrix_states convolution_inputs decays keys written"
)

ROUTING_BYTES = 20  # of a (token, expert) pair: its int64 expert id and sorted index, and its float32 score
LINEAR_NAMES = ("qkv", "out", "up", "down")
NORM_NAMES = (
    *("attention_norm", "query_norm", "key_norm", "delta_output_norm"),
    *("attention_output_norm", "mlp_norm", "mlp_output_norm"),
)


def _append_router(layer: LayerSpec) -> LayerSpec:
    """The router and the shared expert's gate have the input of `up`, so they are its last outputs."""
    if layer.experts is None:
        return layer
    weights = *layer.up.weights, layer.experts.router, layer.experts.shared_gate
    return layer._replace(up=layer.up._replace(weights=weights))


class StackRecords:
    """The records of a float32 `spec`. Raises `NotImplementedError` for a spec that the kernel does not implement."""

    def __init__(self, spec: StackSpec) -> None:
        self.spec = spec
        self._tensors: list[Tensor] = []  # their memory must outlive the records, even if a parameter is replaced
        self._weight_rows: list[tuple[int, ...]] = []
        norms = [getattr(layer, name) for layer in spec.layers for name in NORM_NAMES]
        linears = [getattr(layer, name) for layer in map(_append_router, spec.layers) for name in LINEAR_NAMES]
        self.norms = np.array([*map(self._describe_norm, [*norms, spec.final_norm])], NORM)
        self.linears = np.array([*map(self._describe_linear, linears)], LINEAR)
        self.weights = np.array(self._weight_rows, WEIGHT)
        self.layers = np.array([*map(self._describe_layer, spec.layers)], LAYER)
        # What each pass needs to size its buffers.
        self.rotary_indices = [layer.rotary_index for layer in spec.attention_layers]
        self.has_transposed_weights = bool(self.linears["is_transposed"].any())
        self.max_in_features = int(self.linears["in_features"].max())
        self.max_out_features = int(self.linears["out_features"].max())
        self.max_head_size = int(self.layers["head_size"].max())
        pair_bytes = ROUTING_BYTES + 4 * (self.linears["in_features"][0] + 3 * self.layers["expert_size"])
        self.expert_bytes_per_token = int((self.layers["top_k"] * pair_bytes).max())  # 0 without experts

    def _get_address(self, tensor: Tensor | None, is_transposed: bool = False) -> int:
        if tensor is None:
            return 0
        self._tensors.append(tensor := tensor.detach())
        if not (tensor.is_cpu and tensor.itemsize == 4 and (tensor.t() if is_transposed else tensor).is_contiguous()):
            raise NotImplementedError(
                f"A tensor of {tensor.dtype} on {tensor.device} has the strides {tensor.stride()}."
            )
        return tensor.data_ptr()

    def _describe_norm(self, norm: Norm | None) -> tuple[Any, ...]:
        if norm is None:
            return 0, 0, 0, 0, 0.0, 0.0
        addresses = self._get_address(norm.weight), self._get_address(norm.bias)
        return 1, norm.is_centered, *addresses, norm.epsilon, norm.weight_offset

    def _describe_linear(self, linear: Linear) -> tuple[Any, ...]:
        if linear.clip is not None or linear.activation not in (None, *ACTIVATIONS):
            raise NotImplementedError(f"A linear layer has clip={linear.clip} and the activation {linear.activation}.")
        weights, first_weight = linear.weights, len(self._weight_rows)
        is_transposed = len(weights) == 1 and not weights[0].is_contiguous()
        for weight, bias in zip(weights, linear.biases or [None] * len(weights), strict=True):
            self._weight_rows.append((self._get_address(weight, is_transposed), self._get_address(bias), len(weight)))
        return first_weight, len(weights), weights[0].shape[1], sum(map(len, weights)), is_transposed

    def _describe_layer(self, layer: LayerSpec) -> tuple[Any, ...]:
        rule, experts, get_address = layer.delta_rule, layer.experts, self._get_address
        value_size = layer.head_size if rule is None else rule.value_size
        fields: dict[str, Any] = {
            "head_count": layer.out.weights[0].shape[1] // value_size,
            "kv_head_count": layer.kv_head_count,
            "head_size": layer.head_size,
            "value_size": value_size,
            "query_stride": layer.head_size * (1 + layer.has_query_gates),
            "activation": ACTIVATIONS.index(layer.up.activation),
            "is_gated": layer.up.is_gated,
            "is_norm_per_head": layer.is_norm_per_head,
        }
        if rule is None:
            fields |= {name: getattr(layer.attention, name) for name in ("window", "scale", "softcap")}
        elif layer.head_size % 4:
            raise NotImplementedError(f"The key size of a delta rule layer is {layer.head_size}, not a multiple of 4.")
        else:
            names = "convolution_weight", "log_decay_rates", "time_step_biases"
            fields |= {name: get_address(getattr(rule, name)) for name in names}
            fields["kernel_size"] = rule.convolution_weight.shape[1]
        if experts is not None:
            fields |= {"expert_gate_up": get_address(experts.gate_up), "expert_down": get_address(experts.down)}
            fields |= {"expert_count": len(experts.down), "expert_size": experts.down.shape[2]}
            fields |= {"top_k": experts.top_k, "normalizes_scores": experts.normalizes_scores}
        return tuple(fields.get(name, 0) for name in LAYER.names or ())
