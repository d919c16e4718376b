import itertools
import re
import warnings

import numpy as np
import pytest
import torch

from fastdecode import LLM, DecodingParams, explain
from fastdecode.engine.params import Logprob, Update
from fastdecode.engine.prompts import EncodedPrompt, PromptRequest
from fastdecode.engine.results import CompletionOutput, OutputCollector, RequestOutput
from fastdecode.tokenization.token_decoder import TokenDecoder
from tests import scripted_chat, tiny
from tests.engine import helpers
from tests.serving.fixtures import build_sentencepiece_model, build_sentencepiece_tokenizer
from tests.tiny_text import build_ascii_tokenizer, build_byte_tokenizer, build_scripted_model, save_checkpoint

TOKENIZER = build_ascii_tokenizer()
TOKENIZER.chat_template = (
    "{% for tool in tools or [] %}[{{ (tool.function or tool).name }}]{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>{{ greeting }}"
)
MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = DecodingParams(max_new_tokens=6)


@pytest.fixture(scope="module")
def model():
    return tiny.get_cached_model("llama")


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, TOKENIZER, max_batch=4)


def run_transformers(model, token_ids, max_new_tokens=6):
    return helpers.run_transformers(model, token_ids, max_new_tokens=max_new_tokens, eos_token_id=2)


def get_token_ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def test_mixed_prompts_give_transformers_outputs_in_input_order(model, llm):
    prompts = ["a long prompt, " * 30, "b", [5, 6, 7], MESSAGES, np.array([8, 9]), torch.tensor([10]), "c d", "e"]
    lengths = [9, 1, 14, 3, 7, 2, 11, 5]
    results = llm.generate(prompts, [DecodingParams(max_new_tokens=length) for length in lengths])
    chat_ids = TOKENIZER.apply_chat_template(MESSAGES)["input_ids"]
    expected_prompts = [*TOKENIZER(prompts[:2]).input_ids, [5, 6, 7], chat_ids, [8, 9], [10]]
    assert [result.prompt_token_ids for result in results] == expected_prompts + TOKENIZER(prompts[6:]).input_ids
    for result, prompt, length in zip(results, prompts, lengths, strict=True):
        [output], expected = result.outputs, run_transformers(model, result.prompt_token_ids, length)
        assert (output.token_ids, output.text) == (expected, TOKENIZER.decode(expected, skip_special_tokens=True))
        assert output.finish_reason == ("stop" if expected[-1] == 2 else "length")
        assert result.prompt is prompt and result.error is output.logprobs is None
    helpers.assert_no_block_is_held(llm.engine)


@pytest.mark.parametrize("prompt", ["Hi", [5, 6], torch.tensor([5, 6]), MESSAGES], ids=type)
def test_a_single_prompt_needs_no_list(llm, prompt):
    assert get_token_ids(llm.generate(prompt, GREEDY)) == get_token_ids(llm.generate(iter([prompt]), GREEDY))


def test_explain_takes_an_llm(llm):
    assert str(explain(llm, penalty_alpha=0.6)).startswith("contrastive: shared cache")


def test_no_prompts_give_no_results(llm):
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize("n", [3, 9])  # below and above max_batch
def test_output_j_is_sampled_with_the_seed_plus_j(model, llm, n):
    prompts, fields = [helpers.build_prompt(37), [4]], {"max_new_tokens": 7, "do_sample": True, "eos_token_id": 2}
    results = llm.generate(prompts, DecodingParams(n=n, seed=5, **fields))
    for prompt, actual in zip(prompts, get_token_ids(results), strict=True):
        assert actual == helpers.run_alone(model, [(prompt, DecodingParams(seed=5 + j, **fields)) for j in range(n)])
        assert len(set(map(tuple, actual))) == n
    helpers.assert_no_block_is_held(llm.engine)


def test_logprobs_match_the_forward_pass(model, llm):
    params = DecodingParams(max_new_tokens=5, n=2, do_sample=True, temperature=2, seed=0, logprobs=2, prompt_logprobs=0)
    [result] = llm.generate("the fox", params)
    for output in result.outputs:
        token_ids = result.prompt_token_ids + output.token_ids
        expected = helpers.compute_logits(model, token_ids)[:-1].log_softmax(1)
        actual = [entry.logprob for entry in result.prompt_logprobs + output.logprobs]
        assert actual == pytest.approx(expected[range(len(expected)), token_ids[1:]].tolist(), abs=1e-4)
        assert list(output.logprobs[-1].top) == expected[-1].topk(2).indices.tolist()


@pytest.mark.parametrize(
    ("stop", "text", "token_count"), [("wo", "one t", 7), (["three", "e t"], "on", 5), ("two!", "one two three", 14)]
)
def test_a_stop_string_ends_the_text_and_keeps_its_tokens(stop, text, token_count):
    llm = LLM(build_scripted_model(TOKENIZER, ">one two three"), TOKENIZER)
    [output] = llm.generate(">", DecodingParams(stop=stop, logprobs=0))[0].outputs
    assert (output.text, output.finish_reason, len(output.logprobs)) == (text, "stop", token_count)
    assert output.token_ids == [*TOKENIZER("one two three").input_ids, 2][:token_count]
    helpers.assert_no_block_is_held(llm.engine)


@pytest.mark.parametrize("finish_reason", [None, "length", "stop"])
def test_a_stop_string_inside_an_update_discards_the_tokens_after_it(finish_reason):
    output, token_ids = CompletionOutput(logprobs=[]), TOKENIZER("ab.cd").input_ids
    prompt = EncodedPrompt([5], DecodingParams(stop="."))
    logprobs = [Logprob(-index, {}) for index in range(5)]
    collector = OutputCollector(RequestOutput("", outputs=[output]), output, prompt, TokenDecoder(TOKENIZER))
    collector.apply_update(Update(0, token_ids, finish_reason, logprobs))
    assert output == CompletionOutput("ab", token_ids[:3], logprobs[:3], "stop")


def test_a_failed_prompt_costs_no_other():
    model = tiny.build_model("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[helpers.NAN_TOKEN] = torch.nan
    failures = {
        "is empty": "",
        "no tokens": [],
        "got None": None,
        "token id in the prompt": [5, 96],
        "must be an integer": [1.5],
        "context limit": "a" * 700,
        "surrogate": "\ud800",
        "tool call of message 0": [{"role": "assistant", "tool_calls": [{}]}],
        "NaN": [helpers.NAN_TOKEN],
    }
    prompts = [prompt for failure in failures.values() for prompt in (failure, [5, 6])]
    with pytest.warns(RuntimeWarning, match="9 of 18 prompts failed. Prompt 0: The prompt is empty"):
        results = LLM(model, TOKENIZER, max_batch=3).generate(prompts, GREEDY)
    for message, result in zip(failures, results[::2], strict=True):
        assert message in result.error and result.outputs == [CompletionOutput(finish_reason="error")]
    assert get_token_ids(results[1::2]) == [[run_transformers(model, [5, 6])]] * 9


def test_chat_passes_tools_and_variables_to_the_template(llm):
    tools = [{"type": "function", "function": {"name": "add"}}]
    [result] = llm.chat(MESSAGES, GREEDY, tools, chat_template_kwargs={"greeting": "Yo"})
    assert TOKENIZER.decode(result.prompt_token_ids) == "[add]<s>user:Hi</s><s>Yo"


def get_weather(city: str):
    """Returns the weather.

    Args:
        city: The city's name.
    """


@pytest.mark.parametrize("family", scripted_chat.FAMILIES)
def test_a_parsed_tool_call_continues_the_conversation(family):
    llm = LLM(scripted_chat.build_chat_model(family), scripted_chat.build_chat_tokenizer(family))
    params = DecodingParams(repetition_penalty=4.0)
    message = llm.chat(MESSAGES, params, [get_weather])[0].outputs[0].message
    functions = [{"name": "get_weather", "arguments": {"city": city}} for city in scripted_chat.CITIES]
    assert message == {
        "role": "assistant",
        "content": scripted_chat.PREAMBLE,
        "reasoning_content": scripted_chat.REASONING,
        "tool_calls": [{"type": "function", "function": function} for function in functions],
    }
    messages = [*MESSAGES, message, {"role": "tool", "name": "get_weather", "content": "sunny"}]
    assert llm.chat(messages, params, [get_weather])[0].outputs[0].message["content"] == scripted_chat.ANSWER


def test_a_grammar_constrains_the_answer_and_not_the_reasoning():
    llm = LLM(scripted_chat.build_chat_model("qwen"), scripted_chat.build_chat_tokenizer("qwen"))
    message = llm.chat(MESSAGES, DecodingParams(repetition_penalty=4.0, choices=["yes"]))[0].outputs[0].message
    assert (message["reasoning_content"], message["content"]) == (scripted_chat.REASONING, "yes")


def test_each_prompt_has_its_own_grammar():
    tokenizer = build_byte_tokenizer()
    tokenizer.chat_template = TOKENIZER.chat_template
    llm = LLM(tiny.build_model("llama", vocab_size=len(tokenizer)), tokenizer)
    params = [DecodingParams(regex="[0-9]{4}", n=3, do_sample=True, seed=0), DecodingParams(choices=["é", "no"])]
    numbers, choice = llm.generate(["a", MESSAGES], params)
    assert len({output.text for output in numbers.outputs if re.fullmatch("[0-9]{4}", output.text)}) == 3
    assert choice.outputs[0].text in ("é", "no")
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    [result] = llm.chat(MESSAGES, None, [{"name": "vote", "parameters": schema}], tool_choice="required")
    assert result.outputs[0].message["tool_calls"][0]["function"]["arguments"] in ({"ok": True}, {"ok": False})


def test_stop_strings_and_logprobs_are_the_same_with_drafts(model):
    def generate_outputs(speculate):
        llm = LLM(model, TOKENIZER, speculate=speculate)
        text = llm.generate("ab" * 9, DecodingParams(max_new_tokens=30, ignore_eos=True))[0].outputs[0].text
        params = [DecodingParams(stop=text[end - 3 : end], logprobs=0, ignore_eos=True) for end in range(9, 19)]
        return [result.outputs[0] for result in llm.generate(["ab" * 9] * 10, params)], llm.engine.stats

    (expected_outputs, _), (outputs, stats) = map(generate_outputs, (False, 8))
    assert stats.accepted_draft_token_count > 0
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert (actual.text, actual.token_ids, actual.finish_reason) == (expected.text, expected.token_ids, "stop")
        assert [e.logprob for e in actual.logprobs] == pytest.approx([e.logprob for e in expected.logprobs], abs=1e-4)


def test_a_later_turn_reuses_the_cache(llm):
    messages = [{"role": "user", "content": "x" * 40}]
    assert [llm.chat(messages + MESSAGES * turn, GREEDY)[0].cached_token_count for turn in range(2)] == [0, 48]


def test_only_a_reply_loses_its_prefix_space():
    tokenizer = build_sentencepiece_tokenizer()
    params = DecodingParams(max_new_tokens=2, logit_bias={tokenizer.convert_tokens_to_ids("▁t"): 100})
    results = LLM(build_sentencepiece_model(), tokenizer).generate(["hi", MESSAGES], params)
    assert [result.outputs[0].text for result in results] == [" t t", "t t"]


def test_a_checkpoint_supplies_the_model_and_the_tokenizer(tmp_path):
    model = tiny.build_model("llama")
    save_checkpoint(tmp_path, model)
    expected = TOKENIZER.decode(run_transformers(model, TOKENIZER("Hi").input_ids), skip_special_tokens=True)
    for llm in (LLM(tmp_path), LLM(type(model).from_pretrained(tmp_path))):
        assert llm.generate("Hi", GREEDY)[0].outputs[0].text == expected


def test_a_checkpoint_without_a_tokenizer_needs_one_but_may_be_the_assistant(tmp_path):
    (model := tiny.build_model("gpt2")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Pass tokenizer to LLM"):
        LLM(tmp_path)
    llm = LLM(tmp_path, TOKENIZER, assistant_model=tmp_path, speculate=4)
    assert get_token_ids(llm.generate([5, 6], GREEDY)) == [[run_transformers(model, [5, 6])]]
    assert llm.engine.stats.accepted_draft_token_count > 0


def test_token_ids_need_no_tokenizer(model):
    with pytest.warns(RuntimeWarning, match="no tokenizer"):
        results = LLM(model).generate([[5, 6], "Hi"], GREEDY)
    assert results[0].outputs[0].token_ids == helpers.run_transformers(model, [5, 6], max_new_tokens=6)


def test_requests_are_read_lazily_and_closing_aborts_them(llm):
    counter = itertools.count(1)
    results = llm.iterate_results(PromptRequest([5], DecodingParams(max_new_tokens=50 * i - 49)) for i in counter)
    assert len(next(results).outputs[0].token_ids) == 1
    assert len(llm.generate(["a"] * 6, GREEDY)) == 6  # while the iterator is open
    results.close()
    assert next(counter) <= 6
    helpers.assert_no_block_is_held(llm.engine)


def test_an_interrupt_leaves_the_llm_usable(model, llm, monkeypatch):
    step = llm.engine.step

    def interrupt_step():
        step()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine, "step", interrupt_step)
        llm.generate(["a"] * 6, GREEDY)
    assert not llm.engine.has_work
    assert get_token_ids(llm.generate([5], GREEDY)) == [[run_transformers(model, [5])]]


@pytest.mark.parametrize(("progress_bar", "is_shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar_goes_to_stderr(llm, capsys, progress_bar, is_shown):
    llm.generate(["a", "b"], GREEDY, progress_bar=progress_bar)
    out, err = capsys.readouterr()
    assert out == "" and ("2/2" in err if is_shown else err == "")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "1 items for 2 prompts"),
        (lambda llm: llm.generate("a", {"max_new_tokens": 1}), "must be a DecodingParams"),
        (lambda llm: llm.generate({"prompt": "a"}), "got a dict"),
        (lambda llm: llm.chat(["Hi"]), "must be a list of messages"),
        (lambda _: LLM(tiny.get_cached_model("llama"), dtype="bfloat16"), "applies only to a model that LLM loads"),
        (lambda _: LLM(None), "got NoneType"),
        (lambda _: DecodingParams(n=0), "n must be at least 1"),
        (lambda _: DecodingParams(stop=[""]), "empty string"),
        (lambda _: DecodingParams(stop=[7]), "list of strings"),
    ],
)
def test_invalid_arguments_are_named(llm, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(llm)


def test_n_without_sampling_warns_once(llm):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llm.generate(["a", "b"], DecodingParams(n=2, max_new_tokens=1))
    assert [str(warning.message) for warning in caught if warning.category is not DeprecationWarning] == [
        "Without do_sample=True the search is greedy, so the n=2 outputs are identical."
    ]
