"""`python -m benchmarks.gpu.traced_cli TRACE_PATH ARGUMENTS...` runs `fastdecode ARGUMENTS...`.

It writes the number of CUDA graph replays, and the Triton kernels that those graphs contain, to TRACE_PATH.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from fastdecode import cli


def main() -> None:
    trace_path, kernel_names, replay_count = Path(sys.argv.pop(1)), set(), 0
    replay_graph, launch_kernel = torch.cuda.CUDAGraph.replay, JITFunction.run

    def count_replay(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal replay_count
        replay_count += 1
        replay_graph(graph)

    def record_launch(kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            kernel_names.add(kernel.fn.__name__)
        return launch_kernel(kernel, *args, **kwargs)

    torch.cuda.CUDAGraph.replay, JITFunction.run = count_replay, record_launch
    try:
        cli.main()
    finally:
        trace_path.write_text(json.dumps({"replay_count": replay_count, "captured_kernels": sorted(kernel_names)}))


if __name__ == "__main__":
    main()
