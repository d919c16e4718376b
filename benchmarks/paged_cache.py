"""The paged KV cache and prefix caching on a CPU in float32, optionally against another checkout of fastdecode.

    python benchmarks/paged_cache.py --baseline ../fastdecode-0.1.0 [--part mix --part prefix ...]

Each version runs in its own process, and the versions alternate in each round. The parts that were run replace their
entries in results/paged_cache.json.
"""

import contextlib
import dataclasses
import enum
import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import httpx
import torch
import transformers
import typer

from fastdecode.bench import harness
from fastdecode.bench.cases import HEADLINE_CASES, build_prompts, slice_corpus, tokenize_corpus
from fastdecode.bench.server import start_server
from fastdecode.bench.worker import WorkerProcess

DIRECTORY = Path(__file__).resolve().parent
LONG_PROMPT_LENGTHS = (4000, 1500, 800, 400)  # the other 28 prompts of the mix are log-uniform from 20 to 200 tokens

Row = dict[str, Any]


class Part(enum.StrEnum):
    MIX = "mix"
    PREFIX = "prefix"
    FORK = "fork"
    HEADLINE = "headline"


@dataclasses.dataclass
class Benchmark:
    model: str
    checkouts: dict[str, Path]  # by version
    workers: dict[str, WorkerProcess]
    corpus: list[int]
    round_count: int | None
    length_divisor: int

    def scale_length(self, length: int) -> int:
        return max(3, length // self.length_divisor)

    def run_rounds(self, measure: Callable[[str, int], Row], key: str, default_round_count: int = 2) -> list[Row]:
        """One row per version, from the round with the lowest `key`. `measure` takes the version and round index."""
        rounds: dict[str, list[Row]] = {version: [] for version in self.checkouts}
        for round_index in range(self.round_count or default_round_count):
            for version in self.checkouts:
                rounds[version].append(measure(version, round_index))
        output_ids = {version: [row.pop("output_ids", None) for row in rows] for version, rows in rounds.items()}
        results = []
        for version, rows in rounds.items():
            result = {"version": version, **min(rows, key=lambda row: row[key]), "rounds": [row[key] for row in rows]}
            if version == "current" and output_ids.get("baseline", [None])[0]:
                pairs = list(zip(output_ids["baseline"][0], output_ids["current"][0], strict=True))
                result["same_rows"] = f"{sum(expected == actual for expected, actual in pairs)}/{len(pairs)}"
            results.append(result)
        return results

    def run_requests(self, request: list[Any], key: str, default_round_count: int = 2) -> list[Row]:
        return self.run_rounds(lambda version, _: self.workers[version].send_request(request), key, default_round_count)

    def measure_mix(self) -> list[Row]:
        generator = random.Random(0)
        lengths = [20, *(round(20 * 10 ** generator.random()) for _ in range(27)), *LONG_PROMPT_LENGTHS]
        generator.shuffle(lengths)
        prompts = [slice_corpus(self.corpus, 499 * i, self.scale_length(length)) for i, length in enumerate(lengths)]
        return self.run_requests(["measure_mix", prompts, self.scale_length(64)], "seconds", default_round_count=1)

    def measure_prefix(self) -> list[Row]:
        prefix = slice_corpus(self.corpus, 0, self.scale_length(1500))
        prompts = [prefix + slice_corpus(self.corpus, start, self.scale_length(16)) for start in (5000, 6000)]
        rows = self.run_requests(["measure_prefix", prompts], "warm_ms")
        return [row | {"cold_over_warm": round(row["cold_ms"] / row["warm_ms"], 1)} for row in rows]

    def measure_fork(self) -> list[Row]:
        """Over HTTP, where every version has `n`. Each request has its own prompt, so none hits the prefix cache."""

        def time_completion(url: str, n: int, prompt: list[int], output_length: int) -> float:
            body = {"prompt": prompt, "n": n, "max_tokens": output_length, "ignore_eos": True, "temperature": 1}
            start = time.perf_counter()
            response = httpx.post(f"{url}/v1/completions", json=body | {"seed": 0}, timeout=600, trust_env=False)
            if (count := response.raise_for_status().json()["usage"]["completion_tokens"]) != n * output_length:
                raise RuntimeError(f"{url} generated {count} tokens, expected {n * output_length}.")
            return round(time.perf_counter() - start, 3)

        def measure_round(version: str, round_index: int) -> Row:
            row = {}
            for n in (1, 8):
                prompt = slice_corpus(self.corpus, 1000 * round_index + 60 * n, self.scale_length(500))
                row[f"n{n}_seconds"] = time_completion(urls[version], n, prompt, self.scale_length(32))
            return row | {"n8_over_n1": round(row["n8_seconds"] / row["n1_seconds"], 2)}

        with contextlib.ExitStack() as stack:
            urls = {}
            for version, checkout in self.checkouts.items():
                # -P keeps the working directory off sys.path.
                command = [sys.executable, "-P", "-m", "fastdecode", "serve", self.model, "--device", "cpu"]
                environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'kernels'}"}
                urls[version] = stack.enter_context(start_server(command, environment))
                time_completion(urls[version], 8, [3, 4, 5], 2)
            return self.run_rounds(measure_round, "n8_seconds")

    def measure_headline(self) -> list[Row]:
        rows = []
        for case in HEADLINE_CASES:
            lengths = {name: self.scale_length(getattr(case, name)) for name in ("prompt_length", "output_length")}
            warmup_case = dataclasses.replace(case, prompt_length=8, output_length=2)
            case = dataclasses.replace(case, **lengths)
            for interface in ("generate", "Decoder"):
                warmup, request = (
                    ["measure_generate", interface, build_prompts(self.corpus, each), each.settings]
                    for each in (warmup_case, case)
                )
                for worker in self.workers.values():
                    worker.send_request(warmup)
                labels = dataclasses.asdict(case) | {"interface": interface}
                rows += [labels | row for row in self.run_requests(request, "ms_per_token")]
        return rows


def main(
    baseline: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="Another checkout.")] = None,
    part: Annotated[list[Part] | None, typer.Option(help="Repeatable. [default: all]")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="[default: 1 for mix, otherwise 2]")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quick: Annotated[bool, typer.Option(help="A smoke test with a 20th of the lengths, which is not saved.")] = False,
    output: Path = DIRECTORY / "results" / "paged_cache.json",
) -> None:
    checkouts = ({"baseline": baseline.resolve()} if baseline else {}) | {"current": DIRECTORY.parent}
    corpus = tokenize_corpus(transformers.AutoTokenizer.from_pretrained(model))
    results = json.loads(output.read_text(encoding="utf-8")) if output.exists() else {}
    results |= {"machine": harness.describe_machine(torch.device("cpu")), "model": model}
    with contextlib.ExitStack() as stack:
        workers = {}
        for version, checkout in checkouts.items():
            command = [sys.executable, "-P", str(DIRECTORY / "paged_cache_worker.py"), str(checkout), model]
            workers[version] = stack.enter_context(contextlib.closing(WorkerProcess(version, command)))
        for worker in workers.values():
            worker.send_request(["wait_until_ready"])
        benchmark = Benchmark(model, checkouts, workers, corpus, rounds, 20 if quick else 1)
        for name in part or Part:
            results[name.value] = getattr(benchmark, f"measure_{name}")()
            for row in results[name.value]:
                print(name, json.dumps(row), flush=True)
            if not quick:
                harness.save_results(results, output)


if __name__ == "__main__":
    typer.run(main)
