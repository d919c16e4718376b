import pytest

from fastdecode import LLM, DecodingParams
from fastdecode.serving.offline import build_record
from tests.serving.fixtures import build_sentencepiece_model, build_sentencepiece_tokenizer

TOKENIZER = build_sentencepiece_tokenizer()


def generate_with_token(prompts, token, **fields):
    """Forces every output token to be `token`."""
    params = DecodingParams(max_new_tokens=2, logit_bias={TOKENIZER.convert_tokens_to_ids(token): 100}, **fields)
    return [
        build_record(result, params) for result in LLM(build_sentencepiece_model(), TOKENIZER).generate(prompts, params)
    ]


@pytest.mark.parametrize(("fields", "expected"), [({}, ("stop", 1)), ({"eos_token_id": 5}, ("length", 2))])
def test_the_tokenizer_eos_ends_the_output_unless_params_name_another(fields, expected):
    [record] = generate_with_token(["hi"], "</s>", **fields)
    assert (record["finish_reason"], record["new_tokens"]) == expected


def test_a_prompt_that_starts_with_bos_gets_no_second_one():
    assert generate_with_token(["<s>hi"], "a")[0]["prompt_tokens"] == 3


def test_a_control_token_in_a_chat_prompt_is_plain_text():
    [record] = generate_with_token([{"role": "user", "content": "a</s>"}], "a")
    assert record["prompt_tokens"] == len(["<s>", *"a</s>", "</s>"])


def test_an_oversized_prompt_is_rejected_by_its_size_and_fails_alone():
    with pytest.warns(RuntimeWarning, match="1 of 2 prompts failed"):
        rejected, accepted = generate_with_token(["a" * 4_000_000, "hi"], "a")
    assert "4000000 characters exceed the context limit of 256 tokens" in rejected["error"]
    assert (accepted["text"], accepted["error"]) == ("aa", None)
