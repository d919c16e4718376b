"""Whole generations against transformers: `pytest benchmarks/test_generation.py`.

pytest-benchmark runs one implementation after another. The published figures come from wide.py, which interleaves them.
"""

import pytest

from fastdecode.bench.cases import BenchmarkCase, build_prompts
from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.runner import BenchmarkRunner


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def runner(request, device):
    with BenchmarkRunner(ModelSource(request.param, "float32", device)) as runner:
        yield runner


@pytest.mark.parametrize("implementation", ["transformers", "generate", "Decoder"])
@pytest.mark.parametrize("prompt_length", [32, 512])
@pytest.mark.parametrize("method", ["contrastive-4", "greedy", "top-p"])
def test_generation(benchmark, runner, method, prompt_length, implementation):
    case = BenchmarkCase(method, 1, prompt_length, 64)
    if implementation == "transformers":
        implementation = next(iter(runner.find_baselines(case)), None) or pytest.skip(
            "run benchmarks/make_reference.py first"
        )
    benchmark.group = f"{runner.source.name}, {method}, {prompt_length}-token prompt"
    arguments = build_prompts(runner.corpus, case), case.settings
    measurement = benchmark.pedantic(runner.get_implementation(implementation), arguments, rounds=2)
    assert measurement.output_ids == runner.get_implementation("generate")(*arguments).output_ids
