"""transformers' own decoder and LM head, in a view whose attention, experts and recurrent layers are fastdecode's."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from fastdecode.cache.spec import KVCacheSpec
from fastdecode.models import families
from fastdecode.models.attention import Attend, activate_attention, get_active_attention
from fastdecode.models.compat.torch_internals import shallow_copy
from fastdecode.models.compat.transformers_internals import get_attention_implementation
from fastdecode.models.layers.compiled import call_attention_operator
from fastdecode.models.layers.cpu_norms import adapt_cpu_norms, get_cpu_kernels
from fastdecode.models.layers.experts import adapt_experts
from fastdecode.models.layers.recurrent import adapt_recurrent_layer
from fastdecode.models.layers.sparse_attention import bypass_indexers
from fastdecode.models.structure import ModelStructure
from fastdecode.models.view import create_view
from fastdecode.ops.attention import AttentionConfig

_SHARED_ATTENTION = "fastdecode_shared"
_MAX_LATENT_KERNEL_TOKENS = 32  # for more, the BLAS is faster


class _LayerOptions(NamedTuple):
    window: int
    is_chunked: bool
    is_latent: bool
    head_size: int  # of the cache; smaller queries and keys are padded with zeros
    applies_softcap: bool
    scales_by_position: bool


def freeze_rope(rotary: Any) -> Any:
    """A rotary embedding fixed at its initial frequencies, which the model uses up to `get_static_rope_limit`."""
    if not hasattr(rotary, "rope_type") or families.get_static_rope_limit(rotary.config) is None:
        return rotary
    rotary = shallow_copy(rotary)
    is_per_layer_type = isinstance(rotary.rope_type, dict)
    for prefix in [f"{layer_type}_" for layer_type in rotary.rope_type] if is_per_layer_type else [""]:
        setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq"))
    rotary.rope_type = dict.fromkeys(rotary.rope_type, "default") if is_per_layer_type else "default"
    return rotary


def _attend_padded(query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig, head_size: int) -> Tensor:
    attend = call_attention_operator if torch.compiler.is_compiling() else get_active_attention()
    if key.shape[3] < head_size:
        query, key = (F.pad(tensor, (0, head_size - tensor.shape[3])) for tensor in (query, key))
    return attend(query, key, value, config)


def _attend_latent(module: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, config: AttentionConfig) -> Tensor:
    """Multi-query attention over the latent: the key projection moves to the query, the value's to the output."""
    (_, head_count, token_count, query_size), rank, projection = query.shape, latent.shape[3], module.kv_b_proj.weight
    content_size, weight = query_size - rotary_key.shape[3], projection.view(head_count, -1, rank)
    key_weight, value_weight, kernels = weight[:, :content_size], weight[:, content_size:], None
    if not torch.compiler.is_compiling() and token_count <= _MAX_LATENT_KERNEL_TOKENS and content_size % 4 == 0:
        is_expected = projection.dtype == query.dtype and projection.is_contiguous() and content_size > 0
        kernels = get_cpu_kernels("latent", query, rank) if is_expected else None
    if kernels:
        query = kernels.absorb_queries(query[0], key_weight)
    else:
        query = torch.cat([torch.bmm(query[0, :, :, :content_size], key_weight), query[0, :, :, content_size:]], 2)
    key = torch.cat([latent, rotary_key], 3)
    output = _attend_padded(query[None], key, latent, config, module.fastdecode_options.head_size)[0]
    if kernels:
        return kernels.expand_values(output, value_weight)[None]
    return torch.bmm(value_weight, output.permute(1, 2, 0)).permute(2, 0, 1)[None]


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    options: _LayerOptions = module.fastdecode_options
    softcap = kwargs.get("softcap") if options.applies_softcap else None
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    config = AttentionConfig(scale, options.window, softcap or 0.0, kwargs.get("s_aux"), options.is_chunked)
    if options.scales_by_position:  # Llama 4's attention temperature, which transformers takes from its cache's length
        steps = ((kwargs["fastdecode_positions"].float() + 1) / module.floor_scale).floor()
        query = (query * (steps.log1p() * module.attn_scale + 1)[:, None, :, None]).to(query.dtype)
    if options.is_latent:
        return _attend_latent(module, query, key, value, config), None
    return _attend_padded(query, key, value, config, options.head_size), None


class AdaptedDecoder:
    """A `Stack` that also takes token ids [1, T]. No mask function is registered for it, so no mask is built."""

    def __init__(self, model: Any, structure: ModelStructure, spec: KVCacheSpec, is_compiled: bool = False) -> None:
        AttentionInterface.register(_SHARED_ATTENTION, _compute_attention)
        decoder = model.get_submodule(structure.decoder_path)
        applies_softcap = get_attention_implementation(decoder.config) != "sdpa"  # SDPA ignores `softcap`
        self.decoder = create_view(decoder, _SHARED_ATTENTION)
        self.passes_positions = any(call.scales_by_position for call in structure.attention_calls)
        if hasattr(self.decoder, "rotary_emb"):
            self.decoder.rotary_emb = freeze_rope(self.decoder.rotary_emb)
        for call in structure.attention_calls:
            layer, attributes = call.layer, vars(self.decoder.get_submodule(call.path))
            head_size = spec.group_shapes[spec.group_windows.index(layer.window)][2]
            attributes["fastdecode_options"] = _LayerOptions(
                layer.window, call.is_chunked, layer.is_latent, head_size, applies_softcap, call.scales_by_position
            )
            if layer.is_latent:
                attributes["expand_kv"] = lambda latent, rotary_key: (latent, rotary_key)
            if call.scales_by_position:
                attributes["attn_temperature_tuning"] = False
        bypass_indexers(self.decoder)
        if not is_compiled:
            adapt_cpu_norms(self.decoder, structure.hidden_size)
        for path in structure.experts_paths:
            adapt_experts(self.decoder.get_submodule(path))
        for path in dict.fromkeys(call.path for call in structure.state_calls):
            adapt_recurrent_layer(module := self.decoder.get_submodule(path))
            if is_compiled:
                module.forward = torch.compiler.disable(module.forward)

    def __call__(self, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        arguments: dict[str, Any] = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        if self.passes_positions:
            arguments["fastdecode_positions"] = positions
        if attend is call_attention_operator:
            return self.decoder(**arguments, position_ids=positions, use_cache=False)[0]
        with activate_attention(attend):
            return self.decoder(**arguments, position_ids=positions, use_cache=False)[0]


class _BaseModelOutput:
    """Every field but the last hidden state is None."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.last_hidden_state = hidden_states

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


class _IdentityBaseModel:
    """Has the attributes of `base_model`, and returns `inputs_embeds` as the last hidden state."""

    def __init__(self, base_model: nn.Module) -> None:
        self.base_model = base_model

    def __call__(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _BaseModelOutput:
        return _BaseModelOutput(inputs_embeds)

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else getattr(self.base_model, name)


class AdaptedHead:
    """The `forward` of the LM head's owner without its base model, because some families cap or scale their logits."""

    def __init__(self, model: nn.Module, structure: ModelStructure) -> None:
        owner_path, _, _ = structure.base_model_path.rpartition(".")
        base_model = model.get_submodule(structure.base_model_path)
        self.model = shallow_copy(
            model.get_submodule(owner_path),
            lambda child: _IdentityBaseModel(child) if child is base_model else create_view(child),
        )
        for name in ("forward", "generate", "prepare_inputs_for_generation"):  # bound to `model`, if on the instance
            vars(self.model).pop(name, None)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.model(inputs_embeds=hidden_states[:, None], return_dict=True).logits[:, 0]
