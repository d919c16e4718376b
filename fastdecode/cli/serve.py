"""`fastdecode serve`: its flags, and starting the server in this process or on Ray."""

import contextlib
import functools
import importlib
import ipaddress
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Any

from typer import Argument, Option

from fastdecode.cli import options
from fastdecode.cli.speculation import SpeculationFlags
from fastdecode.serving.extras import require_extra

_ModelLoader = Callable[[], tuple[Any, Any]]


def run_command(
    model: Annotated[str, Argument(help="A model name on the Hugging Face Hub, or a directory.")],
    host: Annotated[str, Option(help="The address to listen on. The default is loopback only.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="FASTDECODE_API_KEY", help="Requests to /v1 must send this as a bearer token.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, Option(help="Accept this name in the Host header: llm.example.com, or *. Repeatable.")
    ] = None,
    allowed_origin: Annotated[
        list[str] | None, Option(help="Accept web pages of this origin: http://localhost:3000, or *. Repeatable.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="The model name in the API. [default: MODEL]")] = None,
    max_batch: Annotated[int, Option(min=1, help="The maximum number of running sequences.")] = 64,
    max_queue: Annotated[int, Option(min=0, help="The maximum number of waiting sequences. More get a 429.")] = 256,
    max_length: Annotated[
        int | None, Option(min=1, help="The maximum prompt plus output tokens. [default: the context length]")
    ] = None,
    max_n: Annotated[int, Option(min=1, help="The maximum n of a request.")] = 16,
    max_body_bytes: Annotated[int, Option(min=1, help="The maximum size of a request body.")] = 4 * 2**20,
    cache_gib: Annotated[
        float | None, Option(min=1e-6, max=1e6, help="The KV cache budget. [default: 0.4 of the free memory]")
    ] = None,
    prefill_chunk: Annotated[
        int | None, Option(min=1, help="Prompt tokens prefilled per step. [default: 256 on a CPU, else 2048]")
    ] = None,
    prefix_caching: Annotated[bool, Option(help="Reuse the cached blocks of earlier requests.")] = True,
    grace: Annotated[int, Option(min=0, help="Seconds for running requests to finish after SIGTERM.")] = 20,
    standardize: options.Standardize = False,
    compile: Annotated[bool, Option("--compile", help="Compile the decode step with torch.compile.")] = False,
    replicas: Annotated[int | None, Option(min=1, help="Serve on Ray, with this many replicas.")] = None,
    ray_address: Annotated[str | None, Option(help="Serve on this Ray cluster. [default: a local one]")] = None,
    speculate: options.Speculate = True,
    assistant_model: options.AssistantModel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Serve a model over the OpenAI API, with contrastive search."""
    (speculation := SpeculationFlags(speculate, assistant_model)).check_flags({})
    uses_ray = replicas is not None or ray_address is not None
    try:
        if uses_ray:
            importlib.import_module("fastdecode.serving.distributed")
        require_extra("serve", "fastdecode.serving.http.app", "uvicorn")
    except ImportError as error:
        raise ValueError(str(error)) from None

    from fastdecode.cli import loading
    from fastdecode.serving.heap import freeze_heap
    from fastdecode.serving.http import server
    from fastdecode.serving.http.access import parse_ip_address
    from fastdecode.serving.http.app import ApiSettings, create_app

    settings = ApiSettings(
        name=served_model_name or model,
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        max_n=max_n,
        allowed_hosts=[*(allowed_host or ()), *([host] if host and not parse_ip_address(host) else ())],
        allowed_origins=allowed_origin or (),
    )
    engine_options = {
        "max_batch": max_batch,
        "max_queue": max_queue,
        "max_length": max_length,
        "prefill_chunk": prefill_chunk,
        "cache_bytes": cache_gib and int(cache_gib * 2**30),
        "prefix_caching": prefix_caching,
        "compile": compile,
    }
    load = functools.partial(loading.load_model, model, device, dtype)
    if uses_ray:
        # On an existing cluster the address belongs to its nodes, whose Serve proxies may already listen on it.
        if port == 0 or not (ray_address or os.environ.get("RAY_ADDRESS")):
            with server.bind_socket(host, port) as listener:
                host, port = listener.getsockname()[:2]
        _warn_if_unprotected(host, api_key)
        engine_options |= speculation.load_options("cpu", dtype)
        if standardize:
            engine_options["hidden_stats"] = _compute_hidden_stats(load()[0])
        ray_options = {"host": host, "port": port, "address": ray_address, "replicas": replicas or 1, "grace": grace}
        _run_on_ray(load, settings, ray_options | engine_options, _format_banner(settings.name, host, port))
        return
    listener = server.bind_socket(host, port)
    host, port = listener.getsockname()[:2]
    _warn_if_unprotected(host, api_key)
    engine_options |= _run_in_thread(functools.partial(speculation.load_options, device, dtype))
    engine, tokenizer = _run_in_thread(functools.partial(_create_engine, load, standardize, engine_options))
    app = create_app(engine, tokenizer, settings)
    freeze_heap()
    listener.listen()
    limits = f"max length {engine.engine.max_length} tokens, cache budget {engine.engine.cache_bytes / 2**30:.3g} GiB"
    print(f"{_format_banner(settings.name, host, port)} ({limits})", file=sys.stderr, flush=True)
    server.run_server(app, engine, listener, grace)


def _format_banner(model_name: str, host: str, port: int) -> str:
    return f"Serving {model_name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def _warn_if_unprotected(host: str, api_key: str | None) -> None:
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if api_key is None and not is_loopback:
        print(f"warning: anyone who can reach {host} can use this server. Add --api-key.", file=sys.stderr)


def _compute_hidden_stats(model: Any) -> Any:
    from fastdecode.sampling.calibrate import calibrate

    return type(stats := calibrate(model))(*(tensor.cpu() for tensor in stats))


def _create_engine(load: _ModelLoader, standardize: bool, engine_options: dict[str, Any]) -> tuple[Any, Any]:
    from fastdecode.engine.async_engine import AsyncEngine

    model, tokenizer = load()
    hidden_stats = _compute_hidden_stats(model) if standardize else None
    return AsyncEngine(model, tokenizer=tokenizer, hidden_stats=hidden_stats, **engine_options), tokenizer


def _run_in_thread(function: Callable[[], Any]) -> Any:
    """OpenMP keeps a worker pool for each live thread that has used it, and slows down once they exceed the cores."""
    future: Future[Any] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future.result()


def _run_on_ray(load: _ModelLoader, settings: Any, deploy_options: dict[str, Any], banner: str) -> None:
    import ray
    from ray import serve

    from fastdecode.serving.distributed.deployment import APPLICATION_NAME, deploy

    try:
        deploy(load, settings, **deploy_options)
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise ValueError(f"The replicas failed to start: {str(error).strip().splitlines()[-1]}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # replaces Ray's handler, which exits immediately
    with contextlib.suppress(KeyboardInterrupt):
        print(banner, file=sys.stderr, flush=True)
        threading.Event().wait()
    serve.delete(APPLICATION_NAME)
    ray.shutdown()
