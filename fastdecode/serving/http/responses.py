"""Builds OpenAI response objects and stream chunks from the engine's updates."""

import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from fastdecode.engine.async_engine import UpdateStream
from fastdecode.engine.params import Logprob, Update
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.prometheus import PrometheusMetrics
from fastdecode.serving.http.protocol import CompletionRequest, GenerationRequest
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.reply_parser import ReplyPart, ReplyPlan
from fastdecode.tokenization.token_decoder import TokenDecoder, TokenSpan

Json = dict[str, Any]


class Delta(NamedTuple):
    """An increment of one choice."""

    choice_index: int
    text: str
    tokens: list[tuple[TokenSpan, Logprob | None]]
    finish_reason: str | None
    parts: Sequence[ReplyPart] = ()  # of a chat reply: `text`, parsed


class EncodedRequest(NamedTuple):
    body: GenerationRequest
    prompt_ids: list[list[int]]
    reply_plan: ReplyPlan | None  # of a chat


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """`deltas` are consecutive increments of one choice."""
    return deltas[-1]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        parts=[part for delta in deltas for part in delta.parts],
    )


def format_token(data: bytes) -> str:
    """Returns a token's text or, for part of a character, its bytes in the OpenAI API's notation."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ResponseBuilder:
    """Builds the response to one HTTP request. Choice `i * n + j` is output j of prompt i."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(
        self, encoded: EncodedRequest, decoder: TokenDecoder, model_name: str, metrics: PrometheusMetrics
    ) -> None:
        request, prompt_ids, plan = encoded
        # A new message loses the leading space that SentencePiece gives it, unless a grammar has asked for that.
        continues_prompt = plan is None or plan.continues_message or plan.grammar is not None
        self.request, self.prompt_ids, self.decoder, self.metrics = request, prompt_ids, decoder, metrics
        self.header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self.detokenizers = [
            IncrementalDetokenizer(decoder, token_ids if continues_prompt else (), request.stop, request.min_tokens)
            for token_ids in prompt_ids
            for _ in range(request.n)
        ]
        self.cached_token_count = 0
        # Of the tokens that each detokenizer has buffered.
        self.pending_logprobs: list[deque[Logprob]] = [deque() for _ in self.detokenizers]

    async def build_response(self, stream: UpdateStream) -> Json:
        deltas_by_choice: list[list[Delta]] = [[] for _ in self.detokenizers]
        async for delta in self._iterate_deltas(stream):
            deltas_by_choice[delta.choice_index].append(delta)
        choices = [self._format_choice(join_deltas(deltas)) for deltas in deltas_by_choice]
        fields = {"object": self.response_object, "choices": choices, "usage": self._format_usage()}
        return self.header | fields | self._format_prompt_fields()

    async def iterate_events(self, stream: UpdateStream) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._iterate_chunks(stream):
                yield b"data: %b\n\n" % to_json(chunk)
        except ApiError as error:
            yield b"data: %b\n\n" % to_json(error.body)
        yield b"data: [DONE]\n\n"

    async def _iterate_chunks(self, stream: UpdateStream) -> AsyncIterator[Json]:
        include_usage = self.request.stream_options.include_usage
        header = self.header | {"object": self.chunk_object} | ({"usage": None} if include_usage else {})
        for choice in self._format_initial_choices():
            yield header | {"choices": [choice]} | self._format_prompt_fields()
        async for delta in self._iterate_deltas(stream):
            yield header | {"choices": [self._format_choice(delta)]}
        if include_usage:
            yield header | {"choices": [], "usage": self._format_usage()}

    async def _iterate_deltas(self, stream: UpdateStream) -> AsyncIterator[Delta]:
        choice_indices = {request_id: index for index, request_id in enumerate(stream.request_ids)}
        update_times = [time.monotonic()] * len(choice_indices)
        self.metrics.prompt_tokens.inc(sum(map(len, self.prompt_ids)))
        async for update in stream:
            index, now = choice_indices[update.request_id], time.monotonic()
            if update.error is not None:
                self.metrics.finished_requests.labels("error").inc()
                raise ApiError(500 if stream.engine.closed is None else 503, update.error)
            if index % self.request.n == 0:  # usage counts a prompt once, not once per choice
                self.cached_token_count += update.cached_token_count or 0
            is_first = not self.detokenizers[index].token_count
            self.metrics.record_tokens(len(update.token_ids), now - update_times[index], is_first)
            update_times[index] = now
            delta = self._build_delta(index, update)
            if delta.finish_reason is not None:
                stream.abort(update.request_id)  # the engine does not know of stop strings
                self.metrics.finished_requests.labels(delta.finish_reason).inc()
            if delta.text or delta.tokens or delta.finish_reason:
                yield delta

    def _build_delta(self, choice_index: int, update: Update) -> Delta:
        detokenizer, logprobs = self.detokenizers[choice_index], self.pending_logprobs[choice_index]
        logprobs.extend(update.logprobs or ())
        text, spans = detokenizer.decode_tokens(update.token_ids, update.finish_reason)
        tokens = [(span, logprobs.popleft() if logprobs else None) for span in spans]
        return Delta(choice_index, text, tokens, detokenizer.finish_reason)

    def _format_initial_choices(self) -> list[Json]:
        return []

    def _format_prompt_fields(self) -> Json:
        return {}

    def _format_choice(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _format_token_ids(self, delta: Delta) -> Json:
        return {"token_ids": [span.token_id for span, _ in delta.tokens]} if self.request.return_token_ids else {}

    def _format_usage(self) -> Json:
        prompt_count = sum(map(len, self.prompt_ids))
        output_count = sum(detokenizer.token_count for detokenizer in self.detokenizers)
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": output_count,
            "total_tokens": prompt_count + output_count,
            "prompt_tokens_details": {"cached_tokens": self.cached_token_count},
        }


class CompletionBuilder(ResponseBuilder):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"
    request: CompletionRequest

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.prompt_texts = [
            text if isinstance(text, str) else self.decoder.decode(text) for text in self.request.prompt
        ]
        self.started_choices: set[int] = set()

    def _build_delta(self, choice_index: int, update: Update) -> Delta:
        prompt_index, is_first = choice_index // self.request.n, not self.detokenizers[choice_index].token_count
        prompt_text, prompt_ids = self.prompt_texts[prompt_index], self.prompt_ids[prompt_index]
        _, text, tokens, finish_reason, _ = super()._build_delta(choice_index, update)
        tokens = [(span._replace(offset=span.offset + len(prompt_text)), logprob) for span, logprob in tokens]
        if is_first and self.request.echo:
            text = prompt_text + text
            if update.prompt_logprobs is not None:
                spans = self.decoder.align_tokens(prompt_text, prompt_ids)
                tokens[:0] = zip(spans, [None, *update.prompt_logprobs], strict=True)
        return Delta(choice_index, text, tokens, finish_reason)

    def _format_choice(self, delta: Delta) -> Json:
        logprobs = None
        if self.request.logprobs is not None:
            logprobs = {
                "tokens": [format_token(span.data) for span, _ in delta.tokens],
                "token_logprobs": [logprob and logprob.logprob for _, logprob in delta.tokens],
                "top_logprobs": [
                    logprob and self._format_top_logprobs(span, logprob) for span, logprob in delta.tokens
                ],
                "text_offset": [span.offset for span, _ in delta.tokens],
            }
        choice: Json = {"index": delta.choice_index, "text": delta.text} | self._format_token_ids(delta)
        if self.request.return_token_ids and delta.choice_index not in self.started_choices:
            self.started_choices.add(delta.choice_index)
            choice["prompt_token_ids"] = prompt_ids = self.prompt_ids[delta.choice_index // self.request.n]
            if self.request.echo and self.request.logprobs is not None:  # the tokens then start with the prompt's
                choice["token_ids"] = choice["token_ids"][len(prompt_ids) :]
        return choice | {"logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _format_top_logprobs(self, span: TokenSpan, logprob: Logprob) -> dict[str, float]:
        """Includes the token of `span`. If two tokens have the same text, the more likely one is kept."""
        top_logprobs: dict[str, float] = {}
        for token_id, value in (*logprob.top.items(), (span.token_id, logprob.logprob)):
            data = span.data if token_id == span.token_id else self.decoder.get_bytes(token_id)
            top_logprobs.setdefault(format_token(data), value)
        return top_logprobs
