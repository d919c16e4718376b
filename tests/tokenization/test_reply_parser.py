"""Parses replies that are given as text, with no model. A constrained reply must also be accepted by its grammar."""

import copy
import json

import pytest

from fastdecode.sampling.grammar.compiler import GrammarCompiler
from fastdecode.sampling.grammar.matcher import GrammarMatcher, build_token_bitmask
from fastdecode.sampling.grammar.spec import create_schema_grammar
from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.grammar_vocabulary import get_grammar_vocabulary
from fastdecode.tokenization.prompt_encoder import PromptEncoder
from fastdecode.tokenization.reply_format import ReplyFormat
from fastdecode.tokenization.reply_grammar import ToolChoice
from fastdecode.tokenization.reply_parser import ReplyParser, ReplyPlan
from fastdecode.tokenization.token_decoder import TokenDecoder
from tests.scripted_chat import build_chat_tokenizer
from tests.serving.fixtures import build_tokenizer

MESSAGES = [{"role": "user", "content": "Is <think> a tag?"}]
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}}
AUTO, STRICT = ToolChoice([ADD]), ToolChoice([ADD | {"strict": True}])
REQUIRED = ToolChoice([ADD, {"name": "wait"}], is_required=True)
CALL, OTHER_CALL = '{"name": "add", "arguments": {"a": 1}}', '{"name": "wait", "arguments": {}}'
STRING = create_schema_grammar({"type": "string"})


def build_plan(tokenizer, model_type, tools=None, answer=None, messages=MESSAGES, **variables):
    is_continued = messages[-1]["role"] == "assistant"
    prompt_ids = PromptEncoder(tokenizer).encode(messages, None, variables, continue_final_message=is_continued)
    return ReplyPlan(ReplyFormat(tokenizer, model_type), prompt_ids, answer, tools or ToolChoice(), is_continued)


def encode_reply(tokenizer, text):
    """A "¦" splits a marker, so that it is spelled out in ordinary tokens."""
    return [token_id for piece in text.split("¦") for token_id in tokenizer(piece)["input_ids"]]


def is_accepted(tokenizer, plan, text):
    vocabulary, eos_ids = get_grammar_vocabulary(tokenizer), [tokenizer.eos_token_id]
    matcher = GrammarMatcher(vocabulary, GrammarCompiler(vocabulary).compile_grammar(plan.grammar), eos_ids)
    for index, token_id in enumerate(encode_reply(tokenizer, text)):
        matcher.accept_token(token_id, index)
    return bool(build_token_bitmask([matcher], len(tokenizer))[0, eos_ids[0] // 32] >> eos_ids[0] % 32 & 1)


def parse_reply(tokenizer, plan, text, finish_reason="stop"):
    """Returns the reasoning, the content and the calls, which must not depend on how tokens are grouped."""
    token_ids = encode_reply(tokenizer, text) + [tokenizer.eos_token_id] * (finish_reason == "stop")
    assert plan.grammar is None or finish_reason == "length" or is_accepted(tokenizer, plan, text)
    results = []
    for run_length in (1, 5, len(token_ids)):
        detokenizer, parser, parts = IncrementalDetokenizer(TokenDecoder(tokenizer)), ReplyParser(plan), []
        for start in range(0, len(token_ids), run_length):
            reason = finish_reason if start + run_length >= len(token_ids) else None
            parts += parser.parse_text(
                *detokenizer.decode_tokens(token_ids[start : start + run_length], reason), reason
            )
        texts, calls = {"reasoning": "", "content": ""}, []
        for kind, part_text in parts:
            if kind == "tool_name":
                calls.append([part_text, ""])
            elif kind == "tool_arguments":
                calls[-1][1] += part_text
            else:
                texts[kind] += part_text
        results.append((*texts.values(), [tuple(call) for call in calls]))
    assert results[0] == results[1] == results[2]
    return results[0]


ADD_1, WAIT = ("add", '{"a": 1}'), ("wait", "{}")


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, " 1 < 2 é \n", ("", " 1 < 2 é \n", [])),
        ({}, "<think>\nso é\n\nyes\n</think>\n\nFour.", ("so é\n\nyes", "Four.", [])),
        ({"enable_thinking": True}, "\nhm\n</think>\n\nFour.", ("hm", "Four.", [])),
        ({"enable_thinking": False}, "Four.", ("", "Four.", [])),
        ({}, f"<tool_call>{CALL}</tool_call>", ("", f"<tool_call>{CALL}</tool_call>", [])),
        ({"tools": AUTO}, "No call. \n", ("", "No call. \n", [])),
        ({"tools": AUTO}, f"Hm.\n<tool_call>\n{CALL}\n</tool_call>\n" * 2, ("", "Hm.\nHm.", [ADD_1] * 2)),
        ({"tools": AUTO}, "A <tool_call>{oops</tool_call> b", ("", "A <tool_call>{oops</tool_call> b", [])),
        ({"tools": AUTO}, "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
        ({"tools": AUTO._replace(allows_parallel=False)}, f"<tool_call>{CALL}</tool_call>x" * 2, ("", "", [ADD_1])),
        ({"tools": STRICT}, "<think>a</think>\n\nNo call.", ("a", "No call.", [])),
        ({"tools": STRICT}, f"Hm.\n<tool_call>\n{CALL}\n</tool_call>", ("", "Hm.", [ADD_1])),
        ({"tools": STRICT}, '<tool¦_call>\n{"name": "x', ("", '<tool_call>\n{"name": "x', [])),
        (
            {"tools": REQUIRED},
            f"<think>a</think>\n\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{OTHER_CALL}\n</tool_call>",
            ("a", "", [ADD_1, WAIT]),
        ),
        ({"answer": STRING}, '<think>a</th¦ink>b</think>\n\n"<th¦ink>"', ("a</think>b", '"<think>"', [])),
        ({"answer": STRING, "enable_thinking": True}, 'a</think>"b"', ("a", '"b"', [])),
        ({"answer": STRING, "tools": AUTO}, '"b"', ("", '"b"', [])),
        ({"answer": STRING, "tools": AUTO}, f"<tool_call>\n{CALL}\n</tool_call>", ("", "", [ADD_1])),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": "It is <"}]}, " yes", ("", " yes", [])),
    ],
    ids=lambda value: f"{value!a:.24}" if isinstance(value, str) else "",
)
def test_a_reply_in_qwens_format(options, text, expected):
    tokenizer = build_chat_tokenizer("qwen")
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3", **options), text) == expected


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"tools": STRICT}, '<tool_call>\n{"name": "add", "arguments": {"a": "1"}}\n</tool_call>'),
        ({"tools": REQUIRED}, "<think>a</think>"),
        ({"tools": REQUIRED}, f"Hm.<tool_call>\n{CALL}\n</tool_call>"),
        ({"tools": REQUIRED._replace(allows_parallel=False)}, f"<tool_call>\n{CALL}\n</tool_call>" * 2),
        ({"answer": STRING, "enable_thinking": True}, '"a"'),
        ({"answer": STRING, "enable_thinking": False}, '<think>a</think>"b"'),
    ],
    ids=range(6),
)
def test_the_grammar_rejects_a_reply(options, text):
    tokenizer = build_chat_tokenizer("qwen")
    assert not is_accepted(tokenizer, build_plan(tokenizer, "qwen3", **options), text)


def test_a_truncated_reply_loses_no_text():
    tokenizer, text = build_chat_tokenizer("qwen"), f"<tool_call>\n{CALL[:-3]}"
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3", AUTO), text, "length") == ("", text, [])
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3", STRICT), text, "length")[2] == [("add", '{"a": ')]
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3"), "<think>a </", "length") == ("a </", "", [])


def test_xml_calls_are_typed_by_the_schema_and_enforced_as_json():
    tokenizer = build_chat_tokenizer("qwen")
    text = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3_5_text", AUTO), text)[2] == [ADD_1]
    text = f"<tool_call>\n{CALL}\n</tool_call>"
    assert parse_reply(tokenizer, build_plan(tokenizer, "qwen3_5_text", STRICT), text)[2] == [ADD_1]


def test_markers_that_are_plain_text():
    tokenizer = copy.deepcopy(build_tokenizer())
    tokenizer.chat_template += "{# </think> #}"
    text = f"<think>a</think>\n\nHm.<tool_call>\n{CALL}\n</tool_call>"
    for tools in (AUTO, STRICT):
        assert parse_reply(tokenizer, build_plan(tokenizer, "qwen2", tools), text) == ("a", "Hm.", [ADD_1])
    assert not is_accepted(tokenizer, build_plan(tokenizer, "qwen2", STRICT), "<tool_call>\n{}\n</tool_call>")
    for answer in (None, STRING):  # a model with no response template
        plan = build_plan(tokenizer, "llama", answer=answer)
        assert parse_reply(tokenizer, plan, '<think>a</think>"b"') == ("a", '"b"', [])


def test_an_answer_that_has_its_own_marker():
    tokenizer = copy.deepcopy(build_tokenizer())
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|next|>"], special_tokens=True)
    fields = {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|next|>"},
        "content": {"open": "<|channel|>final<|message|>", "close": "<|end|>"},
    }
    tokenizer.response_template = {"start_anchor": "<|start|>assistant", "fields": fields}
    text = '<|channel|>analysis<|message|>a<|next|><|start|>assistant<|channel|>final<|message|>"b"'
    for answer in (None, STRING):
        assert parse_reply(tokenizer, build_plan(tokenizer, "llama", answer=answer), text) == ("a", '"b"', [])


def test_required_calls_on_a_model_with_no_format():
    tokenizer, arguments = build_tokenizer(), json.dumps({"a": 1, "b": {"name": "}\n", "arguments": {}}})
    text = f'{OTHER_CALL}\n{{"name": "add", "arguments": {arguments}}}'
    assert not is_accepted(tokenizer, build_plan(tokenizer, "phi", REQUIRED), text)  # "b" is not declared
    open_function = ADD | {"parameters": ADD["parameters"] | {"additionalProperties": True}}
    plan = build_plan(tokenizer, "phi", REQUIRED._replace(functions=[open_function, {"name": "wait"}]))
    assert parse_reply(tokenizer, plan, text) == ("", "", [WAIT, ("add", arguments)])


@pytest.mark.parametrize("has_system_role", [True, False])
def test_a_template_that_ignores_tools_gets_them_as_text(has_system_role):
    tokenizer = copy.deepcopy(build_tokenizer())
    if not has_system_role:
        tokenizer.chat_template = tokenizer.chat_template.replace(" and not loop.first", "")
    calls = [{"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}]
    result = {"role": "tool", "tool_call_id": "c", "content": "<|end|>"}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}, result, result]
    token_ids = PromptEncoder(tokenizer).encode(messages, tools=[{"type": "function", "function": ADD}])
    text = tokenizer.decode(token_ids)
    assert text.startswith(f"{'system' if has_system_role else 'user'}: You can call") and json.dumps(ADD) in text
    results = "Result of add: <|end|>\n\nResult of add: <|end|>"
    assert text.endswith(f"Hi<|end|>assistant: {CALL}<|end|>user: {results}<|end|>assistant:")
    assert token_ids.count(tokenizer.eos_token_id) == 3 + has_system_role


def test_a_response_template_that_transformers_rejects_leaves_replies_as_text():
    tokenizer = copy.deepcopy(build_tokenizer())
    tokenizer.response_template = {"version": 99}
    with pytest.warns(UserWarning, match="response_template"):
        plan = build_plan(tokenizer, "llama")
    assert parse_reply(tokenizer, plan, "<think>a") == ("", "<think>a", [])
