"""Runs the tests that use the GPU. It is also the pytest plugin that they run with."""

import collections
import importlib.util
import subprocess
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from benchmarks.gpu.context import JobContext

TEST_DIRECTORIES = [
    "tests/runtime",
    "tests/engine",
    "tests/speculative",
    "tests/grammar",
    "tests/models/test_multimodal.py",
    "tests/models/test_named_families.py",
    "tests/models/test_adapted_kernels.py",
    "tests/ops",
    "tests/kernels",
    "tests/dropin",
]
_OUTCOME_PREFIX = "test outcome: "


def run_tests(context: "JobContext") -> None:
    """Writes the counts after each test, so that a timeout leaves the counts so far."""
    options = ["-qq", "--tb=short", "--no-summary", "--continue-on-collection-errors", "-p", __name__]
    options += ["--ignore=tests/kernels/test_compilation.py"]  # it needs no GPU
    if context.is_toy:
        options += ["tests/ops/test_config.py", "tests/dropin/test_integration.py", "-k", "config.py or pipeline"]
    else:
        options += TEST_DIRECTORIES
    if importlib.util.find_spec("xdist") and context.worker_count > 1:
        options += ["-n", str(context.worker_count), "--dist=worksteal"]
    context.wait_for_gpu()
    counts = collections.Counter(passed=0, failed=0, skipped=0)
    with subprocess.Popen([sys.executable, "-m", "pytest", *options], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith(_OUTCOME_PREFIX):
                counts[line.removeprefix(_OUTCOME_PREFIX).strip()] += 1
                context.write_row({**counts, "is_complete": False}, replaces_previous=True)
            elif line.strip(".sFEx\n"):
                print(line, end="", flush=True)
    context.write_row({**counts, "is_complete": process.returncode in (0, 1)}, replaces_previous=True)
    if process.returncode:
        raise ChildProcessError(f"pytest exited with code {process.returncode}, after {counts['failed']} failures.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """Skips a test that needs a file from the Hub which is not in the local cache."""
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    report = yield
    error = call.excinfo.value if call.excinfo else None
    while error is not None and not isinstance(error, (LocalEntryNotFoundError, OfflineModeIsEnabled)):
        error = error.__cause__
    if error is not None:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs the Hugging Face Hub")
    return report


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Prints each outcome and failure immediately. The output of xdist's workers is discarded."""
    if report.when == "call" or not report.passed:
        print(f"\n{_OUTCOME_PREFIX}{report.outcome}", flush=True)
    if report.failed:
        print(f"FAILED {report.nodeid}\n{report.longreprtext[-2000:]}", flush=True)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        print(f"\n{_OUTCOME_PREFIX}failed\nFAILED {report.nodeid}\n{report.longreprtext[-2000:]}", flush=True)
