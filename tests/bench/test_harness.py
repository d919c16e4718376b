import json
import sys

import pytest
import torch
from transformers import AutoTokenizer

from fastdecode.bench.cases import BenchmarkCase, build_prompts
from fastdecode.bench.measurement import Measurement, measure_call
from fastdecode.bench.model_source import ModelSource
from fastdecode.bench.runner import REFERENCE, BenchmarkRunner
from fastdecode.cli import main
from tests import tiny


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tiny.build_model("opt", vocab_size=len(tokenizer)).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def run_bench(monkeypatch, capsys, *arguments):
    monkeypatch.setattr("fastdecode.bench.runner.find_reference_python", lambda: None)
    monkeypatch.setattr(sys, "argv", ["fastdecode", "bench", *arguments, "--max-new-tokens", "3", "--rounds", "1"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code, *capsys.readouterr()


def test_command_reports_each_implementation_and_token_agreement(checkpoint, monkeypatch, capsys):
    methods = ["--method", "beam", "--method", "top-p", "--method", "contrastive-3"]
    code, out, err = run_bench(monkeypatch, capsys, checkpoint, "--json", "--batch-size", "2", *methods)
    rows = json.loads(out)["rows"]
    assert code == 0
    names = "transformers", "generate", "Decoder"
    assert [row["contender"] for row in rows] == [*names, *names, "generate, speculative", *names[1:]]
    assert all(row["same_rows"] == 2 and 0 < row["first_token_ms"] < 3 * row["ms_per_token"] for row in rows)
    assert "no baseline" in err
    assert "1.00x" in run_bench(monkeypatch, capsys, checkpoint, "--method", "greedy")[1]


@pytest.mark.parametrize(
    ("flag", "value", "message"), [("--method", "best", "'best'"), ("--prompt-tokens", "700", "640")]
)
def test_invalid_input_is_reported(checkpoint, monkeypatch, capsys, flag, value, message):
    code, _, err = run_bench(monkeypatch, capsys, checkpoint, flag, value)
    assert code == 2
    assert message in err


def test_token_mismatches_are_counted_for_subprocess_and_pipeline_implementations(checkpoint, monkeypatch):
    monkeypatch.setenv("FASTDECODE_REFERENCE_PYTHON", sys.executable)
    case = BenchmarkCase("greedy", 2, 5, 3)
    with BenchmarkRunner(ModelSource(checkpoint, "float32", "cpu")) as runner:
        expected = runner.get_implementation("generate")(build_prompts(runner.corpus, case), case.settings).output_ids
        runner.implementations["wrong"] = lambda *_: Measurement(1.5, 0.5, None, [expected[0], [0, 0, 0]])
        rows = runner.run_case(case, [REFERENCE, "generate", "wrong"], 1)
        pipeline_rows = runner.run_case(case, ["transformers pipeline", "pipeline"], 1)
    assert [row["same_rows"] for row in rows + pipeline_rows] == [2, 2, 1, 2, 2]
    assert (rows[2]["ms_per_token"], rows[2]["later_token_ms"]) == (500, 500)


def test_peak_memory_excludes_earlier_allocations():
    torch.ones(2**26).sum()
    peak = measure_call(lambda on_token: [[int(torch.ones(2**24).sum())]], torch.device("cpu")).peak_bytes
    if peak is None:
        pytest.skip("this system doesn't report a peak")
    assert peak == pytest.approx(2**26, rel=0.2)
