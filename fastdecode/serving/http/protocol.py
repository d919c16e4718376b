"""The request fields that all generating endpoints share, and the body of /v1/completions."""

import dataclasses
import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from fastdecode.config import check_integer, check_parameter
from fastdecode.engine.defaults import get_sampling_defaults
from fastdecode.engine.params import DecodingParams
from fastdecode.serving.http.body import RequestBody, StrictModel
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.grammar_fields import GrammarFields
from fastdecode.tokenization.prompt_encoder import PromptEncoder
from fastdecode.tokenization.reply_format import ReplyFormat

MAX_STOP_COUNT, MAX_STOP_LENGTH = 16, 256

# Fields of the OpenAI API that never change the output.
_IGNORED_FIELDS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
}
# Unsupported fields, and the values at which they have no effect.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("auto",),
    "tools": ([],),
}
_COMMON_PARAMS = {"top_k", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos", "seed"}
_COMMON_PARAMS |= {"no_repeat_ngram_size", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers"}
_SAMPLING_PARAMS = {"temperature", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_n_sigma"}
_MIN_TOP_P = 1e-30  # the API allows a top_p of 0, which keeps the most likely token


class _StreamOptions(StrictModel):
    model_config = ConfigDict(extra="ignore")  # load generators send additional keys
    include_usage: bool | None = None


class GenerationRequest(RequestBody, GrammarFields):
    default_max_tokens: ClassVar[int]

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOP_COUNT)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_COUNT)
    return_token_ids: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,18}$")], float] = Field({})
    penalty_alpha: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # vLLM's clients disable it with -1
    min_p: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    top_n_sigma: float | None = None
    no_repeat_ngram_size: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_sequence_breakers: list[Any] | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    user: str | int | None = None
    safety_identifier: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def get_effective_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        neutral_values = _NEUTRAL_VALUES | {"best_of": (fields.get("n") or 1,)}
        return {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED_FIELDS and value not in neutral_values.get(name, ())
        }

    def build_params(self, generation_config: Any) -> DecodingParams:
        """Without the grammar. Omitted fields default to the values in `generation_config`."""
        do_sample = not self.penalty_alpha
        if not do_sample:
            for name, value in self.model_dump(include=_SAMPLING_PARAMS - {"top_p"}, exclude_none=True).items():
                check_parameter(name, value)
        params = get_sampling_defaults(generation_config, do_sample) | self.model_dump(
            include=_COMMON_PARAMS | _SAMPLING_PARAMS if do_sample else _COMMON_PARAMS, exclude_none=True
        )
        if params.get("top_k") == -1:
            del params["top_k"]
        if params.get("top_p") == 0:
            params["top_p"] = _MIN_TOP_P
        max_new_tokens = max(self.default_max_tokens, self.min_tokens) if self.max_tokens is None else self.max_tokens
        decoding_params = DecodingParams(
            max_new_tokens=max_new_tokens,
            min_new_tokens=check_integer("min_tokens", self.min_tokens, 0, max_new_tokens),
            stop_token_ids=self.stop_token_ids,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            do_sample=do_sample,
            penalty_alpha=self.penalty_alpha,
            # Requests share cached blocks, which shows in their latency, only if all three fields are equal.
            cache_salt=json.dumps([self.cache_salt, self.user, self.safety_identifier]),
            **params,
        )
        if not do_sample and self.n > 1:
            message = (
                f"n is {self.n}, but penalty_alpha={self.penalty_alpha} selects contrastive search, which is "
                "deterministic: all choices would be identical. Omit n or penalty_alpha."
            )
            raise ApiError(400, message, "n")
        return decoding_params

    def get_max_tokens_field(self) -> str:
        return "max_tokens"

    def count_prompts(self) -> int:
        return 1

    def encode_prompts(self, encoder: PromptEncoder, reply_format: ReplyFormat, max_length: int) -> list[list[int]]:
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    default_max_tokens, prompt_field = 16, "prompt"

    prompt: list[Any]  # each is a string or a list of token ids
    echo: bool = False
    tool_choice: Literal["none"] | None = None
    parallel_tool_calls: bool = True
    logprobs: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _wrap_prompt(cls, prompt: Any) -> Any:
        def is_single_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))

        if is_single_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_single_prompt, prompt)):
            return prompt
        raise ValueError("Input should be a string, a list of token ids, or a list of either")

    def build_params(self, generation_config: Any) -> DecodingParams:
        params, prompt_logprobs = super().build_params(generation_config), self.logprobs if self.echo else None
        return dataclasses.replace(params, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)

    def count_prompts(self) -> int:
        return len(self.prompt)

    def encode_prompts(self, encoder: PromptEncoder, reply_format: ReplyFormat, max_length: int) -> list[list[int]]:
        return [encoder.encode(prompt, max_length) if isinstance(prompt, str) else prompt for prompt in self.prompt]
