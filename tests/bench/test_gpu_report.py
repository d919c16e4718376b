import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_report, publish
from benchmarks.gpu import accuracy, commands, engine, generation, kernels, step
from benchmarks.gpu.captured_transformers import CapturedTransformers
from benchmarks.gpu.context import JobContext
from benchmarks.gpu.jobs import Job, JobProcess
from benchmarks.gpu.targets import compute_targets
from fastdecode.bench.sampler import build_transformers_sampler
from tests import tiny

CPU = torch.device("cpu")
CONTEXT_FIELDS = {"is_toy": True, "bandwidth": 1e9, "worker_count": 1}


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Runs a job's function in this process, and returns its rows."""
    monkeypatch.setattr(JobContext, "wait_for_gpu", lambda _: None)
    monkeypatch.setattr(generation, "find_reference_python", lambda: None)

    def run_function(function, *arguments):
        (path := tmp_path / "rows.jsonl").write_text("")
        function(JobContext(**CONTEXT_FIELDS, is_warmup=False, rows_path=str(path)), *arguments)
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        assert not [row for row in rows if "error" in row]
        return rows

    return run_function


def test_the_timed_jobs_produce_the_rows_of_the_tables_and_targets(run_job, tmp_path):
    report = gpu_report.Report(tmp_path / "gpu.json", CPU)
    for part, function, arguments in (
        ("generation", generation.measure_generation, ["Llama-1B"]),
        ("accuracy", accuracy.measure_accuracy, ["Llama-1B"]),
        ("step", step.measure_steps, ["Llama-1B"]),
        ("engine", engine.measure_engine, ["Llama-1B"]),
        ("kernels", kernels.measure_kernels, []),
    ):
        report.merge_rows(Job(part, ""), run_job(function, *arguments))
    tables = publish.build_gpu_tables(json.loads(report.path.read_text()))
    for prefix in (
        "| Llama-1B | beam | Decoder |",
        "| Llama-1B | top-p | transformers, CUDA graph |",
        "| Llama-1B | 16-node tree |",
        "| Llama-1B | contrastive-4 | Engine |",
        "| attention, prefill, 1 x 20 tokens | PyTorch |",
    ):
        assert prefix in tables["gpu"]
    assert [0 < row["rms_error"] < 0.01 for row in report.results["accuracy"]] == [True] * 3
    assert "| greedy | transformers, CUDA graph | **" in tables["gpu_headline"]
    assert [row["measured"] is not None for row in report.results["targets"][:5]] == [True, True, True, False, True]


def test_the_server_check_counts_the_tokens_of_both_requests(run_job):
    pytest.importorskip("triton")
    (row,) = run_job(commands.check_command, "serve")
    assert row == {"command": "serve", "token_count": 128, "replay_count": 0, "captured_kernels": []}


@pytest.mark.parametrize("top_p", [None, 0.9])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_captured_baseline_generates_the_tokens_of_an_uncached_loop(family, top_p, device):
    model, prompt = tiny.build_model(family).to(device), torch.tensor([[5, 9, 4, 7]], device=device)
    captured = CapturedTransformers(model, 20, top_p)
    captured.generate(prompt.flip(1))
    sample = build_transformers_sampler(top_p=top_p) if top_p else lambda logits: logits.argmax(1)
    torch.manual_seed(0)
    expected = prompt
    for _ in range(16):
        expected = torch.cat([expected, sample(model(expected).logits[:, -1])[:, None]], 1)
    torch.manual_seed(0)
    assert captured.generate(prompt).equal(expected)


def test_targets_scale_with_bandwidth_and_compare_in_the_right_direction():
    labels = {"model": "Llama-1B", "implementation": "Decoder", "call_ms": 100}
    rows = [
        labels | {"method": "greedy", "tokens_per_s": 1280, "step_ms": 0.8},
        labels | {"method": "contrastive-4", "tokens_per_s": 1100, "step_ms": 0.84},
    ]
    targets = compute_targets({"gb_per_s": 4500, "generation": rows})
    actual = [(row["target"], row["measured"], row["is_met"]) for row in targets[:3]]
    assert actual == [(1500, 1280, False), (1.1, 1.05, True), (1.15, None, None)]


def test_a_rerun_replaces_only_its_own_rows_and_another_device_is_refused(tmp_path):
    path, jobs = tmp_path / "gpu.json", [Job("engine/first", ""), Job("engine/second", "")]
    report = gpu_report.Report(path, CPU)
    for job in jobs:
        report.merge_rows(job, [{"value": 1}, {"error": "timeout"}])
    gpu_report.Report(path, CPU).merge_rows(jobs[0], [{"value": 2}])
    results = json.loads(path.read_text())
    assert results["engine"] == [{"job": "engine/second", "value": 1}, {"job": "engine/first", "value": 2}]
    assert results["errors"] == [{"job": "engine/second", "error": "timeout"}]

    path.write_text(json.dumps({"machine": {"device": "NVIDIA A100"}}))
    with pytest.raises(ValueError, match="has results for NVIDIA A100"):
        gpu_report.Report(path, CPU)


def test_a_job_past_its_deadline_is_killed_and_recorded(tmp_path):
    report = gpu_report.Report(tmp_path / "gpu.json", CPU)
    process = JobProcess(Job("step", "step.measure_steps", ("Llama-1B",)), tmp_path / "job", False, **CONTEXT_FIELDS)
    gpu_report.run_processes([process], 0, report)
    assert not process.is_running
    assert report.results["errors"] == [{"job": "step", "error": "timeout"}]


def test_the_script_runs_a_selected_job_from_any_directory(tmp_path):
    script = Path(gpu_report.__file__)
    command = [sys.executable, script, "--cpu", "--output", "gpu.json", "--part", "step/Llama-1B", "--no-warmup"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    assert [row["tree"] for row in json.loads((tmp_path / "gpu.json").read_text())["step"]] == list(step.TREES)


def test_the_docs_show_the_committed_results():
    for path, text in publish.render_pages().items():
        assert path.read_text(encoding="utf-8") == text, f"run benchmarks/publish.py to update {path.name}"
