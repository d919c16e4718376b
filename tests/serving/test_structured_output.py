"""The server's grammar fields, its token fields, /tokenize and /detokenize."""

import json
import re

import jsonschema
import pytest

from tests.grammar.helpers import SCHEMA
from tests.serving.fixtures import CONTEXT_LENGTH, EOS, assert_error, build_tokenizer, generate_greedy_text

PROMPT = "the quick brown fox"
MESSAGES = [{"role": "user", "content": PROMPT}]


def post_json(server, path, **fields):
    response = server.http.post(path, json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def stream_choices(server, path, **fields):
    lines = server.http.post(path, json=fields | {"stream": True}).text.splitlines()
    return [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]


def encode_text(text):
    return build_tokenizer()(text)["input_ids"]


def check_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def check_object(text):
    return isinstance(json.loads(text), dict)


check_digits, check_choice = re.compile("é[0-9]{2}").fullmatch, {"ja", "nö"}.__contains__
LARK = 'start: "é" DIGIT DIGIT\nDIGIT: /[0-9]/'


@pytest.mark.parametrize(
    ("fields", "check_text"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, check_schema),
        ({"response_format": {"type": "json_object"}}, check_object),
        ({"json_schema": SCHEMA, "response_format": {"type": "text"}}, check_schema),
        ({"regex": r"é\d\d"}, check_digits),
        ({"grammar": LARK}, check_digits),
        ({"choices": ["ja", "nö"]}, check_choice),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, check_schema),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, check_schema),
        ({"structured_outputs": {"json_object": True}}, check_object),
        ({"structured_outputs": {"regex": r"é\d\d"}}, check_digits),
        ({"structured_outputs": {"grammar": LARK}}, check_digits),
        ({"structured_outputs": {"grammar": 'root ::= "é" [0-9] [0-9]'}}, check_digits),
        ({"structured_outputs": {"choice": ["ja", "nö"]}}, check_choice),
    ],
    ids=range(13),
)
def test_each_grammar_field_constrains_both_endpoints(server, fields, check_text):
    fields = fields | {"max_tokens": 99, "logit_bias": dict.fromkeys(map(str, encode_text("}")), 50)}
    [chat] = post_json(server, "/v1/chat/completions", messages=MESSAGES, **fields)["choices"]
    [completion] = post_json(server, "/v1/completions", prompt=PROMPT, penalty_alpha=0.6, **fields)["choices"]
    assert check_text(chat["message"]["content"]) and check_text(completion["text"])
    assert chat["finish_reason"] == completion["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "text", "token_count", "finish_reason"),
    [
        ({}, "0123456789", 11, "stop"),
        ({"max_tokens": 5}, "01234", 5, "length"),
        ({"stop": "45"}, "0123", 6, "stop"),
        ({"stop": ["2", "6"], "min_tokens": 3}, "012345", 7, "stop"),
    ],
)
def test_an_output_ends_exactly_inside_a_run_of_forced_tokens(server, fields, text, token_count, finish_reason):
    fields = fields | {"choices": ["0123456789"], "return_token_ids": True, "logprobs": True, "messages": MESSAGES}
    response = post_json(server, "/v1/chat/completions", **fields)
    [choice], expected_ids = response["choices"], [*encode_text("0123456789"), EOS][:token_count]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, finish_reason)
    assert (choice["token_ids"], response["usage"]["completion_tokens"]) == (expected_ids, token_count)
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == [*text] + [""] * (token_count - len(text))
    _, *chunks = stream_choices(server, "/v1/chat/completions", **fields)
    assert [token_id for chunk in chunks for token_id in chunk["token_ids"]] == expected_ids and len(chunks) < 5
    for chunk in chunks:
        assert "".join(entry["token"] for entry in chunk["logprobs"]["content"]) == chunk["delta"]["content"]


def nest_schema(depth):
    return {"type": "null"} if depth == 0 else {"items": nest_schema(depth - 1)}


REFERENCE_CHAIN = {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(2000)} | {2000: {}}}
SLOW_SCHEMA = {"prefixItems": [{"type": "integer", "multipleOf": 99991 - index} for index in range(50)]}


@pytest.mark.parametrize(
    ("fields", "message", "param"),
    [
        ({"json_schema": {"items": {"uniqueItems": True}}}, "uniqueItems", "json_schema"),
        ({"structured_outputs": {"json": {"format": "colour"}}}, "colour", "structured_outputs"),
        ({"json_schema": nest_schema(70)}, "deeper than 64", "json_schema"),
        ({"json_schema": REFERENCE_CHAIN}, "nested too deeply", "json_schema"),
        ({"json_schema": SLOW_SCHEMA}, "too complex", "json_schema"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "response_format and regex", "regex"),
        ({"response_format": {"type": "json_schema"}}, "must have a schema", "response_format"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON", "structured_outputs"),
        ({"structured_outputs": {"grammar": "?"}}, "nor GBNF", "structured_outputs"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "ignore_eos"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens must be in [0, 4]", "min_tokens"),
        ({"stop_token_ids": [99999]}, "stop_token_ids", "stop_token_ids"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both true", "continue_final_message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_field_gets_a_400_that_names_it(server, fields, message, param):
    response = server.http.post("/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert_error(response, 400, message, param, "invalid_value")


def test_a_stream_continues_while_a_schema_is_refused(server):
    body = {"prompt": PROMPT, "max_tokens": CONTEXT_LENGTH - 50, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        next(lines := stream.iter_lines())
        token_count = server.get_metric("generated_tokens_total")
        schema = SLOW_SCHEMA | {"title": "not in the cache"}
        assert server.http.post("/v1/completions", json={"prompt": PROMPT, "json_schema": schema}).status_code == 400
        assert server.get_metric("generated_tokens_total") > token_count + 20
        assert any(line.startswith('data: {"id"') for line in lines)


def test_min_tokens_and_stop_token_ids(server):
    fields = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}
    [choice] = post_json(server, "/v1/completions", **fields)["choices"]
    token_ids = choice["token_ids"]
    assert choice["prompt_token_ids"] == encode_text(PROMPT)
    assert build_tokenizer().decode(token_ids) == generate_greedy_text(PROMPT, 16)
    [choice] = post_json(server, "/v1/completions", stop_token_ids=[token_ids[5]], **fields)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (token_ids[: token_ids.index(token_ids[5]) + 1], "stop")
    fields |= {"min_tokens": 7, "logit_bias": {EOS: 100}, "max_tokens": 9, "echo": True, "logprobs": 0}
    assert post_json(server, "/v1/completions", **fields)["choices"][0]["token_ids"].index(EOS) == 7


def test_choice_j_is_sampled_with_seed_plus_j(server):
    texts = [choice["text"] for choice in post_json(server, "/v1/completions", prompt=PROMPT, n=3, seed=5)["choices"]]
    assert post_json(server, "/v1/completions", prompt=PROMPT, seed=7)["choices"][0]["text"] == texts[2]


def test_continue_final_message_continues_its_text(server):
    fields = {"messages": [*MESSAGES, {"role": "assistant", "content": "the"}], "continue_final_message": True}
    response = post_json(server, "/v1/chat/completions", temperature=0, max_tokens=8, return_token_ids=True, **fields)
    prompt = f"user: {PROMPT}<|end|>assistant: the"
    assert response["prompt_token_ids"] == encode_text(prompt) == post_json(server, "/tokenize", **fields)["tokens"]
    assert response["choices"][0]["message"]["content"] == generate_greedy_text(prompt, 8)


def test_tokenize_and_detokenize(server):
    text = "the fox: größe<|end|>"
    token_ids, token_strs = encode_text(text), build_tokenizer().tokenize(text)
    expected = {"count": len(token_ids), "max_model_len": CONTEXT_LENGTH, "tokens": token_ids, "token_strs": token_strs}
    assert post_json(server, "/tokenize", prompt=text, return_token_strs=True) == expected
    assert post_json(server, "/detokenize", tokens=token_ids) == {"prompt": text}
    response = post_json(server, "/tokenize", messages=MESSAGES, add_generation_prompt=False)
    assert response["tokens"] == encode_text(f"user: {PROMPT}<|end|>")
    assert_error(server.http.post("/tokenize", json={}), 400, "either prompt or messages", "prompt", "invalid_value")
    assert_error(server.http.post("/detokenize", json={"tokens": [-1]}), 400, "got -1", "tokens", "invalid_value")
    for path in ("/tokenize", "/detokenize", "/v1/responses"):
        assert server.http.post(path, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401
