"""`LLM.generate` on a CPU in float32: against transformers' `generate_batch`, and on ten times the prompts.

    python benchmarks/offline.py --part baseline
    python benchmarks/offline.py --part scaling [--layers 30]

The prompts are distinct slices of English text, and decoding is greedy. The scaling part runs only the model's first
layers by default, so that any cost that grows with the number of prompts is a larger share of the time.
"""

import enum
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

import fastdecode
from fastdecode.bench import harness
from fastdecode.bench.cases import slice_corpus, tokenize_corpus

PROMPT_COUNT, PROMPT_LENGTHS, MAX_NEW_TOKENS = 500, (4, 64), 24  # prompt lengths are log-uniform
SCALING_FACTOR, SCALING_LAYER_COUNT = 10, 2

Row = dict[str, Any]
TokenIds = list[list[int]]


class Part(enum.StrEnum):
    BASELINE = "baseline"
    SCALING = "scaling"


def build_prompts(corpus: list[int], count: int) -> TokenIds:
    rng = random.Random(0)
    starts = rng.sample(range(len(corpus)), count)
    lengths = (round(math.exp(rng.uniform(*map(math.log, PROMPT_LENGTHS)))) for _ in starts)
    return [slice_corpus(corpus, start, length) for start, length in zip(starts, lengths, strict=True)]


def measure_seconds(function: Callable[[], TokenIds]) -> tuple[float, TokenIds]:
    start = time.perf_counter()
    output_ids = function()
    return round(time.perf_counter() - start, 2), output_ids


def measure_llm(model: Any, prompts: TokenIds) -> tuple[float, TokenIds]:
    """On a new `LLM`, so that no run profits from the caches of an earlier one."""
    llm, params = fastdecode.LLM(model), fastdecode.DecodingParams(max_new_tokens=MAX_NEW_TOKENS)
    llm.generate([1, 2, 3], fastdecode.DecodingParams(max_new_tokens=2), progress_bar=False)  # loads the kernels
    return measure_seconds(
        lambda: [result.outputs[0].token_ids for result in llm.generate(prompts, params, progress_bar=False)]
    )


def measure_generate_batch(
    model: Any, prompts: TokenIds, batch_tokens: int, block_count: int
) -> tuple[float, TokenIds]:
    generation_config = transformers.GenerationConfig(
        max_new_tokens=MAX_NEW_TOKENS, eos_token_id=model.generation_config.eos_token_id, pad_token_id=0
    )
    config = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=block_count, max_batch_tokens=batch_tokens)

    def generate_outputs() -> TokenIds:
        outputs = model.generate_batch(prompts, generation_config, config).values()
        output_ids = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
        return [output_ids[tuple(prompt)] for prompt in prompts]

    return measure_seconds(generate_outputs)


def measure_baseline(model: Any, prompts: TokenIds, batch_tokens: int, block_count: int) -> Row:
    """`LLM` runs before and after transformers."""
    first_seconds, output_ids = measure_llm(model, prompts)
    baseline_seconds, expected_ids = measure_generate_batch(model, prompts, batch_tokens, block_count)
    return {
        "seconds": [first_seconds, measure_llm(model, prompts)[0]],
        "transformers_seconds": baseline_seconds,
        "transformers_config": {"max_batch_tokens": batch_tokens, "num_blocks": block_count},
        "output_tokens": sum(map(len, output_ids)),
        "same_outputs": sum(actual == expected for actual, expected in zip(output_ids, expected_ids, strict=True)),
    }


def measure_scaling(model: Any, prompts: TokenIds) -> Row:
    """Two different tenths of the prompts run before and after all of them."""
    count = len(prompts) // SCALING_FACTOR
    seconds = [measure_llm(model, subset)[0] for subset in (prompts[:count], prompts, prompts[-count:])]
    ratio = round(seconds[1] / statistics.mean(seconds[::2]), 2)
    return {"seconds": seconds[::2], "scaled_seconds": seconds[1], "ratio": ratio}


def main(
    part: Annotated[Part, typer.Option()],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    layers: Annotated[int | None, typer.Option(min=1, help="Run only this many of the model's layers.")] = None,
    batch_tokens: Annotated[int, typer.Option(help="transformers' max_batch_tokens.")] = 128,
    blocks: Annotated[int, typer.Option(help="transformers' num_blocks, of 32 tokens.")] = 96,
    quick: Annotated[bool, typer.Option(help="A smoke test with 4 prompts, which is not saved.")] = False,
    output: Path = Path(__file__).parent / "results" / "offline.json",
) -> None:
    layers = layers or (SCALING_LAYER_COUNT if part == Part.SCALING or quick else None)
    overrides = {} if layers is None else {"num_hidden_layers": layers}
    transformers.logging.set_verbosity_error()  # it would list the weights of the unused layers
    loaded_model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32", **overrides)
    corpus, count = tokenize_corpus(transformers.AutoTokenizer.from_pretrained(model)), 4 if quick else PROMPT_COUNT
    row: Row = {"model": model, "layers": loaded_model.config.num_hidden_layers, "prompts": count}
    if part == Part.BASELINE:
        row |= measure_baseline(loaded_model, build_prompts(corpus, count), batch_tokens, blocks)
    else:
        row |= measure_scaling(loaded_model, build_prompts(corpus, SCALING_FACTOR * count))
    print(json.dumps(row))
    if not quick:
        results = json.loads(output.read_text(encoding="utf-8")) if output.exists() else {}
        harness.save_results(results | {"machine": harness.describe_machine(torch.device("cpu")), part: row}, output)


if __name__ == "__main__":
    typer.run(main)
