"""The prompts that `LLM` takes, and their conversion to token ids."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from fastdecode.engine.params import DecodingParams
from fastdecode.sampling.grammar.spec import GRAMMAR_PARAMETERS
from fastdecode.tokenization.conversation import check_messages, is_conversation
from fastdecode.tokenization.prompt_encoder import Messages, PromptEncoder
from fastdecode.tokenization.reply_format import ReplyFormat
from fastdecode.tokenization.reply_grammar import ToolChoice
from fastdecode.tokenization.reply_parser import ReplyPlan
from fastdecode.tokenization.token_decoder import TokenDecoder

Prompt = str | Sequence[int] | Messages
Params = DecodingParams | Sequence[DecodingParams] | None

NO_TOKENIZER = "This LLM has no tokenizer, so it takes only token ids and no stop strings. Pass tokenizer to LLM."


class ChatOptions(NamedTuple):
    tools: list[Any] | None = None
    requires_tool_call: bool = False
    template_kwargs: Mapping[str, Any] | None = None


class PromptRequest(NamedTuple):
    prompt: Any  # a value that is not a `Prompt` fails this request only
    params: DecodingParams
    chat_options: ChatOptions | None = None  # with these, the prompt must be a conversation
    on_text: Callable[[str], None] | None = None  # receives each increment of an output's text


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    params: DecodingParams
    reply_plan: ReplyPlan | None = None  # of a conversation


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def list_prompts(prompts: Any) -> list[Any]:
    """A single prompt becomes a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, (bytes, Mapping)) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a prompt or a list of prompts, got a {type(prompts).__name__}.")
    items = list(_to_python(prompts))
    is_single_prompt = bool(items) and (
        all(isinstance(item, numbers.Integral) for item in items)
        or all(isinstance(item, Mapping) and "role" in item for item in items)
    )
    return [items] if is_single_prompt else items


def list_params(params: Params, prompt_count: int) -> Sequence[DecodingParams]:
    if params is None or isinstance(params, DecodingParams):
        return [params or DecodingParams()] * prompt_count
    if not isinstance(params, Sequence) or not all(isinstance(item, DecodingParams) for item in params):
        raise TypeError(f"params must be a DecodingParams or a list of them, got {params!r:.80}.")
    if len(params) != prompt_count:
        raise ValueError(f"params has {len(params)} items for {prompt_count} prompts. Pass one, or one per prompt.")
    return params


def list_tool_schemas(tools: Any) -> list[dict[str, Any]]:
    """A Python function is described by its signature and docstring, as in transformers."""
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools must be a list of JSON schemas or functions, got {tools!r:.80}.")
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
    for index, schema in enumerate(schemas):
        function = schema.get("function", schema) if isinstance(schema, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise TypeError(f'tools[{index}] must be a function, or its schema with a "name", got {schema!r:.80}.')
    return schemas


class RequestEncoder:
    """Without a tokenizer, it accepts only token ids."""

    def __init__(self, tokenizer: Any, model_type: str, max_length: int) -> None:
        self._model_type, self._max_length = model_type, max_length
        self._encoder = None if tokenizer is None else PromptEncoder(tokenizer)
        self.token_decoder = None if tokenizer is None else TokenDecoder(tokenizer)

    def get_prompt_encoder(self) -> PromptEncoder:
        if self._encoder is None:
            raise ValueError(NO_TOKENIZER)
        return self._encoder

    def encode_request(self, request: PromptRequest) -> EncodedPrompt:
        prompt, params = _to_python(request.prompt), request.params
        if params.stop and self._encoder is None:
            raise ValueError(NO_TOKENIZER)
        if is_conversation(prompt) or request.chat_options is not None:
            return self._encode_conversation(prompt, params, request.chat_options or ChatOptions())
        if isinstance(prompt, str):
            token_ids = self.get_prompt_encoder().encode_user_prompt(prompt, max_length=self._max_length)
            return EncodedPrompt(token_ids, params)
        if not isinstance(prompt, (list, tuple)):
            raise TypeError(f"The prompt must be a string, token ids or chat messages, got {prompt!r:.60}.")
        return EncodedPrompt(list(prompt), params)

    @functools.cached_property
    def _reply_format(self) -> ReplyFormat:
        return ReplyFormat(self.get_prompt_encoder().tokenizer, self._model_type)

    def _encode_conversation(self, messages: Any, params: DecodingParams, options: ChatOptions) -> EncodedPrompt:
        """As in the server, a grammar constrains the answer and leaves the reasoning before it free."""
        check_messages(messages)
        encoder, reply_format, tools = self.get_prompt_encoder(), self._reply_format, list_tool_schemas(options.tools)
        arguments = self._max_length, options.template_kwargs, tools or None
        token_ids = encoder.encode(list(messages), *arguments, tool_markers=reply_format.tool_markers)
        can_parse_calls = reply_format.has_tool_calls or options.requires_tool_call
        functions = [tool.get("function", tool) for tool in tools if can_parse_calls]
        tool_choice = ToolChoice(functions, options.requires_tool_call)
        plan = ReplyPlan(reply_format, token_ids, params.build_grammar(), tool_choice)
        if plan.grammar is not None:
            if params.ignore_eos:
                raise ValueError("ignore_eos cannot be combined with required or strict tools, which end with EOS.")
            params = params.replace_unchecked(**dict.fromkeys(GRAMMAR_PARAMETERS) | {"grammar": plan.grammar})
        return EncodedPrompt(token_ids, params, plan)
