"""Reads prompts from JSON Lines, a JSON array, or text with one prompt per line."""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from fastdecode.cli.json_text import DECODER, format_json
from fastdecode.tokenization.conversation import is_conversation

STDIN_NAME = "-"

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_INVALID_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL as in UTF-16, and bytes that failed to decode
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_SEPARATORS = re.compile(r"[\s,]*")
_MAX_JSON_DEPTH = 100  # far below the recursion limit, which `format_json` must not reach
_NOT_UTF8 = "it is not UTF-8 text: it has an invalid byte or a NUL. Save the file as UTF-8."
_EXAMPLE = 'such as {"prompt": "Hello"}'
_PROMPT_TYPES = {
    "prompt": (lambda value: isinstance(value, (str, list)), "string, or a list of token ids or of messages"),
    "messages": (is_conversation, "list of messages"),
    "prompt_token_ids": (lambda value: isinstance(value, list) and not is_conversation(value), "list of token ids"),
}


class PromptRecord(NamedTuple):
    line_number: int  # 1-based; the first line of a multi-line record
    prompt: Any  # a string, token ids or messages; empty if `error` is set
    fields: dict[str, Any]  # every field of the record, including the prompt
    error: str | None = None


def list_prompt_fields(fields: dict[str, Any]) -> list[str]:
    """The names in `fields` that hold a prompt. The first of them is used."""
    return [name for name in _PROMPT_TYPES if fields.get(name) is not None]


def resolve_prompt(argument: str) -> str:
    """The PROMPT argument or, if it is `-`, the content of stdin without its final newline."""
    return _read_text(Path(argument)).removesuffix("\n") if argument == STDIN_NAME else argument


def read_prompts(path: Path) -> list[PromptRecord]:
    """The records of a UTF-8 file, or of stdin if `path` is `-`. An invalid record has an `error`."""
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise ValueError(f"Cannot read prompts from the table {path}. Save it as .jsonl, or one prompt per line.")
    text = _read_text(path)
    is_json = suffix in _JSON_SUFFIXES or (str(path) == STDIN_NAME and bool(_JSON_START.match(text)))
    if is_json and (records := _parse_document(path, text)) is not None:
        return records
    parse_line = _parse_json_line if is_json else _parse_text_line
    return [
        PromptRecord(number, "", {}, _NOT_UTF8) if _INVALID_TEXT.search(line) else parse_line(number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def _read_text(path: Path) -> str:
    is_stdin = str(path) == STDIN_NAME
    source = sys.stdin.fileno() if is_stdin else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=not is_stdin) as file:
        return file.read()


def _parse_document(path: Path, text: str) -> list[PromptRecord] | None:
    """The records of one JSON array, or of a sequence of indented objects. None if `text` is JSON Lines."""
    content = text.lstrip()
    first_line = content.partition("\n")[0].rstrip()
    is_array = content.startswith("[")
    if is_array and first_line.endswith("]") and len(content.rstrip()) > len(first_line):
        return None  # JSON Lines whose first line is an array
    if not is_array and not re.match(r'\{ *\n\s*"', content):
        return None
    records, line_number, counted_offset = [], 1, 0
    offset = len(text) - len(content) + is_array
    end = len(text.rstrip()) - is_array
    try:
        if is_array:
            DECODER.decode(text)  # validates the separators, which the loop skips
        while (offset := _SEPARATORS.match(text, offset).end()) < end:  # type: ignore[union-attr]
            line_number += text.count("\n", counted_offset, offset)
            counted_offset = offset
            value, offset = DECODER.raw_decode(text, offset)
            if _INVALID_TEXT.search(text, counted_offset, offset):
                records.append(PromptRecord(line_number, "", {}, _NOT_UTF8))
            else:
                records.append(_build_record(line_number, {"prompt": value} if isinstance(value, str) else value))
    except (ValueError, RecursionError) as error:
        cause = _NOT_UTF8 if "\0" in text else f"it is not valid JSON ({error})."
        raise ValueError(f"Cannot read prompts from {path}: {cause}") from None
    return records


def _parse_json_line(line_number: int, line: str) -> PromptRecord:
    try:
        return _build_record(line_number, DECODER.decode(line))
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
    except (ValueError, RecursionError) as error:  # an integer or a nesting depth beyond Python's limits
        cause = str(error)
    return PromptRecord(line_number, "", {}, f"it is not valid JSON ({cause}). Write one object per line, {_EXAMPLE}.")


def _parse_text_line(line_number: int, line: str) -> PromptRecord:
    fields = _parse_json_line(line_number, line).fields if line.lstrip().startswith("{") else {}
    if names := list_prompt_fields(fields):
        error = f'it is JSON with the field "{names[0]}", in a text file. Name the file *.jsonl.'
        return PromptRecord(line_number, "", fields, error)
    return PromptRecord(line_number, line, {"prompt": line})


def _build_record(line_number: int, value: Any) -> PromptRecord:
    if not isinstance(value, dict):
        return PromptRecord(line_number, "", {}, f"it is not a JSON object, {_EXAMPLE}.")
    if _exceeds_depth(value, _MAX_JSON_DEPTH):
        return PromptRecord(line_number, "", {}, f"its JSON is nested more than {_MAX_JSON_DEPTH} levels deep.")
    if not (names := list_prompt_fields(value)):
        error = f'it has no "prompt", "messages" or "prompt_token_ids", only {list(value)}.'
        return PromptRecord(line_number, "", value, error)
    is_valid, description = _PROMPT_TYPES[names[0]]
    if not (prompt := value[names[0]]) or not is_valid(prompt):
        error = f'"{names[0]}" must be a non-empty {description}, got {format_json(prompt):.60}.'
        return PromptRecord(line_number, "", value, error)
    return PromptRecord(line_number, prompt, value)


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)
