"""Properties of each model family that follow from its config: supported paths, and length limits."""

import inspect
from typing import Any

import transformers
from packaging.version import Version

from fastdecode.models.compat.torch_internals import unwrap_compiled

# Encoder-decoders whose candidates can all attend to one copy of the cross-attention cache.
SHARED_CROSS_ATTENTION_TYPES = frozenset("bart blenderbot m2m_100 marian mbart mt5 pegasus plbart t5 whisper".split())

# Models with state that their cache cannot reorder: contrastive search recomputes the sequence at each step.
RECOMPUTED_TYPES = frozenset({"prophetnet", "recurrent_gemma"})

# Model types on which contrastive search is undefined.
CONTRASTIVE_UNSUPPORTED_REASONS = {
    "cpmant": "its attention is bidirectional, so a token's hidden state changes with each new token",
    **dict.fromkeys(("xlm", "xlnet"), "it predicts at a placeholder token, so a candidate has no hidden state"),
    **dict.fromkeys(("gemma3n", "gemma3n_text"), "it returns several last hidden states for each token"),
}

# Models whose cached and uncached forward passes differ in transformers 5.17, and agree in 5.27.
_INCONSISTENT_CACHE_TYPES = "big_bird deepseek_v4 doge fsmt git megatron-bert rembert roformer".split()

# Left padding changes the output of a model that takes no position_ids, except for these types.
_PADDING_INVARIANT_TYPES = frozenset({"bloom", "falcon_mamba", "mamba", "mamba2", "mpt"})
# It also changes the output of these types, although they take position_ids.
_PADDING_SENSITIVE_TYPES = frozenset({"git", "recurrent_gemma", "reformer"})

_CONTEXT_FIELDS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len")


def unwrap_model(model: Any) -> Any:
    """The transformers model inside `torch.compile` and PEFT wrappers."""
    model = unwrap_compiled(model)
    return unwrap_model(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def get_contrastive_unsupported_reason(model_type: str) -> str | None:
    if model_type in _INCONSISTENT_CACHE_TYPES and Version(transformers.__version__) < Version("5.27"):
        return f"its cache can give wrong results in transformers {transformers.__version__}; upgrade to 5.27"
    return CONTRASTIVE_UNSUPPORTED_REASONS.get(model_type)


def is_padding_sensitive(model: Any) -> bool:
    """Whether left padding can change the model's output for the tokens after it."""
    model_type = model.config.model_type
    if model.config.is_encoder_decoder or model_type in _PADDING_INVARIANT_TYPES:
        return False
    if model_type in _PADDING_SENSITIVE_TYPES:
        return True
    return "position_ids" not in inspect.signature(type(model).forward).parameters


def _get_rope_parameters(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE parameters: one dict, one per layer type, or none."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [value for value in rope.values() if isinstance(value, dict)]


def get_static_rope_limit(config: Any) -> int | None:
    """The sequence length above which the rotary frequencies depend on the length. None if they never do."""
    config, limits = config.get_text_config(decoder=True), []
    for rope in _get_rope_parameters(config):
        if "dynamic" in rope["rope_type"]:
            limits.append(config.max_position_embeddings - 1)
        elif rope["rope_type"] == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    return min(limits, default=None)


def get_padding_invariant_limit(config: Any) -> int | None:
    """The padded length above which Llama 4's attention temperature depends on the padding. None for other models."""
    fields = vars(config.get_text_config(decoder=True))
    return fields["floor_scale"] - 1 if fields.get("attn_temperature_tuning") and "floor_scale" in fields else None


def get_dense_attention_limit(config: Any) -> int | None:
    """The sequence length above which a sparse attention's indexer drops keys. None if the model has no such limit."""
    fields = vars(config.get_text_config(decoder=True))
    if "indexed_attention" not in (fields.get("layer_types") or ()):
        return None
    return fields.get("index_topk") or fields.get("indexer_budget")


def get_context_limit(config: Any) -> int | None:
    """The number of positions that `generate` enforces. None for relative positions and for scaled RoPE."""
    config = config.get_text_config(decoder=True)
    is_scaled = any(rope["rope_type"] in ("linear", "dynamic", "yarn") for rope in _get_rope_parameters(config))
    if is_scaled or hasattr(config, "relative_attention_num_buckets") or getattr(config, "alibi", False):
        return None
    limits = (getattr(config, name, None) for name in _CONTEXT_FIELDS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _get_scaled_rope_limit(config: Any) -> int | None:
    """The context length that YaRN or linear RoPE scaling gives. None if the model uses neither."""
    limits = []
    for rope in _get_rope_parameters(config):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            limits.append(rope["factor"] * rope.get("original_max_position_embeddings", config.max_position_embeddings))
        elif rope["rope_type"] == "linear" and "rope_type" in config.rope_parameters:
            limits.append(rope["factor"] * config.max_position_embeddings)
        elif rope["rope_type"] in ("yarn", "linear"):
            # YaRN without a factor, or Gemma 3's factor for one layer type: the config has the scaled length.
            limits.append(config.max_position_embeddings)
    return int(min(limits)) if limits else None


def get_max_sequence_length(config: Any) -> int | None:
    """The maximum length of a request's prompt and output in `Engine`, or None if the model has no limit."""
    config = config.get_text_config(decoder=True)
    limits = (
        get_context_limit(config),
        get_static_rope_limit(config),
        _get_scaled_rope_limit(config),
        get_dense_attention_limit(config),
    )
    return min((limit for limit in limits if limit), default=None)
