"""Builds a response's output items, and the events that stream them."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic_core import to_json

from fastdecode.engine.async_engine import UpdateStream
from fastdecode.serving.http.chat_responses import ReplyBuilder, create_id
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.responses import Json
from fastdecode.serving.http.responses_api.protocol import ResponsesRequest
from fastdecode.tokenization.reply_parser import ReplyPart

# The `ReplyPart.kind` of an item's text, and the prefix of the types of its delta and done events.
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "tool_arguments": "response.function_call_arguments",
}


class _OutputItem:
    """A reasoning item, a message or a function call. Its methods yield events."""

    def __init__(self, index: int, first_part: ReplyPart) -> None:
        self.kind, self._text, self._status = first_part.kind, "", "in_progress"
        if first_part.kind == "tool_name":
            self.kind, call_id = "tool_arguments", create_id("call")
            self._fields: Json = {"id": create_id("fc"), "type": "function_call", "call_id": call_id}
            self._fields["name"] = first_part.text
        elif first_part.kind == "reasoning":
            self._fields = {"id": create_id("rs"), "type": "reasoning", "summary": []}
        else:
            self._fields = {"id": create_id("msg"), "type": "message", "role": "assistant"}
        self._index, self._has_content = index, self.kind != "tool_arguments"
        self._location = {"item_id": self._fields["id"], "output_index": index}
        self._location |= {"content_index": 0} if self._has_content else {}

    def format_item(self) -> Json:
        text = {"content": [self._format_content_part()]} if self._has_content else {"arguments": self._text}
        return self._fields | text | {"status": self._status}

    def start_item(self) -> Iterator[Json]:
        item: Json = self.format_item() | ({"content": []} if self._has_content else {})
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if self._has_content:
            yield {"type": "response.content_part.added", "part": self._format_content_part()} | self._location

    def append_text(self, text: str) -> Iterator[Json]:
        self._text += text
        yield self._format_text_event("delta") | {"delta": text}

    def finish_item(self, status: str) -> Iterator[Json]:
        self._status = status
        if self._has_content:
            yield self._format_text_event("done") | {"text": self._text}
            yield {"type": "response.content_part.done", "part": self._format_content_part()} | self._location
        else:
            yield self._format_text_event("done") | {"name": self._fields["name"], "arguments": self._text}
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.format_item()}

    def _format_text_event(self, suffix: str) -> Json:
        logprobs: Json = {"logprobs": []} if self.kind == "content" else {}
        return {"type": f"{_TEXT_EVENTS[self.kind]}.{suffix}"} | self._location | logprobs

    def _format_content_part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": []}


class ResponsesBuilder(ReplyBuilder):
    id_prefix = "resp"
    request: ResponsesRequest

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.items: list[_OutputItem] = []
        self.status = "in_progress"

    async def build_response(self, stream: UpdateStream) -> Json:
        async for _ in self._iterate_chunks(stream):
            pass
        return self._format_response()

    async def iterate_events(self, stream: UpdateStream) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def encode_event(event: Json) -> bytes:
            data = to_json(event | {"sequence_number": next(numbers)})
            return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)

        try:
            async for event in self._iterate_chunks(stream):
                yield encode_event(event)
        except ApiError as error:
            self.status, details = "failed", {"code": "server_error", "message": str(error)}
            yield encode_event({"type": "response.failed", "response": self._format_response() | {"error": details}})

    async def _iterate_chunks(self, stream: UpdateStream) -> AsyncIterator[Json]:
        for event_type in ("response.created", "response.in_progress"):
            yield {"type": event_type, "response": self._format_response()}
        async for delta in self._iterate_deltas(stream):
            for event in itertools.chain.from_iterable(map(self._append_part, delta.parts)):
                yield event
            if delta.finish_reason is not None:
                self.status = "incomplete" if delta.finish_reason == "length" else "completed"
        for event in itertools.chain(
            () if self.items else self._append_part(ReplyPart("content", "")), self._finish_last_item(self.status)
        ):
            yield event
        yield {"type": f"response.{self.status}", "response": self._format_response()}

    def _append_part(self, part: ReplyPart) -> Iterator[Json]:
        if not self.items or self.items[-1].kind != part.kind:
            yield from self._finish_last_item("completed")
            self.items.append(_OutputItem(len(self.items), part))
            yield from self.items[-1].start_item()
        if part.text and part.kind != "tool_name":
            yield from self.items[-1].append_text(part.text)

    def _finish_last_item(self, status: str) -> Iterator[Json]:
        if self.items:
            yield from self.items[-1].finish_item(status)

    def _format_response(self) -> Json:
        echoed_names = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
            "tool_choice",
        }
        return {
            "id": self.header["id"],
            "object": "response",
            "created_at": self.header["created"],
            "model": self.header["model"],
            "status": self.status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self.status == "incomplete" else None,
            "output": [item.format_item() for item in self.items],
            "usage": None if self.status == "in_progress" else self._format_usage(),
            "store": False,
            **self.request.model_dump(include=echoed_names | {"tools", "reasoning"}),
            "text": {"format": {"type": "text"}} | self.request.text.model_dump(by_alias=True, exclude_unset=True),
        }

    def _format_usage(self) -> Json:
        usage = super()._format_usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": self.cached_token_count, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.parsers[0].reasoning_token_count},
            "total_tokens": usage["total_tokens"],
        }
