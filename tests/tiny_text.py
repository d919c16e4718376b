"""Tokenizers that need no download, tiny checkpoints, and an in-process runner for the command line."""

import contextlib
import io
from types import SimpleNamespace
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from fastdecode.cli import main
from tests.tiny import VOCAB_SIZE

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]


def _build_bpe_model(symbols, fallback=False):
    return models.BPE(
        {symbol: index for index, symbol in enumerate(SPECIAL_TOKENS + symbols)}, [], byte_fallback=fallback
    )


def _wrap_backend(backend):
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def build_byte_tokenizer(fallback=False):
    """A token for each byte: in GPT-2's byte-level encoding, or with `fallback` in Llama 2's."""
    if fallback:
        symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
    else:
        symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(_build_bpe_model(symbols, fallback))
    if fallback:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        parts = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        backend.decoder = decoders.Sequence(list(parts))
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _wrap_backend(backend)


def build_ascii_tokenizer():
    """For the models of `tiny`: each token decodes to a distinct character."""
    backend = Tokenizer(_build_bpe_model([chr(code) for code in range(32, 32 + VOCAB_SIZE - len(SPECIAL_TOKENS))]))
    backend.decoder = decoders.Fuse()
    return _wrap_backend(backend)


def build_scripted_model(tokenizer, text):
    """A model whose output depends only on the position: the next token of `text` (a string or ids), then EOS."""
    ids, size = [*(tokenizer(text)["input_ids"] if isinstance(text, str) else text), 2], len(tokenizer)
    sizes = {"vocab_size": size, "n_embd": size, "n_positions": 512, "n_layer": 1, "n_head": 1, "n_inner": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.wpe.weight[range(len(ids) - 1), ids[1:]] = 1
        model.transformer.ln_f.weight.fill_(2)
        model.lm_head.weight.copy_(torch.eye(size))
    return model


def save_checkpoint(directory, model, tokenizer=None):
    model.save_pretrained(directory)
    (tokenizer or build_ascii_tokenizer()).save_pretrained(directory)
    return str(directory)


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def run_cli(*arguments, is_terminal=False):
    """The output and exit code of `fastdecode ARGUMENTS`."""
    out, err, code = *((_Terminal if is_terminal else io.StringIO)() for _ in range(2)), None
    with (
        mock.patch("sys.argv", ["fastdecode", *map(str, arguments), "--device", "cpu"]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as system_exit:
            code = system_exit.code
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())
