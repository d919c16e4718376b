"""Converts one request's output tokens to text, truncated at the first stop string."""

from collections.abc import Sequence

from fastdecode.tokenization.text_stream import TextStream
from fastdecode.tokenization.token_decoder import TokenDecoder, TokenSpan


class IncrementalDetokenizer:
    """Emits text at token boundaries. A token that may begin a stop string is buffered until later tokens decide.

    The first `min_token_count` tokens are not searched for stop strings.
    """

    def __init__(
        self, decoder: TokenDecoder, prompt_ids: Sequence[int] = (), stop: Sequence[str] = (), min_token_count: int = 0
    ) -> None:
        self._decoder, self._stop, self._min_token_count = decoder, stop, min_token_count
        self._search_start = 0  # in the decoded text
        self._stream = TextStream(decoder.tokenizer, prompt_ids)
        # Special tokens decode to no text, so they are matched by id.
        self._stop_ids = {decoder.special_token_ids[text] for text in stop if text in decoder.special_token_ids}
        self.finish_reason: str | None = None
        self.token_count = 0
        self._undecoded_ids: list[int] = []  # tokens that have not completed a character yet
        self._buffer: list[tuple[str, list[TokenSpan]]] = []  # decoded and not yet emitted
        self._decoded_length = 0

    def decode_tokens(self, token_ids: Sequence[int], finish_reason: str | None = None) -> tuple[str, list[TokenSpan]]:
        """Returns the text that is now final, and its tokens. Every token in `token_count` is returned once.

        A `finish_reason` of "stop" means that the last of `token_ids` is an EOS token.
        """
        eos_ids = []
        for count, token_id in enumerate(token_ids, 1):
            self.token_count += 1
            is_stop_token = token_id in self._stop_ids and self.token_count > self._min_token_count
            if is_stop_token or (finish_reason == "stop" and count == len(token_ids)):
                finish_reason, eos_ids = "stop", [token_id]
                break
            self._undecoded_ids.append(token_id)
            if text := self._stream.decode_tokens([token_id]):
                self._append_text(text)
                if self._find_stop() is not None:
                    finish_reason = "stop"
                    break
        return self._emit_final_text() if finish_reason is None else self._finish_output(finish_reason, eos_ids)

    def _append_text(self, text: str) -> None:
        spans = self._decoder.align_tokens(text, self._undecoded_ids)
        self._buffer.append((text, [span._replace(offset=self._decoded_length + span.offset) for span in spans]))
        self._undecoded_ids = []
        self._decoded_length += len(text)
        if self.token_count <= self._min_token_count:
            self._search_start = self._decoded_length

    def _get_buffered_text(self) -> str:
        return "".join(text for text, _ in self._buffer)

    def _find_stop(self) -> int | None:
        text = self._get_buffered_text()
        start = max(0, self._search_start - (self._decoded_length - len(text)))
        return min((index for stop in self._stop if (index := text.find(stop, start)) >= 0), default=None)

    def _emit_final_text(self) -> tuple[str, list[TokenSpan]]:
        buffered = self._get_buffered_text()
        indices = range(len(buffered))
        starts = (index for index in indices if any(stop.startswith(buffered[index:]) for stop in self._stop))
        final_length = next(starts, len(buffered))
        text, spans = "", []
        while self._buffer and len(text) + len(self._buffer[0][0]) <= final_length:
            next_text, next_spans = self._buffer.pop(0)
            text += next_text
            spans += next_spans
        return text, spans

    def _finish_output(self, finish_reason: str, eos_ids: list[int]) -> tuple[str, list[TokenSpan]]:
        self._append_text(self._stream.flush_text())
        text, stop_index = self._get_buffered_text(), self._find_stop()
        spans = [span for _, group in self._buffer for span in group]
        end, self._buffer = self._decoded_length, []
        self.finish_reason = finish_reason
        if stop_index is not None:
            self.finish_reason, end, text = "stop", end - len(text) + stop_index, text[:stop_index]
            byte_count = len(text.encode())
            for index, (token_id, offset, data) in enumerate(spans):
                spans[index] = TokenSpan(token_id, min(offset, end), data[:byte_count] if offset < end else b"")
                byte_count -= len(spans[index].data)
        return text, spans + [TokenSpan(token_id, end, b"") for token_id in eos_ids]
