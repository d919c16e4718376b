"""Every argument of `generate` and field of `GenerationConfig`, classified by the loop that supports it."""

import inspect
from typing import Any

from transformers import GenerationConfig, GenerationMixin

CONFIG_FIELDS = frozenset(name for name in vars(GenerationConfig()) if not name.startswith("_"))
PARAMETERS = tuple(inspect.signature(GenerationMixin.generate).parameters)[2:-1]  # those after the inputs

# fastdecode's loop supports these, most of them through the processors and criteria that transformers builds.
ACCELERATED_FIELDS = frozenset(
    """generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn streamer negative_prompt_ids
    negative_prompt_attention_mask max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample
    num_beams early_stopping length_penalty num_return_sequences penalty_alpha low_memory temperature top_k top_p
    min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias
    guidance_scale watermarking_config return_dict_in_generate output_scores output_logits output_attentions
    output_hidden_states pad_token_id bos_token_id eos_token_id decoder_start_token_id transformers_version""".split()
)

# These select one of transformers' loops, unless they are None or one of the listed values.
FALLBACK_FIELDS: dict[str, tuple[Any, ...]] = {
    "custom_generate": (),
    "assistant_model": (),
    "assistant_early_exit": (),
    "prompt_lookup_num_tokens": (),
    "use_mtp": (False,),
    "dola_layers": (),
    "constraints": (),
    "force_words_ids": (),
    "num_beam_groups": (1,),
    "is_assistant": (False,),
    "synced_gpus": (False,),
    "token_healing": (False,),
    "cache_implementation": ("dynamic", "hybrid"),
    "compile_config": (),
    "prefill_chunk_size": (),
    "use_cache": (True,),
}

# Options of those loops, which have no effect otherwise.
FALLBACK_OPTIONS = frozenset(
    """num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind
    target_lookbehind assistant_ensemble_weight max_matching_ngram_size speculation_type diversity_penalty
    cache_config max_cache_len disable_compile continuous_batching_config""".split()
)

# Fields that a newer transformers has added. Their meaning is unknown, so a call that sets one falls back.
UNCLASSIFIED_FIELDS = sorted(
    CONFIG_FIELDS.union(PARAMETERS).difference(ACCELERATED_FIELDS, FALLBACK_FIELDS, FALLBACK_OPTIONS)
)
