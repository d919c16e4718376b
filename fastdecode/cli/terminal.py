"""Writes untrusted text, such as model output, so that a terminal does not execute its control characters."""

import re
import sys
from typing import TextIO

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # C0 except tab and newline, DEL, and C1


def escape_control_characters(text: str) -> str:
    """Replace each control character by its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def write_text(text: str, stream: TextIO) -> None:
    """Write and flush `text`: escaped if `stream` is a terminal, otherwise unchanged."""
    stream.write(escape_control_characters(text) if stream.isatty() else text)
    stream.flush()


def print_diagnostic(message: str) -> None:
    write_text(f"{message}\n", sys.stderr)


def print_json_line(json_text: str, stream: TextIO) -> None:
    """JSON encoders leave DEL and C1 characters unescaped. On a terminal they are written as JSON escapes."""
    if stream.isatty():
        json_text = _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text)
    print(json_text, file=stream, flush=True)
