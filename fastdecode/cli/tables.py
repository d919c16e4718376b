"""Prints a comparison as tables. Control characters are always escaped, since they would break the layout."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fastdecode.cli.comparison import Comparison
from fastdecode.cli.terminal import escape_control_characters
from fastdecode.metrics import repeated_spans

# Each metric's heading and number of decimals.
_METRIC_FORMATS = {
    "rep_2": ("rep-2", 1),
    "rep_3": ("rep-3", 1),
    "rep_4": ("rep-4", 1),
    "diversity": ("diversity", 1),
    "coherence": ("coherence", 2),
    "tokens_per_second": ("tokens/s", 1),
}
HEADINGS = ("method", *(heading for heading, _ in _METRIC_FORMATS.values()))
_MIN_COLUMN_WIDTH = 38


def format_metric_rows(comparison: Comparison) -> list[list[str]]:
    return [
        [result.label, *(f"{result.metrics[name]:.{decimals}f}" for name, (_, decimals) in _METRIC_FORMATS.items())]
        for result in comparison.results
    ]


def format_legend(comparison: Comparison) -> str:
    caveat = ", which favours its own most likely tokens: choose another with --judge" * (
        comparison.judge == comparison.model
    )
    return (
        "rep-n is the percentage of word n-grams that are repeats, and diversity is 100 where there are none. "
        f"Coherence is the mean log-probability of a token under {escape_control_characters(comparison.judge)}{caveat}."
    )


def _highlight_repeats(text: str) -> Text:
    styled = Text(escape_control_characters(text))
    for start, end in repeated_spans(styled.plain):
        styled.stylize("red", start, end)
    return styled


def print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    results = comparison.results
    column_count = max(1, min(3, console.width // _MIN_COLUMN_WIDTH))
    for index, prompt in enumerate(comparison.prompts):
        console.print(escape_control_characters(prompt), style="bold")
        for group in (results[start : start + column_count] for start in range(0, len(results), column_count)):
            columns = (Column(result.label, ratio=1, overflow="fold") for result in group)
            table = Table(*columns, box=box.SQUARE, expand=True)
            table.add_row(*(_highlight_repeats(result.completions[index].text) for result in group))
            console.print(table)
        console.print()
    metric_columns = (Column(heading, justify="right", no_wrap=True) for heading in HEADINGS[1:])
    table = Table(HEADINGS[0], *metric_columns, box=None, pad_edge=False)
    for row in format_metric_rows(comparison):
        table.add_row(*row)
    console.print(table)
    console.print(f"\n{format_legend(comparison)}", style="dim")
