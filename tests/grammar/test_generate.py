"""Grammars in `generate`, on each of its paths."""

import copy
import json
import re

import jsonschema
import pytest
import torch
from transformers import LogitsProcessorList

import fastdecode
from tests import tiny
from tests.grammar.helpers import PATTERN, SCHEMA, build_model, decode_output, decode_with_regex, encode_text
from tests.serving.fixtures import EOS, build_tokenizer
from tests.tracing import GraphCounter

PROMPTS = [encode_text("the dog"), encode_text("the fox")]


def generate_outputs(model, prompts=PROMPTS[:1], **settings):
    """Each row's tokens, up to its first EOS."""
    input_ids = torch.tensor(prompts, device=tiny.DEVICE)
    settings = {"max_new_tokens": 80, "tokenizer": build_tokenizer()} | settings
    generate = (
        model.generate if isinstance(model, fastdecode.Decoder) else lambda *a, **k: fastdecode.generate(model, *a, **k)
    )
    output = generate(input_ids, attention_mask=torch.ones_like(input_ids), **settings)
    rows = getattr(output, "sequences", output)[:, input_ids.shape[1] :].tolist()
    return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({}, "shared cache"),
        ({"speculate": 4}, "shared cache"),
        ({"logits_processor": LogitsProcessorList([lambda _, scores: scores + 1])}, "shared cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "copied cache"),
        ({"use_cache": False}, "transformers"),
    ],
)
def test_greedy_search_matches_a_masked_reference(settings, path):
    model = build_model()
    assert fastdecode.explain(model, regex=PATTERN, tokenizer=build_tokenizer(), **settings).path == path
    expected = [decode_with_regex(model, prompt, PATTERN, 80) for prompt in PROMPTS]
    assert generate_outputs(model, PROMPTS, regex=PATTERN, **settings) == expected


@pytest.mark.parametrize(
    "method",
    [
        {"repetition_penalty": 1.3},
        {"do_sample": True, "top_k": 5, "top_p": 0.9, "num_return_sequences": 2},
        {"penalty_alpha": 0.9, "top_k": 6},
        {"penalty_alpha": 0.6, "top_k": 3, "sample_steps": 9},
    ],
)
def test_the_bitmask_the_processor_and_graphs_give_the_same_valid_output(monkeypatch, method):
    def generate_seeded(**settings):
        torch.manual_seed(0)
        return generate_outputs(build_model(), PROMPTS, json_schema=SCHEMA, **method, **settings)

    outputs = generate_seeded()
    for output in outputs:
        jsonschema.validate(json.loads(decode_output(output)), SCHEMA)
    assert generate_seeded(return_dict_in_generate=True, output_scores=True) == outputs
    if "repetition_penalty" in method:
        graphs = GraphCounter(monkeypatch)
        assert generate_seeded() == outputs and graphs.replay_count


def test_forced_tokens_take_no_pass():
    decoder = fastdecode.Decoder(build_model())
    [expected] = generate_outputs(decoder, json_schema=SCHEMA, speculate=False)
    assert generate_outputs(decoder, json_schema=SCHEMA) == [expected]
    assert decoder.stats.decode_pass_count <= 6 < len(expected) / 4


@pytest.mark.parametrize("settings", [{"min_new_tokens": 9}, {"min_length": 9 + len(PROMPTS[0]), "use_cache": False}])
def test_the_minimum_length_applies_until_the_grammar_allows_only_eos(settings):
    assert len(generate_outputs(build_model(), regex="[0-9]{1,3}", **settings)[0]) == 4
    settings = settings | {"sequence_bias": {(EOS,): 100.0}}
    assert len(generate_outputs(build_model(), regex="[0-9]+", **settings)[0]) == 10


def test_the_tokenizers_eos_ends_the_output():
    model = copy.deepcopy(build_model())
    model.generation_config.eos_token_id = None
    assert decode_output(generate_outputs(model, choices=["größe"])[0]) == "größe"


def test_a_row_that_a_stop_string_ends_is_padded():
    torch.manual_seed(0)
    settings = {"do_sample": True, "num_return_sequences": 8, "pad_token_id": encode_text("x")[0]}
    outputs = generate_outputs(build_model(), regex="[01]{3}", stop_strings=["0"], **settings)
    texts = [build_tokenizer().decode(output, skip_special_tokens=True) for output in outputs]
    assert all(re.fullmatch("1*0x*|111", text) for text in texts) and any("x" in text for text in texts)


def test_an_encoder_decoder():
    model = tiny.build_model("t5", seq2seq=True, vocab_size=len(build_tokenizer()))
    output = fastdecode.generate(
        model,
        torch.tensor(PROMPTS),
        choices=["yes", "no"],
        tokenizer=build_tokenizer(),
        eos_token_id=EOS,
        max_new_tokens=8,
    )
    assert {build_tokenizer().decode(row[1 : row.index(EOS, 1)]) for row in output.tolist()} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": None}, "regex needs the tokenizer"),
        ({"num_beams": 2}, "regex cannot be combined with beam search"),
        ({"choices": ["a"]}, "regex and choices each constrain"),
        ({"forced_eos_token_id": EOS}, "forced_eos_token_id=None"),
        ({"prompt_lookup_num_tokens": 2, "use_cache": False}, "Remove prompt_lookup_num_tokens"),
        ({"eos_token_id": encode_text("1")[0]}, "needs a token that is an EOS"),
    ],
)
def test_invalid_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        generate_outputs(build_model(), regex="1", **settings)
