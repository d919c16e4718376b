"""The bytes of individual tokens, and their offsets in a text."""

import codecs
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from fastdecode.tokenization.text_stream import get_backend_tokenizer

_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class TokenSpan(NamedTuple):
    """The part of a text that one token contributes."""

    token_id: int
    offset: int  # in characters
    data: bytes  # empty if the text omits the token, as for an EOS token or a stop string


class TokenDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = get_backend_tokenizer(tokenizer)
        added_tokens = tokenizer.added_tokens_decoder.items()
        self.special_token_ids = {token.content: token_id for token_id, token in added_tokens if token.special}
        # Some decoders strip the leading space of a text, so a token is decoded after this prefix.
        self._prefix_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.get_bytes = functools.cache(self._decode_bytes)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def align_tokens(self, text: str, token_ids: Sequence[int]) -> Iterator[TokenSpan]:
        """Yields the span of each token in `text`, which is the encoded or decoded form of `token_ids`."""
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token_id in token_ids:
            data = self.get_bytes(token_id)
            decoded = data.decode(errors="ignore")
            if decoded in self.special_token_ids and not text.startswith(decoded, offset):
                data = b""
            elif data.startswith(b" ") and not text.startswith(" ", offset) and not decoder.getstate()[0]:
                data = data[1:]  # SentencePiece's prefix space
            yield TokenSpan(token_id, offset, data)
            offset = min(offset + len(decoder.decode(data)), len(text))

    def _decode_bytes(self, token_id: int) -> bytes:
        text = self.decode([*self._prefix_ids, token_id]).removeprefix(self.decode(self._prefix_ids))
        if "\ufffd" in text:
            token = self._backend.id_to_token(token_id) or ""
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            if set(token) <= _BYTE_BY_CHARACTER.keys():
                return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        return text.encode()
