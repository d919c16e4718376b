"""`--n`, `--stop`, `--system` and `--logprobs`, and messages or token ids in `--input`."""

import json

import pytest

from fastdecode import DecodingParams
from tests import scripted_chat
from tests.cli.helpers import GREEDY, BatchCommand, generate_expected_text, parse_strict_json
from tests.engine.helpers import compute_logits, run_alone
from tests.tiny_text import build_ascii_tokenizer, build_scripted_model, run_cli, save_checkpoint

TOKENIZER = build_ascii_tokenizer()
TOKENIZER.chat_template = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Own"}


@pytest.fixture
def batch(model, tmp_path):
    return BatchCommand(save_checkpoint(tmp_path / "model", model, TOKENIZER), tmp_path)


def run_prompt(batch, *arguments):
    return run_cli("generate", "--model", batch.checkpoint, "--max-new-tokens", 6, *arguments)


def test_a_line_has_text_messages_or_token_ids(batch, model):
    token_ids = TOKENIZER("fox").input_ids
    records = {
        "fox": [{"prompt": "fox"}, {"prompt": token_ids}, {"prompt_token_ids": token_ids}],
        "user:Hi;": [{"messages": [USER]}, {"prompt": [USER]}, {"prompt": None, "messages": [USER]}],
        "[add]user:Hi;": [{"messages": [USER], "tools": [{"function": {"name": "add"}}]}],
        "dog": [{"messages": [USER], "prompt": "dog", "tools": 5}],
    }
    batch.write_lines(json.dumps(record) for group in records.values() for record in group)
    run = batch.run(*GREEDY)
    assert batch.read_values("text") == [generate_expected_text(model, text) for text in records for _ in records[text]]
    assert run.code == 0 and '"prompt" is the prompt and "messages" is only copied' in run.err


def test_a_reply_with_tool_calls_is_parsed(tmp_path):
    model, tokenizer = scripted_chat.build_chat_model("qwen"), scripted_chat.build_chat_tokenizer("qwen")
    batch = BatchCommand(save_checkpoint(tmp_path / "model", model, tokenizer), tmp_path)
    batch.write_lines([json.dumps({"messages": [USER], "tools": [{"function": {"name": "get_weather"}}]})])
    assert batch.run("--max-new-tokens", 30, "--n", 2).code == 0
    [message], [outputs] = batch.read_values("message"), batch.read_values("outputs")
    assert [call["function"]["arguments"]["city"] for call in message["tool_calls"]] == scripted_chat.CITIES
    assert [output["message"] for output in outputs] == [message] * 2


def test_invalid_messages_or_token_ids_fail_alone(batch):
    records = {
        "list of messages": {"messages": "Hi"},
        "Message 0 must be like": {"messages": [{"from": "human", "value": "Hi"}]},
        "Message 1 must be like": {"messages": [USER, "Hi"]},
        "list of token ids": {"prompt_token_ids": "Hi"},
        "in [0, 95], got 96": {"prompt": [96]},
        "must be an integer": {"prompt": ["a", "b"]},
    }
    batch.write_lines(map(json.dumps, [*records.values(), {"prompt": "a"}]))
    assert batch.run(*GREEDY).code == 1
    *errors, last_error = batch.read_values("error")
    assert all(message in error for message, error in zip(records, errors, strict=True)) and last_error is None


def test_system_starts_each_chat_that_has_no_system_message(batch, model):
    batch.write_lines(map(json.dumps, [{"prompt": p} for p in ("Hi", [USER], [SYSTEM, USER], [5, 6])]))
    batch.run("--system", "Be brief", *GREEDY)
    expected, own = (generate_expected_text(model, f"system:{text};user:Hi;") for text in ("Be brief", "Own"))
    assert batch.read_values("text") == [expected, expected, own, ""]
    assert "must be a string or a list of messages" in batch.read_values("error")[3]
    assert "was written with" in batch.run("--system", "Be kind", *GREEDY).err
    assert run_prompt(batch, "Hi", "--system", "Be brief", *GREEDY).out == f"{expected}\n"


def test_n_gives_every_output_its_own_seed_and_resumes(batch, model):
    batch.write_prompts("fox", "fox")
    flags = "--n", 3, "--seed", 10, "--stop", "no such text"
    assert batch.run(*flags).code == 0
    fields = {"max_new_tokens": 6, "do_sample": True, "eos_token_id": 2}
    expected = run_alone(model, [(TOKENIZER("fox").input_ids, DecodingParams(seed=10 + j, **fields)) for j in range(6)])
    assert [output["token_ids"] for outputs in batch.read_values("outputs") for output in outputs] == expected
    assert batch.read_values("new_tokens") == [sum(map(len, expected[:3])), sum(map(len, expected[3:]))]
    content = batch.output_path.read_bytes()
    batch.output_path.write_bytes(content[:-20])
    assert batch.run(*flags).code == 0 and batch.output_path.read_bytes() == content
    assert run_prompt(batch, "fox", *flags).out.encode() == content.splitlines(keepends=True)[0]


def test_logprobs_are_those_of_the_forward_pass(batch, model):
    run = run_prompt(batch, "fox", "--logprobs", 2)
    [output] = parse_strict_json(run.out)["generation"]["outputs"]
    expected = compute_logits(model, TOKENIZER("fox").input_ids + output["token_ids"])[2:-1].log_softmax(1)
    for token_id, entry, row in zip(output["token_ids"], output["logprobs"], expected, strict=True):
        assert (entry["token_id"], entry["logprob"]) == (token_id, pytest.approx(row[token_id].item(), abs=1e-4))
        assert [item["token_id"] for item in entry["top"]] == row.topk(2).indices.tolist()


@pytest.mark.parametrize(("stop", "expected"), [("e t", "on"), ("three!", "one two three"), ("o", "")])
def test_stop_ends_the_text_of_a_prompt_and_of_a_file(tmp_path, stop, expected):
    batch = BatchCommand(
        save_checkpoint(tmp_path / "model", build_scripted_model(TOKENIZER, ">one two three")), tmp_path
    )
    flags = "--stop", "xyz", "--stop", stop, "--max-new-tokens", 20, *GREEDY
    batch.write_prompts(">")
    batch.run(*flags)
    assert (batch.read_values("text"), batch.read_values("finish_reason")) == ([expected], ["stop"])
    run = run_prompt(batch, ">", *flags)
    assert (run.code, run.out) == (0, f">{expected}\n")
    assert run.err.splitlines()[-1].startswith(f"{batch.read_values('new_tokens')[0]} tokens in")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--n", 2, "--penalty-alpha", 0.6], "selects contrastive search, and --n sampling"),
        (["a", "--logprobs", 0, "--sample-steps", 2], "--sample-steps is not supported"),
        (["a", "--stop", ""], "stop has an empty string"),
        (["", "--n", 2], "prompt is empty"),
        (["", "--system", "a"], "prompt is empty"),
    ],
)
def test_invalid_flags_give_a_one_line_error(batch, arguments, message):
    run = run_prompt(batch, *arguments)
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1) and message in run.err
