"""Request and response I/O that tolerates slow and disconnected clients."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable

from pydantic_core import to_json
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastdecode.engine.async_engine import UpdateStream
from fastdecode.serving.http.errors import CLIENT_CLOSED_REQUEST, ApiError
from fastdecode.serving.http.responses import Json

CLIENT_TIMEOUT = 60  # seconds for a client to send the body, or to receive one event


async def read_body(request: Request, max_bytes: int) -> bytes:
    size_error = ApiError(413, f"The request body exceeds this server's limit of {max_bytes} bytes.")
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > max_bytes:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise size_error
    except TimeoutError:
        raise ApiError(408, f"The request body was not received within {CLIENT_TIMEOUT} seconds.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_CLOSED_REQUEST, "The client disconnected.") from None
    return bytes(body)


async def run_until_disconnect(request: Request, content: Awaitable[Json]) -> Response:
    """Awaits `content` and returns it as a response. Cancels it if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    content_task, disconnect_task = asyncio.ensure_future(content), asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait([content_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not content_task.done():
            raise ApiError(CLIENT_CLOSED_REQUEST, "The client disconnected.")
        return Response(to_json(content_task.result()), media_type="application/json")
    finally:
        content_task.cancel()
        disconnect_task.cancel()


class EventStreamResponse(EventSourceResponse):
    """Sends encoded server-sent `events`. Closes `stream` on every exit path, even before the first event."""

    def __init__(self, events: AsyncIterator[bytes], stream: UpdateStream) -> None:
        super().__init__(events, sep="\n", send_timeout=CLIENT_TIMEOUT)
        self.stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(self.stream), contextlib.suppress(SendTimeoutError):
            await super().__call__(scope, receive, send)
