"""The body of /v1/responses, and its conversion to chat messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fastdecode.sampling.grammar.spec import Grammar
from fastdecode.serving.http.body import StrictModel
from fastdecode.serving.http.chat_protocol import MAX_TOOL_COUNT, ChatRequest, Function, join_text_parts
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.grammar_fields import NamedSchema, create_format_grammar
from fastdecode.tokenization.tool_prompt import Messages

# Unsupported fields, and the values at which they have no effect. A reasoning item has its text, so none is encrypted.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "include": ([], ["reasoning.encrypted_content"]),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation")


class _Item(StrictModel):
    @classmethod
    def get_effective_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Clients send output items back as they parsed them."""
        ignored_names = ("id", "status", "phase", "parsed_arguments", "encrypted_content")
        return {name: value for name, value in fields.items() if name not in ignored_names}


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    _join_text_parts = field_validator("content", mode="before")(join_text_parts)


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: str = ""
    summary: str = ""

    _join_text_parts = field_validator("content", "summary", mode="before")(join_text_parts)


class _FunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _FunctionCallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str

    _join_text_parts = field_validator("output", mode="before")(join_text_parts)


class _FunctionTool(StrictModel):
    type: Literal["function"]


class _Tool(Function, _FunctionTool):
    """`type` is validated first, so that a built-in tool is refused by its type."""


class _TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(StrictModel):
    format: _TextFormat = _TextFormat(type="text")
    verbosity: str | None = None


class _ReasoningOptions(StrictModel):
    effort: str | None = None
    summary: Literal["auto"] | None = None  # which may be no summary


class ResponsesRequest(ChatRequest):
    prompt_field = "input"

    input: list[Annotated[_Message | _Reasoning | _FunctionCall | _FunctionCallOutput, Field(discriminator="type")]] = (
        Field(min_length=1)
    )
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: list[_Tool] = Field([], max_length=MAX_TOOL_COUNT)
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    n: Literal[1] = 1
    return_token_ids: Literal[False] = False

    @classmethod
    def get_effective_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in _STATEFUL_FIELDS:
            if name in fields:
                message = f"{name} is not supported: this server stores no responses. Send the earlier items in input."
                raise ApiError(400, message, name, "unsupported_parameter")
        fields = super().get_effective_fields(fields)
        return {name: value for name, value in fields.items() if value not in _NEUTRAL_VALUES.get(name, ())}

    @field_validator("input", mode="before")
    @classmethod
    def _expand_input(cls, items: Any) -> Any:
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    def model_post_init(self, _: Any) -> None:
        if self.max_output_tokens is not None:
            self.max_tokens = self.max_output_tokens

    def get_max_tokens_field(self) -> str:
        return "max_tokens" if self.max_output_tokens is None else "max_output_tokens"

    def get_messages(self) -> Messages:
        """Consecutive reasoning, text and calls of the assistant are one message."""
        messages: Messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            last = messages[-1] if messages else {}
            if isinstance(item, _FunctionCallOutput):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, _Message) and item.role == "user":
                messages.append({"role": "user", "content": item.content})
            elif isinstance(item, _Message) and item.role != "assistant":
                earlier = [messages.pop()["content"]] if last.get("role") == "system" else []
                messages.append({"role": "system", "content": "\n\n".join([*earlier, item.content])})
            else:
                if last.get("role") != "assistant":
                    messages.append(last := {"role": "assistant", "content": ""})
                if isinstance(item, _Reasoning):
                    last["reasoning_content"] = last.get("reasoning_content", "") + (item.content or item.summary)
                elif isinstance(item, _Message):
                    last["content"] = "\n".join(filter(None, [last["content"], item.content]))
                else:
                    function = {"name": item.name, "arguments": item.arguments}
                    last.setdefault("tool_calls", []).append(
                        {"id": item.call_id, "type": "function", "function": function}
                    )
        return messages

    def get_functions(self) -> list[Function]:
        return [Function(**tool.model_dump(exclude={"type"})) for tool in self.tools]

    def get_template_variables(self) -> dict[str, Any]:
        return {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}

    def _iterate_grammars(self) -> Iterator[Grammar]:
        text_format = self.text.format
        schema = text_format if "definition" in text_format.model_fields_set else None
        yield from create_format_grammar(text_format.type, schema, "text.format")
        yield from super()._iterate_grammars()
