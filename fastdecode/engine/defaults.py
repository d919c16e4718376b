"""Decoding defaults that come from the checkpoint, shared by `LLM`, the server and the command line."""

from typing import Any

_SAMPLING_FILTERS = ("temperature", "top_p", "top_k", "min_p")


def get_sampling_defaults(generation_config: Any, do_sample: bool = True) -> dict[str, Any]:
    """Returns the values that `generation_config.json` sets, as defaults for parameters that a request omits.

    For greedy and contrastive search (`do_sample=False`), only `repetition_penalty` applies.
    """
    names = (*_SAMPLING_FILTERS, "repetition_penalty") if do_sample else ("repetition_penalty",)
    return {name: value for name in names if (value := getattr(generation_config, name, None)) is not None}


def get_eos_token_ids(generation_config: Any, tokenizer: Any, vocab_size: int | None = None) -> list[int]:
    """Returns the EOS ids of the generation config, then the tokenizer's, without ids outside `vocab_size`."""
    configured = generation_config.eos_token_id
    token_ids = [*(configured if isinstance(configured, (list, tuple)) else [configured]), tokenizer.eos_token_id]
    valid_ids = [token_id for token_id in dict.fromkeys(token_ids) if token_id is not None and token_id >= 0]
    return [token_id for token_id in valid_ids if vocab_size is None or token_id < vocab_size]
