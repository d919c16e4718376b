"""Puts tools, tool calls and their results in the form that a chat template takes."""

import contextlib
import json
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

Messages = list[dict[str, Any]]

NAME_PREFIX, ARGUMENTS_PREFIX = '{"name": "', '", "arguments": '


class Markers(NamedTuple):
    """The texts around a region of a reply, such as "<think>" and "</think>"."""

    start: str
    end: str


def format_tool_call(name: str, arguments: str, markers: Markers | None) -> str:
    """A call as it is described in a system message, and as a grammar enforces it."""
    call = f"{NAME_PREFIX}{name}{ARGUMENTS_PREFIX}{arguments}}}"
    return call if markers is None else f"{markers.start}\n{call}\n{markers.end}"


def normalize_tool_messages(messages: Messages) -> Messages:
    """From the OpenAI API's form to transformers': arguments are dicts, and a result has its function's name."""
    names: dict[Any, Any] = {}
    normalized = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [call | {"function": _parse_arguments(call["function"])} for call in message["tool_calls"]]
            names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
            message = message | {"content": message.get("content") or "", "tool_calls": calls}
        elif message.get("tool_call_id") in names:
            message = {"name": names[message["tool_call_id"]]} | message
        normalized.append(message)
    return normalized


def _parse_arguments(function: dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):  # a truncated call stays text
            return function | {"arguments": json.loads(arguments or "{}")}
    return function


def inline_tools(
    messages: Messages, tools: list[Any] | None, markers: Markers | None, has_system_role: bool
) -> Messages:
    """For a template that ignores tools: describes them in the first message, and writes calls and results as text."""
    inlined: Messages = []
    follows_result = False
    for message in messages:
        is_result = message.get("role") == "tool"
        if is_result:
            content = f"Result of {message.get('name', 'the function')}: {message['content']}"
            message = {"role": "user", "content": content}
        elif message.get("tool_calls"):
            functions = [call["function"] for call in message["tool_calls"]]
            calls = [format_tool_call(f["name"], _dump_json(f.get("arguments", {})), markers) for f in functions]
            message = {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
        if follows_result and message["role"] == "user":  # many templates need the roles to alternate
            message = {"role": "user", "content": f"{inlined.pop()['content']}\n\n{message['content']}"}
        inlined.append(message)
        follows_result = is_result
    if not tools:
        return inlined
    tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    description = "\n".join(
        [
            "You can call these functions:",
            *(_dump_json(tool.get("function", tool)) for tool in tools),
            f"To call one, write:\n{format_tool_call('function_name', _dump_json({'parameter': 'value'}), markers)}",
        ]
    )
    first, *others = inlined
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{description}"}, *others]
    if has_system_role:
        return [{"role": "system", "content": description}, *inlined]
    return [first | {"content": f"{description}\n\n{first['content']}"}, *others]


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
