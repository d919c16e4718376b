"""Starts an HTTP server as a subprocess, for the serving benchmarks."""

import contextlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


@contextlib.contextmanager
def start_server(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> Iterator[str]:
    """Run `command` with a free loopback `--host` and `--port`, and yield its URL once /health succeeds."""
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.5)
            else:
                log.seek(0)
                raise ChildProcessError(f"{command[0]} failed to start:\n{log.read()[-3000:]}")
            yield url
        finally:
            process.terminate()
            process.wait()
