"""compute-sanitizer over the Triton kernels: memcheck finds bad accesses, and racecheck races in shared memory."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import sanitizer_workloads
from benchmarks.gpu.context import JobContext

TOOLS = ("memcheck", "racecheck")


def _run_workload(name: str, tool: str) -> subprocess.CompletedProcess[str]:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, "-m", sanitizer_workloads.__name__, name]
    # Torch's allocator would hide an access beyond a tensor inside its larger block.
    environment = os.environ | {"FASTDECODE_BACKEND": "triton", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_sanitizer(context: JobContext) -> None:
    context.wait_for_gpu()
    if context.is_toy or not shutil.which("compute-sanitizer"):
        context.write_row({"skipped": "it needs a GPU and the CUDA toolkit"})
        return

    def check_workload(name: str) -> None:
        for tool in TOOLS:
            with context.record_errors(f"{name}, {tool}"):
                process = _run_workload(name, tool)
                context.write_row({"workload": name, "tool": tool, "is_clean": process.returncode == 0})
                if process.returncode:
                    print(process.stdout[:4000])
                    raise ChildProcessError(f"exit code {process.returncode}")

    with ThreadPoolExecutor(context.worker_count) as pool:
        list(pool.map(check_workload, sanitizer_workloads.WORKLOADS))
