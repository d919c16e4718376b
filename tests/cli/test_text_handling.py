"""Prompt encoding, checkpoint defaults and terminal output, in each command that generates text."""

import json
import sys

import pytest

from tests import tiny
from tests.cli.helpers import GREEDY, generate_expected_text
from tests.tiny_text import build_byte_tokenizer, build_scripted_model, run_cli, save_checkpoint

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\r"


@pytest.fixture(params=["generate", "generate --input", "compare"])
def complete_prompt(request, tmp_path):
    """A function that returns the greedy completion of a prompt through one of the commands."""

    def complete_prompt(checkpoint, prompt, *flags):
        flags = "--model", checkpoint, "--max-new-tokens", 20, *flags
        if request.param == "compare":
            run = run_cli("compare", prompt, "--methods", "greedy", "--json", *flags)
            return json.loads(run.out)["methods"][0]["texts"][0] if run.code == 0 else run.err
        if request.param == "generate":
            run = run_cli("generate", prompt, *GREEDY, *flags)
            return run.out.removeprefix(prompt).removesuffix("\n") if run.code == 0 else run.err
        (path := tmp_path / "prompts.txt").write_text(prompt, encoding="utf-8")
        run = run_cli("generate", "--input", path, *GREEDY, *flags)
        return json.loads(run.out)["generation"]["text"] if run.code == 0 else run.err

    return complete_prompt


def test_an_eos_that_only_the_tokenizer_names_stops_generation(complete_prompt, tmp_path):
    tokenizer = build_byte_tokenizer()
    model = build_scripted_model(tokenizer, "abc</s>more")
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    assert complete_prompt(save_checkpoint(tmp_path, model, tokenizer), "a") == "bc"


def test_a_prompt_that_starts_with_bos_gets_no_second_one(complete_prompt, tmp_path):
    tokenizer = build_byte_tokenizer()
    tokenizer.add_bos_token = True
    checkpoint = save_checkpoint(tmp_path, build_scripted_model(tokenizer, "abcd"), tokenizer)
    assert complete_prompt(checkpoint, "<s>a") == complete_prompt(checkpoint, "a") == "bcd"


def test_a_chat_reply_has_no_leading_space(complete_prompt, tmp_path):
    tokenizer = build_byte_tokenizer(True)
    tokenizer.chat_template = "{{ messages[0].content }}:"
    checkpoint = save_checkpoint(tmp_path, build_scripted_model(tokenizer, "a: hello"), tokenizer)
    assert (complete_prompt(checkpoint, "a", "--chat"), complete_prompt(checkpoint, "a:")) == ("hello", " hello")


def test_control_tokens_in_a_chat_message_stay_text(complete_prompt, tmp_path):
    tokenizer = build_byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}<s>"
    # The model is scripted by position, so its output shows that "</s>" took four tokens and "<s>" one.
    checkpoint = save_checkpoint(tmp_path, build_scripted_model(tokenizer, "12345reply"), tokenizer)
    assert complete_prompt(checkpoint, "</s>", "--chat") == "reply"


def test_a_huge_prompt_is_rejected_without_tokenizing_it(complete_prompt, checkpoint, monkeypatch):
    tokenizer_class, lengths = type(build_byte_tokenizer()), [0]
    tokenize = tokenizer_class.__call__
    monkeypatch.setattr(
        tokenizer_class, "__call__", lambda self, text, **kw: lengths.append(len(text)) or tokenize(self, text, **kw)
    )
    assert "context limit of 640" in complete_prompt(checkpoint, "a" * 2**22)
    assert max(lengths) < 2**17


@pytest.mark.parametrize(
    ("flags", "expected_settings"),
    [
        (GREEDY, {"repetition_penalty": 3.0}),
        ((*GREEDY, "--repetition-penalty", 1), {}),
        (("--do-sample",), {"repetition_penalty": 3.0}),  # the default top_k of 1 makes sampling greedy
        (("--top-k", 0, "--min-p", 1, "--repetition-penalty", 1), {}),
    ],
)
def test_generation_config_supplies_the_same_defaults_with_and_without_input(
    flags, expected_settings, model, batch, tmp_path
):
    configured = tiny.build_model("llama")
    configured.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0, no_repeat_ngram_size=1)
    batch.checkpoint = save_checkpoint(tmp_path / "model", configured)
    batch.write_prompts("Hello")
    flags = *flags, "--max-new-tokens", 30
    batch.run(*flags)
    expected = generate_expected_text(model, "Hello", 30, **expected_settings)
    assert batch.read_values("text") == [expected]
    assert run_cli("generate", "Hello", "--model", batch.checkpoint, *flags).out == f"Hello{expected}\n"


@pytest.mark.parametrize("command", [("generate", *GREEDY), ("compare", "--methods", "greedy")])
def test_a_dash_reads_the_prompt_from_stdin(command, model, checkpoint, tmp_path, monkeypatch):
    (path := tmp_path / "prompt.txt").write_text("Hello\n")
    with path.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        run = run_cli(*command, "-", "--model", checkpoint, "--max-new-tokens", 6)
    assert run.out.startswith("Hello") and generate_expected_text(model, "Hello") in run.out


@pytest.fixture(scope="module")
def escaping_checkpoint(tmp_path_factory):
    tokenizer = build_byte_tokenizer()
    model = build_scripted_model(tokenizer, f"\x1bc{ESCAPES}\tend\n")
    return save_checkpoint(tmp_path_factory.mktemp("escapes"), model, tokenizer)


@pytest.mark.parametrize("flag", ["--stream", "--no-stream"])
def test_control_characters_are_escaped_on_a_terminal_only(flag, escaping_checkpoint):
    arguments = "generate", "\x1bc", "--model", escaping_checkpoint, *GREEDY, flag
    assert run_cli(*arguments).out == f"\x1bc{ESCAPES}\tend\n\n"
    assert run_cli(*arguments, is_terminal=True).out == r"\x1bc\x1b[2J\x1b]0;title\x07\x9b31m\r" + "\tend\n\n"


def test_json_results_on_a_terminal_have_no_control_characters(escaping_checkpoint, batch):
    batch.checkpoint, batch.output_path = escaping_checkpoint, None
    batch.write_lines([json.dumps({"prompt": "\x1bc"}), json.dumps({"prompt": ["\x9b\x7f"]})])
    run = run_cli(*batch.build_arguments(*GREEDY, "--max-new-tokens", 40), is_terminal=True)
    assert all(line.isprintable() for line in run.out.split("\n")) and not {"\x9b", "\x7f"} & set(run.err)
    assert json.loads(run.out.split("\n")[0])["generation"]["text"] == f"{ESCAPES}\tend\n"


def test_error_messages_on_a_terminal_have_no_control_characters(tmp_path):
    (path := tmp_path / "\x1b[2J.txt").touch()
    assert "\\x1b[2J.txt has no prompts" in run_cli("generate", "--input", path, is_terminal=True).err
