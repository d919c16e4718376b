"""Recognizes, validates and builds lists of chat messages."""

from collections.abc import Mapping
from typing import Any

MESSAGE_EXAMPLE = '{"role": "user", "content": "Hello"}'


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, (list, tuple)) and bool(prompt) and isinstance(prompt[0], Mapping)


def _is_tool_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]


def check_messages(messages: Any) -> None:
    """A chat template renders a missing field as empty text, so it would not reject a message in another format."""
    if not isinstance(messages, (list, tuple)) or not messages:
        raise TypeError(f"A conversation must be a list of messages such as {MESSAGE_EXAMPLE}, got {messages!r:.60}.")
    for index, message in enumerate(messages):
        match message:
            case {"role": str(), "tool_calls": [_, *_] as calls}:
                if not all(map(_is_tool_call, calls)):
                    raise TypeError(f'Each tool call of message {index} must have a "function" with a "name".')
            case {"role": str(), "content": str() | list()} if not message.get("tool_calls"):
                pass
            case _:
                raise TypeError(f"Message {index} must be like {MESSAGE_EXAMPLE}, got {message!r:.80}.")


def build_conversation(prompt: Any, system: str | None = None) -> list[Any]:
    """A string becomes a user message. `system` is prepended, unless the conversation has its own system message."""
    if isinstance(prompt, str):
        if not prompt:
            raise ValueError("The prompt is empty. Pass at least one character.")
        prompt = [{"role": "user", "content": prompt}]
    if not is_conversation(prompt):
        raise TypeError(f"The prompt of a chat must be a string or a list of messages, got {prompt!r:.60}.")
    needs_system = system is not None and prompt[0].get("role") != "system"
    return [{"role": "system", "content": system}] * needs_system + list(prompt)
