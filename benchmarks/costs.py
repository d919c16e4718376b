"""The cost of building and compiling a `Decoder`, and how time and memory scale: results/costs.json."""

from pathlib import Path
from typing import Any

import torch
import transformers

from fastdecode.bench import harness
from fastdecode.bench.cases import BenchmarkCase, build_prompts
from fastdecode.bench.measurement import measure_call
from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.runner import BenchmarkRunner

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALING_CASES = [BenchmarkCase("contrastive-4", *shape, 8) for shape in ((1, 400), (1, 4000), (3, 64), (30, 64))]


def measure_decoder_costs(runner: BenchmarkRunner) -> dict[str, Any]:
    case = BenchmarkCase("contrastive-4", 1, 32, 32)
    prompts = build_prompts(runner.corpus, case)
    runner.get_implementation("generate")(prompts, case.settings)  # pages the weights in
    construction = measure_call(lambda _: [[id(runner.get_implementation("Decoder"))]], torch.device("cpu"))
    compilation = runner.get_implementation("Decoder, compiled")(prompts, case.settings)
    rows = runner.run_case(case, ["generate", "Decoder", "Decoder, compiled"], 2)
    return {
        "model": runner.source.name,
        "make_seconds": round(construction.seconds, 1),
        "make_mb": construction.peak_bytes and round(construction.peak_bytes / 2**20),
        "compile_seconds": round(compilation.seconds - rows[2]["ms_per_token"] * case.output_length / 1e3),
        **{row["contender"]: round(row["ms_per_token"], 1) for row in rows},
        "same": all(row["same_rows"] for row in rows),
    }


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    results: dict[str, Any] = {"machine": harness.describe_machine(torch.device("cpu")), "decoder": [], "growth": []}
    for name in (GPT2, SMOLLM2):
        with BenchmarkRunner(ModelSource(name, "float32", "cpu")) as runner:
            results["decoder"].append(measure_decoder_costs(runner))
            for case in SCALING_CASES if name == SMOLLM2 else ():
                results["growth"] += runner.run_case(case, ["generate"], 1)
    harness.save_results(results, Path(__file__).parent / "results" / "costs.json")
