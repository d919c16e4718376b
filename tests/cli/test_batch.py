"""`fastdecode generate --input`, and resuming its `--output`."""

import json
import os
import signal
import subprocess
import sys
from decimal import Decimal

import pytest

from fastdecode import Engine
from tests import tiny
from tests.cli.helpers import GREEDY, generate_expected_text, parse_strict_json
from tests.tiny_text import save_checkpoint

RECORDS = [{"id": index, "prompt": f"the fox {index}", "tags": [None, 1.5, "안녕"]} for index in range(5)]
LINES = [json.dumps(record) for record in RECORDS]
SAMPLING = "--do-sample", "--seed", "1"


def test_results_keep_the_order_and_fields_of_the_input(batch, model):
    batch.write_lines(LINES)
    run = batch.run(*GREEDY)
    results = batch.read_results()
    expected = [generate_expected_text(model, record["prompt"]) for record in RECORDS]
    assert [result.pop("generation")["text"] for result in results] == expected
    assert results == RECORDS and (run.code, run.out) == (0, "") and "5/5" in run.err


def test_results_go_to_stdout_without_output(batch, model):
    batch.input_path, batch.output_path = batch.input_path.with_suffix(".txt"), None
    batch.write_lines(["a dog"])
    assert json.loads(batch.run(*GREEDY).out)["generation"]["text"] == generate_expected_text(model, "a dog")


def test_output_may_be_a_device(batch):
    batch.write_lines(LINES)
    batch.output_path = os.devnull
    assert batch.run(*GREEDY).code == 0


def test_an_indented_json_array_gives_the_results_of_json_lines(batch, model):
    batch.input_path = batch.input_path.with_suffix(".json")
    batch.write_lines([json.dumps(RECORDS, indent=2)])
    assert batch.run(*GREEDY).code == 0
    assert batch.read_values("text") == [generate_expected_text(model, record["prompt"]) for record in RECORDS]


def test_invalid_lines_fail_alone_and_are_retried_once_fixed(batch, model):
    invalid = ["{oops", '{"text": "a"}', json.dumps({"prompt": "#" * 640}), '{"prompt": "\\ud800"}']
    batch.write_lines([LINES[0], "", *invalid, LINES[1]])
    run = batch.run(*GREEDY)
    assert run.code == 1 and all(f"line {number}: " in run.err for number in (3, 4, 5, 6))
    assert [error is None for error in batch.read_values("error")] == [True, False, False, False, False, True]
    indices = [0, 2, 3, 4, 4, 1, 2]
    batch.write_lines(LINES[index] for index in indices)
    assert batch.run(*GREEDY).code == 0
    assert batch.read_values("text") == [generate_expected_text(model, RECORDS[index]["prompt"]) for index in indices]


@pytest.mark.parametrize("position", [0, 2, 5])
def test_resuming_after_deleting_the_invalid_line(batch, position, submitted_prompts):
    batch.write_lines([*LINES[:position], "{oops", *LINES[position:]])
    assert batch.run(*GREEDY).code == 1
    texts = [text for text in batch.read_values("text") if text]
    batch.write_lines(LINES)
    assert batch.run(*GREEDY).code == 0
    assert (batch.read_values("text"), batch.read_values("line")) == (texts, [1, 2, 3, 4, 5])
    assert len(submitted_prompts) == 5


def test_deleting_a_line_does_not_reuse_a_seed_for_the_same_prompt(batch):
    batch.write_lines(["{oops", *LINES[:1] * 2])
    batch.run(*SAMPLING)
    batch.write_lines(LINES[:1] * 4)
    batch.run(*SAMPLING)
    assert len(set(batch.read_values("text"))) == 4


@pytest.mark.parametrize("kept_bytes", [0, 3, 40, -1])
def test_resuming_a_file_that_is_truncated_anywhere(batch, kept_bytes, submitted_prompts):
    batch.write_lines(LINES[:1] * 5)
    batch.run(*SAMPLING)
    complete = batch.output_path.read_bytes()
    assert len(set(batch.read_values("text"))) == 5
    lines = complete.splitlines(keepends=True)
    batch.output_path.write_bytes(b"".join(lines[:2]) + lines[2][:kept_bytes])
    batch.run(*SAMPLING)
    assert batch.output_path.read_bytes() == complete
    assert len(submitted_prompts) == 5 + (2 if kept_bytes == -1 else 3)


def test_results_are_written_before_the_run_ends(batch, monkeypatch):
    batch.write_prompts(*(f"fox {index}" for index in range(70)))
    counts, step = set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: counts.add(len(batch.read_results())) or step(self))
    batch.run()
    assert 0 < max(counts) < len(batch.read_results()) == 70


# Sends SIGKILL to itself when it would report progress for the third record.
KILLED_RUN = """import itertools, os, signal, rich.progress, fastdecode.cli
counter = itertools.count(1)
rich.progress.Progress.advance = lambda *_: next(counter) == 3 and os.kill(os.getpid(), signal.SIGKILL)
fastdecode.cli.main()"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="requires SIGKILL")
def test_a_kill_during_retries_keeps_the_finished_ones(batch, model, submitted_prompts):
    batch.write_lines(["{oops", LINES[1], "{oops", "{oops", LINES[4]])
    batch.run(*GREEDY)
    batch.write_lines(LINES)
    arguments = map(str, batch.build_arguments(*GREEDY, "--device", "cpu"))
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, *arguments], capture_output=True).returncode == -9
    assert sorted(result["id"] for result in batch.read_results()) == [0, 1, 2, 4]

    batch.output_path.with_name(".out.jsonl.tmp").write_text("left by a kill during compaction")
    submitted_prompts.clear()
    assert batch.run(*GREEDY).code == 0
    assert batch.read_values("text") == [generate_expected_text(model, record["prompt"]) for record in RECORDS]
    assert len(submitted_prompts) == 1 and not list(batch.output_path.parent.glob("*.tmp"))


def test_a_second_run_on_the_same_output_is_rejected(batch, monkeypatch):
    batch.write_lines(LINES)
    step, second_runs = Engine.step, []

    def start_second_run(engine):
        monkeypatch.setattr(Engine, "step", step)
        second_runs.append(batch.run(*GREEDY))
        return step(engine)

    monkeypatch.setattr(Engine, "step", start_second_run)
    assert batch.run(*GREEDY).code == 0
    assert second_runs[0].code == 2 and "Another run is writing" in second_runs[0].err
    assert [result["id"] for result in batch.read_results()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("prompt_count", [2, 5])
@pytest.mark.parametrize("change", ["weights", "generation_config"])
def test_resuming_with_a_changed_checkpoint_is_rejected(batch, tmp_path, change, prompt_count):
    model = tiny.build_model("llama")
    batch.checkpoint = save_checkpoint(tmp_path / "model", model)
    batch.write_lines(LINES[:2])
    batch.run(*GREEDY)
    content = batch.output_path.read_bytes()
    if change == "weights":
        model.model.layers[1].mlp.up_proj.weight.data[7, 3] += 1e-4
    else:
        model.generation_config.repetition_penalty = 1.5
    save_checkpoint(tmp_path / "model", model)
    batch.write_lines(LINES[:prompt_count])
    run = batch.run(*GREEDY)
    assert run.code == 2 and "weights or sampling defaults have changed" in run.err
    assert batch.output_path.read_bytes() == content


def test_a_file_from_another_run_is_never_modified(batch):
    batch.write_lines(LINES)
    batch.run(*GREEDY)
    content = batch.output_path.read_bytes()
    assert "was written with" in batch.run().err
    batch.write_lines(LINES[:2] + LINES[3:])
    assert "Result 3 of" in batch.run(*GREEDY).err
    assert batch.output_path.read_bytes() == content
    for content in (b"my notes", batch.input_path.read_bytes()):
        batch.output_path.write_bytes(content)
        assert "is not a result of this command" in batch.run(*GREEDY).err
        assert batch.output_path.read_bytes() == content


def test_numbers_are_copied_as_written_and_the_output_is_json(batch, submitted_prompts):
    batch.write_lines(['{"prompt": "a", "values": [1e400, 0.12345678901234567890123, NaN, -Infinity]}'])
    assert (batch.run().code, batch.run().code, len(submitted_prompts)) == (0, 0, 1)
    text = batch.output_path.read_text()
    assert parse_strict_json(text)["values"][2:] == [None, float("-inf")]
    assert json.loads(text, parse_float=Decimal)["values"][:2] == [
        Decimal("1e400"),
        Decimal("0.12345678901234567890123"),
    ]


def test_fields_with_reserved_names_are_kept(batch):
    batch.write_lines(['{"prompt": "a", "generation": "old", "temperature": 2}'])
    assert "temperature are copied, not applied" in batch.run().err
    assert "They are kept" in batch.run().err
    assert batch.read_values("previous") == ["old"]
