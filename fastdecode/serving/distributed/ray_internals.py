"""Uses of Ray's private API, for what its public API lacks."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from typing import Any

import ray


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """A Ray instance that starts in this context listens on loopback only, and contacts no other host.

    By default Ray accepts code from the whole network, and its API server queries cloud metadata services even with
    the dashboard and usage reports disabled. Neither Serve nor Data needs that server.
    """
    from ray._private import node, ray_constants

    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    attributes = [(ray_constants, "ENABLE_RAY_CLUSTER", False), (node.Node, "start_api_server", lambda *_, **__: None)]
    with contextlib.ExitStack() as stack:
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        for owner, name, replacement in attributes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def bind_replica_to_loopback() -> None:
    """After its constructor, a Serve replica opens a gRPC port on all interfaces, even if Ray is on loopback."""
    from ray.serve._private import replica

    if ipaddress.ip_address(host := ray.util.get_node_ip_address()).is_loopback:
        add_port, address = replica.add_port_to_grpc_server, f"[{host}]:0" if ":" in host else f"{host}:0"

        def add_loopback_port(server: Any, _: str) -> int:
            return add_port(server, address)

        replica.add_port_to_grpc_server = add_loopback_port


def get_serve_address() -> tuple[str, int]:
    """Returns the HTTP host and port of the running Serve instance."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client.http_config.host, client.http_config.port
