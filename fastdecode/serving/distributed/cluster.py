"""Connects to or starts Ray, and divides its resources among workers."""

import os
from collections.abc import Callable
from typing import Any

import ray
import torch

from fastdecode.config import check_integer
from fastdecode.serving.distributed.ray_internals import restrict_to_loopback

ModelLoader = Callable[[], tuple[Any, Any]]  # runs in each worker; returns a model on its device, and a tokenizer


def connect(address: str | None = None, workers: int = 1) -> None:
    """Joins the cluster at `address` or RAY_ADDRESS. With neither, starts Ray on loopback with CPUs for `workers`."""
    if ray.is_initialized():
        if address is not None:
            raise ValueError(f"address is {address!r}, but this process is already connected to Ray. Omit it.")
    elif address or os.environ.get("RAY_ADDRESS"):
        ray.init(address)
    else:
        with restrict_to_loopback():
            ray.init("local", num_cpus=max(workers, torch.get_num_threads()), include_dashboard=False)


def resolve_worker_resources(
    parameter: str, worker_count: int, address: str | None, resources: dict[str, Any] | None
) -> dict[str, Any]:
    """Connects, and returns each worker's resources: by default one GPU, or an equal share of the CPUs.

    `parameter` is the caller's name for `worker_count`, for error messages.
    """
    check_integer(parameter, worker_count, 1)
    connect(address, worker_count)
    if resources is not None:
        return resources
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resource = "GPU" if any("GPU" in node for node in nodes) else "CPU"
    counts = [int(node.get(resource, 0)) for node in nodes]
    if sum(counts) < worker_count:
        raise ValueError(
            f"{parameter} is {worker_count}, but the cluster has {sum(counts)} {resource}s. "
            "Reduce it, or pass resources."
        )
    if resource == "GPU":
        return {"num_gpus": 1}
    shares = range(1, max(counts) + 1)
    return {"num_cpus": max(share for share in shares if sum(count // share for count in counts) >= worker_count)}


def load_in_worker(load: ModelLoader) -> tuple[Any, Any]:
    """Calls `load`, after giving torch one thread for each CPU of this worker."""
    torch.set_num_threads(max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))))
    return load()
