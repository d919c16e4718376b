"""Argument validation and optional dependencies."""

import importlib
from collections.abc import Iterable
from types import ModuleType

Texts = str | Iterable[str]


def to_text_list(name: str, texts: Texts) -> list[str]:
    """A single string is treated as one text."""
    text_list = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(text_list):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a string, got {type(text).__name__}. Decode token ids first.")
    return text_list


def import_optional(module: str, package: str) -> ModuleType:
    """Import `module`, or raise an error that names the PyPI `package` that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}. Install it with: pip install {package}") from error
