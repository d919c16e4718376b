"""A tokenizer as llguidance sees it: the bytes of each token, and how forced text is tokenized."""

import threading
import weakref
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from fastdecode.tokenization.text_stream import get_backend_tokenizer
from fastdecode.tokenization.token_decoder import TokenDecoder

_CONTEXT = "\x02"  # a character that merges with no other, and so absorbs SentencePiece's prefix space
_vocabularies: weakref.WeakKeyDictionary[Any, tuple[int, LLTokenizer]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def get_marker_token_ids(tokenizer: Any) -> dict[str, int]:
    """The tokens that no text of a grammar matches: special tokens, and added tags such as `<think>`."""
    return {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }


class _ByteTokenizer:
    """The interface of `TokenizerWrapper`.

    llguidance's own adapter tokenizes forced text with the normalizer and the special tokens, and then rejects its own
    tokens if a schema contains "<think>" or a decomposed accent.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any) -> None:
        self._backend, decoder = get_backend_tokenizer(tokenizer), TokenDecoder(tokenizer)
        markers = {token_id: content.encode() for content, token_id in get_marker_token_ids(tokenizer).items()}
        # The EOS tokens differ between requests, so llguidance gets one that no model has.
        self.eos_token_id = max(self._backend.get_vocab().values()) + 1
        self.tokens = [markers.get(index) or decoder.get_bytes(index) for index in range(self.eos_token_id)] + [b""]
        # 0xFF is llguidance's prefix of a special token, and is not valid in UTF-8.
        unusable = {index for index, data in enumerate(self.tokens) if not data or data.startswith(b"\xff")}
        for index in unusable:
            self.tokens[index] = b"<[%d]>" % index
        self._special_ids = unusable | markers.keys()
        self.special_token_ids = sorted(self._special_ids)
        # Of two tokens with the same bytes the later one is kept, so those of byte fallback come first.
        text_ids = sorted(set(range(self.eos_token_id)) - self._special_ids, key=self._is_byte_fallback, reverse=True)
        self._ids_by_bytes = {self.tokens[index]: index for index in text_ids}
        self._max_token_length = max(map(len, self._ids_by_bytes))

    def __call__(self, data: bytes) -> list[int]:
        """The model's own tokenization of `data` in the middle of a text, if that decodes to `data`."""
        for context in ("", _CONTEXT):
            token_ids = self._backend.encode(context + data.decode(errors="ignore"), add_special_tokens=False).ids
            start, byte_count = len(token_ids), 0
            while start and byte_count < len(data):
                start -= 1
                byte_count += len(self.tokens[token_ids[start]])
            token_ids = token_ids[start:]
            if self._special_ids.isdisjoint(token_ids) and b"".join(self.tokens[id] for id in token_ids) == data:
                return token_ids
        return self._match_longest_tokens(data)

    def _is_byte_fallback(self, token_id: int) -> bool:
        return (self._backend.id_to_token(token_id) or "").startswith("<0x")

    def _match_longest_tokens(self, data: bytes) -> list[int]:
        """Stops at a byte that no token starts with."""
        token_ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._max_token_length), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._ids_by_bytes), None)) is None:
                break
            token_ids.append(self._ids_by_bytes[data[start:end]])
            start = end
        return token_ids


def get_grammar_vocabulary(tokenizer: Any) -> LLTokenizer:
    """Built once for each tokenizer, and again if it has gained tokens."""
    get_backend_tokenizer(tokenizer)
    with _lock:
        added_count = len(tokenizer.added_tokens_decoder)
        if tokenizer not in _vocabularies or _vocabularies[tokenizer][0] != added_count:
            _vocabularies[tokenizer] = added_count, LLTokenizer(TokenizerWrapper(_ByteTokenizer(tokenizer)))
        return _vocabularies[tokenizer][1]
