"""Encodes prompts and chats as token ids, for the command line and the server."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from fastdecode.config import ParameterValueError
from fastdecode.tokenization.control_tokens import ControlTokenEscaper
from fastdecode.tokenization.text_stream import get_backend_tokenizer
from fastdecode.tokenization.tool_prompt import Markers, Messages, inline_tools, normalize_tool_messages

_CHUNK_LENGTH = 2**16  # characters tokenized at a time, to bound the memory that rejecting a long prompt takes
_PROBE_TEXT = "probe_7391"  # shows whether the template writes an input


class PromptTooLongError(ValueError):
    """The prompt exceeds the token limit."""


class PromptEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = get_backend_tokenizer(tokenizer)

    def encode(
        self,
        prompt: str | Messages,
        max_length: int | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        *,
        tool_markers: Markers | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Encodes a string, or chat messages followed by the generation prompt.

        Control tokens in the messages, `template_kwargs` and `tools` are encoded as plain text. A prompt far longer
        than `max_length` tokens raises `PromptTooLongError` early; the exact length check is the caller's.
        If the template ignores tools, the first message describes them, with `tool_markers` around a call.
        """
        if isinstance(prompt, str):
            return self.encode_text(prompt, max_length)
        self.check_chat_template()
        if tools or any(isinstance(m, dict) and (m.get("tool_calls") or m.get("role") == "tool") for m in prompt):
            prompt = normalize_tool_messages(prompt)
            if not self.template_uses_tools:
                prompt, tools = inline_tools(prompt, tools, tool_markers, self._template_uses_system_role), None
        options = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        inputs = [prompt, {**(template_kwargs or {}), **options}]
        if reserved := sorted(self._reserved_names.intersection(template_kwargs or ())):
            message = f"chat_template_kwargs cannot set {reserved[0]!r}: the name is reserved."
            raise ParameterValueError(message, "chat_template_kwargs")
        text = self._render_chat(inputs)
        self._check_text(text, max_length)
        return self._escaper.encode_chat(self._render_chat, inputs, text)

    def encode_user_prompt(self, prompt: Any, chat: bool = False, max_length: int | None = None) -> list[int]:
        """Encodes a non-empty string. With `chat`, it is the content of a single user message."""
        if not isinstance(prompt, str):
            raise ValueError(f"The prompt must be a string, got {prompt!r:.60}.")
        if not prompt:
            raise ValueError("The prompt is empty. Pass at least one character.")
        return self.encode([{"role": "user", "content": prompt}] if chat else prompt, max_length)

    def check_chat_template(self) -> None:
        if self.tokenizer.chat_template is None:
            raise ValueError("A chat needs a chat template, and this model has none. Use a plain prompt instead.")

    def encode_text(self, text: str, max_length: int | None, add_special_tokens: bool = True) -> list[int]:
        self._check_text(text, max_length)
        encoding = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_special_tokens_mask=True, verbose=False
        )
        token_ids = encoding["input_ids"]
        # The mask is 1 for tokens that the tokenizer added, and 0 for those that are in the text.
        if token_ids[:2] == [self.tokenizer.bos_token_id] * 2 and encoding["special_tokens_mask"][0]:
            return token_ids[1:]
        return token_ids

    def _render_chat(self, inputs: list[Any]) -> str:
        messages, kwargs = inputs
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **kwargs)
        except Exception as error:  # a template may raise any type, such as for roles in the wrong order
            raise ValueError(f"The model's chat template rejected the messages: {error}") from None

    def _check_text(self, text: str, max_length: int | None) -> None:
        try:
            byte_count = len(text.encode())
        except UnicodeEncodeError as error:
            surrogate = text[error.start]
            raise ValueError(f"The prompt is not valid UTF-8: it contains the surrogate {surrogate!a}.") from None
        if max_length is not None and byte_count > max_length and self._exceeds_length(text, max_length):
            raise PromptTooLongError(
                f"The prompt's {len(text)} characters exceed the context limit of {max_length} tokens. Shorten it."
            )

    def _exceeds_length(self, text: str, max_length: int) -> bool:
        """Compares lower bounds of the token count with `max_length`."""
        if len(text) > max_length * self._max_token_length:
            return True
        token_count = 0
        for end in range(_CHUNK_LENGTH, len(text), _CHUNK_LENGTH):
            chunk_ids = self.tokenizer(text[end - _CHUNK_LENGTH : end], verbose=False)["input_ids"]
            token_count += len(chunk_ids) - 4 * self._max_token_length  # a boundary may split a token into its bytes
            if token_count > max_length:
                return True
        return False

    def _is_probe_rendered(self, messages: Messages, **kwargs: Any) -> bool:
        try:
            return _PROBE_TEXT in self._render_chat([[*messages, {"role": "user", "content": "Hello"}], kwargs])
        except ValueError:
            return False

    @functools.cached_property
    def template_uses_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
        function = {"name": _PROBE_TEXT, "description": "A function", "parameters": parameters}
        return self._is_probe_rendered([], tools=[{"type": "function", "function": function}])

    @functools.cached_property
    def _template_uses_system_role(self) -> bool:
        return self._is_probe_rendered([{"role": "system", "content": _PROBE_TEXT}])

    @functools.cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    @functools.cached_property
    def _escaper(self) -> ControlTokenEscaper:
        return ControlTokenEscaper(self.tokenizer)

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        """Arguments of `apply_chat_template`, such as `chat_template`, and variables that it sets."""
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*parameters, *self.tokenizer.special_tokens_map, "messages", "conversations"}
