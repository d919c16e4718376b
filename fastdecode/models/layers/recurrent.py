"""Runs transformers' recurrent layers on ragged token trees.

Such a layer mixes tokens only in a few functions that every model file defines under the same names. Its `forward`
runs here with those names bound to versions that use the active `RecurrentPass`. Its projections therefore see all
rows' tokens at once, and prefill rows that no Numba kernel serves use transformers' scans, or flash-linear-attention's.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fastdecode.models.attention import get_active_attention
from fastdecode.models.compat.transformers_internals import replace_globals, unwrap_function
from fastdecode.models.layers.cpu_norms import get_cpu_kernels
from fastdecode.ops.tree_scan import convolve_trees, scan_nodes, scan_trees
from fastdecode_kernels.constants import L2_NORM_EPSILON

_SCAN_CALLERS = ("mamba2_scan_forward", "mamba_scan_forward")  # functions that only call a scan


def _apply_convolution(_: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`causal_conv1d_fn`: `inputs` [1, C, T] and `weight` [C, K] -> [1, C, T]"""
    if options.get("dilation", 1) != 1:
        raise NotImplementedError(f"its convolution has dilation={options['dilation']}")
    recurrent_pass, activation = get_active_attention().recurrent_pass, options.get("activation")
    is_silu = activation in ("silu", "swish")

    def apply_bias_and_activation(output: Tensor) -> Tensor:
        output = (output if bias is None else output.add_(bias)).to(inputs.dtype)
        return F.silu(output) if is_silu else output if activation is None else ACT2FN[activation](output)

    def select_kernels(states: Tensor) -> types.ModuleType | None:
        is_standard = weight.dtype == states.dtype == inputs.dtype and states.shape[1:] == weight.shape[::-1]
        is_standard &= is_silu or activation is None
        return get_cpu_kernels("recurrent", inputs, len(weight)) if is_standard else None

    def run_trees(states: Tensor, nodes: Tensor) -> tuple[Tensor, list[Tensor]]:
        if kernels := select_kernels(states):
            return kernels.convolve_trees(nodes, states, weight, bias, recurrent_pass.parents, is_silu), [nodes]
        return apply_bias_and_activation(convolve_trees(nodes, states, weight.t(), recurrent_pass.parents)), [nodes]

    def run_chain(state: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
        length, state_length = chunk.shape[1], state.shape[1]
        last_state = torch.cat([state, chunk[:, -state_length:]], 1)[:, -state_length:]
        if kernels := select_kernels(state):
            parents = torch.arange(-1, length - 1, device="cpu")
            return kernels.convolve_trees(chunk, state, weight, bias, parents, is_silu), last_state
        tokens, taps = torch.cat([state, chunk], 1), weight.t().float().contiguous()
        output = chunk * taps[-1]
        for lag in range(1, len(taps)):
            output.addcmul_(tokens[:, -length - lag : -lag], taps[-1 - lag])
        return apply_bias_and_activation(output), last_state

    return recurrent_pass.run_layer(run_trees, run_chain, inputs[0].t()).t()[None]


def _run_convolution_module(
    _: Any, module: nn.Conv1d, inputs: Tensor, cache: None, layer_index: int, **options: Any
) -> Tensor:
    """`causal_conv1d_forward`"""
    return _apply_convolution(None, inputs, module.weight[:, 0], module.bias, dilation=module.dilation[0], **options)


def _scan_delta_rule(
    original: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The gated delta rule on [1, T, heads, ...], whose log decay `g` has one value per head or per key channel."""
    recurrent_pass, normalizes = get_active_attention().recurrent_pass, options.get("use_qk_l2norm_in_kernel", False)

    def select_kernels(states: Tensor) -> types.ModuleType | None:
        is_standard = normalizes and g.shape == beta.shape == value.shape[:3] and key.shape[3] % 4 == 0
        is_standard &= states.shape[1:] == (value.shape[2], key.shape[3], value.shape[3])
        return get_cpu_kernels("recurrent", states, value.shape[2] * value.shape[3]) if is_standard else None

    def run_trees(states: Tensor, *nodes: Tensor) -> tuple[Tensor, list[Tensor]]:
        value, query, key, log_decay, beta = nodes = tuple(tensor.float() for tensor in nodes)
        if kernels := select_kernels(states):
            return kernels.scan_delta_rule(query, key, value, log_decay, beta, states, recurrent_pass.parents)
        value, query, key, log_decay, beta = (tensor.transpose(1, 2) for tensor in nodes)
        query_key = torch.stack([query, key])
        if normalizes:
            query_key *= query_key.square().sum(4, keepdim=True).add_(L2_NORM_EPSILON).rsqrt_()
        if key.shape[1] != value.shape[1]:
            query_key = query_key.repeat_interleave(value.shape[1] // key.shape[1], 2)
        query, key = query_key.unbind()
        log_decay = log_decay if log_decay.dim() == 4 else log_decay.unsqueeze(3)
        output, written = scan_trees(
            query * query.shape[3] ** -0.5, key, value, log_decay, beta.unsqueeze(3), states, recurrent_pass.ancestors
        )
        updates = log_decay.exp().unsqueeze(4), key, written
        return output.transpose(1, 2), [update.transpose(1, 2) for update in updates]

    def run_chain(state: Tensor, value: Tensor, query: Tensor, key: Tensor, g: Tensor, beta: Tensor) -> Any:
        if kernels := select_kernels(state):
            state, tokens = state.contiguous(), (tensor.float() for tensor in (query, key, value, g, beta))
            return kernels.scan_delta_rule(*tokens, state, None, is_chain=True)[0], state
        arguments = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        return original(query, key, value, g=g, beta=beta, **arguments)

    return recurrent_pass.run_layer(run_trees, run_chain, value[0], query[0], key[0], g[0], beta[0])[None], None


def _scan_mamba2(
    original: Callable[..., Any], inputs: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    """`mamba2_chunk_scan`: `inputs` [1, T, H, P], `dt` [1, T, H], and `B` and `C` [1, T, groups, S]."""
    recurrent_pass = get_active_attention().recurrent_pass

    def run_trees(states: Tensor, inputs: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, list[Tensor]]:
        dt = dt if options.get("dt_bias") is None else dt + options["dt_bias"].to(dt.dtype)
        dt = (F.softplus(dt) if options.get("dt_softplus") else dt).clamp(*options.get("dt_limit", (0.0, math.inf)))
        dt, inputs = dt.float().unsqueeze(3), inputs.float()
        key, query = (tensor.float().repeat_interleave(inputs.shape[2] // B.shape[2], 2) for tensor in (B, C))
        value, log_decay = inputs * dt, dt * A.float()[:, None]
        query_key_value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        output, _ = scan_trees(*query_key_value, log_decay.transpose(1, 2), None, states.mT, recurrent_pass.ancestors)  # type: ignore[call-arg]
        output = output.transpose(1, 2)
        if options.get("D") is not None:
            output = torch.addcmul(output, inputs, options["D"][:, None])
        return output, [log_decay.exp().unsqueeze(4), value, key]

    def run_chain(state: Tensor, inputs: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Any:
        return original(inputs, dt, A, B, C, **options | {"initial_states": state, "return_final_states": True})

    return recurrent_pass.run_layer(run_trees, run_chain, inputs[0], dt[0], B[0], C[0])[None]


def _scan_mamba(_: Any, inputs: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any) -> Tensor:
    """`mamba_selective_scan`, which takes no initial state: `inputs` and `dt` [1, D, T], `B` and `C` [1, S, T]."""
    recurrent_pass = get_active_attention().recurrent_pass
    dt = dt if options.get("delta_bias") is None else dt + options["delta_bias"].to(dt.dtype)[:, None]
    dt = F.softplus(dt) if options.get("delta_softplus") else dt

    def run_trees(states: Tensor, inputs: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, list[Tensor]]:
        updates = [(dt.unsqueeze(3) * A).exp(), dt * inputs, B]
        return (scan_nodes(updates[0], updates[1], B, states, recurrent_pass.parents) @ C.unsqueeze(3))[..., 0], updates

    def run_chain(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        if state.shape[1:] != A.shape:
            raise NotImplementedError("it splits its recurrent state among several scans")
        outputs = []
        for inputs, dt, B, C in zip(*(tensor[0].unsqueeze(2) for tensor in chunk), strict=True):
            state = torch.addcmul(state * (dt * A).exp(), dt * inputs, B.t())
            outputs.append(state @ C)
        return torch.cat(outputs, 2).mT, state

    tokens = (tensor[0].t().float() for tensor in (inputs, dt, B, C))
    output = recurrent_pass.run_layer(run_trees, run_chain, *tokens).t()[None].to(inputs.dtype)
    output = output if options.get("D") is None else output + inputs * options["D"][:, None]
    return output if options.get("z") is None else output * F.silu(options["z"])


# By the name in transformers' model files. The first argument is the function that is replaced.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _apply_convolution,
    "causal_conv1d_forward": _run_convolution_module,
    "torch_chunk_gated_delta_rule": _scan_delta_rule,
    "chunk_kimi_delta_attention": _scan_delta_rule,
    "mamba2_chunk_scan": _scan_mamba2,
    "mamba_selective_scan": _scan_mamba,
}


@functools.cache
def _rebind_function(decorated: Any) -> Callable[..., Any]:
    function = unwrap_function(decorated)
    namespace = function.__globals__
    replacements: dict[str, Any] = {}
    for name in namespace.keys() & function.__code__.co_names:
        if name in _REPLACEMENTS:
            replacements[name] = functools.partial(_REPLACEMENTS[name], namespace[name])
        elif name in _SCAN_CALLERS:
            replacements[name] = _rebind_function(namespace[name])
    return replace_globals(function, replacements)


def adapt_recurrent_layer(module: nn.Module) -> None:
    """Modifies `module`, which is part of a view."""
    vars(module).update(forward=types.MethodType(_rebind_function(type(module).forward), module), training=False)
