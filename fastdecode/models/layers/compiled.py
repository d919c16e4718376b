"""Decoder layers under `torch.compile`.

Attention is an opaque operator that calls the thread's current `attend` function. The graph is therefore independent
of the KV cache, and one compilation covers every sequence length.
"""

import types
from collections.abc import Callable

import torch
from torch import Tensor

from fastdecode.models.attention import Attend, activate_attention, get_active_attention
from fastdecode.models.compat.torch_internals import is_dispatch_mode_active
from fastdecode.models.layers.stacks import Stack
from fastdecode.ops.attention import AttentionConfig
from fastdecode.ops.library import register_operator

_attention_operator = register_operator(
    "attend(Tensor query, Tensor key, Tensor value, float scale, int window, float softcap, Tensor? sinks, "
    "bool is_chunked) -> Tensor",
    lambda query, key, value, *config: get_active_attention()(query, key, value, AttentionConfig(*config)).contiguous(),
    lambda query, key, value, *_: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
)


def call_attention_operator(query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
    return _attention_operator(query, key, value, *config)


def _run_layers(layers: Callable[..., Tensor], embeddings: Tensor, positions: Tensor) -> Tensor:
    return layers(embeddings, positions, call_attention_operator)


def compile_layers(layers: Stack) -> Stack:
    # torch.compile limits the graphs per code object, so each model gets a separate code object.
    compiled = torch.compile(types.FunctionType(_run_layers.__code__.replace(), globals()))

    def run_compiled(embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        if is_dispatch_mode_active():  # a dispatch mode cannot observe compiled code
            return layers(embeddings, positions, attend)
        with activate_attention(attend):
            return compiled(layers, embeddings, positions)

    return run_compiled
