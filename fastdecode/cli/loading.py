"""Loads the model that `--model` names, for every command. Imports torch."""

from typing import Any

import transformers

from fastdecode.models.loading import load_pretrained


def load_model(name: str, device: str = "auto", dtype: str = "auto") -> tuple[Any, Any]:
    """Returns the model and its tokenizer, which pads on the left unless the model is an encoder-decoder."""
    transformers.logging.disable_progress_bar()
    model, tokenizer = load_pretrained(name, device, dtype)
    tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer
