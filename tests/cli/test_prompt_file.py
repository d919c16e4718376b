import json
import sys
from pathlib import Path

import pytest

from fastdecode.cli.prompt_file import read_prompts

RECORDS = [{"prompt": "é, [a]", "tags": [{"b": 1}]}, {"prompt": "two\nlines"}]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_may_have_a_bom_blank_lines_and_any_newline(tmp_path, newline):
    (path := tmp_path / "a.txt").write_bytes(newline.join(["é a ", "", " b\u2028c"]).encode("utf-8-sig"))
    assert [record[:2] for record in read_prompts(path)] == [(1, "é a "), (3, " b\u2028c")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "-"])
@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        ("\n".join(map(json.dumps, RECORDS)), [1, 2]),
        (json.dumps(RECORDS) + "\n", [1, 1]),
        ("\n" + json.dumps(RECORDS, indent=2), [3, 11]),
        ("\n".join(json.dumps(record, indent=2) for record in RECORDS), [1, 9]),
    ],
    ids=["lines", "array", "indented array", "indented objects"],
)
def test_every_json_layout_gives_the_same_records(tmp_path, monkeypatch, name, text, line_numbers):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with open(name) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        records = read_prompts(Path(name))
    assert [(record.line_number, record.fields) for record in records] == list(zip(line_numbers, RECORDS, strict=True))


def test_an_array_may_contain_strings_and_an_invalid_element_fails_alone(tmp_path):
    (path := tmp_path / "a.json").write_text('["a", 5, {"prompt": "b"}]')
    assert [(record.prompt, record.error is None) for record in read_prompts(path)] == [
        ("a", True),
        ("", False),
        ("b", True),
    ]


def test_a_syntax_error_in_an_array_gives_its_line(tmp_path):
    (path := tmp_path / "a.json").write_text('[\n{"prompt": "a"}\n{"prompt": "b"}\n]')
    with pytest.raises(ValueError, match=r"not valid JSON .*line 3"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "not UTF-8"),
        ("a.json", '["é"]'.encode("latin-1"), "not UTF-8"),
        ("a.txt", b'{"prompt": "a"}', "Name the file"),
        ("a.JSONL", b'["a"]\n{"prompt": "b"}', "not a JSON object"),
        ("a.jsonl", b'{"prompt": 5}', "must be a non-empty string"),
        ("a.jsonl", b'{"prompt": "a", "b": ' + b"[" * 900 + b"]" * 900 + b"}", "nested"),
    ],
    ids=range(7),
)
def test_an_invalid_record_has_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in read_prompts(tmp_path / name)[0].error
