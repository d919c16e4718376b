"""Runs the app on uvicorn, without Ray."""

import asyncio
import contextlib
import signal
import socket

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from fastdecode.engine.async_engine import AsyncEngine

_FLUSH_TIMEOUT = 3  # seconds to send the error events, after which connections are closed


def bind_socket(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a port in use is reported before the model loads."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host} port {port}: {error.strerror}. Use another host or port.") from None
    return listener


class _GracefulServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: AsyncEngine, grace_seconds: float) -> None:
        super().__init__(config)
        self.engine, self.grace_seconds = engine, grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async def close_engine_after_grace() -> None:
            await asyncio.sleep(self.grace_seconds)
            await self.engine.close("The server shut down before this request finished.")

        close_task = asyncio.ensure_future(close_engine_after_grace())
        await super().shutdown(sockets)
        close_task.cancel()


def run_server(app: FastAPI, engine: AsyncEngine, listener: socket.socket, grace_seconds: int) -> None:
    """Serves until SIGTERM or SIGINT. Requests that are still running `grace_seconds` later end with an error."""
    AppStatus.disable_automatic_graceful_drain()  # it would close every stream at the signal
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn re-raises the signal after shutdown
    config = uvicorn.Config(app, timeout_graceful_shutdown=grace_seconds + _FLUSH_TIMEOUT, ws="none")
    with contextlib.suppress(KeyboardInterrupt):
        _GracefulServer(config, engine, grace_seconds).run([listener])
