"""Every decoding method and interface, on a range of models and shapes, against the baselines.

Writes results/headline.json and results/cpu.json, from which publish.py generates the docs' tables and the chart.
"""

import json
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer
from rich.console import Console
from rich.progress import Progress

from fastdecode.bench import harness, sampler
from fastdecode.bench.cases import HEADLINE_CASES, BenchmarkCase
from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.runner import REFERENCE, BenchmarkRunner, find_reference_python

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_LARGE, T5 = "openai-community/gpt2-large", "google/flan-t5-small"


class PlanEntry(NamedTuple):
    case: BenchmarkCase
    implementations: list[str]  # the baseline first
    round_count: int = 1


Plan = dict[tuple[str, str], list[PlanEntry]]  # by model and dtype


def build_entry(method: str, *shape: int, round_count: int = 1, extra: tuple[str, ...] = ()) -> PlanEntry:
    case = BenchmarkCase(method, *shape)
    baseline = REFERENCE if case.is_contrastive else "transformers"
    return PlanEntry(case, [baseline, "generate", "Decoder", *extra], round_count)


HEADLINE = [build_entry(*astuple(case), round_count=2, extra=("ctranslate2",)) for case in HEADLINE_CASES]
HEADLINE_PLAN: Plan = {(GPT2, "float32"): HEADLINE, (SMOLLM2, "float32"): HEADLINE}
COMMON = [
    build_entry("contrastive-8", 1, 512, 64),
    build_entry("beam", 1, 512, 32),
    build_entry("greedy", 1, 8, 1, round_count=5),
]
SHORT = [build_entry("contrastive-4", 1, 32, 16), build_entry("greedy", 1, 32, 16)]
EXTENDED_PLAN: Plan = {
    (GPT2, "float32"): [
        *COMMON,
        build_entry("contrastive-16", 1, 32, 32),
        build_entry("top-k", 32, 8, 16),
        PlanEntry(BenchmarkCase("top-p", 4, 48, 32), ["transformers pipeline", "pipeline"]),
    ],
    (SMOLLM2, "float32"): [
        *COMMON,
        build_entry("contrastive-4", 1, 4096, 16),
        build_entry("contrastive-4", 32, 8, 16),
        PlanEntry(BenchmarkCase("greedy", 1, 48, 32), ["transformers pipeline", "pipeline"]),
        PlanEntry(BenchmarkCase("contrastive-4", 1, 8, 128), ["script", "command line"]),
    ],
    (GPT2, "bfloat16"): [*SHORT, build_entry("top-k", 4, 16, 8)],
    (SMOLLM2, "bfloat16"): [*SHORT, build_entry("top-p", 4, 16, 8), build_entry("beam", 1, 32, 8)],
    (T5, "float32"): [
        build_entry("contrastive-4", 1, 128, 64, round_count=2),
        build_entry("contrastive-4", 8, 128, 32),
        build_entry("greedy", 1, 128, 64, round_count=2),
        build_entry("beam", 1, 128, 32),
        build_entry("greedy", 1, 8, 1, round_count=5),
    ],
    (GPT2_LARGE, "float32"): SHORT,
}


def measure_sampler(runner: BenchmarkRunner) -> list[dict[str, Any]]:
    return [sampler.measure_sampling(runner, count, filters) for filters in sampler.FILTERS for count in (1, 32)]


def run_plan(plan: Plan, include_sampler: bool = False) -> dict[str, Any]:
    results: dict[str, Any] = {"machine": harness.describe_machine(torch.device("cpu")), "floors": [], "rows": []}
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("Timing", total=sum(map(len, plan.values())))
        for (model, dtype), entries in plan.items():
            with BenchmarkRunner(ModelSource(model, dtype, "cpu")) as runner:
                floor_ms = harness.measure_weight_read_ms(runner.model)
                results["floors"].append({"model": model, "dtype": dtype, "ms": floor_ms})
                if include_sampler and model == GPT2:
                    results["sampling"] = measure_sampler(runner)
                for case, names, round_count in entries:
                    names = [name for name in names if name != "ctranslate2" or name in runner.find_baselines(case)]
                    rows = runner.run_case(case, names, round_count)
                    results["rows"] += rows
                    print(model, dtype, case, {row["contender"]: row["ms_per_token"] for row in rows}, flush=True)
                    progress.update(task, advance=1, refresh=True)
    return results


def main(
    headline: Annotated[bool, typer.Option(help="Only the README's cases and the sampler: headline.json.")] = False,
    sampler_only: Annotated[bool, typer.Option("--sampler", help="Only the sampler's rows of headline.json.")] = False,
    quick: Annotated[bool, typer.Option(help="Two cases on gpt2, printed and not saved.")] = False,
    output_directory: Path = Path(__file__).parent / "results",
) -> None:
    if not sampler_only and find_reference_python() is None:
        raise SystemExit("transformers 4.55.4 is missing. Run `python benchmarks/make_reference.py` first.")
    if headline + quick + sampler_only > 1:
        raise SystemExit("Pass only one of --headline, --sampler and --quick.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sampler_only:
        results = json.loads((path := output_directory / "headline.json").read_text(encoding="utf-8"))
        with BenchmarkRunner(ModelSource(GPT2, "float32", "cpu")) as runner:
            harness.save_results(results | {"sampling": measure_sampler(runner)}, path)
        return
    if quick:
        run_plan({(GPT2, "float32"): SHORT})
        return
    harness.save_results(run_plan(HEADLINE_PLAN, include_sampler=True), output_directory / "headline.json")
    if not headline:
        harness.save_results(run_plan(EXTENDED_PLAN), output_directory / "cpu.json")


if __name__ == "__main__":
    typer.run(main)
