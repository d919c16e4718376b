"""Text that a model writes with no user's input, together with its most likely tokens at each position."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastdecode.engine.engine import Engine
from fastdecode.engine.params import DecodingParams, Logprob

_QUESTION_LENGTH, _ANSWER_LENGTH = 48, 208
_QUESTION_TEMPERATURE, _ANSWER_TEMPERATURE = 1.0, 0.7
_PLACEHOLDER = "fastdecode-placeholder"


class SampledText(NamedTuple):
    token_ids: list[int]  # the prompt and the output
    logprobs: list[Logprob]  # for each token of the output


def _render_chat(tokenizer: Any, content: str) -> str:
    messages = [{"role": "user", "content": content}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def _get_start_tokens(tokenizer: Any) -> list[int]:
    """The start of a user's message for a chat model, and the start of a document for any other."""
    if tokenizer.chat_template:
        return tokenizer.encode(_render_chat(tokenizer, _PLACEHOLDER).split(_PLACEHOLDER)[0], add_special_tokens=False)
    start_token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return tokenizer.encode("\n") if start_token is None else [start_token]


def sample_texts(engine: Engine, tokenizer: Any, top_count: int) -> Iterator[SampledText]:
    """An endless, seeded sequence. A chat model writes a question and then answers it; only answers are returned."""
    seeds, start_tokens = itertools.count(), _get_start_tokens(tokenizer)
    texts: dict[int, SampledText] = {}
    question_ids: set[int] = set()

    def add_request(prompt: list[int], is_question: bool) -> None:
        params = DecodingParams(
            max_new_tokens=min(_QUESTION_LENGTH if is_question else _ANSWER_LENGTH, engine.max_length - len(prompt)),
            do_sample=True,
            temperature=_QUESTION_TEMPERATURE if is_question else _ANSWER_TEMPERATURE,
            top_k=50,
            seed=next(seeds),
            logprobs=None if is_question else top_count,
        )
        texts[request_id := engine.add(prompt, params)] = SampledText(list(prompt), [])
        if is_question:
            question_ids.add(request_id)

    while True:
        while len(texts) < engine.max_batch:
            add_request(start_tokens, is_question=bool(tokenizer.chat_template))
        for update in engine.step():
            if update.error is not None:
                raise RuntimeError(f"The model cannot generate text: {update.error}")
            text = texts[update.request_id]
            text.token_ids.extend(update.token_ids)
            text.logprobs.extend(update.logprobs or ())
            if update.finish_reason is None:
                continue
            del texts[update.request_id]
            if update.request_id not in question_ids:
                yield text
                continue
            question_ids.remove(update.request_id)
            question = tokenizer.decode(text.token_ids[len(start_tokens) :], skip_special_tokens=True)
            prompt = tokenizer.encode(_render_chat(tokenizer, question), add_special_tokens=False)
            add_request(prompt[: engine.max_length - 1], is_question=False)
