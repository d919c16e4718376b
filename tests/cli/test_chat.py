"""`fastdecode chat`."""

import io
import re

import pytest

from fastdecode import Engine
from tests.cli.helpers import GREEDY, generate_expected_text
from tests.tiny_text import build_ascii_tokenizer, build_scripted_model, run_cli, save_checkpoint

TOKENIZER = build_ascii_tokenizer()
TOKENIZER.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


@pytest.fixture
def run_chat(model, tmp_path, monkeypatch):
    def run_chat(text, *flags, model=model, is_terminal=False):
        monkeypatch.setattr("sys.stdin", stdin := io.StringIO(text))
        stdin.isatty = lambda: is_terminal
        arguments = "--model", save_checkpoint(tmp_path, model, TOKENIZER), "--max-new-tokens", 6, *GREEDY, *flags
        return run_cli("chat", *arguments, is_terminal=is_terminal)

    return run_chat


def test_each_reply_sees_the_earlier_turns_and_reuses_their_cache(run_chat, model):
    run = run_chat("How are you today, my dear?\n\nWhy?\n/clear\nWhy?\n/exit\nunread\n", "--system", "Be very brief")
    first = generate_expected_text(model, history := "s:Be very brief;u:How are you today, my dear?;a:")
    second = generate_expected_text(model, f"{history}{first};u:Why?;a:")
    third = generate_expected_text(model, "s:Be very brief;u:Why?;a:")
    assert (run.code, run.out) == (0, f"{first}\n{second}\n{third}\n")
    assert re.findall(r"(\d+) of \d+ prompt tokens cached", run.err) == ["0", "48", "16"]


def test_a_message_past_the_context_is_rejected_and_the_conversation_continues(run_chat, model):
    run = run_chat(f"{'x' * 700}\n{'y' * 632}\nmore\n")
    assert run.out == generate_expected_text(model, f"u:{'y' * 632};a:", max_new_tokens=3) + "\n"
    assert run.code == 1 and run.err.count("context limit") == 2 and "cut off" in run.err


def test_a_backslash_continues_a_message(run_chat, submitted_prompts):
    run_chat("a\\\nb\n")
    assert submitted_prompts == [TOKENIZER("u:a\nb;a:").input_ids]


def test_ctrl_c_stops_a_reply_and_keeps_its_text(run_chat, monkeypatch, submitted_prompts):
    step, token_ids = Engine.step, []

    def interrupt_once(engine):
        if len(token_ids) >= 2 and len(submitted_prompts) == 1:
            raise KeyboardInterrupt
        updates = step(engine)
        token_ids.extend(token_id for update in updates for token_id in update.token_ids)
        return updates

    monkeypatch.setattr(Engine, "step", interrupt_once)
    run = run_chat("1\n2\n", model=build_scripted_model(TOKENIZER, "u:1;a:abcdef"), is_terminal=True)
    assert run.code == 0 and run.out.startswith(">>> ab\n>>> ")
    assert TOKENIZER.decode(submitted_prompts[1]) == "u:1;a:ab;u:2;a:"


def test_a_model_without_a_chat_template_is_rejected(checkpoint):
    run = run_cli("chat", "--model", checkpoint)
    assert run.code == 2 and "needs a chat template" in run.err
