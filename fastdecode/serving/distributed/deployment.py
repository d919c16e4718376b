"""The server's app as a Ray Serve deployment."""

from typing import Any

from ray import serve

from fastdecode.engine.async_engine import AsyncEngine
from fastdecode.serving.distributed.cluster import ModelLoader, load_in_worker, resolve_worker_resources
from fastdecode.serving.distributed.ray_internals import bind_replica_to_loopback, get_serve_address
from fastdecode.serving.heap import freeze_heap
from fastdecode.serving.http import errors
from fastdecode.serving.http.app import ApiSettings, create_app

APPLICATION_NAME = "fastdecode"

# No limit in practice: the app rejects overload with a 429 error object, where Ray would send a plain-text 503.
_MAX_ONGOING_REQUESTS = 1_000_000
# For the Serve controller, and the proxies that inherit its environment.
_SERVE_ENVIRONMENT = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{errors.__name__}.{errors.create_proxy_middleware.__name__}",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",  # with the default of 5, start-up fails on a busy machine
}


class Replica:
    def __init__(self, load: ModelLoader, settings: ApiSettings, engine_options: dict[str, Any]) -> None:
        bind_replica_to_loopback()
        model, self.tokenizer = load_in_worker(load)
        if (assistant := engine_options.get("assistant_model")) is not None:
            assistant.to(model.device, model.dtype)
        self.engine, self.settings = AsyncEngine(model, tokenizer=self.tokenizer, **engine_options), settings

    def __serve_build_asgi_app__(self) -> Any:
        app = create_app(self.engine, self.tokenizer, self.settings)
        freeze_heap()
        return app

    def check_health(self) -> None:
        if self.engine.closed is not None:  # Ray then replaces the replica
            raise RuntimeError(self.engine.closed)


def build_app(
    load: ModelLoader,
    settings: ApiSettings,
    *,
    replicas: int = 1,
    resources: dict[str, Any] | None = None,
    grace: int = 20,
    **options: Any,
) -> Any:
    """Returns an application for `serve.run` or a Serve config file. A replica runs `AsyncEngine(model, **options)`.

    `resources` are a replica's `ray_actor_options`. On shutdown, a replica has `grace` seconds to finish its requests.
    """
    deployment = serve.deployment(
        name=APPLICATION_NAME,
        num_replicas=replicas,
        ray_actor_options=resources or {},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=grace,
        max_constructor_retry_count=1,  # a failure to load the model is deterministic
    )
    return deployment(serve.ingress()(Replica)).bind(load, settings, options)


def deploy(
    load: ModelLoader,
    settings: ApiSettings,
    *,
    replicas: int = 1,
    host: str = "127.0.0.1",
    port: int = 8000,
    address: str | None = None,
    resources: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Runs `build_app` on the cluster at `address`, or on a local Ray instance. Returns once the replicas are ready."""
    resources = resolve_worker_resources("replicas", replicas, address, resources)
    runtime_env = {"env_vars": _SERVE_ENVIRONMENT}
    serve.start(http_options={"host": host, "port": port}, controller_options={"runtime_env": runtime_env})
    serve_host, serve_port = get_serve_address()
    if (serve_host, serve_port) != (host, port):
        raise ValueError(
            f"Ray Serve is already running on host {serve_host} and port {serve_port}, so it cannot listen on host "
            f"{host} and port {port}. Pass its host and port, or stop it with `serve shutdown`."
        )
    serve.run(build_app(load, settings, replicas=replicas, resources=resources, **options), name=APPLICATION_NAME)
