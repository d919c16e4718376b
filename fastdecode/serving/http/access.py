"""Access control: the API key, and the header checks against cross-site requests and DNS rebinding."""

import fnmatch
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdecode.serving.http.errors import ApiError
from fastdecode.serving.http.settings import ApiSettings


def check_api_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), api_key.encode()):
        message = "The API key is missing or incorrect. Send the header Authorization: Bearer KEY."
        raise ApiError(401, message, "Authorization", "invalid_api_key")


def parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class HeaderCheckMiddleware:
    """Rejects requests that a web page may have sent.

    Starlette's `TrustedHostMiddleware` responds in plain text, and its `CORSMiddleware` still runs the request.
    """

    def __init__(
        self, app: ASGIApp, settings: ApiSettings, handle_error: Callable[[Request, Exception], Awaitable[Response]]
    ) -> None:
        self.app, self.settings, self.handle_error = app, settings, handle_error
        self.host_patterns = ["localhost", "*.localhost", socket.gethostname().lower(), *settings.allowed_hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._check_host(request)
                self._check_origin(request)
            except ApiError as error:
                app = await self.handle_error(request, error)
        await app(scope, receive, send)

    def _check_host(self, request: Request) -> None:
        header = request.headers.get("host", "localhost")  # HTTP/1.0 clients omit it, and browsers never do
        try:
            host = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            host = ""
        # DNS rebinding needs a domain name, so an IP address is always safe.
        if parse_ip_address(host) or any(fnmatch.fnmatchcase(host, pattern) for pattern in self.host_patterns):
            return
        # A public server has DNS names that it cannot know, and its API key already keeps web pages out.
        local_address = parse_ip_address((request.scope.get("server") or [""])[0])
        is_public = local_address is not None and not local_address.is_loopback
        if not (is_public and self.settings.api_key is not None and not self.settings.allowed_hosts):
            message = f"The host {header!r:.200} is not allowed. Start the server with --allowed-host to allow it."
            raise ApiError(403, message, "Host", "host_not_allowed")

    def _check_origin(self, request: Request) -> None:
        origin, content_type = request.headers.get("origin"), request.headers.get("content-type", "application/json")
        if origin is not None:
            if not {"*", origin}.intersection(self.settings.allowed_origins):
                message = (
                    f"The origin {origin!r:.200} is not allowed. Start the server with --allowed-origin to allow it."
                )
                raise ApiError(403, message, "Origin", "origin_not_allowed")
        elif request.method == "POST" and content_type.partition(";")[0].strip().lower() != "application/json":
            # Browsers send form and text bodies across sites without a preflight request.
            message = f"Content-Type must be application/json, got {content_type!r:.200}."
            raise ApiError(415, message, "Content-Type", "unsupported_media_type")
