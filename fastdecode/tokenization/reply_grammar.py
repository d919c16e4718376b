"""The grammar of a whole chat reply: free reasoning, then a constrained answer or tool calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdecode.config import ParameterValueError
from fastdecode.sampling.grammar.spec import (
    MAX_GRAMMAR_BYTES,
    Grammar,
    combine_grammars,
    create_schema_grammar,
    quote_literal,
)
from fastdecode.tokenization.reply_format import ReplyFormat, ReplyStart
from fastdecode.tokenization.tool_prompt import ARGUMENTS_PREFIX, NAME_PREFIX

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


class ToolChoice(NamedTuple):
    functions: Sequence[dict[str, Any]] = ()  # those that may be called: `name`, `parameters` and `strict`
    is_required: bool = False
    allows_parallel: bool = True


def build_reply_grammar(
    reply_format: ReplyFormat, start: ReplyStart, answer: Grammar | None, tools: ToolChoice
) -> Grammar | None:
    """None if the reply needs no grammar. `answer` constrains a reply that calls no tool."""
    if tools.functions and not tools.is_required and not reply_format.has_tool_calls:
        raise ParameterValueError(
            'tool_choice is "auto", but this model has no known tool call format: its tokenizer has no '
            'response_template with tool_calls. Pass tool_choice "required", or name a function.',
            "tool_choice",
        )
    if answer is None and not tools.is_required and not any(function.get("strict") for function in tools.functions):
        return None
    if tools.functions and not tools.is_required and reply_format.tool_markers is None:
        raise ParameterValueError(
            'tool_choice "auto" cannot be combined with strict tools or a response format on this model: its tool '
            'calls have no start and end markers. Pass tool_choice "required", or name a function.',
            "tool_choice",
        )
    builder = _LarkBuilder(reply_format)
    reasoning = builder.add_reasoning(start)
    if answer is not None and not reasoning and not tools.functions and not reply_format.content_start:
        return answer
    alternatives = [builder.add_tool_calls(tools, allows_text=answer is None)] if tools.functions else []
    if not tools.is_required:
        if answer is not None:
            builder.parts["answer"] = answer
        alternatives.append(f"{builder.quote_marker(reply_format.content_start)} {'@answer' if answer else 'TEXT?'}")
    rules = [f"start: {reasoning} ({' | '.join(alternatives)})", "TEXT: /(?s:.+)/", *builder.rules]
    names = ["tools"] * bool(tools.functions) + ([answer.parameter] if answer and not tools.is_required else [])
    return combine_grammars("\n".join(rules), builder.parts, " or ".join(names))


def _build_arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """Allows only the declared parameters if the schema is silent on others: a function would reject them."""
    properties, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = parameters.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
    is_closed = is_plain and all(str(name) in parameters["properties"] for name in required)
    return {"type": "object"} | parameters | ({"additionalProperties": False} if is_closed else {})


class _LarkBuilder:
    """Each `add_` method returns a Lark expression, and records the rules and the subgrammars that it refers to."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self.rules: list[str] = []
        self.parts: dict[str, Grammar] = {}

    def quote_marker(self, marker: str) -> str:
        return " ".join(map(self._quote_piece, self._format.split_marker(marker)))

    def add_reasoning(self, start: ReplyStart) -> str:
        markers = self._format.reasoning_markers
        if markers is None or (start.has_reasoning and not start.is_in_reasoning):
            return ""
        anchor = self.quote_marker(self._format.anchor) if self._format.content_start else ""
        remainder = f"{self._add_text_until('thought', markers.end)} {anchor or r'/\n{1,2}/?'}"
        return remainder if start.is_in_reasoning else f"({self.quote_marker(markers.start)} {remainder})?"

    def add_tool_calls(self, tools: ToolChoice, allows_text: bool) -> str:
        calls = []
        for index, function in enumerate(tools.functions):
            schema = _build_arguments_schema(function.get("parameters") or {"properties": {}})
            self.parts[f"arguments{index}"] = create_schema_grammar(schema, "tools", bool(function.get("strict")))
            calls.append(f"{quote_literal(NAME_PREFIX + function['name'] + ARGUMENTS_PREFIX)} @arguments{index}")
        if (
            byte_count := sum(len(part.serialize_source().encode()) for part in self.parts.values())
        ) > MAX_GRAMMAR_BYTES:
            message = f"tools is too large: its schemas have {byte_count} bytes, and the limit is {MAX_GRAMMAR_BYTES}."
            raise ParameterValueError(message, "tools")
        first_start = next_start = ""
        call = f'({" | ".join(calls)}) "}}"'
        if (markers := self._format.tool_markers) is not None:
            first_start = next_start = self.quote_marker(markers.start)
            call = rf'"\n" {call} "\n" {self.quote_marker(markers.end)}'
            if allows_text and not tools.is_required:
                first_start = self._add_text_until("preamble", markers.start)
        self.rules.append(f"call: {call}")
        separator = r'"\n"' if markers is None else r'"\n"?'
        return f"{first_start} call" + f" ({separator} {next_start} call)*" * tools.allows_parallel

    def _quote_piece(self, piece: str) -> str:
        token_id = self._format.marker_token_ids.get(piece)
        return quote_literal(piece) if token_id is None else f"<[{token_id}]>"

    def _add_text_until(self, rule_name: str, marker: str) -> str:
        first, *others = self._format.split_marker(marker)
        is_token = first in self._format.marker_token_ids  # which TEXT never matches
        self.rules.append(f"{rule_name}{'' if is_token else '[lazy]'}: TEXT? {self._quote_piece(first)}")
        return " ".join([rule_name, *map(self._quote_piece, others)])
