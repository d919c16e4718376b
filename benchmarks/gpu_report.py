"""The GPU report: tests, commands, generations, forward passes, the engine and the kernels, beside their targets.

It runs from the checkout and needs no network. Each job is a process, so an error or a timeout costs no other job.
The tests, the commands and a warm-up of Triton's cache run concurrently; then the timed jobs run one at a time.
Each job's rows replace its earlier ones in the output file.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

import torch  # noqa: E402

from benchmarks import gpu_kernels, publish  # noqa: E402
from benchmarks.gpu.jobs import JOBS, Job, JobProcess  # noqa: E402
from benchmarks.gpu.targets import compute_targets  # noqa: E402
from fastdecode.bench import harness  # noqa: E402

_MIN_JOB_SECONDS = 5  # no job starts with less time left
_PRESTARTED_JOB_COUNT = 2  # timed jobs that import their modules while an earlier one runs


class Report:
    """The results file. It keeps the rows of earlier runs on the same device."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.has_errors, machine = path, False, harness.describe_machine(device)
        self.results: dict[str, Any] = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        if (stored_device := self.results.setdefault("machine", machine)["device"]) != machine["device"]:
            raise ValueError(f"{path} has results for {stored_device}, not {machine['device']}. Use another --output.")
        self.results["machine"] = machine
        if "gb_per_s" not in self.results:
            self.results["gb_per_s"] = max(1, round(gpu_kernels.measure_bandwidth(device) / 1e9))
        self.save_results()

    def save_results(self) -> None:
        self.results["targets"] = compute_targets(self.results)
        harness.save_results(self.results, self.path)

    def merge_rows(self, job: Job, rows: list[dict[str, Any]]) -> None:
        rows = [{"job": job.name} | row for row in rows]
        self.has_errors |= any("error" in row for row in rows)
        for section, is_error in ((job.part, False), ("errors", True)):
            other_rows = [row for row in self.results.get(section, []) if row["job"] != job.name]
            self.results[section] = other_rows + [row for row in rows if ("error" in row) == is_error]
        self.save_results()

    def record_process(self, process: JobProcess) -> None:
        seconds, rows = time.monotonic() - process.start_time, process.collect_rows()
        errors = [row for row in rows if "error" in row]
        print(f"== {process.job.name}{' (warm-up)' * process.is_warmup}: {seconds:.0f} s, {len(errors)} errors")
        if errors:
            print(process.read_log())
        for row in errors if process.is_warmup else rows:
            print(*row.values(), sep=" | ")
        sys.stdout.flush()
        if not process.is_warmup:
            self.merge_rows(process.job, rows)


def run_processes(processes: list[JobProcess], deadline: float, report: Report) -> None:
    """Runs `processes` concurrently, until `deadline` at most."""
    for process in (remaining := list(processes)):
        process.start()
    while remaining:
        time.sleep(0.1)
        for process in [process for process in remaining if not process.is_running or time.monotonic() > deadline]:
            remaining.remove(process)
            report.record_process(process)


def run_jobs(jobs: list[Job], arguments: argparse.Namespace, deadline: float, report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        context_fields = {"is_toy": arguments.cpu, "bandwidth": 1e9 * report.results["gb_per_s"]}
        context_fields["worker_count"] = min(12, (os.cpu_count() or 1) * 3 // 4)

        def create_process(job: Job, is_warmup: bool = False) -> JobProcess:
            job_directory = Path(directory, f"{JOBS.index(job)}-{is_warmup}")
            stack.callback((process := JobProcess(job, job_directory, is_warmup, **context_fields)).kill)
            return process

        untimed = [create_process(job) for job in jobs if job.timeout is None]
        untimed += [create_process(job, True) for job in jobs if job.has_warmup and arguments.warmup]
        timed_jobs = [job for job in jobs if job.timeout is not None]
        timed = [create_process(job) for job in timed_jobs[:_PRESTARTED_JOB_COUNT]]
        run_processes(untimed, min(deadline, time.monotonic() + arguments.untimed_limit), report)
        for index, job in enumerate(timed_jobs):
            if time.monotonic() + _MIN_JOB_SECONDS > deadline:
                print("Not started within --time-limit:", *(f"--part {job.name}" for job in timed_jobs[index:]))
                break
            timed += [create_process(job) for job in timed_jobs[len(timed) : len(timed) + 1]]
            run_processes([timed[index]], min(deadline, time.monotonic() + job.timeout), report)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(dict.fromkeys([*(job.part for job in JOBS), "targets", *(job.name for job in JOBS)]))
    part_help = f"repeatable; one of {', '.join(names)}. Default: all but compiled"
    parser.add_argument("--part", action="append", choices=names, metavar="PART", help=part_help)
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/gpu.json")
    parser.add_argument("--time-limit", type=float, default=900, help="seconds for all jobs. Default: 900")
    parser.add_argument(
        "--untimed-limit", type=float, default=400, help="seconds for the tests, commands and warm-up. Default: 400"
    )
    parser.add_argument("--no-warmup", dest="warmup", action="store_false", help="if Triton's cache is already filled")
    parser.add_argument("--cpu", action="store_true", help="a smoke test with toy sizes; its figures are meaningless")
    arguments = parser.parse_args()
    if arguments.cpu and not arguments.output:
        parser.error("--cpu requires --output, so that its figures are not published")
    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("torch.cuda.is_available() is False. --cpu runs a smoke test without a GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.time_limit
    output_path = arguments.output or publish.RESULTS_DIRECTORY / "gpu.json"
    try:
        report = Report(output_path, torch.device("cpu" if arguments.cpu else "cuda"))
    except ValueError as error:
        sys.exit(f"error: {error}")
    jobs = [job for job in JOBS if ({job.part, job.name} & set(arguments.part) if arguments.part else job.is_default)]
    run_jobs(jobs, arguments, deadline, report)
    print(publish.format_targets(report.results["targets"]))
    for row in report.results.get("errors", []):
        print(f"error in {row['job']}: {row['error']}")
    sys.exit(report.has_errors)


if __name__ == "__main__":
    main()
