"""The autotuner's search and disk cache, with scripted timings."""

import json

import pytest
import torch
from triton.runtime.errors import OutOfResources

from fastdecode.models.layers import autotune

CANDIDATES = {"first": [5, 2, 9, "too large"], "second": [4, 7, 1]}
FASTEST = {"first": 2, "second": 1}


@pytest.fixture
def select_fastest(monkeypatch, tmp_path):
    """Returns the choice and the number of timings. A choice takes as many seconds as the sum of its candidates."""
    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "measure_seconds", lambda function, device: function())
    monkeypatch.setattr(torch.cuda, "get_device_name", str)

    def select(workload="workload", device="cuda:0"):
        timed_choices = []

        def run(choice):
            timed_choices.append(choice)
            if choice["first"] == "too large":
                raise OutOfResources(2, 1, "shared memory")
            return sum(choice.values())

        return autotune.select_fastest(workload, CANDIDATES, run, device), len(timed_choices)

    return select


def test_the_choice_is_cached_by_workload_and_device_name(select_fastest, tmp_path):
    assert select_fastest() == (FASTEST, 6)
    assert select_fastest() == (FASTEST, 0)
    assert select_fastest(workload="other") == (FASTEST, 6)
    assert select_fastest(device="cuda:1") == (FASTEST, 6)
    assert [path.suffix for path in (tmp_path / "autotune").iterdir()] == [".json"] * 3


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe\x00", b"[]", b"null", b'{"first": 1}', b'{"first": 4, "second": 0}', b'{"first": -1}']
)
def test_a_corrupt_cache_file_is_replaced(select_fastest, tmp_path, content):
    select_fastest()
    (path,) = (tmp_path / "autotune").iterdir()
    path.write_bytes(content)
    assert select_fastest() == (FASTEST, 6)
    assert json.loads(path.read_text()) == {"first": 1, "second": 2}


def test_an_unwritable_cache_is_harmless(select_fastest, tmp_path):
    (tmp_path / "autotune").write_text("a file in place of the directory")
    assert [select_fastest(), select_fastest()] == [(FASTEST, 6)] * 2
