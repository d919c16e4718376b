"""Tiny random models of any architecture, built from their configs."""

import copy
import functools
import warnings

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from fastdecode.dropin import paged_session
from fastdecode.dropin.fallback import session as fallback_session
from fastdecode.models.support import inspect_model
from fastdecode.runtime import runner_pool

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB_SIZE, WINDOW = 96, 5

_FIELDS_BY_SIZE = {
    32: """hidden_size n_embd d_model dim emb_dim embed_dim word_embed_proj_dim embedding_size input_embedding_size
        output_embedding_size attention_hidden_size lru_width embedding_dim cross_attention_hidden_size
        encoder_hidden_size mamba_d_ssm""",
    48: """intermediate_size n_inner ffn_dim d_ff dff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_inner dim_ff
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size feed_forward_size dense_intermediate_size moe_shared_expert_intermediate_size
        expert_intermediate_size prefix_dense_intermediate_size""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts rotary_dim linear_num_value_heads mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size
        qk_rope_head_dim qk_nope_head_dim zero_expert_num swa_num_attention_heads index_n_heads linear_num_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_k moe_topk top_k_experts
        linear_num_key_heads num_global_key_value_heads swa_num_key_value_heads""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim linear_key_head_dim qk_head_dim
        linear_value_head_dim state_size mamba_d_state ssm_state_size global_head_dim hidden_size_per_layer_input
        swa_head_dim index_head_dim linear_head_dim""",
    16: "kv_lora_rank q_lora_rank o_lora_rank mamba_d_head mamba_head_dim",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
    VOCAB_SIZE: """vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input
        unpadded_vocab_size""",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size",
    640: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
DEPTH_FIELDS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth""".split()

_BERT = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "vocab_size": VOCAB_SIZE,
}
_MLA = {"num_key_value_heads": 4, "head_dim": 4}
# Config values that the general rules get wrong, or that enable an otherwise untested feature.
CONFIG_OVERRIDES = {
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "llama4_text": {"floor_scale": 4, "attn_scale": 1.0},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 80.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 1.0,
        }
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None},
    "qwen3": {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "moshi": {"sliding_window": 640},  # its masks have no window, and its real window equals its context length
    "umt5": {"attn_implementation": "eager"},  # with SDPA and no cache, it is not causal in transformers 5.17
    "xmod": {"default_language": "en_XX"},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "kv_channels": 8,
        "n_mamba_heads": 4,
        "use_mem_rope": False,
    },
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "num_hidden_layers": 5,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "layers_block_type": None,
    },
    "kimi_linear": {"num_experts_per_token": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 32},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "encoder-decoder": {
        "encoder": {"model_type": "bert", **_BERT},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True, **_BERT},
    },
}


# The options that each model type's fused layers branch on. Sliding windows are on by default in tiny models.
FUSED_LAYER_OVERRIDES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    "gemma2": {"attn_implementation": "eager", "attn_logit_softcapping": 0.1},
    "phi3": {"partial_rotary_factor": 0.75},
    "qwen3_moe": {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "olmo": {"clip_qkv": 1.0},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


IMAGE_TOKEN, _VISION_START_TOKEN = 90, 89
_QWEN_VISION = {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_GEMMA4_VISION = _BERT | {"num_key_value_heads": 4, "head_dim": 8}  # its default config has no vision tower
# For the vision config, and for the wrapper's.
_MULTIMODAL_OVERRIDES = {
    "gemma3": ({"image_size": 8, "patch_size": 2}, {"mm_tokens_per_image": 4}),
    "gemma4": ({"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}, {}),
    "mistral3": ({"image_size": 8, "patch_size": 2}, {}),
    "qwen3_5": (_QWEN_VISION, {"vision_start_token_id": _VISION_START_TOKEN}),
    "qwen3_vl": (_QWEN_VISION, {"vision_start_token_id": _VISION_START_TOKEN}),
}


def _shrink_config(config):
    """Arguments for a small config of the same class, with one layer of each type."""
    values = config.to_dict()
    depth = next((values[name] for name in DEPTH_FIELDS if isinstance(values.get(name), int)), None)
    per_layer_values = {
        name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth
    }
    layer_types = [
        repr([value[i] for name, value in per_layer_values.items() if "type" in name]) for i in range(depth or 0)
    ]
    layers = sorted({layer_types.index(name) for name in layer_types})
    layers = layers if len(layers) > 1 else list(range(min(2, depth or 2)))
    arguments = {name: [value[i] for i in layers] for name, value in per_layer_values.items()}
    for name, value in values.items():
        if name in config.sub_configs and value is not None:
            sub_config = getattr(config, name)
            arguments[name] = _shrink_config(sub_config) | (
                {"model_type": sub_config.model_type} if sub_config.model_type else {}
            )
        elif name in DEPTH_FIELDS and value is not None:
            arguments[name] = len(layers)
        elif name in SIZES and (type(value) is int or (value is None and name in _OPTIONAL_SIZE_FIELDS)):
            arguments[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            arguments[name] = {"pad": 0, "bos": 1, "dec": 1, "eos": 2}.get(name[:3], 2)
        elif name == "is_decoder" and not config.is_encoder_decoder:
            arguments[name] = True
    if "kv_lora_rank" in values:
        arguments |= {name: value for name, value in _MLA.items() if name in values}
    return arguments | CONFIG_OVERRIDES.get(config.model_type, {})


_OPTIONAL_SIZE_FIELDS = ("sliding_window", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "head_dim")


def build_model(model_type, seq2seq=False, multimodal=False, **overrides):
    """A model in eval mode with no EOS, whose weights are large enough for every layer to affect its output."""
    auto_class = (
        AutoModelForSeq2SeqLM if seq2seq else AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    )
    config_class = CONFIG_MAPPING[model_type]
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        arguments = (
            CONFIG_OVERRIDES[model_type] if model_type == "encoder-decoder" else _shrink_config(config_class())
        ) | overrides
        with torch.device("meta"):
            parameter_count = sum(
                p.numel() for p in auto_class.from_config(config_class(**copy.deepcopy(arguments))).parameters()
            )
        if parameter_count > 50e6:
            raise MemoryError(f"{parameter_count} parameters")
        torch.manual_seed(0)
        model = auto_class.from_config(config_class(**copy.deepcopy(arguments))).float().eval()
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and "A_log" not in name:
                parameter.data.normal_(std=0.2)
            elif name.endswith("bias") and "dt" not in name:
                parameter.data.normal_(std=0.1)
            elif parameter.is_floating_point():
                parameter.data += 0.1 * torch.randn_like(parameter)
    start = {"decoder_start_token_id": 1} if seq2seq else {}
    model.generation_config.update(num_beams=1, eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, **start)
    return model


@functools.cache
def get_cached_model(model_type, seq2seq=False):
    """One model for all the tests that do not modify it, on the GPU if there is one."""
    model = build_model(model_type, seq2seq).to(DEVICE)
    inspect_model(model)  # so that no test observes the passes of the probe, which runs once per config
    return model


def build_multimodal_model(model_type):
    """With its vision tower. `build_image_batch` gives its inputs."""
    arguments = _shrink_config(CONFIG_MAPPING[model_type]())
    vision_overrides, overrides = _MULTIMODAL_OVERRIDES[model_type]
    arguments["vision_config"] = arguments.get("vision_config", _GEMMA4_VISION) | vision_overrides
    token_field = "image_token_id" if "image_token_id" in arguments else "image_token_index"
    overrides = {"vision_config": arguments["vision_config"], token_field: IMAGE_TOKEN} | overrides
    return build_model(model_type, multimodal=True, **overrides).to(DEVICE)


def build_image_batch(model):
    """Two left-padded prompts, each with an image of 4 tokens."""
    inputs, generator = build_batch(model, (13, 9)), torch.Generator().manual_seed(0)
    token_ids = inputs["input_ids"].clamp_(max=_VISION_START_TOKEN - 1)
    token_ids[:, 5], token_ids[:, 6:10] = _VISION_START_TOKEN, IMAGE_TOKEN
    token_types, model_type = (token_ids == IMAGE_TOKEN).long(), model.config.model_type
    if model_type.startswith("qwen"):
        grids = torch.tensor([[1, 4, 4]] * 2)
        inputs |= {"pixel_values": torch.randn(32, 24, generator=generator), "image_grid_thw": grids}
        inputs["mm_token_type_ids"] = token_types
    elif model_type == "gemma4":
        inputs["pixel_values"], inputs["mm_token_type_ids"] = torch.rand(2, 16, 12, generator=generator), token_types
        inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4)] * 2).expand(2, -1, -1)
    else:
        inputs["pixel_values"] = torch.randn(2, 3, 8, 8, generator=generator)
        inputs |= {"token_type_ids": token_types} if model_type == "gemma3" else {"image_sizes": torch.full((2, 2), 8)}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def build_batch(model, lengths=(9, 4, 7), seed=0):
    """Random prompts, padded with 0 on the side that the model expects."""
    ids = torch.randint(3, VOCAB_SIZE, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.long().to(model.device)}


def use_small_caches(monkeypatch, prefill_token_budget=1024):
    """Makes `generate` reserve almost no memory for its output, so that its caches have to grow."""
    for device_type in ("cpu", "accelerator"):
        monkeypatch.setitem(paged_session.RESERVED_OUTPUT_LENGTHS, device_type, 1)
        monkeypatch.setitem(paged_session.PREFILL_TOKEN_BUDGETS, device_type, prefill_token_budget)
    monkeypatch.setattr(runner_pool, "_MIN_BLOCKS", 1)
    monkeypatch.setattr(fallback_session, "RESERVED_OUTPUT_LENGTH", 1)
