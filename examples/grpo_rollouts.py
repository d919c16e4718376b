"""Train a model to use short words with TRL's GRPO trainer, which gets its rollouts from fastdecode.

    pip install trl
    python examples/grpo_rollouts.py --steps 3 [--lora]

`create_rollout_function` is the part to copy into another training script.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import datasets
import huggingface_hub.constants
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import fastdecode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rain tides volcanoes magnets vaccines compilers inflation earthquakes glaciers batteries radio bees".split()
QUESTIONS = ("Explain {} to a child.", "What is the most important fact about {}?", "Write a sentence about {}.")

RolloutFunction = Callable[[list[Any], GRPOTrainer], dict[str, list[Any]]]


def create_rollout_function(llm: fastdecode.LLM) -> RolloutFunction:
    """The `rollout_func` of a `GRPOTrainer` that trains the model of `llm`, or a LoRA adapter on it."""

    def generate_rollouts(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        llm.update_weights(trainer.model)
        config = trainer.args
        # The trainer lists a prompt once for each of its rollouts. As one request, they share its prefill.
        groups = [list(group) for _, group in itertools.groupby(prompts)]
        params = [
            fastdecode.DecodingParams(
                n=len(group),
                max_new_tokens=config.max_completion_length,
                do_sample=True,
                temperature=config.temperature,
                top_k=config.top_k,
                top_p=config.top_p,
                min_p=config.min_p or 0.0,
                repetition_penalty=config.repetition_penalty,
                eos_token_id=trainer.eos_token_ids,
                seed=int(torch.randint(2**62, ())),  # the trainer seeds torch, differently in each process
                logprobs=0,
            )
            for group in groups
        ]
        results = llm.generate([group[0] for group in groups], params, progress_bar=False)
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(f"A rollout failed: {errors[0]}")
        rollouts = [(result.prompt_token_ids, output) for result in results for output in result.outputs]
        return {
            "prompt_ids": [prompt_ids for prompt_ids, _ in rollouts],
            "completion_ids": [output.token_ids for _, output in rollouts],
            "logprobs": [[entry.logprob for entry in output.logprobs] for _, output in rollouts],
        }

    return generate_rollouts


def compute_rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The fraction of each answer's words that have at most five characters."""
    answers = [completion[0]["content"].split() for completion in completions]
    return [sum(len(word) <= 5 for word in words) / max(1, len(words)) for words in answers]


def create_trainer(
    name: str, output_directory: Path, lora: bool = False, uses_fastdecode: bool = True, **overrides: Any
) -> GRPOTrainer:
    """A step samples 8 rollouts for one prompt, as TRL does by default. `overrides` are fields of `GRPOConfig`."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or the trainer sends a usage report
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    # Before the trainer, which replaces the model's `forward`.
    rollout_function = create_rollout_function(fastdecode.LLM(model, tokenizer)) if uses_fastdecode else None
    settings = {
        "num_generations": 8,
        "max_completion_length": 128,
        "learning_rate": 2e-4 if lora else 1e-5,
        "bf16": False,
        "use_cpu": device.type == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    peft_config = None
    if lora:
        import peft

        peft_config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    prompts = [[{"role": "user", "content": question.format(topic)}] for topic in TOPICS for question in QUESTIONS]
    return GRPOTrainer(
        model=model,
        reward_funcs=compute_rewards,
        args=GRPOConfig(output_dir=str(output_directory), **settings | overrides),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=peft_config,
        rollout_func=rollout_function,
    )


def main(
    model: str = MODEL,
    steps: Annotated[int, typer.Option(min=1)] = 3,
    lora: Annotated[bool, typer.Option(help="Train a LoRA adapter. Needs peft.")] = False,
    output_directory: Annotated[Path, typer.Option(help="Receives the trained model.")] = Path("grpo-output"),
) -> None:
    trainer = create_trainer(model, output_directory, lora, max_steps=steps)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
