"""The results of `LLM`, and how the engine's updates accumulate into them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastdecode.engine.params import DecodingParams, FinishReason, Logprob, Update
from fastdecode.engine.prompts import EncodedPrompt
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.reply_parser import ReplyParser, ReplyPart
from fastdecode.tokenization.text_stream import TextStream
from fastdecode.tokenization.token_decoder import TokenDecoder
from fastdecode.tokenization.tool_prompt import normalize_tool_messages


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` outputs."""

    text: str = ""  # without special tokens, and up to the first stop string
    token_ids: list[int] = field(default_factory=list)  # with the EOS token, or the tokens of the stop string
    logprobs: list[Logprob] | None = None  # one for each of `token_ids`, if they were requested
    finish_reason: FinishReason | None = None
    message: dict[str, Any] | None = None  # of a chat: the reply, with its reasoning and tool calls parsed


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt."""

    prompt: Any  # as it was passed
    prompt_token_ids: list[int] = field(default_factory=list)
    outputs: list[CompletionOutput] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None  # one for each prompt token but the first, if they were requested
    cached_token_count: int = 0  # prompt tokens that came from the prefix cache
    error: str | None = None  # why an output has the finish reason "error"

    @property
    def is_finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)


def create_result(prompt: Any, params: DecodingParams, error: str | None = None) -> RequestOutput:
    """A result with `params.n` empty outputs, which have failed if there is an `error`."""
    finish_reason: FinishReason | None = None if error is None else "error"
    outputs = [
        CompletionOutput("", [], None if params.logprobs is None else [], finish_reason) for _ in range(params.n)
    ]
    return RequestOutput(prompt, outputs=outputs, error=error)


def _build_message(parts: list[ReplyPart]) -> dict[str, Any]:
    texts, functions = {"content": "", "reasoning": ""}, []
    for kind, text in parts:
        if kind == "tool_name":
            functions.append({"name": text, "arguments": ""})
        elif kind == "tool_arguments":
            functions[-1]["arguments"] += text
        else:
            texts[kind] += text
    message: dict[str, Any] = {"role": "assistant", "content": texts["content"]}
    if texts["reasoning"]:
        message["reasoning_content"] = texts["reasoning"]
    if functions:
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return normalize_tool_messages([message])[0]


class OutputCollector:
    """Appends the updates of one engine request to an output of `result`."""

    def __init__(
        self,
        result: RequestOutput,
        output: CompletionOutput,
        prompt: EncodedPrompt,
        decoder: TokenDecoder | None,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.result, self.output, self._on_text, self._decoder = result, output, on_text, decoder
        plan, params = prompt.reply_plan, prompt.params
        self._context_ids = prompt.token_ids if plan is None else ()  # a reply is a new text
        self._parser = None if plan is None else ReplyParser(plan)
        self._parts: list[ReplyPart] = []
        self._detokenizer: IncrementalDetokenizer | None = None  # without one, the text is decoded at the end
        if decoder is not None and (params.stop or on_text or (plan is not None and plan.template is not None)):
            stop = params.stop or ()
            self._detokenizer = IncrementalDetokenizer(decoder, self._context_ids, stop, params.min_new_tokens)

    def apply_update(self, update: Update) -> None:
        result, output = self.result, self.output
        output.token_ids += update.token_ids
        if output.logprobs is not None:
            output.logprobs += update.logprobs or ()
        if update.cached_token_count is not None and output is result.outputs[0]:
            result.cached_token_count, result.prompt_logprobs = update.cached_token_count, update.prompt_logprobs
        result.error = result.error or update.error
        output.finish_reason = update.finish_reason
        if self._detokenizer is not None:
            self._decode_update(self._detokenizer, update)
        elif self._decoder is not None and update.finish_reason is not None:
            stream = TextStream(self._decoder.tokenizer, self._context_ids)
            text_ids = output.token_ids[: -1 if update.finish_reason == "stop" else None]
            output.text = stream.decode_tokens(text_ids) + stream.flush_text()
            self._parts.append(ReplyPart("content", output.text))
        if self._parser is not None and output.finish_reason is not None:
            output.message = _build_message(self._parts)

    def _decode_update(self, detokenizer: IncrementalDetokenizer, update: Update) -> None:
        output = self.output
        text, spans = detokenizer.decode_tokens(update.token_ids, update.finish_reason)
        output.text += text
        if detokenizer.finish_reason == "stop":  # a stop string may end inside an update of several tokens
            output.finish_reason = "stop"
            del output.token_ids[detokenizer.token_count :]
            del (output.logprobs or [])[detokenizer.token_count :]
        if self._parser is not None:
            self._parts += self._parser.parse_text(text, spans, detokenizer.finish_reason)
        if text and self._on_text is not None:
            self._on_text(text)
