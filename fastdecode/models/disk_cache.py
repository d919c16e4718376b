"""The directory of files that can be computed again: tuned tiles, measured pass costs and draft tables."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def get_cache_path(subdirectory: str, key: Any, suffix: str = ".json") -> Path:
    """The repr of `key` must identify the file across processes."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastdecode")
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix
    return Path(os.environ.get("FASTDECODE_CACHE_DIR") or default, subdirectory, name)


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which then replaces `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        yield (temporary_path := Path(directory, path.name))
        temporary_path.replace(path)


def write_json(path: Path, value: Any) -> None:
    # Without a writable cache, the next process computes the value again.
    with contextlib.suppress(OSError), replace_file(path) as temporary_path:
        temporary_path.write_text(json.dumps(value))
