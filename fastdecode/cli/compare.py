"""`fastdecode compare`: its options and its output."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from fastdecode.cli import methods, options
from fastdecode.cli.prompt_file import read_prompts, resolve_prompt


def run_command(
    prompt: options.Prompt = None,
    input_path: Annotated[
        Path | None, Option("--input", help="A file of prompts: .jsonl, .json, or one prompt per line. - is stdin.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    chat: options.Chat = False,
    max_new_tokens: options.MaxNewTokens = 128,
    method_names: Annotated[
        list[str] | None, Option("--methods", help=f"[default: {','.join(methods.METHOD_NAMES)}]")
    ] = None,
    penalty_alpha: Annotated[
        list[str] | None, Option(help=f"For contrastive search; 0.4,0.6 sweeps it. [default: {methods.DEFAULT_ALPHA}]")
    ] = None,
    top_k: Annotated[
        list[str] | None, Option(help=f"For contrastive search; 3,5,8 sweeps it. [default: {methods.DEFAULT_TOP_K}]")
    ] = None,
    standardize: options.Standardize = False,
    judge: Annotated[str | None, Option(help="The model that scores coherence. [default: the model itself]")] = None,
    batch_size: Annotated[int, Option(min=1, help="Prompts per batch.")] = 8,
    seed: options.Seed = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of the tables.")] = False,
    report: Annotated[Path | None, Option(help="Also write an HTML report, with heat maps, to this file.")] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Run prompts through six decoding methods, and compare their texts, quality and speed."""
    alphas, top_ks = _parse_list("--penalty-alpha", penalty_alpha, float), _parse_list("--top-k", top_k, int)
    names = _parse_list("--methods", method_names, str) or list(methods.METHOD_NAMES)
    settings_by_label = methods.select_methods(names, alphas, top_ks)
    for flag, value in ("--penalty-alpha", alphas), ("--top-k", top_ks), ("--standardize", standardize):
        if value and not any(map(methods.is_contrastive, settings_by_label.values())):
            raise ValueError(f"{flag} is for contrastive search with alpha > 0 and k > 1, which is not selected.")
    if max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {max_new_tokens}.")
    prompts = _collect_prompts(prompt, input_path)

    from fastdecode.cli import html_report, loading, tables
    from fastdecode.cli.comparison import ComparisonRunner, NamedModel

    if report is not None:
        html_report.check_report_path(report)
    generator = NamedModel(model, *loading.load_model(model, device, dtype))
    judge_model = generator if judge is None else NamedModel(judge, *loading.load_model(judge, device, dtype))
    runner = ComparisonRunner(generator, judge_model, prompts, chat, max_new_tokens, batch_size, seed or 0)
    comparison = runner.run_methods(settings_by_label, standardize)
    if as_json:
        print(json.dumps(comparison.to_dict(), allow_nan=False))
    else:
        tables.print_comparison(comparison)
    if report is not None:
        report.write_text(html_report.render_report(comparison, runner.compute_similarities(comparison)), "utf-8")


def _parse_list[T](flag: str, arguments: list[str] | None, parse_value: Callable[[str], T]) -> list[T]:
    """A flag may be repeated, and each occurrence may have several comma-separated values."""
    text = ",".join(arguments or [])
    try:
        return [parse_value(part.strip()) for part in text.split(",")] if arguments else []
    except ValueError:
        raise ValueError(f"{flag} must be comma-separated {parse_value.__name__} values, got {text!r}.") from None


def _collect_prompts(prompt: str | None, path: Path | None) -> list[tuple[str, str]]:
    """Each prompt, preceded by its location for error messages."""
    if path is None and prompt is not None:
        return [("The prompt", resolve_prompt(prompt))]
    if path is None or prompt is not None:
        raise ValueError("Pass either a PROMPT or --input FILE.")
    records = read_prompts(path)
    if invalid := [record for record in records if record.error]:
        suffix = f" {len(invalid) - 1} more lines are invalid." if invalid[1:] else ""
        raise ValueError(f"{path}, line {invalid[0].line_number}: {invalid[0].error}{suffix}")
    if not records:
        raise ValueError(f"--input {path} has no prompts. Write one per line.")
    return [(f"{path}, line {record.line_number}", record.prompt) for record in records]
