"""Grammars in the engine: valid output by every method, with and without drafts, and in mixed batches."""

import copy
import dataclasses
import datetime
import json
import random
import re

import jsonschema
import pytest

from fastdecode import DecodingParams, Engine
from fastdecode.runtime.model_runner import ModelRunner
from fastdecode.sampling.grammar import compiler, matcher
from tests.engine.helpers import assert_no_block_is_held, collect_tokens, collect_updates, join_tokens
from tests.grammar.helpers import (
    PATTERN,
    SCHEMA,
    SURPLUS_COUNT,
    add_definitions,
    build_model,
    decode_output,
    decode_with_regex,
    encode_text,
    generate_schema,
)
from tests.serving.fixtures import EOS, build_sentencepiece_model, build_sentencepiece_tokenizer, build_tokenizer
from tests.speculative.helpers import use_arbitrary_drafts
from tests.tracing import GraphCounter

PROMPT = encode_text("the dog")
METHODS = [{}, {"do_sample": True, "seed": 0, "temperature": 1.5}, {"penalty_alpha": 0.8, "top_k": 3}]


def create_engine(model=None, **options):
    return Engine(model or build_model(), **{"tokenizer": build_tokenizer(), "max_length": 128} | options)


def generate_tokens(engine=None, **params):
    [updates] = collect_updates(
        engine or create_engine(), [(PROMPT, DecodingParams(**{"max_new_tokens": 90} | params))]
    )
    assert updates[-1].error is None
    return join_tokens(updates)


def test_every_output_that_stops_validates_against_its_random_schema(monkeypatch):
    monkeypatch.setattr(compiler, "_find_exceeded_limit", lambda source: None)  # saves 200 processes
    rng, engine = random.Random(0), create_engine(speculate=False)
    schemas = {}
    while len(schemas) < 200:
        schema = add_definitions(generate_schema(rng, rng.randint(1, 3)))
        schemas[json.dumps(schema)] = schema
    bias = dict.fromkeys(encode_text('",}]'), 3.0)  # so that a random model closes its strings
    requests = [
        (encode_text(str(index)), DecodingParams(json_schema=schema, max_new_tokens=100, logit_bias=bias, **method))
        for index, schema in enumerate(schemas.values())
        for method in METHODS
    ]
    stop_count = 0
    for (_, params), updates in zip(requests, collect_updates(engine, requests), strict=True):
        assert updates[-1].finish_reason in ("stop", "length"), updates[-1].error
        if updates[-1].finish_reason == "stop":
            document, checker = json.loads(decode_output(join_tokens(updates))), jsonschema.FormatChecker()
            jsonschema.Draft202012Validator(params.json_schema, format_checker=checker).validate(document)
            stop_count += 1
    assert stop_count > 0.8 * len(requests)


def test_greedy_search_matches_a_masked_reference():
    assert generate_tokens(regex=PATTERN) == decode_with_regex(build_model(), PROMPT, PATTERN, 90)


@pytest.mark.parametrize("variant", ["drafts", "graphs", "preemption"])
def test_a_request_in_a_mixed_batch_gets_the_tokens_that_it_gets_alone(monkeypatch, variant):
    grammars = [{"json_schema": SCHEMA, "logprobs": 1}, {"regex": PATTERN, "repetition_penalty": 1.5}, {}]
    requests = [
        (
            encode_text("the dog " * index + "a"),
            DecodingParams(max_new_tokens=45, prompt_logprobs=0, **grammar, **method),
        )
        for index, (grammar, method) in enumerate((grammar, method) for grammar in grammars for method in METHODS)
    ]
    expected = collect_updates(create_engine(max_batch=1, speculate=False, max_graphs=0), requests)
    if variant == "drafts":
        sequences = [prompt + join_tokens(updates) for (prompt, _), updates in zip(requests, expected, strict=True)]
        use_arbitrary_drafts(monkeypatch, random.Random(0), sequences)
        engine = create_engine(speculate=6)
    elif variant == "graphs":  # which also makes the engine read each step's tokens one step later
        graphs = GraphCounter(monkeypatch)
        graphs.capture = lambda function: function
        engine = create_engine(speculate=False, max_batch=4, prefill_chunk=8)
    else:
        engine = create_engine(
            prefill_chunk=64, speculate=False, cache_bytes=9 * sum(create_engine()._budget.block_bytes)
        )
    for updates, expected_updates in zip(collect_updates(engine, requests), expected, strict=True):
        assert join_tokens(updates) == join_tokens(expected_updates)
        assert list_logprobs(updates) == pytest.approx(list_logprobs(expected_updates), abs=1e-4)
    assert {"drafts": engine.stats.accepted_draft_token_count, "preemption": engine.stats.preemption_count}.get(
        variant, variant != "graphs" or graphs.replay_count
    )
    assert_no_block_is_held(engine)


def list_logprobs(updates):
    return [item.logprob for update in updates for item in (update.prompt_logprobs or []) + (update.logprobs or [])]


def test_a_grammar_joins_a_batch_that_drafts_on_the_device(monkeypatch):
    pytest.importorskip("triton")
    requests = [
        (PROMPT, DecodingParams(max_new_tokens=9, ignore_eos=True)),
        (PROMPT, DecodingParams(max_new_tokens=9, choices=["12"])),
    ]
    expected = collect_tokens(create_engine(speculate=False), requests)
    monkeypatch.setattr("fastdecode.runtime.speculators.verify_kernel", lambda *arguments: True)
    arrivals = iter([True, False, False, False, True])
    assert collect_tokens(create_engine(speculate=2), requests, should_add=lambda: next(arrivals)) == expected


def test_forced_tokens_take_no_pass():
    engine, expected = create_engine(), generate_tokens(create_engine(speculate=False), json_schema=SCHEMA)
    assert generate_tokens(engine, json_schema=SCHEMA) == expected
    assert engine.stats.decode_pass_count <= 6 < len(expected) / 4


def test_masks_are_computed_after_the_forward_pass_is_launched(monkeypatch):
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))

    record_calls(ModelRunner, "_launch_function")
    record_calls(matcher.GrammarMatcher, "fill_bitmask")
    generate_tokens(create_engine(speculate=False, max_graphs=0), regex="12")
    assert calls[:6] == ["_launch_function", "fill_bitmask"] * 3


@pytest.mark.parametrize("method", METHODS)
def test_the_minimum_length_applies_until_the_grammar_allows_only_eos(method):
    assert len(decode_output(generate_tokens(regex="[0-9]{1,3}", min_new_tokens=9, **method))) == 3
    assert len(decode_output(generate_tokens(regex="[0-9]+", min_new_tokens=9, logit_bias={EOS: 100}, **method))) == 9


def test_each_eos_token_is_allowed_at_the_end_and_only_there():
    model, [letter, other_letter] = copy.deepcopy(build_model()), encode_text("XY")
    model.generation_config.eos_token_id = [letter]  # only the tokenizer names EOS
    engine = create_engine(model)
    for token_id in (letter, EOS, other_letter):
        output = generate_tokens(engine, regex="[A-Z]{3}", stop_token_ids=[other_letter], logit_bias={token_id: 100})
        assert (len(output), output.index(token_id)) == (4, 3)


def test_a_model_that_prefers_whitespace_closes_the_document():
    bias = {token_id: 100.0 for character in " \n\t\r" for token_id in encode_text(character)}
    text = decode_output(generate_tokens(json_schema=SCHEMA, logit_bias=bias))
    assert text == json.dumps(json.loads(text), ensure_ascii=False)


@pytest.mark.parametrize("text", ["größe 名前 🙂", "e\u0301", "a<|end|>b", ' "\\/\n\x7f', ""])
def test_any_text_is_matched_by_its_bytes(text):
    engine = create_engine()
    for grammar in {"choices": [text]}, {"regex": re.escape(text)}:
        assert decode_output(generate_tokens(engine, **grammar)) == text
    schema = {"type": "object", "properties": {text: {"enum": [text]}}, "required": [text], "maxProperties": 1}
    assert json.loads(decode_output(generate_tokens(engine, json_schema=schema))) == {text: text}


@pytest.mark.parametrize("year", ["0000", "1900", "2000", "2023", "2024"])
def test_a_date_is_a_day_of_the_calendar(year):
    schema = {"type": "string", "format": "date", "pattern": f"^{year}-02-2[89]"}
    if year == "0000":
        with pytest.raises(ValueError, match="json_schema"):
            generate_tokens(json_schema=schema)
    else:
        text = decode_output(generate_tokens(json_schema=schema, logit_bias={encode_text("9")[0]: 100}))
        assert json.loads(text) == str(datetime.date(int(year), 3, 1) - datetime.timedelta(days=1))


def test_forced_text_has_no_prefix_space_with_sentencepiece():
    tokenizer = build_sentencepiece_tokenizer()
    engine = Engine(build_sentencepiece_model(), tokenizer=tokenizer)
    [output] = collect_tokens(engine, [([0], DecodingParams(grammar='start: "to té" "</s>"'))])
    expected = ["t", "o", "▁t", "<0xC3>", "<0xA9>", "<0x3C>", "<0x2F>", "s", "<0x3E>"]
    assert tokenizer.convert_ids_to_tokens(output[:-1]) == expected


@pytest.mark.parametrize("method", METHODS)
def test_logits_beyond_the_tokenizer_are_masked(method):
    token_count = len(build_tokenizer())
    bias = dict.fromkeys(range(token_count, token_count + SURPLUS_COUNT), 100.0)
    assert max(generate_tokens(regex="(?s).{9}", logit_bias=bias, **method)) < token_count


def test_an_output_that_is_cut_short_finishes_with_length():
    [updates] = collect_updates(create_engine(), [(PROMPT, DecodingParams(json_schema=SCHEMA, max_new_tokens=4))])
    assert (len(join_tokens(updates)), updates[-1].finish_reason) == (4, "length")


def test_stop_token_ids_end_an_output_despite_ignore_eos():
    expected = generate_tokens(ignore_eos=True)
    assert generate_tokens(ignore_eos=True, stop_token_ids=[expected[9]]) == expected[: expected.index(expected[9]) + 1]


def test_a_grammar_that_fails_while_it_runs_fails_alone(monkeypatch):
    engine, params = create_engine(), DecodingParams(max_new_tokens=9, ignore_eos=True)
    failing = DecodingParams(max_new_tokens=9, regex="12", stop_token_ids=encode_text("2"))
    failed, other = collect_updates(engine, [(PROMPT, failing), (PROMPT, params)])
    assert "needs a token that is an EOS or stop token" in failed[-1].error
    assert join_tokens(other) == generate_tokens(**dataclasses.asdict(params))
    monkeypatch.setattr(matcher, "MAX_MASK_SECONDS", -1)
    assert "too complex" in collect_updates(engine, [(PROMPT, failing)])[0][-1].error
    assert_no_block_is_held(engine)


def test_the_cache_is_bounded_and_shared_only_within_a_salt(monkeypatch):
    sources = []
    monkeypatch.setattr(compiler, "_find_exceeded_limit", sources.append)
    monkeypatch.setattr(compiler, "MAX_CACHED_GRAMMARS", 2)
    engine, counts = create_engine(), []
    for regex, salt in ("a", None), ("a", None), ("a", "tenant"), ("b", None), ("a", None):
        engine.create_request(PROMPT, DecodingParams(max_new_tokens=1, regex=regex, cache_salt=salt))
        counts.append(len(sources))
    assert counts == [1, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"json_schema": "{}"}, "json_schema must be a JSON Schema as a dict"),
        ({"json_schema": {"const": float("nan")}}, "json_schema is not valid JSON"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"$ref": "#"}}, "json_schema matches no text"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"enum": list(range(30_000))}}, "json_schema is too large: .* the limit is 131072"),
        ({"regex": "(?=a)"}, "regex cannot be compiled: .*look-around"),
        ({"regex": "\ud800"}, "regex is not valid UTF-8"),
        ({"grammar": "start: missing"}, 'grammar cannot be compiled: .*"missing"'),
        ({"choices": "yes"}, "choices must be a list of strings"),
        ({"choices": []}, "choices is empty"),
        ({"regex": "a", "grammar": "a"}, "regex and grammar each constrain"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be combined with regex"),
        ({"regex": "a", "eos_token_id": []}, "regex needs an EOS token"),
        ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_parameters_are_named(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate_tokens(**params)


def test_a_grammar_needs_the_tokenizer():
    with pytest.raises(ValueError, match=r"choices needs the tokenizer"):
        generate_tokens(create_engine(tokenizer=None), choices=["a"])
