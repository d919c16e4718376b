"""The jobs of the report, and the process that runs each: `python -m benchmarks.gpu.jobs SPECIFICATION`."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.context import JobContext

ROOT = Path(__file__).parents[2]


class Job(NamedTuple):
    name: str  # "part" or "part/detail"
    function: str  # "module.function" in this package; it takes a `JobContext` and `arguments`
    arguments: tuple[str, ...] = ()
    timeout: float | None = None  # None: it measures no time, so it runs concurrently with the warm-ups
    has_warmup: bool = False
    is_default: bool = True

    @property
    def part(self) -> str:
        return self.name.split("/")[0]


def _build_model_job(part: str, function: str, model_name: str, timeout: float) -> Job:
    return Job(f"{part}/{model_name}", function, (model_name,), timeout, has_warmup=True)


JOBS = [  # by priority
    Job("tests", "testing.run_tests"),
    Job("commands/generate", "commands.check_command", ("generate",)),
    Job("commands/serve", "commands.check_command", ("serve",)),
    Job("accuracy/Llama-1B", "accuracy.measure_accuracy", ("Llama-1B",)),
    _build_model_job("generation", "generation.measure_generation", "Llama-1B", 90),
    _build_model_job("generation", "generation.measure_generation", "Llama-8B", 90),
    _build_model_job("step", "step.measure_steps", "Llama-1B", 60),
    _build_model_job("speculation", "speculation.measure_drafted_steps", "Llama-1B", 60),
    Job("kernels/eager", "kernels.measure_kernels", (), 60, has_warmup=True),
    _build_model_job("engine", "engine.measure_engine", "Llama-1B", 60),
    _build_model_job("step", "step.measure_steps", "Llama-8B", 60),
    Job("sanitizer", "sanitizer.run_sanitizer", (), 150),
    _build_model_job("speculation", "speculation.measure_drafted_steps", "Llama-8B", 60),
    _build_model_job("generation", "generation.measure_generation", "SmolLM2-135M", 90),
    Job("engine/transformers", "engine.measure_transformers_batching", ("Llama-1B",), 60),
    Job("kernels/compiled", "kernels.measure_compiled_baselines", (), 90),
    _build_model_job("generation", "generation.measure_generation", "gpt2-large", 90),
    Job("compiled/Llama-1B", "generation.measure_compiled_generation", ("Llama-1B",), 180, is_default=False),
]


class JobProcess:
    """Imports its modules at once, and uses the GPU only after `start`. Its descendants share its process group."""

    def __init__(self, job: Job, directory: Path, is_warmup: bool, **context_fields: Any) -> None:
        self.job, self.is_warmup, self.start_time = job, is_warmup, time.monotonic()
        directory.mkdir()
        self._rows_path, self._log_path = directory / "rows.jsonl", directory / "log.txt"
        self._rows_path.touch()
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        import_paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(import_paths)
        if is_warmup or job.timeout is None:
            # Tiles that were tuned while other processes used the GPU must not be reused.
            environment["FASTDECODE_CACHE_DIR"] = str(directory)
        if is_warmup or job.timeout is None or context_fields["is_toy"]:
            environment["OMP_NUM_THREADS"] = "1"
        if job.part == "generation":
            # cuDNN plans each new key length, which would slow down eager transformers, whose cache grows.
            environment["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
        context_fields |= {"is_warmup": is_warmup, "rows_path": str(self._rows_path)}
        command = [sys.executable, "-m", __name__, json.dumps([job.function, job.arguments, context_fields])]
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )

    def start(self) -> None:
        self.start_time = time.monotonic()
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(b"\n")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def collect_rows(self) -> list[dict[str, Any]]:
        """Ends the process, and returns the rows that it wrote. A timeout or a crash adds an error row."""
        exit_code = self._process.poll()
        self.kill()
        rows = [json.loads(line) for line in self._rows_path.read_text(encoding="utf-8").split("\n")[:-1]]
        if exit_code != 0:
            rows.append({"error": "timeout" if exit_code is None else f"exit code {exit_code}"})
        return rows

    def read_log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")


def main() -> None:
    function_path, arguments, context_fields = json.loads(sys.argv[1])
    module_name, function_name = function_path.split(".")
    context = JobContext(**context_fields)
    with context.record_errors(function_name):
        getattr(importlib.import_module(f"{__package__}.{module_name}"), function_name)(context, *arguments)
    os._exit(0)  # skips the interpreter's teardown, which takes seconds and waits for libraries' threads


if __name__ == "__main__":
    main()
