"""A hybrid, a mixture of experts and a latent-attention model of about 300M random weights, in float32.

    python benchmarks/model_families.py [--family hybrid ...] [--quick]

Greedy search is timed against transformers, without speculation, and contrastive search against the copied cache.
The implementations alternate in each round, and the fastest round counts. Times include the prefill.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode
from fastdecode.bench import harness

RESULTS_PATH = Path(__file__).resolve().parent / "results" / "model_families.json"
VOCAB_SIZE = 32_000
LENGTHS = [(32, 64), (512, 32)]  # of the prompt and the output
CONFIGS: dict[str, dict[str, Any]] = {
    "hybrid": {  # three gated delta rule layers for each attention layer
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "num_hidden_layers": 16,
        "intermediate_size": 2560,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
    },
    "latent": {  # DeepSeek-V3's latent and head sizes, with dense MLPs
        "model_type": "deepseek_v3",
        "hidden_size": 1024,
        "num_hidden_layers": 14,
        "first_k_dense_replace": 14,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 768,
    },
}


def build_model(family: str, device: torch.device, quick: bool) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **CONFIGS[family] | ({"num_hidden_layers": 4} if quick else {}), vocab_size=VOCAB_SIZE
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def compare_functions(
    functions: list[Any], inputs: dict[str, Any], output_length: int, round_count: int
) -> tuple[list[float], bool]:
    """Each function's milliseconds per token, and whether they give the same tokens."""
    device, outputs = inputs["input_ids"].device, []

    def measure_ms(function: Any) -> float:
        call = functools.partial(function, **inputs, max_new_tokens=output_length)
        return 1e3 * harness.measure_min_seconds(lambda: outputs.append(call().tolist()), device, 1) / output_length

    rounds = [list(map(measure_ms, functions)) for _ in range(round_count)]
    return [min(times) for times in zip(*rounds, strict=True)], all(output == outputs[0] for output in outputs)


def measure_model(model: Any, lengths: list[tuple[int, int]], round_count: int) -> Iterator[dict[str, Any]]:
    for prompt_length, output_length in lengths:
        token_ids = torch.randint(VOCAB_SIZE, (1, prompt_length)).to(model.device)
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        positions = torch.arange(prompt_length, device=model.device)[
            None
        ]  # as an argument, they select the copied cache
        search = functools.partial(fastdecode.generate, model, penalty_alpha=0.6, top_k=4)
        for method, *functions in (
            ("greedy", model.generate, functools.partial(fastdecode.generate, model, speculate=False)),
            ("contrastive", functools.partial(search, position_ids=positions), search),
        ):
            (baseline_ms, ms), same_tokens = compare_functions(functions, inputs, output_length, round_count)
            yield {
                "method": method,
                "prompt_length": prompt_length,
                "output_length": output_length,
                "baseline_ms_per_token": round(baseline_ms, 2),
                "ms_per_token": round(ms, 2),
                "speedup": round(baseline_ms / ms, 2),
                "same_tokens": same_tokens,
            }


def main(
    family: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(CONFIGS)}. [default: all]")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 2,
    device: str = "cpu",
    quick: Annotated[bool, typer.Option(help="A smoke test with four layers, which is not saved.")] = False,
    output: Path = RESULTS_PATH,
) -> None:
    if unknown := set(family or ()) - CONFIGS.keys():
        raise typer.BadParameter(f"--family must be one of {', '.join(CONFIGS)}, got {', '.join(unknown)}.")
    rows = []
    for name in family or CONFIGS:
        model = build_model(name, torch.device(device), quick)
        if (route := fastdecode.explain(model)).path != "shared cache":
            raise RuntimeError(f"The {name} model must take the shared cache, got {route}.")
        list(measure_model(model, [(8, 4)], 1))  # compiles the kernels
        description = {"family": name, "model_type": model.config.model_type, "parameters": model.num_parameters()}
        for row in measure_model(model, [(8, 4)] if quick else LENGTHS, 1 if quick else rounds):
            rows.append(description | row)
            print(json.dumps(rows[-1]), flush=True)
    if not quick:
        harness.save_results({"machine": harness.describe_machine(torch.device(device)), "rows": rows}, output)


if __name__ == "__main__":
    typer.run(main)
