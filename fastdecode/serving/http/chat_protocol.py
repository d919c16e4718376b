"""Messages and tools, and the body of /v1/chat/completions."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from fastdecode.config import MAX_LOGPROBS, ParameterValueError
from fastdecode.engine.params import DecodingParams
from fastdecode.sampling.grammar.spec import Grammar
from fastdecode.serving.http.body import StrictModel
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.protocol import GenerationRequest
from fastdecode.tokenization.prompt_encoder import PromptEncoder
from fastdecode.tokenization.reply_format import ReplyFormat
from fastdecode.tokenization.reply_grammar import ToolChoice
from fastdecode.tokenization.reply_parser import ReplyPlan
from fastdecode.tokenization.tool_prompt import Messages

MAX_TOOL_COUNT = 128
_TOOL_MODES = ("none", "auto", "required")


def join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError('Only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class Function(StrictModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"] = "function"
    function: Function


class _FunctionCall(StrictModel):
    model_config = ConfigDict(extra="ignore")  # the OpenAI client adds parsed_arguments
    name: str
    arguments: str


class _ToolCall(StrictModel):
    model_config = ConfigDict(extra="ignore")  # and index, after a stream
    id: str
    type: Literal["function"] = "function"
    function: _FunctionCall


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @classmethod
    def get_effective_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Clients send a response message back as they parsed it, with fields such as `"annotations": []`."""
        return {name: value for name, value in fields.items() if value != [] and name != "parsed"}

    @field_validator("role")
    @classmethod
    def _map_developer_role(cls, role: str) -> str:
        return "system" if role == "developer" else role

    _join_text_parts = field_validator("content", mode="before")(join_text_parts)


class ChatPromptFields(StrictModel):
    """What the chat template reads, beside the messages and the tools."""

    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def encode_chat(
        self,
        encoder: PromptEncoder,
        reply_format: ReplyFormat,
        max_length: int,
        messages: Messages,
        functions: list[Function],
        **variables: Any,
    ) -> list[int]:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Omit one of them."
            raise ParameterValueError(message, "continue_final_message")
        definitions = [function.model_dump(exclude={"strict"}, exclude_none=True) for function in functions]
        return encoder.encode(
            messages,
            max_length,
            self.chat_template_kwargs | {name: value for name, value in variables.items() if value is not None},
            [{"type": "function", "function": definition} for definition in definitions] or None,
            tool_markers=reply_format.tool_markers,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
        )


class ChatRequest(GenerationRequest, ChatPromptFields):
    """What the Chat Completions API and the Responses API share."""

    default_max_tokens = 2048

    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def get_messages(self) -> Messages:
        raise NotImplementedError

    def get_functions(self) -> list[Function]:
        raise NotImplementedError

    def get_template_variables(self) -> dict[str, Any]:
        raise NotImplementedError

    def encode_prompts(self, encoder: PromptEncoder, reply_format: ReplyFormat, max_length: int) -> list[list[int]]:
        encoder.check_chat_template()
        # A template that has its own use for tools keeps them, so that the prompt's prefix stays cached.
        functions = self.get_functions() if self.tool_choice != "none" or encoder.template_uses_tools else []
        variables = self.get_template_variables()
        return [self.encode_chat(encoder, reply_format, max_length, self.get_messages(), functions, **variables)]

    def plan_reply(self, reply_format: ReplyFormat, prompt_ids: list[int], answer: Grammar | None) -> ReplyPlan:
        return ReplyPlan(reply_format, prompt_ids, answer, self._resolve_tool_choice(), self.continue_final_message)

    def _resolve_tool_choice(self) -> ToolChoice:
        functions = {function.name: function.model_dump(exclude_none=True) for function in self.get_functions()}
        if len(functions) < len(self.get_functions()):
            raise ParameterValueError("tools has two functions with the same name. Rename one of them.", "tools")
        if (choice := self.tool_choice) in _TOOL_MODES:
            if choice == "required" and not functions:
                raise ParameterValueError('tool_choice is "required", but tools is empty.', "tool_choice")
            return ToolChoice(
                [] if choice == "none" else list(functions.values()), choice == "required", self.parallel_tool_calls
            )
        match choice:
            case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                if name in functions:
                    return ToolChoice([functions[name]], is_required=True, allows_parallel=False)
                raise ParameterValueError(f"tool_choice names {name!r:.80}, which is not in tools.", "tool_choice")
        message = f'tool_choice must be "none", "auto", "required" or a named function, got {choice!r:.80}.'
        raise ParameterValueError(message, "tool_choice")


class ChatCompletionRequest(ChatRequest):
    prompt_field = "messages"

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOL_COUNT)
    reasoning_effort: str | None = None
    verbosity: str | None = None

    def model_post_init(self, _: Any) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, f"top_logprobs is {self.top_logprobs}, which needs logprobs: true.", "top_logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def build_params(self, generation_config: Any) -> DecodingParams:
        logprobs = self.top_logprobs if self.logprobs else None
        return dataclasses.replace(super().build_params(generation_config), logprobs=logprobs)

    def get_max_tokens_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def get_messages(self) -> Messages:
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def get_functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    def get_template_variables(self) -> dict[str, Any]:
        return {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
