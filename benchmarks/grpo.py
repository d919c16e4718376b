"""Rollout collection in examples/grpo_rollouts.py, against TRL's default: the table of docs/training.md.

    python -m benchmarks.grpo [--quick]

The model trains on fastdecode's rollouts. At each step, TRL's default generation also runs on the same prompts and
weights, and the order of the two alternates. fastdecode's time includes `update_weights`.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import trl
import typer

from examples import grpo_rollouts
from fastdecode.bench import harness

Row = dict[str, Any]


def compute_logprob_error(trainer: Any, rollouts: dict[str, list[Any]]) -> float:
    """The largest difference between the rollouts' logprobs and those of the trainer's own forward pass."""
    errors = []
    for prompt_ids, completion_ids, logprobs in zip(*rollouts.values(), strict=True):
        input_ids = torch.tensor([prompt_ids + completion_ids], device=trainer.model.device)
        with torch.no_grad():
            arguments = trainer.model, input_ids, torch.ones_like(input_ids), len(completion_ids)
            expected = trainer._get_per_token_logps_and_entropies(*arguments)[0][0]
        errors.append((expected.cpu() - torch.tensor(logprobs)).abs().max())
    return torch.stack(errors).max().item()


def measure_steps(trainer: Any, measures_baseline: bool = True) -> list[Row]:
    """Trains, and returns a row for each step."""
    rows, generate_rollouts = [], trainer.rollout_func

    def generate_default_rollouts(prompts: list[Any], _: Any) -> dict[str, list[Any]]:
        """The two calls that the trainer makes when it has no `rollout_func`."""
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        return {"completion_ids": trainer._generate_single_turn(prompt_ids, images, trainer.num_generations)[0]}

    def measure_rollouts(prompts: list[Any], _: Any) -> dict[str, list[Any]]:
        functions = [("fastdecode", generate_rollouts)] + [("trl", generate_default_rollouts)] * measures_baseline
        row, rollouts = {"step": trainer.state.global_step, "rollouts": len(prompts)}, {}
        for name, function in functions[:: -1 if len(rows) % 2 else 1]:
            start = time.perf_counter()
            rollouts[name] = function(prompts, trainer)
            row[f"{name}_seconds"] = round(time.perf_counter() - start, 3)
            row[f"{name}_tokens"] = sum(map(len, rollouts[name]["completion_ids"]))
        rows.append(row | {"logprob_error": compute_logprob_error(trainer, rollouts["fastdecode"])})
        return rollouts["fastdecode"]

    trainer.rollout_func = measure_rollouts
    trainer.train()
    return rows


def main(
    model: str = grpo_rollouts.MODEL,
    steps: Annotated[int, typer.Option(min=1)] = 4,
    quick: Annotated[bool, typer.Option(help="A smoke test with 4 tokens. It is not saved.")] = False,
    output: Path = Path(__file__).parent / "results" / "grpo.json",
) -> None:
    overrides = {"max_completion_length": 4, "max_steps": 2} if quick else {}
    with tempfile.TemporaryDirectory() as directory:
        settings = {"max_steps": steps, "disable_tqdm": True, "logging_strategy": "no"} | overrides
        trainer = grpo_rollouts.create_trainer(model, Path(directory), **settings)
        rows = measure_steps(trainer)
    print(*map(json.dumps, rows), sep="\n")
    if not quick:
        machine = harness.describe_machine(trainer.model.device)
        machine["versions"]["trl"] = trl.__version__
        harness.save_results({"machine": machine, "model": model, "rows": rows}, output)


if __name__ == "__main__":
    typer.run(main)
