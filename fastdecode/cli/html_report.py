"""Renders a comparison as a self-contained HTML page."""

import base64
import io
import os
from collections.abc import Iterable
from html import escape
from pathlib import Path

from torch import Tensor

from fastdecode.cli.comparison import Comparison
from fastdecode.cli.tables import HEADINGS, format_legend, format_metric_rows
from fastdecode.cli.terminal import escape_control_characters
from fastdecode.metrics import plot_similarity, repeated_spans
from fastdecode.metrics.arguments import import_optional

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
.metrics { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #8885 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% }
blockquote { margin: 1rem 0; padding-inline-start: .8rem; border-inline-start: 3px solid #888 }
blockquote, article p { white-space: pre-wrap; overflow-wrap: anywhere }
.texts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)) }
article { border: 1px solid #8885; border-radius: 6px; padding: .6rem .9rem }
article h3, article p { margin: .2rem 0; font-size: 1rem }
mark { background: #f5a62355; color: inherit }
</style>"""


def check_report_path(path: Path) -> None:
    """Fail before the generation starts, not after it."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--report cannot write to {path}. Pass a file in an existing, writable directory.")
    try:
        import_optional("matplotlib", "matplotlib")
    except ImportError as error:
        raise ValueError(f"--report requires matplotlib: {error}") from None


def render_report(comparison: Comparison, similarities: dict[str, Tensor]) -> str:
    title = escape(f"Decoding methods on {comparison.model}")
    parts = [
        _HEAD,
        f"<title>{title}</title>\n<h1>{title}</h1>",
        f'<div class="metrics"><table>{_render_row("th", HEADINGS)}',
        *(_render_row("td", row) for row in format_metric_rows(comparison)),
        f"</table></div>\n<p>{escape(format_legend(comparison))} "
        "<mark>Marked</mark> text repeats four words or more.</p>",
        "<h2>Token similarity</h2>",
        "<p>The cosine between the last hidden states of each pair of tokens, for the first prompt. Bright "
        "lines beside the diagonal are loops. A uniformly bright map means that the penalty is nearly constant.</p>",
        f'<img alt="A heat map of token similarity for each method" src="{_encode_heat_maps(similarities)}">',
    ]
    for index, prompt in enumerate(comparison.prompts):
        escaped_prompt = escape(escape_control_characters(prompt))
        parts.append(f'<h2>Prompt {index + 1}</h2>\n<blockquote dir="auto">{escaped_prompt}</blockquote>')
        parts.append('<div class="texts">')
        for result in comparison.results:
            text = _mark_repeats(escape_control_characters(result.completions[index].text))
            parts.append(f'<article><h3>{escape(result.label)}</h3><p dir="auto">{text}</p></article>')
        parts.append("</div>")
    return "\n".join(parts) + "\n</html>\n"


def _render_row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _mark_repeats(text: str) -> str:
    parts: list[str] = []
    offset = 0
    for start, end in repeated_spans(text):
        parts += escape(text[offset:start]), f"<mark>{escape(text[start:end])}</mark>"
        offset = end
    return "".join(parts) + escape(text[offset:])


def _encode_heat_maps(similarities: dict[str, Tensor]) -> str:
    image = io.BytesIO()
    plot_similarity(similarities).savefig(image, format="png", dpi=100)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
