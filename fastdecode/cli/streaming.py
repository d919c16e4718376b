"""Generates from one prompt: the text goes to stdout, and the timing to stderr. Imports torch."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fastdecode
from fastdecode.cli import methods
from fastdecode.cli.terminal import print_diagnostic, write_text
from fastdecode.dropin.generate import run_generate
from fastdecode.dropin.speculation import SpeculationState
from fastdecode.engine.defaults import get_eos_token_ids, get_sampling_defaults
from fastdecode.models.families import get_context_limit
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.prompt_encoder import Messages, PromptEncoder
from fastdecode.tokenization.token_decoder import TokenDecoder


class _StopStringReached(Exception):
    """Ends `generate` from its streamer. A stopping criterion would cost a call of user code at every token."""


class _StdoutStreamer:
    """A streamer for `generate`. `prefix` is printed with the first output token, so an error leaves stdout empty."""

    def __init__(self, detokenizer: IncrementalDetokenizer, prefix: str, is_incremental: bool) -> None:
        self.detokenizer, self.is_incremental = detokenizer, is_incremental
        self.buffer, self.has_prompt = [prefix], False

    def put(self, token_ids: Tensor) -> None:
        if not self.has_prompt:
            self.has_prompt = True
            return
        self.buffer.append(self.detokenizer.decode_tokens(token_ids.flatten().tolist())[0])
        if self.detokenizer.finish_reason is not None:
            raise _StopStringReached
        if self.is_incremental:
            self._flush_buffer()

    def end(self) -> None:
        if self.detokenizer.token_count:
            self.buffer.append(self.detokenizer.decode_tokens([], "length")[0] + "\n")
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        write_text("".join(self.buffer), sys.stdout)
        self.buffer = []


def get_special_token_settings(model: Any, tokenizer: Any) -> methods.Settings:
    """The padding and EOS arguments of `generate`. The tokenizer's EOS ends a sequence too, as in the server."""
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    eos_token_ids = get_eos_token_ids(model.generation_config, tokenizer, vocab_size)
    return {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": eos_token_ids or None}


def stream_completion(
    model: Any,
    tokenizer: Any,
    prompt: str | Messages,
    stop: Sequence[str],
    is_incremental: bool,
    seed: int | None,
    flags: methods.Settings,
) -> None:
    encoder = PromptEncoder(tokenizer)
    encode = encoder.encode_user_prompt if isinstance(prompt, str) else encoder.encode
    prompt_ids = encode(prompt, max_length=get_context_limit(model.config))
    input_ids = torch.tensor([prompt_ids], device=model.device)
    # A reply, and the output of an encoder-decoder, is a new text and not a continuation.
    prefix = prompt if isinstance(prompt, str) and not model.config.is_encoder_decoder else ""
    has_grammar = "json_schema" in flags or "regex" in flags
    detokenizer = IncrementalDetokenizer(TokenDecoder(tokenizer), prompt_ids if prefix or has_grammar else (), stop)
    streamer = _StdoutStreamer(detokenizer, "" if has_grammar else prefix, is_incremental)  # stdout is the document
    do_sample = flags.get("do_sample", False)
    settings: methods.Settings = methods.SAMPLING_SETTINGS if do_sample else methods.SEARCH_SETTINGS
    settings = settings | get_sampling_defaults(model.generation_config, do_sample) | flags
    settings |= get_special_token_settings(model, tokenizer) | {"attention_mask": torch.ones_like(input_ids)}
    if seed is not None:
        torch.manual_seed(seed)
    arguments, speculation = settings | {"streamer": streamer, "tokenizer": tokenizer}, SpeculationState()
    start = time.perf_counter()
    with contextlib.suppress(_StopStringReached):
        output_ids = run_generate(model, (input_ids,), arguments, speculation=speculation)
        if has_grammar and int(output_ids[0, -1]) not in settings["eos_token_id"]:
            raise ValueError(f"--max-new-tokens {flags['max_new_tokens']} ended the output early. Raise it.")
    seconds, token_count = time.perf_counter() - start, detokenizer.token_count
    strategy = f"{fastdecode.explain(model, **settings).strategy}, {model.device.type}"
    rates = f"{token_count / seconds:.1f} tokens/s, {speculation.stats.tokens_per_pass:.2f} tokens/pass"
    print_diagnostic(f"{token_count} tokens in {seconds:.2f} s: {rates} ({strategy})")
