"""Tests the server on a checkpoint with a generation config and a SentencePiece-style tokenizer."""

import pytest
import torch

from tests.serving.fixtures import (
    SENTENCEPIECE_DEFAULTS,
    Server,
    build_sentencepiece_model,
    build_sentencepiece_tokenizer,
)

TOKENIZER = build_sentencepiece_tokenizer()
MESSAGES = [{"role": "user", "content": "hi"}]
NEUTRAL_VALUES = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def post_request(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentencepiece")
    build_sentencepiece_model().save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)

    def post_request(**body):
        response = server.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    with Server(str(directory), directory) as server:
        yield post_request


def force_token(token):
    return {str(TOKENIZER.convert_tokens_to_ids(token)): 100}


@pytest.mark.parametrize("name", SENTENCEPIECE_DEFAULTS)
def test_an_omitted_field_defaults_to_the_generation_config(post_request, name):
    other_fields = {other: value for other, value in NEUTRAL_VALUES.items() if other != name}

    def generate_text(**fields):
        body = {"prompt": "the", "max_tokens": 100, "seed": 0, "ignore_eos": True} | other_fields | fields
        return post_request(**body)["choices"][0]["text"]

    expected = generate_text(**{name: SENTENCEPIECE_DEFAULTS[name]})
    assert generate_text() == expected != generate_text(**{name: NEUTRAL_VALUES[name]})


def test_greedy_output_matches_transformers_with_the_configured_penalty(post_request):
    suppressed_ids = [token_id for token, token_id in TOKENIZER.get_vocab().items() if not "a" <= token <= "y"]
    bias, inputs = dict.fromkeys(suppressed_ids, -100), TOKENIZER("the", return_tensors="pt")
    output_ids = build_sentencepiece_model().generate(
        **inputs, do_sample=False, max_new_tokens=16, suppress_tokens=suppressed_ids
    )
    text = post_request(prompt="the", temperature=0, logit_bias=bias)["choices"][0]["text"]
    assert f"the{text}" == TOKENIZER.decode(output_ids[0], skip_special_tokens=True)


def test_contrastive_search_takes_only_the_configured_penalty(post_request):
    fields = {"prompt": "the", "penalty_alpha": 0.6, "max_tokens": 60, "ignore_eos": True}
    expected = post_request(top_k=4, repetition_penalty=SENTENCEPIECE_DEFAULTS["repetition_penalty"], **fields)
    assert post_request(**fields)["choices"] == expected["choices"]


@pytest.mark.parametrize("token", ["</s>", "z"], ids=["tokenizer", "generation config"])
def test_the_eos_token_of_either_source_ends_the_output(post_request, token):
    response = post_request(messages=MESSAGES, max_tokens=5, logit_bias=force_token(token), logprobs=True)
    [choice] = response["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert len(choice["logprobs"]["content"]) == response["usage"]["completion_tokens"] == 1


def test_a_prompt_that_starts_with_bos_gets_no_second_one(post_request):
    logprobs = post_request(prompt="<s>hi", max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["<s>", "h", "i"], [0, 3, 4])


def test_echoed_tokens_join_to_the_prompt(post_request):
    logprobs = post_request(prompt="to t", max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["", "t", "o", " t"], [0, 0, 1, 2])


def test_a_chat_response_has_no_prefix_space_and_a_completion_keeps_it(post_request):
    fields = {"max_tokens": 2, "logit_bias": force_token("▁t")}
    assert post_request(messages=MESSAGES, **fields)["choices"][0]["message"]["content"] == "t t"
    assert post_request(prompt="hi", **fields)["choices"][0]["text"] == " t t"


@pytest.mark.parametrize(
    ("fields", "expected_prompt"),
    [
        ({"reasoning_effort": "low"}, "<s>lowhi</s>"),
        ({"verbosity": "high"}, "<s>highhi</s>"),
        ({"chat_template_kwargs": {"style": "terse"}}, "<s>tersehi</s>"),
        ({"tool_choice": "none"}, "<s>hi</s>"),
        ({"tool_choice": "none", "tools": [{"type": "function", "function": {"name": "add"}}]}, "<s>addhi</s>"),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": None}]}, "<s>hi</s></s>"),
        ({"messages": [{"role": "assistant", "content": "b", "reasoning_content": "a"}]}, "<s>ab</s>"),
    ],
)
def test_optional_chat_fields_reach_the_template(post_request, fields, expected_prompt):
    expected_ids = TOKENIZER.encode(expected_prompt, add_special_tokens=False)
    response = post_request(**{"messages": MESSAGES} | fields, max_tokens=1, logprobs=True, top_logprobs=1)
    assert response["usage"]["prompt_tokens"] == len(expected_ids)
    expected = build_sentencepiece_model()(torch.tensor([expected_ids])).logits[0, -1].log_softmax(0).max().item()
    [entry] = response["choices"][0]["logprobs"]["content"]
    assert entry["top_logprobs"][0]["logprob"] == pytest.approx(expected, abs=1e-4)
