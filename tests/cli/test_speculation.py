"""The speculation flags, and `fastdecode warm`."""

import re

import pytest

from tests.cli.helpers import GREEDY, generate_expected_text
from tests.tiny_text import run_cli


def run_generate(checkpoint, *flags):
    result = run_cli("generate", "abc", "--model", checkpoint, "--max-new-tokens", 30, *GREEDY, *flags)
    assert result.code == 0, result.err
    return result.out, float(re.search(r"([\d.]+) tokens/pass", result.err)[1])


def test_flags_change_the_tokens_per_pass_and_not_the_text(model, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path))
    expected = f"abc{generate_expected_text(model, 'abc', 30)}\n"
    assert run_generate(checkpoint, "--no-speculate") == (expected, 1.0)
    text, cold_rate = run_generate(checkpoint)
    assisted_text, assisted_rate = run_generate(checkpoint, "--assistant-model", checkpoint)
    assert run_cli("warm", checkpoint, "--tokens", 3000).code == 0
    warm_text, warm_rate = run_generate(checkpoint)
    assert text == assisted_text == warm_text == expected
    assert assisted_rate > cold_rate and warm_rate > cold_rate


def test_a_file_resumes_with_other_speculation_flags(model, checkpoint, batch):
    batch.write_prompts("ab")
    assert batch.run(*GREEDY, "--no-speculate").code == 0
    batch.write_prompts("ab", "cd")
    assert batch.run(*GREEDY, "--assistant-model", checkpoint).code == 0
    assert batch.read_values("text") == [generate_expected_text(model, prompt) for prompt in ("ab", "cd")]


@pytest.mark.parametrize(("flags", "message"), [((), "Contrastive search"), (("--no-speculate",), "--no-speculate")])
def test_an_assistant_that_would_be_unused_is_refused(checkpoint, flags, message):
    result = run_cli("generate", "a", "--model", checkpoint, "--assistant-model", checkpoint, *flags)
    assert result.code == 2 and message in result.err
