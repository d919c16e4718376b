"""The engine on Ray: server replicas, and generation over a dataset. It needs the `ray` extra."""

from fastdecode.serving.extras import require_extra

require_extra("ray", "ray.data", "ray.serve")

from fastdecode.serving.distributed.cluster import connect  # noqa: E402
from fastdecode.serving.distributed.dataset import generate_dataset  # noqa: E402
from fastdecode.serving.distributed.deployment import build_app, deploy  # noqa: E402

__all__ = ["build_app", "connect", "deploy", "generate_dataset"]
