"""Builds chat completions, whose text is parsed into reasoning, content and tool calls."""

import uuid
from typing import Any

from fastdecode.engine.params import Logprob, Update
from fastdecode.serving.http.chat_protocol import ChatCompletionRequest
from fastdecode.serving.http.responses import Delta, EncodedRequest, Json, ResponseBuilder, format_token, join_deltas
from fastdecode.tokenization.reply_parser import ReplyParser
from fastdecode.tokenization.token_decoder import TokenSpan


def create_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _split_update(update: Update) -> list[Update]:
    """An update for each token."""
    if len(update.token_ids) < 2:
        return [update]
    updates = [
        Update(update.request_id, [token_id], logprobs=update.logprobs and [update.logprobs[index]])
        for index, token_id in enumerate(update.token_ids)
    ]
    updates[-1].finish_reason = update.finish_reason
    return updates


class ReplyBuilder(ResponseBuilder):
    """Its deltas have `parts`."""

    def __init__(self, encoded: EncodedRequest, *args: Any) -> None:
        super().__init__(encoded, *args)
        assert encoded.reply_plan is not None
        self.parsers = [ReplyParser(encoded.reply_plan) for _ in self.detokenizers]

    def _build_delta(self, choice_index: int, update: Update) -> Delta:
        parser, deltas = self.parsers[choice_index], []
        for token_update in _split_update(update):  # the reply may be complete inside a run of accepted drafts
            delta = super()._build_delta(choice_index, token_update)
            parts = parser.parse_text(delta.text, [span for span, _ in delta.tokens], delta.finish_reason)
            has_called = parser.is_complete or (parser.call_count and delta.finish_reason == "stop")
            deltas.append(
                delta._replace(parts=parts, finish_reason="tool_calls" if has_called else delta.finish_reason)
            )
            if deltas[-1].finish_reason is not None:
                break
        return join_deltas(deltas)


class ChatCompletionBuilder(ReplyBuilder):
    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: ChatCompletionRequest

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.call_counts = [0] * self.request.n  # of the calls that have started

    def _format_initial_choices(self) -> list[Json]:
        # The OpenAI client needs choices to start in index order, and duplicates logprobs in a choice's first chunk.
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index} | choice for index in range(self.request.n)]

    def _format_prompt_fields(self) -> Json:
        return {"prompt_token_ids": self.prompt_ids[0]} if self.request.return_token_ids else {}

    def _format_usage(self) -> Json:
        reasoning_count = sum(parser.reasoning_token_count for parser in self.parsers)
        return super()._format_usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_count}}

    def _format_choice(self, delta: Delta) -> Json:
        message = self._format_message(delta)
        entries = [self._format_logprobs(span, logprob) for span, logprob in delta.tokens if logprob is not None]
        return {
            "index": delta.choice_index,
            **({"delta": message} if self.request.stream else {"message": {"role": "assistant"} | message}),
            "logprobs": {"content": entries} if self.request.logprobs else None,
            "finish_reason": delta.finish_reason,
            **self._format_token_ids(delta),
        }

    def _format_message(self, delta: Delta) -> Json:
        message: Json = {"content": "".join(text for kind, text in delta.parts if kind == "content")}
        if reasoning := "".join(text for kind, text in delta.parts if kind == "reasoning"):
            message["reasoning_content"] = reasoning
        calls: dict[int, Json] = {}
        for kind, text in delta.parts:
            index = self.call_counts[delta.choice_index]
            if kind == "tool_name":
                calls[index] = {
                    "id": create_id("call"),
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                self.call_counts[delta.choice_index] += 1
            elif kind == "tool_arguments":
                calls.setdefault(index - 1, {"function": {"arguments": ""}})["function"]["arguments"] += text
        if calls:
            indexed_calls = [{"index": index} | call for index, call in calls.items()]
            message["tool_calls"] = indexed_calls if self.request.stream else list(calls.values())
            message["content"] = message["content"] or None
        return message

    def _format_logprobs(self, span: TokenSpan, logprob: Logprob) -> Json:
        def format_entry(data: bytes, value: float) -> Json:
            return {"token": format_token(data), "logprob": value, "bytes": list(data)}

        top_logprobs = [
            format_entry(self.decoder.get_bytes(token_id), value) for token_id, value in logprob.top.items()
        ]
        return format_entry(span.data, logprob.logprob) | {"top_logprobs": top_logprobs}
