"""Tools, reasoning and typed replies, through the OpenAI client and pydantic-ai, on servers with scripted models."""

import asyncio
import contextlib
import json
import threading
from typing import Literal

import httpx
import openai
import pydantic
import pydantic_ai
import pytest
import uvicorn
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from fastdecode import AsyncEngine
from fastdecode.serving.http.app import ApiSettings, create_app
from fastdecode.serving.http.server import bind_socket
from tests.scripted_chat import ANSWER, CITIES, PREAMBLE, REASONING, build_chat_model, build_chat_tokenizer
from tests.serving.fixtures import MODEL_NAME, assert_error, build_tokenizer

MESSAGES = [{"role": "user", "content": "How is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "überzogen"]
    is_warm: bool


@contextlib.contextmanager
def start_server(family_name):
    tokenizer = build_chat_tokenizer(family_name)
    engine = AsyncEngine(build_chat_model(family_name), tokenizer=tokenizer, max_length=1024)
    app = create_app(engine, tokenizer, ApiSettings(name=MODEL_NAME))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with bind_socket("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module", params=["qwen", "gemma"])
def client(request):
    with start_server(request.param) as client:
        yield client


def create_chat(client, messages=MESSAGES, **fields):
    """Returns the completion, after comparing it with what the client accumulates from a stream."""
    completion = client.chat.completions.create(model=MODEL_NAME, messages=messages, **fields)
    ChatCompletion.model_validate(completion.to_dict(), strict=True)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model=MODEL_NAME, messages=messages, stream=True, **fields):
        state.handle_chunk(chunk)
    for choice, streamed in zip(completion.choices, state.current_completion_snapshot.choices, strict=True):
        assert summarize_choice(choice) == summarize_choice(streamed)
    return completion


def summarize_choice(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", None), choice.message.content or "", calls, choice.finish_reason


def build_calls(cities):
    return [("get_weather", {"city": city}) for city in cities]


def test_auto_tool_calls_make_a_round_trip(client):
    completion = create_chat(client, tools=TOOLS, n=2)
    for choice in completion.choices:
        assert summarize_choice(choice) == (REASONING, PREAMBLE, build_calls(CITIES), "tool_calls")
    assert len({call.id for choice in completion.choices for call in choice.message.tool_calls}) == 4
    assert 2 * 4 <= completion.usage.completion_tokens_details.reasoning_tokens <= 2 * 5
    message = completion.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls]
    completion = create_chat(client, [*MESSAGES, message, *results], tools=TOOLS, extra_body={"return_token_ids": True})
    assert summarize_choice(completion.choices[0]) == (None, ANSWER, [], "stop")
    prompt = httpx.post(str(client.base_url.join("/detokenize")), json={"tokens": completion.prompt_token_ids}).json()
    assert (
        all(text in prompt["prompt"] for text in ["The weather in a city.", *CITIES]) and "\\" not in prompt["prompt"]
    )
    assert prompt["prompt"].count("sunny") == 2


def test_parallel_tool_calls_false_stops_after_one_call(client):
    choice = create_chat(client, tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert summarize_choice(choice) == (REASONING, PREAMBLE, build_calls(CITIES[:1]), "tool_calls")


def test_tool_choice_none_returns_no_calls(client):
    reasoning, content, calls, reason = summarize_choice(
        create_chat(client, tools=TOOLS, tool_choice="none").choices[0]
    )
    assert (reasoning, calls, reason) == (REASONING, [], "stop") and content.startswith(PREAMBLE)


@pytest.mark.parametrize("tool_choice", ["auto", "required", {"type": "function", "function": {"name": "Forecast"}}])
def test_strict_arguments_follow_the_schema_instead_of_the_script(client, tool_choice):
    fields = {"model": MODEL_NAME, "messages": MESSAGES, "tools": [openai.pydantic_function_tool(Forecast)]}
    with client.chat.completions.stream(**fields, tool_choice=tool_choice) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    assert len(deltas) > 1
    for completion in (streamed, client.chat.completions.parse(**fields, tool_choice=tool_choice)):
        choice = completion.choices[0]
        assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Forecast)
        assert (choice.message.reasoning_content, choice.finish_reason) == (REASONING, "tool_calls")
        assert (choice.message.content or "") == (PREAMBLE if tool_choice == "auto" else "")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "done"}
        assert create_chat(client, [*MESSAGES, choice.message, result]).choices[0].message.content == ANSWER


@pytest.mark.parametrize("extra_body", [{}, {"penalty_alpha": 0.1, "top_k": 2}])
def test_a_typed_reply_starts_after_the_reasoning(client, extra_body):
    fields = {"model": MODEL_NAME, "messages": MESSAGES, "response_format": Forecast, "extra_body": extra_body}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, client.chat.completions.parse(**fields)):
        message = completion.choices[0].message
        assert isinstance(message.parsed, Forecast) and message.reasoning_content == REASONING


def create_response(client, **fields):
    """Returns the response, after validating it and comparing it with the events of a stream."""
    response = client.responses.create(model=MODEL_NAME, **fields)
    Response.model_validate(response.to_dict())
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    stream = client.responses.create(model=MODEL_NAME, stream=True, **fields)
    events = [adapter.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    texts = [""] * len(response.output)
    for event in events:
        if event.type.endswith(".delta"):
            texts[event.output_index] += event.delta
    assert texts == get_item_texts(response) == get_item_texts(events[-1].response)
    return response


def get_item_texts(response):
    return [item.arguments if item.type == "function_call" else item.content[0].text for item in response.output]


def test_the_responses_api_makes_a_tool_round_trip(client):
    fields = {"tools": [{"type": "function"} | FUNCTION], "instructions": "Be brief."}
    response = create_response(client, input="How is the weather?", **fields)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    arguments = [json.dumps({"city": city}, ensure_ascii=False) for city in CITIES]
    assert get_item_texts(response) == [REASONING, PREAMBLE, *arguments]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in response.output[2:]
    ]
    final = create_response(client, input=[*MESSAGES, *response.output, *results], **fields)
    assert (final.output_text, final.status, final.usage.output_tokens) == (ANSWER, "completed", 3)

    calls = [
        {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in response.output[2:]
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *MESSAGES,
        {"role": "assistant", "content": PREAMBLE, "reasoning_content": REASONING, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "sunny"} for call in calls),
    ]
    assert final.usage.input_tokens == create_chat(client, messages, tools=TOOLS).usage.prompt_tokens


def test_the_responses_api_returns_a_typed_reply(client):
    fields = {"model": MODEL_NAME, "input": "How is the weather?", "text_format": Forecast}
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    parsed = client.responses.parse(**fields)
    assert isinstance(parsed.output_parsed, Forecast) and streamed.output_parsed == parsed.output_parsed
    assert create_response(client, input=[*MESSAGES, *parsed.output, *MESSAGES], max_output_tokens=0).output_text == ""


def test_a_truncated_response_is_incomplete(client):
    response = create_response(client, input="Hi", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens_details.reasoning_tokens >= 2 and response.output[0].status == "incomplete"


@pytest.mark.parametrize("model_type", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_calls_tools_and_gets_a_typed_reply(client, model_type):
    async def run_agents():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none", max_retries=0) as async_client:
            model = model_type(MODEL_NAME, provider=OpenAIProvider(openai_client=async_client))
            agent = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(get_weather, strict=False)])
            assert (await agent.run("How is the weather?")).output == ANSWER
            for output_type in (Forecast, pydantic_ai.NativeOutput(Forecast)):
                async with pydantic_ai.Agent(model, output_type=output_type).run_stream("And tomorrow?") as result:
                    assert isinstance(await result.get_output(), Forecast)

    def get_weather(city: str) -> str:
        cities.append(city)
        return "sunny"

    cities = []
    asyncio.run(run_agents())
    assert sorted(cities) == sorted(CITIES)


def test_required_and_named_calls_work_on_a_model_with_no_format(server):
    tools = [openai.pydantic_function_tool(Forecast), {"type": "function", "function": {"name": "wait"}}]
    fields = {"tools": tools, "parallel_tool_calls": False, "seed": 0, "temperature": 5}
    choices = create_chat(server.client, tool_choice="required", n=4, **fields).choices
    for _, content, [(name, arguments)], finish_reason in map(summarize_choice, choices):
        assert (content, finish_reason) == ("", "tool_calls")
        assert arguments == {} if name == "wait" else Forecast(**arguments)
    named = {"type": "function", "function": {"name": "wait"}}
    assert summarize_choice(create_chat(server.client, tool_choice=named, **fields).choices[0])[2] == [("wait", {})]
    response = create_response(
        server.client,
        input="Hi",
        tools=[{"type": "function", "name": "wait"}],
        tool_choice={"type": "function", "name": "wait"},
    )
    assert get_item_texts(response) == ["{}"]


UNIQUE = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(server):
    body = {"messages": MESSAGES, "tool_choice": "required", "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body | {"tools": [{"function": UNIQUE}]}).status_code == 200
    response = server.http.post(
        "/v1/chat/completions", json=body | {"tools": [{"function": UNIQUE | {"strict": True}}]}
    )
    assert_error(response, 400, "uniqueItems", "tools", "invalid_value")


@pytest.mark.parametrize(
    ("fields", "message", "param"),
    [
        ({"tools": TOOLS}, "no known tool call format", "tool_choice"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "same name", "tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name", "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "'always'", "tool_choice"),
        ({"input": "a", "tools": [{"type": "web_search"}]}, "web_search", "tools"),
        ({"input": "a", "previous_response_id": "a"}, "stores no responses", "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference", "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "Only parts", "input"),
        ({"input": "a", "text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, '"not"', "text"),
        ({"input": "a", "max_output_tokens": 9000}, "context limit", "max_output_tokens"),
        ({"input": "a", "n": 2}, "n: ", "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_gets_a_400_that_names_its_cause(server, fields, message, param):
    path, body = ("responses", fields) if "input" in fields else ("chat/completions", {"messages": MESSAGES} | fields)
    response = server.http.post(f"/v1/{path}", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and message in error["message"]


def test_a_response_that_fails_while_it_streams_ends_with_a_failed_event(server):
    extra_body = {"regex": "12", "stop_token_ids": build_tokenizer()("2")["input_ids"]}
    *_, event = server.client.responses.create(model=MODEL_NAME, input="Hi", stream=True, extra_body=extra_body)
    assert (event.type, event.response.status, event.response.output_text) == ("response.failed", "failed", "1")
    assert "EOS or stop token" in event.response.error.message
