"""The quality of each decoding method's text: the tables of docs/choosing.md.

    python benchmarks/quality.py paper prefixes.jsonl --texts ~/quality-texts
    python benchmarks/quality.py standardised prefixes.jsonl --texts ~/quality-texts

Each line of the file is an object with a "prefix", and may have its "human" continuation. Texts are saved batch by
batch, so an interrupted run resumes. Only the metrics go to benchmarks/results.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import transformers
import typer

import fastdecode
from fastdecode.cli import methods
from fastdecode.cli.comparison import NamedModel, complete_batch, compute_quality
from fastdecode.cli.loading import load_model

STANDARDISED = "standardised"
SETTINGS = {name: settings for name, (_, settings) in methods.BASELINES.items()}
SETTINGS["contrastive"] = SETTINGS[STANDARDISED] = methods.build_contrastive_method().settings
# gpt2-large's cache takes 90 MB a row in float32.
BATCH_SIZE, BEAM_BATCH_SIZE = 25, 10


@dataclass(frozen=True)
class Experiment:
    models: tuple[str, ...]
    methods: tuple[str, ...]
    prefix_count: int
    max_new_tokens: int


EXPERIMENTS = {
    "paper": Experiment(
        ("openai-community/gpt2-large",), ("contrastive", "greedy", "top-k", "nucleus", "beam", "typical"), 50, 200
    ),
    STANDARDISED: Experiment(
        ("openai-community/gpt2", "distilbert/distilgpt2"), ("nucleus", "contrastive", STANDARDISED), 24, 128
    ),
}


def iter_batches(directory: Path, method: str, prefixes: list[str]) -> Iterator[tuple[int, list[str], Path]]:
    """Each batch's start index, prefixes and file."""
    size = BEAM_BATCH_SIZE if method == "beam" else BATCH_SIZE
    for start in range(0, len(prefixes), size):
        yield start, prefixes[start : start + size], directory / f"{method}-{start:04}.json"


def save_json(path: Path, data: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(data, indent=2) + "\n")
    path.with_suffix(".part").replace(path)
    typer.echo(f"wrote {path}", err=True)


def load_texts(path: Path, prefixes: list[str]) -> list[str] | None:
    saved = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return saved["texts"] if saved.get("prefixes") == prefixes else None


def generate_texts(name: str, experiment: Experiment, prefixes: list[str], directory: Path, device: str) -> None:
    missing = [
        (method, *batch)
        for method in experiment.methods
        for batch in iter_batches(directory, method, prefixes)
        if load_texts(batch[2], batch[1]) is None
    ]
    if not missing:
        return
    model, tokenizer = load_model(name, device, "float32")
    stats = fastdecode.calibrate(model) if STANDARDISED in experiment.methods else None
    decoder = fastdecode.Decoder(model)
    generator = NamedModel(name, model, tokenizer)
    for method, start, batch, path in missing:
        overrides = {
            "max_new_tokens": experiment.max_new_tokens,
            "hidden_stats": stats if method == STANDARDISED else None,
        }
        torch.manual_seed(start)
        outputs = complete_batch(
            decoder.generate, generator, tokenizer(batch)["input_ids"], SETTINGS[method] | overrides
        )
        save_json(path, {"prefixes": batch, "texts": [output.text for output in outputs]})


def score_methods(
    judge: NamedModel, experiment: Experiment, rows: list[dict[str, Any]], directory: Path
) -> dict[str, Any]:
    """The metrics of every method whose texts are complete."""
    prefixes = [row["prefix"] for row in rows]
    texts = {}
    for method in experiment.methods:
        parts = [load_texts(path, batch) for _, batch, path in iter_batches(directory, method, prefixes)]
        if None in parts:
            typer.echo(f"{method} is skipped: its texts in {directory} are not complete", err=True)
        else:
            texts[method] = [text for part in parts for text in part or []]
    if experiment is EXPERIMENTS["paper"] and all("human" in row for row in rows):
        texts["human"] = [row["human"] for row in rows]
    return {method: get_metrics(judge, prefixes, outputs, directory) for method, outputs in texts.items()}


def get_metrics(judge: NamedModel, prefixes: list[str], texts: list[str], directory: Path) -> dict[str, float]:
    key = hashlib.sha256(json.dumps([judge.name, prefixes, texts]).encode()).hexdigest()[:16]
    if not (path := directory / f"figures-{key}.json").exists():
        save_json(path, {name: round(value, 3) for name, value in compute_quality(judge, prefixes, texts).items()})
    return json.loads(path.read_text())


def format_table(model: str, metrics_by_method: dict[str, dict[str, float]]) -> str:
    rows = [[model, *metrics_by_method], ["---"] * (1 + len(metrics_by_method))]
    for name, decimals in ("diversity", 1), ("coherence", 2):
        rows.append([name, *(f"{values[name]:.{decimals}f}" for values in metrics_by_method.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(
    table: Literal["paper", "standardised"],
    path: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="JSON Lines of prefixes.")],
    texts: Annotated[Path, typer.Option(help="The directory for the generated texts.")],
    phase: Literal["generate", "score", "both"] = "both",
    count: Annotated[int | None, typer.Option(min=1, help="Prefixes to use. [default: the table's own]")] = None,
    judge: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "cpu",
    results: Path = Path(__file__).parent / "results",
) -> None:
    experiment = EXPERIMENTS[table]
    lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    rows = [json.loads(line) for line in lines[: count or experiment.prefix_count]]
    directories = {name: texts / name.split("/")[-1] for name in experiment.models}
    if phase != "score":
        for name, directory in directories.items():
            generate_texts(name, experiment, [row["prefix"] for row in rows], directory, device)
    if phase != "generate":
        judge_model = NamedModel(judge, *load_model(judge, device, "float32"))
        models = {
            name: score_methods(judge_model, experiment, rows, directory) for name, directory in directories.items()
        }
        record = {
            "prefixes": len(rows),
            "max_new_tokens": experiment.max_new_tokens,
            "judge": judge,
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "models": models,
        }
        save_json(results / f"quality_{table}.json", record)
        typer.echo("\n".join(format_table(name, metrics_by_method) for name, metrics_by_method in models.items()))


if __name__ == "__main__":
    typer.run(main)
