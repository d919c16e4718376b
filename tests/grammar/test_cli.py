"""--json-schema and --regex, for one prompt and for a file."""

import json
import re

import jsonschema
import pytest

from tests.grammar.helpers import SCHEMA
from tests.serving.fixtures import save_text_model
from tests.tiny_text import run_cli


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def schema_path(tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-8")
    return path


def test_stdout_is_the_document(checkpoint, schema_path):
    result = run_cli("generate", "the dog", "--model", checkpoint, "--json-schema", schema_path)
    assert result.code == 0
    jsonschema.validate(json.loads(result.out), SCHEMA)
    result = run_cli("generate", "the dog", "--model", checkpoint, "--chat", "--regex", "é[0-9]{2}", "--do-sample")
    assert re.fullmatch("é[0-9]{2}\n", result.out)


def test_a_truncated_document_is_an_error(checkpoint):
    result = run_cli("generate", "the dog", "--model", checkpoint, "--regex", "1{9}", "--max-new-tokens", 3)
    assert (result.code != 0, result.out) == (True, "111\n") and "--max-new-tokens 3" in result.err


def test_a_file_of_prompts_resumes_only_with_the_same_schema(checkpoint, schema_path, tmp_path):
    (tmp_path / "prompts.txt").write_text("the dog\nthe fox\n")
    files = ["--input", tmp_path / "prompts.txt", "--output", tmp_path / "results.jsonl"]
    arguments = ["generate", "--model", checkpoint, *files, "--json-schema", schema_path]
    assert run_cli(*arguments).code == 0
    generations = [json.loads(line)["generation"] for line in files[-1].read_text(encoding="utf-8").splitlines()]
    assert [generation["finish_reason"] for generation in generations] == ["stop", "stop"]
    for generation in generations:
        jsonschema.validate(json.loads(generation["text"]), SCHEMA)
    assert "2 of 2 results" in run_cli(*arguments).err
    schema_path.write_text("{}")
    assert (result := run_cli(*arguments)).code != 0 and "json_schema" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("{", "not valid JSON"), ("null", "must contain a JSON object"), ('{"not": {}}', '"not"')],
)
def test_an_invalid_schema_fails_before_any_result(checkpoint, tmp_path, content, message):
    if content is not None:
        (tmp_path / "schema.json").write_text(content)
    (tmp_path / "prompts.txt").write_text("the dog\n")
    flags = ["--input", tmp_path / "prompts.txt", "--json-schema", tmp_path / "schema.json"]
    result = run_cli("generate", "--model", checkpoint, *flags)
    assert (result.code != 0, result.out) == (True, "") and message in result.err
