"""Splits a streamed chat reply into reasoning, content and tool calls, with transformers' response parser."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from fastdecode.models.compat.response_templates import REASONING_FIELDS, ResponseParser, load_response_template
from fastdecode.sampling.grammar.spec import Grammar
from fastdecode.tokenization.reply_format import SENTINEL, ReplyFormat, ReplyStart
from fastdecode.tokenization.reply_grammar import ToolChoice, build_reply_grammar
from fastdecode.tokenization.token_decoder import TokenSpan
from fastdecode.tokenization.tool_prompt import ARGUMENTS_PREFIX, NAME_PREFIX


class ReplyPart(NamedTuple):
    """A `tool_name` starts a call, and the `tool_arguments` after it join to its JSON."""

    kind: Literal["reasoning", "content", "tool_name", "tool_arguments"]
    text: str


class ReplyPlan:
    """What the choices of one request share: the grammar of the reply, and the template that parses it."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        prompt_ids: Sequence[int],
        answer: Grammar | None,
        tools: ToolChoice,
        continues_message: bool = False,
    ) -> None:
        self.format, self.tools, self.start = reply_format, tools, reply_format.find_reply_start(prompt_ids)
        self.continues_message = continues_message
        grammar_start = self.start._replace(has_reasoning=self.start.has_reasoning or continues_message)
        self.grammar = build_reply_grammar(reply_format, grammar_start, answer, tools)
        self.marker_tokens: dict[int, str] = {}  # those that the parser sees
        self.prefix, template = "", None
        if self.grammar is not None:
            template = self._build_constrained_template(self.start)
        elif reply_format.template is not None:
            fields = {
                name: field
                for name, field in reply_format.template["fields"].items()
                if name != "tool_calls" or tools.functions  # without tools, a call is text
            }
            template, self.marker_tokens = reply_format.template | {"fields": fields}, reply_format.template_tokens
            self.prefix = self.start.text + SENTINEL * bool(self.start.text)  # so that none of it is held back
        self.template = None if template is None else load_response_template(template)

    def _build_constrained_template(self, start: ReplyStart) -> dict[str, Any]:
        """The format that the grammar enforces. As there, a marker counts only as a token, not spelled out."""
        reply_format, fields = self.format, {}
        if (markers := reply_format.reasoning_markers) is not None:
            opening = self._tag_tokens(markers.start)
            fields["reasoning"] = {"open_pattern": rf"\A{re.escape(opening)}", "close": self._tag_tokens(markers.end)}
            self.prefix = opening if start.is_in_reasoning else ""
        if self.tools.functions:
            opening, closing = NAME_PREFIX, "}\n"  # the enforced JSON has no line breaks
            if (markers := reply_format.tool_markers) is not None:
                opening = f"{self._tag_tokens(markers.start)}\n{opening}"
                closing += self._tag_tokens(markers.end)
            fields["enforced_call"] = {"open": opening, "close": closing}
        if not self.tools.is_required:
            content_start = self._tag_tokens(reply_format.content_start)
            fields["content"] = {"open": content_start} if content_start else {}
        return {"start_anchor": SENTINEL * 2, "fields": fields}

    def _tag_tokens(self, marker: str) -> str:
        pieces, token_ids = self.format.split_marker(marker), self.format.marker_token_ids
        self.marker_tokens |= {token_ids[piece]: piece for piece in pieces if piece in token_ids}
        return "".join(SENTINEL * (piece in token_ids) + piece for piece in pieces)


class ReplyParser:
    """Parses one choice. A tool call that cannot be parsed is returned as content."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan, self._is_constrained = plan, plan.grammar is not None
        self._parser = self._create_parser(plan.prefix)
        self.call_count = 0  # of complete calls
        self.reasoning_token_count = 0
        self._is_in_reasoning = plan.start.is_in_reasoning
        self._text_length = 0
        self._unparsed_text = ""  # since the last part
        self._call_header: str | None = None  # of an enforced call, until its name is complete
        self._whitespace = ""  # that is returned only if more text of the same region follows
        # Leading characters that only separate this region from a marker. A continued message has none.
        follows_marker = plan.start.has_reasoning and not plan.continues_message
        self._separators = self._get_separators() if follows_marker else ""

    @property
    def is_complete(self) -> bool:
        """Whether the model has made the only call that it may, and no grammar will end its output."""
        return bool(self.call_count) and not self._plan.tools.allows_parallel and not self._is_constrained

    def parse_text(self, text: str, spans: Sequence[TokenSpan], finish_reason: str | None) -> list[ReplyPart]:
        """Takes each result of `IncrementalDetokenizer.decode_tokens`, and its `finish_reason`."""
        if self._parser is None:
            return [ReplyPart("content", text)] if text else []
        parts: list[ReplyPart] = []
        offsets = [0, *(span.offset - self._text_length for span in spans[1:]), len(text)]
        self._text_length += len(text)
        for index, span in enumerate(spans):
            token_text, was_in_reasoning = text[offsets[index] : offsets[index + 1]], self._is_in_reasoning
            is_eos = finish_reason == "stop" and index == len(spans) - 1
            if span.token_id in self._plan.marker_tokens and (self._is_constrained or not is_eos):
                is_omitted = span.token_id in self._plan.format.special_ids and not span.data
                marker = self._plan.marker_tokens[span.token_id] * is_omitted
                token_text = SENTINEL * self._is_constrained + marker + token_text
            parts += self._parse_text(token_text)
            self.reasoning_token_count += was_in_reasoning or self._is_in_reasoning
        if finish_reason is not None:
            if finish_reason == "stop" and self._plan.tools.is_required and self._unparsed_text.endswith("}"):
                parts += self._parse_text("\n")  # the last call ends at EOS
            parts += self._parse_text(None)
            if self._whitespace and not self.call_count:
                parts.append(ReplyPart("content", self._whitespace))
        return parts

    def _create_parser(self, prefix: str) -> Any:
        plan = self._plan
        return plan.template and ResponseParser(plan.template, prefix=prefix, tools=list(plan.tools.functions))

    def _get_separators(self) -> str:
        return "\n" if self._is_constrained else " \t\r\n"

    def _parse_text(self, text: str | None) -> list[ReplyPart]:
        """None ends the reply."""
        if self.is_complete:
            return []
        self._unparsed_text += text or ""
        try:
            events = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except Exception:  # each content parser has its own type, and the parser cannot continue after it
            self._parser = self._create_parser("")
            return list(self._recover_unparsed_text())
        parts: list[ReplyPart] = []
        for event in events:
            if not self.is_complete:
                parts += self._convert_event(event, is_truncated=text is None)
        return parts

    def _convert_event(self, event: dict[str, Any], is_truncated: bool) -> Iterator[ReplyPart]:
        field, event_type = event["field"], event["type"]
        if event_type == "region_chunk" and field != "tool_calls":
            self._unparsed_text = self._unparsed_text.partition(event["text"])[2]
            text = event["text"].replace(SENTINEL, "")
            if field == "enforced_call":
                yield from self._split_enforced_call(text)
            else:
                yield from self._trim_text(text)
        elif field in REASONING_FIELDS:
            self._is_in_reasoning, self._whitespace = event_type == "region_open", ""
            self._separators = self._get_separators()
            self._unparsed_text = ""
        elif field == "enforced_call":
            self._call_header, self._whitespace = "", ""
            self.call_count += event_type == "region_close" and not is_truncated
        elif field == "tool_calls" and event_type == "region_close":
            yield from self._convert_calls(event["value"])

    def _trim_text(self, text: str) -> Iterator[ReplyPart]:
        if text := text.lstrip(self._separators):
            self._separators, text = "", self._whitespace + text
            may_precede_marker = self._is_in_reasoning or self._plan.tools.functions
            length = len(text.rstrip()) if may_precede_marker else len(text)
            text, self._whitespace = text[:length], text[length:]
        if text:
            yield ReplyPart("reasoning" if self._is_in_reasoning else "content", text)

    def _split_enforced_call(self, text: str) -> Iterator[ReplyPart]:
        if self._call_header is not None:
            name, separator, text = (self._call_header + text).partition(ARGUMENTS_PREFIX)
            self._call_header = None if separator else name
            if separator:
                yield ReplyPart("tool_name", name)
        if text:
            yield ReplyPart("tool_arguments", text)

    def _convert_calls(self, value: Any) -> Iterator[ReplyPart]:
        try:
            functions = [call["function"] for call in (value if isinstance(value, list) else [value])]
            calls = [(function["name"], function.get("arguments", {})) for function in functions]
        except (KeyError, TypeError):
            calls = []
        if not calls or not all(isinstance(name, str) for name, _ in calls):
            yield from self._recover_unparsed_text()
            return
        self._unparsed_text = self._whitespace = ""
        for name, arguments in calls if self._plan.tools.allows_parallel else calls[:1]:
            self.call_count += 1
            yield ReplyPart("tool_name", name)
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            yield ReplyPart("tool_arguments", text)

    def _recover_unparsed_text(self) -> Iterator[ReplyPart]:
        text, self._unparsed_text = self._unparsed_text, ""
        yield from self._trim_text(text)
