"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Any

from pydantic import Field

from fastdecode.config import ParameterValueError, check_integer
from fastdecode.serving.http.body import RequestBody
from fastdecode.serving.http.chat_protocol import MAX_TOOL_COUNT, ChatMessage, ChatPromptFields, Tool
from fastdecode.tokenization.prompt_encoder import PromptEncoder
from fastdecode.tokenization.reply_format import ReplyFormat
from fastdecode.tokenization.token_decoder import TokenDecoder


class TokenizeRequest(RequestBody, ChatPromptFields):
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    tools: list[Tool] = Field([], max_length=MAX_TOOL_COUNT)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def get_prompt_field(self) -> str:
        return "prompt" if self.messages is None else "messages"

    def build_response(self, encoder: PromptEncoder, reply_format: ReplyFormat, max_length: int) -> dict[str, Any]:
        if self.prompt is not None and self.messages is None:
            if unused := [name for name in ("tools", *ChatPromptFields.model_fields) if getattr(self, name)]:
                raise ParameterValueError(f"{unused[0]} applies to messages, not to a prompt. Omit it.", unused[0])
            token_ids = encoder.encode_text(self.prompt, max_length, self.add_special_tokens is not False)
        elif self.messages is not None and self.prompt is None:
            if self.add_special_tokens:
                message = "add_special_tokens applies to a prompt: the chat template adds those of messages. Omit it."
                raise ParameterValueError(message, "add_special_tokens")
            messages = [message.model_dump(exclude_none=True) for message in self.messages]
            functions = [tool.function for tool in self.tools]
            token_ids = self.encode_chat(encoder, reply_format, max_length, messages, functions)
        else:
            raise ParameterValueError("Pass either prompt or messages.", "prompt")
        token_strs = encoder.tokenizer.convert_ids_to_tokens(token_ids) if self.return_token_strs else None
        return {"count": len(token_ids), "max_model_len": max_length, "tokens": token_ids, "token_strs": token_strs}


class DetokenizeRequest(RequestBody):
    prompt_field = "tokens"

    tokens: list[int]

    def build_response(self, decoder: TokenDecoder, vocab_size: int) -> dict[str, Any]:
        for token_id in (min(self.tokens, default=0), max(self.tokens, default=0)):
            check_integer("A token id in tokens", token_id, 0, vocab_size - 1)
        return {"prompt": decoder.decode(self.tokens)}
