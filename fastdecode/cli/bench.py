"""`fastdecode bench`."""

import json
import sys
from typing import Annotated, Any

from typer import Argument, Option

from fastdecode.cli import options

_DEFAULT_METHODS = ("greedy", "top-p", "contrastive-4")
_NO_REFERENCE_NOTE = (
    "Contrastive search has no baseline. Set FASTDECODE_REFERENCE_PYTHON to a Python that has transformers 4.55.4."
)


def run_command(
    model: Annotated[str, Argument(help="A Hugging Face Hub id or a directory.")],
    method: Annotated[
        list[str] | None,
        Option(
            help=f"greedy, top-k, top-p, beam or contrastive-K; repeatable. [default: {', '.join(_DEFAULT_METHODS)}]"
        ),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Rows per batch.")] = 1,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens per prompt.")] = 32,
    max_new_tokens: options.MaxNewTokens = 64,
    rounds: Annotated[int, Option(min=1, help="Interleaved runs per implementation; the fastest is reported.")] = 2,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Benchmark generate and Decoder on a model, against transformers and other installed baselines."""
    from fastdecode.bench.cases import BenchmarkCase

    cases = [BenchmarkCase(name, batch_size, prompt_tokens, max_new_tokens) for name in method or _DEFAULT_METHODS]

    from rich.console import Console
    from rich.progress import Progress

    from fastdecode.bench import harness
    from fastdecode.bench.model_source import ModelSource
    from fastdecode.bench.runner import SPECULATIVE, SUBPROCESS_BASELINES, BenchmarkRunner
    from fastdecode.cli import loading
    from fastdecode.models.loading import is_text_checkpoint

    loaded_model, tokenizer = loading.load_model(model, device, dtype)
    source = ModelSource(model, str(loaded_model.dtype).removeprefix("torch."), str(loaded_model.device))
    excluded = () if is_text_checkpoint(model) else SUBPROCESS_BASELINES
    with BenchmarkRunner(source, loaded_model, tokenizer) as runner:
        plan = []
        for case in cases:
            runner.check_context_length(case)  # fails here instead of in a worker process
            baselines = [name for name in runner.find_baselines(case) if name not in excluded]
            can_speculate = not case.is_contrastive and case.method != "beam"
            plan.append((case, [*baselines, "generate", "Decoder", *[SPECULATIVE] * can_speculate]))
        with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
            task = progress.add_task("Timing", total=rounds * sum(len(names) for _, names in plan))
            row_groups = [
                runner.run_case(case, names, rounds, lambda: progress.update(task, advance=1, refresh=True))
                for case, names in plan
            ]
    report = {
        "machine": harness.describe_machine(loaded_model.device),
        "floor_ms": harness.measure_weight_read_ms(loaded_model),
    }
    if as_json:
        print(json.dumps(report | {"rows": [row for rows in row_groups for row in rows]}, indent=1))
    else:
        _print_table(report, row_groups)
    if excluded:
        print(f"{' and '.join(excluded)} are not run on an adapter or a multimodal checkpoint.", file=sys.stderr)
    elif any(names[0] == "generate" for _, names in plan):
        print(_NO_REFERENCE_NOTE, file=sys.stderr)


def _print_table(report: dict[str, Any], row_groups: list[list[dict[str, Any]]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    headings = ("ms per\ntoken", "first\ntoken,\nms", "peak\nMB", "tokens\nper\npass", "speedup", "same\ntokens")
    label_columns = (Column(name, no_wrap=True) for name in ("method", "implementation"))
    table = Table(
        *label_columns,
        *(Column(name, justify="right", overflow="fold") for name in headings),
        box=None,
        padding=(0, 1, 0, 0),
    )
    for rows in row_groups:
        for row in rows:
            values = [
                "-" if row[key] is None else f"{row[key]:.1f}" for key in ("ms_per_token", "first_token_ms", "peak_mb")
            ]
            speedup = f"{rows[0]['ms_per_token'] / row['ms_per_token']:.2f}x"
            matching_rows = "-" if row is rows[0] else f"{row['same_rows']}/{row['batch']}"
            table.add_row(
                row["method"], row["contender"], *values, f"{row['tokens_per_pass']:.2f}", speedup, matching_rows
            )
    Console().print(table)
    print(f"{report['machine']['device']}. Reading the weights once takes {report['floor_ms']:.1f} ms.")
    print("Times include the prefill. Speedup and tokens are relative to each method's first row.")
    if any(row["tokens_per_pass"] > 1 for rows in row_groups for row in rows):
        print("The outputs ignore EOS and may loop, so speculation can gain more here than on real requests.")
