"""A model on the shared cache, split into its layers on fastdecode's attention and its LM head."""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastdecode.cache.spec import KVCacheSpec
from fastdecode.models.attention import PagedAttend
from fastdecode.models.layers import fused, linear, stacks
from fastdecode.models.layers.adapted import AdaptedDecoder, AdaptedHead, freeze_rope
from fastdecode.models.layers.compiled import compile_layers
from fastdecode.models.layers.fused_cpu import fuse_cpu_layers
from fastdecode.models.structure import ModelStructure, get_model_structure


def get_text_model(model: Any, structure: ModelStructure) -> Any:
    """`model`, or for a multimodal one its decoder with the attributes that the tuned and fused layers read."""
    decoder = model.get_submodule(structure.decoder_path)
    if decoder.config.model_type == model.config.model_type:
        return model
    shared = {name: getattr(decoder, name) for name in ("config", "dtype", "device", "get_input_embeddings")}
    return types.SimpleNamespace(base_model=decoder, **shared)


def get_layer_windows(structure: ModelStructure) -> tuple[int, ...]:
    """One per attention layer; 0 is full attention."""
    return tuple(call.layer.window for call in structure.attention_calls)


class CausalLM:
    """Holds no per-sequence state, so threads can share an instance."""

    def __init__(self, model: Any, compile: bool = False, structure: ModelStructure | None = None) -> None:
        structure = self.structure = structure or get_model_structure(model)
        text_model = get_text_model(model, structure)
        self.config, self.vocab_size, self.windows = model.config, structure.vocab_size, get_layer_windows(structure)
        self.text_config, self.embed_tokens = text_model.config, text_model.get_input_embeddings()
        self.cache_spec = KVCacheSpec(
            layers=tuple(call.layer for call in structure.attention_calls),
            states=tuple(call.state for call in structure.state_calls),
            hidden_size=structure.hidden_size,
            dtype=text_model.dtype,
            device=text_model.device,
        )
        self._is_tuned = stacks.has_tuned_stack(text_model)
        self.layers: stacks.Stack = (
            stacks.TunedStack(text_model, freeze_rope, self.windows)
            if self._is_tuned
            else AdaptedDecoder(model, structure, self.cache_spec, compile)
        )
        self.decode_layers = compile_layers(self.layers) if compile else self.layers
        has_plain_head = self._is_tuned and text_model is model
        self.reference_head = linear.wrap_linear(model.lm_head) if has_plain_head else AdaptedHead(model, structure)
        self.lm_head: Callable[[Tensor], Tensor] = self.reference_head
        self.fused_layers: fused.FusedLayers | None = fuse_cpu_layers(
            text_model, self.windows, self.cache_spec, self.layers
        )
        if spec := fused.find_stack_spec(text_model, self.windows):
            self.fused_layers = fused.FusedLayers(text_model, spec, self.layers)
            if text_model is model:
                self.lm_head = fused.fuse_head(model, self.reference_head)

    def forward(self, inputs: Tensor, positions: Tensor, attention: PagedAttend, is_decode: bool = False) -> Tensor:
        """Token ids [T] or embeddings [T, H] at `positions` [T] -> the last hidden states [T, H]."""
        for token_id, replacement in () if inputs.is_floating_point() else self.structure.token_replacements:
            inputs = inputs.masked_fill(inputs == token_id, replacement)
        if self.fused_layers is not None:
            inputs = inputs if inputs.is_floating_point() else self.embed_tokens(inputs)
            if self.fused_layers.accepts_pass(inputs, attention):
                return self.fused_layers(inputs, positions, attention)
        return self.run_layers(self.decode_layers if is_decode else self.layers, inputs, positions, attention)

    def run_layers(self, layers: stacks.Stack, inputs: Tensor, positions: Tensor, attention: PagedAttend) -> Tensor:
        """`forward` without the fused kernels. transformers' decoders may need the ids, as for per-layer embeddings."""
        if self._is_tuned and not inputs.is_floating_point():
            inputs = self.embed_tokens(inputs)
        return layers(inputs[None], positions[None], attention)[0]
