"""The routes, and the validation of a request before it reaches the engine."""

import asyncio
import contextlib
import dataclasses
import re
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from fastdecode.config import ParameterError, check_integer
from fastdecode.engine.async_engine import AsyncEngine, EngineClosed, QueueFull
from fastdecode.engine.defaults import get_eos_token_ids
from fastdecode.engine.params import DecodingParams
from fastdecode.serving.http import transport
from fastdecode.serving.http.access import HeaderCheckMiddleware, check_api_key
from fastdecode.serving.http.body import RequestBody
from fastdecode.serving.http.chat_protocol import ChatCompletionRequest, ChatRequest
from fastdecode.serving.http.chat_responses import ChatCompletionBuilder
from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.prometheus import PrometheusMetrics
from fastdecode.serving.http.protocol import CompletionRequest, GenerationRequest
from fastdecode.serving.http.responses import CompletionBuilder, EncodedRequest, Json, ResponseBuilder
from fastdecode.serving.http.responses_api.builder import ResponsesBuilder
from fastdecode.serving.http.responses_api.protocol import ResponsesRequest
from fastdecode.serving.http.settings import ApiSettings
from fastdecode.serving.http.tokenize import DetokenizeRequest, TokenizeRequest
from fastdecode.tokenization.grammar_vocabulary import get_grammar_vocabulary
from fastdecode.tokenization.prompt_encoder import PromptEncoder, PromptTooLongError
from fastdecode.tokenization.reply_format import ReplyFormat
from fastdecode.tokenization.token_decoder import TokenDecoder

__all__ = ["ApiSettings", "create_app"]


@contextlib.contextmanager
def _convert_request_errors(body: RequestBody) -> Iterator[None]:
    """An error that names no field of the body is caused by the prompt."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        names = re.findall(r"\w+", error.parameter or "") if isinstance(error, ParameterError) else []
        param = next((name for name in names if name in type(body).model_fields), body.get_prompt_field())
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        raise ApiError(400, str(error), param, code) from None


class _Handlers:
    def __init__(self, engine: AsyncEngine, tokenizer: Any, settings: ApiSettings) -> None:
        self.engine, self.settings = engine, settings
        self.encoder, self.decoder = PromptEncoder(tokenizer), TokenDecoder(tokenizer)
        self.eos_token_ids = get_eos_token_ids(engine.engine.generation_config, tokenizer, engine.engine.vocab_size)
        self.reply_format = ReplyFormat(tokenizer, engine.engine.model_type)
        get_grammar_vocabulary(tokenizer)  # takes up to a second, which no request should wait for
        self.metrics = PrometheusMetrics(engine.engine)
        self.model_card = {
            "id": settings.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "fastdecode",
            "max_model_len": engine.engine.max_length,
        }

    async def authenticate_request(self, request: Request) -> None:
        check_api_key(request, self.settings.api_key)

    async def check_health(self) -> Json:
        if self.engine.closed is not None:
            raise EngineClosed(self.engine.closed)
        return {"status": "ok"}

    async def get_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Json:
        return {"object": "list", "data": [self.model_card]}

    async def get_model(self, name: str) -> Json:
        if name != self.settings.name:
            message = f"The model {name!r:.200} does not exist. This server has {self.settings.name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.model_card

    async def create_completion(self, request: Request) -> Response:
        return await self._generate_response(request, CompletionRequest, CompletionBuilder)

    async def create_chat_completion(self, request: Request) -> Response:
        return await self._generate_response(request, ChatCompletionRequest, ChatCompletionBuilder)

    async def create_response(self, request: Request) -> Response:
        return await self._generate_response(request, ResponsesRequest, ResponsesBuilder)

    async def tokenize_prompt(self, request: Request) -> Json:
        body, max_length = await self._read_body(request, TokenizeRequest), self.engine.engine.max_length
        with _convert_request_errors(body):
            return await asyncio.to_thread(body.build_response, self.encoder, self.reply_format, max_length)

    async def detokenize_tokens(self, request: Request) -> Json:
        body = await self._read_body(request, DetokenizeRequest)
        with _convert_request_errors(body):
            return await asyncio.to_thread(body.build_response, self.decoder, self.engine.engine.vocab_size)

    async def handle_error(self, _: Request, error: Exception) -> Response:
        if isinstance(error, ApiError):
            api_error = error
        elif isinstance(error, HTTPException):
            api_error = ApiError(error.status_code, f"{error.detail}.")
            api_error.headers.update(error.headers or {})
        elif isinstance(error, (QueueFull, EngineClosed)):
            api_error = ApiError(429 if isinstance(error, QueueFull) else 503, str(error))
        else:
            api_error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the traceback.")
        self.metrics.http_errors.labels(api_error.status).inc()
        return api_error.build_response()

    async def _read_body[Body: RequestBody](self, request: Request, body_type: type[Body]) -> Body:
        body = body_type.parse_body(await transport.read_body(request, self.settings.max_body_bytes))
        if body.model is not None:
            await self.get_model(body.model)
        return body

    async def _generate_response(
        self, request: Request, body_type: type[GenerationRequest], builder_type: type[ResponseBuilder]
    ) -> Response:
        body = await self._read_body(request, body_type)
        with _convert_request_errors(body):
            check_integer("n", body.n, 1, self.settings.max_n)
            self.engine.check_queue_capacity(body.count_prompts() * body.n)
            # Tokenization and grammar compilation block.
            encoded, engine_requests = await asyncio.to_thread(self._create_requests, body)
        builder = builder_type(encoded, self.decoder, self.settings.name, self.metrics)
        stream = self.engine.submit_requests(engine_requests)
        if body.stream:
            return transport.EventStreamResponse(builder.iterate_events(stream), stream)
        with contextlib.closing(stream):
            return await transport.run_until_disconnect(request, builder.build_response(stream))

    def _create_requests(self, body: GenerationRequest) -> tuple[EncodedRequest, list[Any]]:
        """Also returns an engine request for each choice."""
        engine = self.engine.engine
        params, grammar, plan = body.build_params(engine.generation_config), body.build_grammar(), None
        prompt_ids, requests = body.encode_prompts(self.encoder, self.reply_format, engine.max_length), []
        if isinstance(body, ChatRequest):
            plan = body.plan_reply(self.reply_format, prompt_ids[0], grammar)
            grammar = plan.grammar
        params = dataclasses.replace(params, eos_token_id=self.eos_token_ids, grammar=grammar)
        for token_ids in prompt_ids:
            max_new_tokens = self._fit_output_length(body, params, len(token_ids))
            parent = None  # the first choice, whose prompt blocks the others fork
            for index in range(body.n):
                seed = None if params.seed is None else params.seed + index
                choice_params = dataclasses.replace(params, max_new_tokens=max_new_tokens, seed=seed)
                requests.append(engine.create_request(token_ids, choice_params, parent))
                parent = parent or requests[-1]
        return EncodedRequest(body, prompt_ids, plan), requests

    def _fit_output_length(self, body: GenerationRequest, params: DecodingParams, prompt_length: int) -> int:
        """Returns `max_new_tokens`. A default value is reduced to fit the context; an explicit one is checked."""
        max_length = self.engine.engine.get_max_length(params)
        max_new_tokens, available = params.max_new_tokens, max_length - prompt_length
        if body.max_tokens is None:
            max_new_tokens = max(1, body.min_tokens, min(max_new_tokens, available))
        if max_new_tokens > available:
            length_field = "min_tokens" if body.max_tokens is None else body.get_max_tokens_field()
            param = body.prompt_field if available < 1 else length_field
            message = (
                f"The prompt's {prompt_length} tokens and {max_new_tokens} new tokens exceed the context limit of "
                f"{max_length} tokens. Reduce {param}."
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        return max_new_tokens


def create_app(engine: AsyncEngine, tokenizer: Any, settings: ApiSettings) -> FastAPI:
    """Returns the OpenAI API for `engine`. The app closes the engine on shutdown."""

    @contextlib.asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine:
            yield

    handlers = _Handlers(engine, tokenizer, settings)
    router = APIRouter(dependencies=[Depends(handlers.authenticate_request)])
    router.get("/v1/models")(handlers.list_models)
    router.get("/v1/models/{name:path}")(handlers.get_model)
    router.post("/v1/completions")(handlers.create_completion)
    router.post("/v1/chat/completions")(handlers.create_chat_completion)
    router.post("/v1/responses")(handlers.create_response)
    router.post("/tokenize")(handlers.tokenize_prompt)
    router.post("/detokenize")(handlers.detokenize_tokens)
    middleware = [
        Middleware(HeaderCheckMiddleware, settings, handlers.handle_error),
        Middleware(CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]),
    ]
    app = FastAPI(lifespan=manage_lifespan, middleware=middleware, openapi_url=None)
    app.include_router(router)
    app.get("/health")(handlers.check_health)
    app.get("/metrics")(handlers.get_metrics)
    for error_type in (ApiError, QueueFull, EngineClosed, HTTPException, Exception):
        app.add_exception_handler(error_type, handlers.handle_error)
    return app
