"""JSON that keeps each number as written. The `json` module reads 1e400 as infinity, and writes that as `Infinity`."""

import json
from typing import Any, Self


class _FloatLiteral(float):
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


# Python writes these three constants, which are not JSON. They are read as the closest values that are.
_CONSTANTS = {"NaN": None, "Infinity": _FloatLiteral("1e999"), "-Infinity": _FloatLiteral("-1e999")}

DECODER = json.JSONDecoder(parse_float=_FloatLiteral, parse_constant=_CONSTANTS.__getitem__)


def format_json(value: Any) -> str:
    """One line of valid JSON. Lone surrogates are escaped, so that it can be encoded as UTF-8."""
    if isinstance(value, _FloatLiteral):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join([f"{format_json(key)}: {format_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([format_json(item) for item in value]) + "]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
