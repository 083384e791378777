"""`/v1/responses` on a language model, through real clients."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.bodies import assert_refused
from tests.server.mutation import mutated
from tests.server.process import Server
from tests.support import reciting
from tests.support.decoders import random_decoder
from tests.support.properties import examples

ROUTE = "/v1/responses"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
TOOLS = [{"type": "function", **WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FORMAT = {"format": {"type": "json_schema", "name": "place", "schema": CITY}}
# It shows every part of a message, so that a part which is lost changes the reply.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}|"
    "{{ m.content }}|{{ m.tool_call_id }}{% for call in m.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ 'no thought' if enable_thinking is false }}"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory, small):
    folder = random_decoder(tmp_path_factory.mktemp("responses") / "writer", template=TEMPLATE)
    with Server(folder, small, "--device", "cpu", "--threads", 1, command=(*reciting.COMMAND, "serve")) as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    import openai

    options = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{served.url}/v1", **options) as sdk:
        yield sdk


def events(response):
    """Returns a stream's events, whose names must be their types."""
    blocks = [
        dict(line.split(": ", 1) for line in each.split("\n")) for each in response.body.decode().split("\n\n")[:-1]
    ]
    values = [json.loads(block["data"]) for block in blocks]
    assert [block.get("event") for block in blocks] == [value.get("type") for value in values]
    return values


def without_ids(output):
    fields = {"id", "call_id", "parsed_arguments", "parsed"}
    return [item.model_dump(exclude={**dict.fromkeys(fields, True), "content": {0: fields}}) for item in output]


def test_a_response_is_the_chat_completion_of_the_same_turns(client):
    items = [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Weather?"}, {"type": "input_text", "text": "Now"}],
        },
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        *({"type": "function_call", "call_id": id, "name": "weather", "arguments": '{"city":"Oslo"}'} for id in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Rain"}]},
    ]
    calls = [{"id": id, "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}} for id in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?\nNow"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Sun"},
        {"role": "tool", "tool_call_id": "b", "content": "Rain"},
    ]
    shared = {"model": "writer", "temperature": 1.3, "top_p": 0.7, "top_logprobs": 2, "extra_body": {"seed": 3}}
    response = client.responses.create(
        input=items, instructions="Be brief.", tools=TOOLS, max_output_tokens=9, reasoning={"effort": "none"}, **shared
    )
    tools = [{"type": "function", "function": WEATHER}]
    chat = client.chat.completions.create(
        messages=messages, tools=tools, max_tokens=9, reasoning_effort="none", **shared
    )
    assert response.output_text == chat.choices[0].message.content
    assert [each.model_dump() for each in response.output[0].content[0].logprobs] == [
        each.model_dump() for each in chat.choices[0].logprobs.content
    ]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert usage.total_tokens == chat.usage.total_tokens


def test_a_stream_adds_up_to_the_whole_response(client):
    request = {"model": "writer", "input": f"«<think>Hm 🙂</think>\n\nGrüße\n{CALL}\n{CALL}»", "tools": TOOLS}
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        seen, final = list(stream), stream.get_final_response()
    assert without_ids(final.output) == without_ids(whole.output)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    for kind, text in (
        ("reasoning_text", "Hm 🙂"),
        ("output_text", "Grüße"),
        ("function_call_arguments", '{"city": "Oslo"}' * 2),
    ):
        assert "".join(event.delta for event in seen if event.type == f"response.{kind}.delta") == text
    thought = client.responses.create(model="writer", input="«<think>Hm 🙂</think>»")
    assert [item.type for item in thought.output] == ["reasoning", "message"] and thought.output_text == ""
    for response in whole, final:  # all of the shorter reply but its end token
        assert response.usage.output_tokens_details.reasoning_tokens == thought.usage.output_tokens - 1
    assert final.usage.input_tokens_details.cached_tokens > 0


def test_events_come_in_the_protocols_order(served):
    response = served.post(ROUTE, {"input": "«a»", "stream": True})
    assert response.headers["content-type"] == "text/event-stream"
    assert [event["type"].removeprefix("response.") for event in events(response)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert events(response)[0]["response"]["output"] == []
    cut = events(served.post(ROUTE, {"input": "«one two three»", "stream": True, "max_output_tokens": 1}))[-1]
    assert (cut["type"], cut["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")


def test_the_text_has_no_logprobs_of_the_thought(client):
    request = {"model": "writer", "input": "«<think>Hm</think>Yes indeed»", "include": ["message.output_text.logprobs"]}
    *_, last = client.responses.create(**request, stream=True)
    for response in client.responses.create(**request), last.response:
        assert "".join(each.token for each in response.output[1].content[0].logprobs) == "Yes indeed"


def test_a_call_and_its_output_make_the_next_turn(client):
    for choice in "required", {"type": "function", "name": "weather"}:
        request = {"model": "writer", "tools": TOOLS, "parallel_tool_calls": False}
        [call] = client.responses.create(input="«No call»", tool_choice=choice, **request).output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    turns = [call, {"type": "function_call_output", "call_id": call.call_id, "output": "«Sunny»"}]
    assert client.responses.create(input=[{"role": "user", "content": "Hi"}, *turns], **request).output_text == "Sunny"
    nothing = {"type": "allowed_tools", "mode": "auto", "tools": []}
    assert client.responses.create(input=f"«{CALL}»", tool_choice=nothing, **request).output[0].type == "message"


def test_the_sdk_parses_a_response_from_either_kind_of_model(client):
    from pydantic import BaseModel

    class Verdict(BaseModel):
        urgent: bool

    for name in "writer", "small":
        response = client.responses.parse(model=name, input="«No JSON»", text_format=Verdict)
        assert isinstance(response.output_parsed, Verdict) and response.model == name
        assert ("answers" in response.model_extra) == (name == "small")
    any_object = {"format": {"type": "json_object"}}
    assert client.responses.create(model="writer", input='«{"a": 1} more»', text=any_object).output_text == '{"a": 1}'


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"previous_response_id": "resp_1"}, '"previous_response_id" needs stored state'),
        ({"conversation": "conv_1"}, '"conversation"'),
        ({"background": True}, '"background"'),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools[1]: this server has no 'web_search' tool"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"role": "user"}]}, 'input[0]: an item of the type "message" needs "content"'),
        ({"input": []}, "input"),
        ({"input": "word " * 5000, "stream": True}, "context_length_exceeded"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}}, '"text.format"'),
        ({"response_format": {"type": "json_object"}}, '"text.format"'),
        ({"grammar": "a"}, "grammar"),
        ({"model": "small"}, "small does not generate text"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(served, fields, fragment):
    assert_refused(served.post(ROUTE, {"input": "Hello"} | fields), 400, fragment)


def test_a_stream_that_fails_says_so_to_every_client(served, client):
    import openai

    request = {"model": "writer", "input": f"{reciting.FAIL} «one two three four five six»", "stream": True}
    response = served.post(ROUTE, request)
    *_, failed, error = events(response)
    assert (failed["type"], error["error"]["status"]) == ("response.failed", 500) and b"secret" not in response.body
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(client.responses.create(**request))


@examples(100)
@given(st.sampled_from(["writer", "small"]), st.data())
def test_a_nearly_valid_body_is_never_a_server_error(served, name, data):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
    ]
    schema = {"type": "object", "properties": {"urgent": {"type": "boolean"}}}
    body = {"input": items, "tools": TOOLS, "text": {"format": {"type": "json_schema", "schema": schema}}}
    body = mutated(body | {"metadata": {"a": "b"}, "instructions": "Hi"}, data)
    if isinstance(body, dict):
        body |= {"model": name, "max_output_tokens": 1}
    assert served.post(ROUTE, json.dumps(body)).status in (200, 400)


@pytest.mark.full
def test_langchain_talks_streams_and_calls_tools(served, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="writer", base_url=f"{served.url}/v1", api_key="-", max_retries=0, use_responses_api=True)
    assert "".join(part.text for part in model.stream("«<think>Hm</think>Hello there»")) == "Hello there"
    model, turns = model.bind_tools([WEATHER]), [("user", f"«<think>Hm</think>{CALL}»")]
    first, *rest = model.stream(turns)
    for reply in model.invoke(turns), sum(rest, first):
        [call] = reply.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"}) and reply.usage_metadata["output_tokens"]
        output = {"role": "tool", "tool_call_id": call["id"], "content": "«Sunny»"}
        assert model.invoke([*turns, reply, output]).text == "Sunny"


@pytest.mark.full
def test_a_pydantic_ai_agent_runs_its_tool(served):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def weather(city: str) -> str:
        return f"«Sunny in {city}»"

    provider = OpenAIProvider(base_url=f"{served.url}/v1", api_key="-")
    agent = Agent(OpenAIResponsesModel("writer", provider=provider), tools=[weather], instructions="Be brief.")
    prompt = f"«<think>Hm</think>{CALL}»"
    assert agent.run_sync(prompt).output == "Sunny in Oslo"
    with agent.run_stream_sync(prompt) as stream:
        assert stream.get_output() == "Sunny in Oslo"
