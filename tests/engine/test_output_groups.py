"""`n` and `stop` on `Engine` and `AsyncEngine`."""

import asyncio

import pytest

from fastdecode import AsyncEngine, DecodingParams, Engine
from tests import tiny
from tests.engine import helpers
from tests.tiny_text import build_ascii_tokenizer, build_scripted_model

PROMPT, FIELDS = helpers.build_prompt(21), {"max_new_tokens": 5, "do_sample": True}


def test_a_group_shares_its_prefill_and_numbers_its_outputs():
    model, params = tiny.get_cached_model("llama"), DecodingParams(n=3, seed=7, **FIELDS)
    expected = helpers.run_alone(model, [(PROMPT, DecodingParams(seed=7 + j, **FIELDS)) for j in range(3)])
    engine = Engine(model)
    with pytest.raises(ValueError, match="Call add_group"):
        engine.add(PROMPT, params)
    assert len(engine.add_group(PROMPT, params)) == 3
    groups = helpers.collect_updates(engine)
    assert [helpers.join_tokens(updates) for updates in groups] == expected
    assert [updates[0].cached_token_count for updates in groups] == [0, 20, 20]

    async def collect_updates():
        async with AsyncEngine(engine) as async_engine:
            return [update async for update in async_engine.generate(PROMPT, params)]

    updates = asyncio.run(collect_updates())
    assert [helpers.join_tokens(u for u in updates if u.output_index == j) for j in range(3)] == expected


@pytest.mark.parametrize("speculate", [False, 8])
def test_a_stop_string_ends_a_request_at_its_last_token(speculate):
    tokenizer, prompt = build_ascii_tokenizer(), "abcdefgh abcdefgh "  # the output repeats it, so drafts are accepted
    model = build_scripted_model(tokenizer, prompt * 2)
    engine, prompt_ids = Engine(model, tokenizer=tokenizer, speculate=speculate), tokenizer(prompt).input_ids
    for min_new_tokens, expected in (0, "abcde"), (6, "abcdefgh abcde"):
        [updates] = helpers.collect_updates(
            engine, [(prompt_ids, DecodingParams(stop="de", min_new_tokens=min_new_tokens))]
        )
        assert (tokenizer.decode(helpers.join_tokens(updates)), updates[-1].finish_reason) == (expected, "stop")
        assert (len(updates) < len(expected)) == bool(speculate)
    with pytest.raises(ValueError, match="stop needs the tokenizer"):
        Engine(model).add(prompt_ids, DecodingParams(stop="de"))
