"""Tests the header checks in process. `TestClient` opens no socket: its URL only sets the ASGI scope."""

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from fastdecode import AsyncEngine
from fastdecode.serving.http.app import ApiSettings, create_app
from fastdecode.serving.http.errors import create_proxy_middleware
from tests.serving.fixtures import assert_error, build_text_model, build_tokenizer

LOOPBACK, PUBLIC, ORIGIN = "127.0.0.1", "192.0.2.1", "http://app.example:3000"


def create_client(address=LOOPBACK, **settings):
    app = create_app(AsyncEngine(build_text_model()), build_tokenizer(), ApiSettings(name="tiny", **settings))
    return TestClient(app, f"http://{address}")


@pytest.mark.parametrize(
    ("address", "settings", "allowed_hosts", "rejected_hosts"),
    [
        (LOOPBACK, {}, ["LOCALHOST:80", "[::1]:80", "127.0.0.1"], ["a.example", "localhost.a.example", "[", ""]),
        (LOOPBACK, {"api_key": "key"}, ["localhost"], ["a.example"]),
        (LOOPBACK, {"allowed_hosts": ["A.example", "*.b.example"]}, ["a.example:80", "x.b.example"], ["xb.example"]),
        (LOOPBACK, {"allowed_hosts": ["*"]}, ["a.example"], []),
        (PUBLIC, {}, [PUBLIC], ["a.example"]),
        (PUBLIC, {"api_key": "key"}, ["a.example"], []),
        (PUBLIC, {"api_key": "key", "allowed_hosts": ["a.example"]}, ["a.example"], ["b.example"]),
    ],
)
def test_the_host_header_is_checked(address, settings, allowed_hosts, rejected_hosts):
    with create_client(address, **settings) as client:
        statuses = [
            client.get("/health", headers={"Host": host}).status_code for host in allowed_hosts + rejected_hosts
        ]
    assert statuses == [200] * len(allowed_hosts) + [403] * len(rejected_hosts)


def test_an_allowed_origin_passes_preflight_and_others_are_rejected():
    with create_client(allowed_origins=[ORIGIN]) as client:
        preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for method, headers in ("OPTIONS", preflight_headers), ("POST", {"Content-Type": "text/plain"}):
            options = {"method": method, "url": "/v1/completions", "json": {"prompt": "a"}}
            response = client.request(headers=headers | {"Origin": ORIGIN}, **options)
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)
            for origin in ("http://app.example", "null"):
                response = client.request(headers=headers | {"Origin": origin}, **options)
                assert_error(response, 403, "--allowed-origin", "Origin", "origin_not_allowed")


@pytest.mark.parametrize(
    "settings", [{"allowed_hosts": ["a.example:80"]}, {"allowed_hosts": "a"}, {"allowed_origins": [f"{ORIGIN}/"]}]
)
def test_an_entry_that_cannot_match_is_rejected(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        ApiSettings(name="tiny", **settings)


def test_the_proxy_middleware_converts_only_plain_text_errors():
    routes = [Route("/v1/text", PlainTextResponse("Unavailable.", 503)), Route("/v1/json", JSONResponse({}, 400))]
    client = TestClient(Starlette(routes=routes, middleware=create_proxy_middleware()))
    assert_error(client.get("/v1/text"), 503, "Unavailable.", None, "service_unavailable")
    assert client.get("/v1/json").json() == {}
