"""The settings of the HTTP API."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastdecode.config import check_integer

_HOST_PATTERN = r"\*|(\*\.)?[\w.-]+"
_ORIGIN_PATTERN = r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+"


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    name: str  # the model name in the API
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 * 2**20
    max_n: int = 16
    allowed_hosts: Sequence[str] = ()  # besides localhost, this machine's host name and IP addresses
    allowed_origins: Sequence[str] = ()  # of the web pages that may call the API

    def __post_init__(self) -> None:
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_integer("max_n", self.max_n, 1)
        if self.api_key is not None and not (self.api_key and self.api_key == self.api_key.strip()):
            raise ValueError("api_key is empty or has surrounding whitespace. Omit it to disable authentication.")
        for name, pattern, expected in (
            ("allowed_hosts", _HOST_PATTERN, "host names without a port, such as llm.example.com or *.example.com"),
            ("allowed_origins", _ORIGIN_PATTERN, "origins without a path, such as http://localhost:3000"),
        ):
            if isinstance(values := getattr(self, name), str):
                raise TypeError(f"{name} must be a list of strings, got the string {values!r}.")
            object.__setattr__(self, name, tuple(value.lower() for value in values))
            for value in getattr(self, name):
                if not re.fullmatch(pattern, value):
                    raise ValueError(f"{name} must contain {expected}, got {value!r}.")
