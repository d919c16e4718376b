"""Decodes token ids to text incrementally."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_LENGTH = 8  # prompt tokens that can affect the text of the next token, such as its leading space


def get_backend_tokenizer(tokenizer: Any) -> Tokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"The tokenizer must be backed by the `tokenizers` library, got {type(tokenizer).__name__}.")
    return tokenizer.backend_tokenizer


class TextStream:
    """Decodes the text that tokens append to `prompt_ids`. An incomplete UTF-8 character is buffered.

    Omit `prompt_ids` for a chat reply: it is a new text, whose leading space a SentencePiece decoder strips.
    """

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int] = ()) -> None:
        self._backend = get_backend_tokenizer(tokenizer)
        self._stream = DecodeStream(skip_special_tokens=True)
        self._pending_ids: list[int] = []
        # A context that starts inside a character makes a byte-fallback decoder replace all the following bytes.
        contexts = [list(prompt_ids[-length:]) for length in range(_CONTEXT_LENGTH, _CONTEXT_LENGTH + 4)]
        self.decode_tokens(min(contexts, key=lambda context: self._backend.decode(context).startswith("\ufffd")))

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Returns the text that `token_ids` complete."""
        texts = []
        for token_id in token_ids:
            self._pending_ids.append(token_id)
            if (text := self._decode_token(token_id)) is not None:
                texts.append(text)
                self._pending_ids = []
        return "".join(texts)

    def flush_text(self) -> str:
        """Returns the buffered text, with U+FFFD for an incomplete character."""
        pending_ids, self._pending_ids = self._pending_ids, []
        return self._backend.decode(pending_ids, skip_special_tokens=True)

    def _decode_token(self, token_id: int) -> str | None:
        try:
            return self._stream.step(self._backend, token_id)
        except Exception:  # tokenizers raises no narrower type
            # With byte fallback, an invalid byte changes the decoding of characters that were already returned.
            self._stream = DecodeStream(skip_special_tokens=True)
            self._stream.step(self._backend, token_id)
            return self.flush_text()
