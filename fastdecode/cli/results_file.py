"""The `--output` file: one JSON line per input record, in input order, which a later run resumes.

Every result is appended as soon as it is available, so a killed run loses none. A retried record is therefore out of
order until the file is compacted, and results are matched to records by content, not by position.
"""

import contextlib
import json
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fastdecode.cli.json_text import DECODER, format_json
from fastdecode.cli.prompt_file import PromptRecord

Generation = dict[str, Any]  # the value under RESULT_KEY

RESULT_KEY = "generation"
_LINE_PREFIX = f'{{"{RESULT_KEY}": '.encode()
_REMEDY = "Pass another --output, or delete the file to start over."


def format_result(record: PromptRecord, generation: Generation) -> str:
    generation = generation | {"line": record.line_number}
    fields = dict(record.fields)
    if RESULT_KEY in fields:
        generation["previous"] = fields.pop(RESULT_KEY)
    return format_json({RESULT_KEY: generation} | fields)


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Exclude other runs from `path`. The operating system releases the lock when a process dies."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"The directory of --output {path} does not exist. Create it first.")
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another run is writing to {path}. Wait until it ends, or pass another --output.") from None
    try:
        yield
    finally:
        lock.release()


class ResultsFile:
    """Use it under `lock_output`. The constructor validates the file against this run and does not modify it."""

    def __init__(self, path: Path, records: list[PromptRecord], settings: dict[str, Any]) -> None:
        self.path, self.records = path, records
        self._target = path.resolve()
        self._temporary_path = self._target.with_name(f".{self._target.name}.tmp")
        self.generations: dict[int, Generation] = {}  # by record index; failed results from the file are left out
        self._match_results(self._read_results(settings), settings.get("seed"))
        self._next_index = 0  # the first record that has no result
        self._is_ordered = False

    def check_fingerprint(self, fingerprint: str) -> None:
        """Results that were written by version 0.1.0 have no fingerprint, and are accepted."""
        if any(generation.get("fingerprint", fingerprint) != fingerprint for generation in self.generations.values()):
            raise ValueError(
                f"The model's weights or sampling defaults have changed since {self.path} was written. {_REMEDY}"
            )

    def start_writing(self) -> None:
        """Remove the file's failed results and truncated last line, and put the remaining results in input order."""
        self._rewrite_file()
        self._update_order()

    def append_result(self, index: int, generation: Generation) -> None:
        """`index` must increase from call to call."""
        self.generations[index] = generation
        with self._target.open("ab") as file:
            file.write(self._encode_result(index))
        if not self._is_ordered and self._update_order():
            self._rewrite_file()

    def _update_order(self) -> bool:
        """Whether the results cover a prefix of the records, so that appending keeps the input order."""
        while self._next_index in self.generations:
            self._next_index += 1
        self._is_ordered = self._next_index == len(self.generations)
        return self._is_ordered

    def _encode_result(self, index: int) -> bytes:
        return f"{format_result(self.records[index], self.generations[index])}\n".encode()

    def _rewrite_file(self) -> None:
        """An atomic replacement: a crash leaves the old file or the new one."""
        content = b"".join(map(self._encode_result, sorted(self.generations)))
        self._target.touch()
        try:
            if content != self._target.read_bytes():
                with self._temporary_path.open("wb") as file:
                    shutil.copymode(self._target, self._temporary_path)
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                self._temporary_path.replace(self._target)
        finally:
            self._temporary_path.unlink(missing_ok=True)  # also one that a killed run left

    def _read_results(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        lines = self._target.read_bytes().split(b"\n") if self._target.exists() else []
        results = []
        for line_number, line in enumerate(lines, 1):
            try:
                result = DECODER.decode(line.decode())
                saved_settings, _, _ = (result[RESULT_KEY][key] for key in ("settings", "error", "line"))
            except (ValueError, TypeError, KeyError, RecursionError):
                if line_number == len(lines) and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
                    break  # empty, or truncated by a kill
                raise ValueError(
                    f"Line {line_number} of {self.path} is not a result of this command. {_REMEDY}"
                ) from None
            if saved_settings != settings:
                raise ValueError(
                    f"{self.path} was written with {saved_settings}, but this run has {settings}. {_REMEDY}"
                )
            results.append(result)
        return results

    def _match_results(self, results: list[dict[str, Any]], base_seed: int | None) -> None:
        indices: dict[str, deque[int]] = defaultdict(deque)
        for index, record in enumerate(self.records):
            indices[json.dumps(record.fields, sort_keys=True)].append(index)
        for position, fields in enumerate(results):
            generation = fields.pop(RESULT_KEY)
            if generation["error"] is not None:
                continue
            if "previous" in generation:
                fields[RESULT_KEY] = generation["previous"]
            if not (candidates := indices[json.dumps(fields, sort_keys=True)]):
                raise ValueError(
                    f"Result {position + 1} of {self.path} is for a prompt that is not in this input. {_REMEDY}"
                )
            if base_seed is not None:
                generation.setdefault("seed", base_seed + position)  # version 0.1.0 did not record it
            self.generations[candidates.popleft()] = generation
