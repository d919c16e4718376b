"""OpenAI error objects. Ray Serve's proxy imports this module, so it must not import torch."""

import contextlib
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CLIENT_CLOSED_REQUEST = 499  # nginx's status code; it only appears in the metrics

_DEFAULT_CODES = {
    400: "invalid_value",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    CLIENT_CLOSED_REQUEST: "client_disconnected",
    500: "internal_error",
    503: "service_unavailable",
}
_DEFAULT_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the body field or header that caused the error, if one did."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(_DEFAULT_HEADERS.get(status, {}))
        error_type = (
            "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        )
        code = code or _DEFAULT_CODES.get(status, error_type)
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def build_response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


class ProxyErrorMiddleware:
    """Converts the plain-text or missing responses of Ray Serve's proxy on /v1 to error objects."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            await self.app(scope, receive, send)
            return
        status, is_forwarded, body = HTTPStatus.INTERNAL_SERVER_ERROR.value, False, bytearray()

        async def intercept_message(message: Message) -> None:
            nonlocal status, is_forwarded
            if message["type"] == "http.response.start":
                status, content_type = message["status"], Headers(scope=message).get("content-type", "")
                is_forwarded = status < 400 or content_type.startswith("application/json")
            if is_forwarded:
                await send(message)
            else:
                body.extend(message.get("body", b""))

        await self.app(scope, receive, intercept_message)
        if not is_forwarded:
            cause = body.decode(errors="replace") or "The replica did not respond."
            with contextlib.suppress(OSError):  # the client disconnected
                await ApiError(status, f"Ray Serve: {cause}").build_response()(scope, receive, send)


def create_proxy_middleware() -> list[Middleware]:
    """The callback for RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    return [Middleware(ProxyErrorMiddleware)]
