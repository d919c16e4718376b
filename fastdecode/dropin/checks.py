"""Checks for invalid input that transformers accepts, or rejects with an error that does not name the argument."""

import numbers
from typing import Any

import torch
from torch import Tensor

from fastdecode.config import check_parameter
from fastdecode.dropin.arguments import GenerateArguments
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD

_COUNT_FIELDS = ("max_new_tokens", "max_length", "num_beams", "num_return_sequences")


def check_counts(arguments: GenerateArguments) -> None:
    """Like transformers, this accepts floats and tensors, such as `max_length=1.5 * input_ids.shape[1]`."""
    for name in _COUNT_FIELDS:
        value = arguments.explicit.get(name)
        if value is not None and not isinstance(value, (numbers.Real, Tensor)):
            raise TypeError(f"{name} must be an integer, got {value!r}.")
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}.")


def check_prompts(arguments: GenerateArguments, device_type: str) -> None:
    input_ids, mask = arguments.inputs, arguments["attention_mask"]
    if input_ids is None:
        return
    _check_matrix("input_ids", input_ids)
    shape = list(input_ids.shape)
    if input_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"input_ids must be torch.int64, got {input_ids.dtype}. Pass embeddings as inputs_embeds.")
    if input_ids.numel() == 0 and arguments["inputs_embeds"] is None:
        raise ValueError(f"input_ids is empty: its shape is {shape}. A prompt needs at least one token.")
    if input_ids.is_meta:
        raise ValueError(f"input_ids must be on the model's device, {device_type}, got meta.")
    if mask is None:
        return
    _check_matrix("attention_mask", mask)
    if len(mask) != shape[0] or mask.shape[1] < shape[1]:
        raise ValueError(f"attention_mask must have input_ids' shape {shape}, got {list(mask.shape)}.")
    if not (has_tokens := mask.any(1)).all():
        raise ValueError(f"attention_mask is all 0 in row {has_tokens.tolist().index(False)}: that prompt is empty.")


def _check_matrix(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Tokenize with return_tensors='pt'.")
    if value.dim() != 2:
        raise ValueError(f"{name} must have shape [batch, tokens], got {list(value.shape)}.")


def check_full_sequence(arguments: GenerateArguments) -> None:
    """A cache has no hidden states for the degeneration penalty, so contrastive search prefills the whole sequence."""
    inputs, mask = arguments.kwargs.get("inputs_embeds", arguments.inputs), arguments["attention_mask"]
    if (cache := arguments[CACHE_KEYWORD]) is None or not isinstance(inputs, Tensor):
        return
    length = max(int(cache.get_seq_length()), 0 if mask is None else mask.shape[1])
    if inputs.shape[1] < length:
        raise ValueError(
            f"Contrastive search needs the whole sequence in input_ids, got {inputs.shape[1]} tokens with a cache or "
            f"attention_mask of length {length}. Pass the cached tokens too."
        )


def check_token_ids(input_ids: Tensor, vocab_size: int) -> None:
    minimum, maximum = (int(value) for value in input_ids.aminmax())
    if minimum < 0 or maximum >= vocab_size:
        raise ValueError(
            f"input_ids must be in [0, {vocab_size}), got {minimum if minimum < 0 else maximum}. "
            "Use this model's tokenizer."
        )


def check_sampling_filters(arguments: GenerateArguments) -> None:
    for name in ("temperature", "top_k", "top_p", "min_p"):
        value = arguments[name]
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, got a tensor. For a value per row, use fastdecode.ops.sample.")
        if name == "temperature" and value == 0:
            raise ValueError("temperature must be above 0, got 0. For greedy search, pass do_sample=False.")
        if value not in (None, 0):  # in transformers, top_p=0 keeps the most likely token
            check_parameter(name, value)


def build_context_error(context_limit: int, prompt_length: int, requested_count: int, max_count: int) -> ValueError:
    """The error for `requested_count` new tokens when the context allows `max_count`."""
    if max_count < 1:
        return ValueError(
            f"input_ids has {prompt_length} tokens, which fill the model's context of {context_limit}. "
            "Shorten the prompt."
        )
    return ValueError(
        f"max_new_tokens={requested_count} (or max_length) after a prompt of {prompt_length} tokens exceeds the "
        f"model's context of {context_limit}. Request at most {max_count} new tokens."
    )
