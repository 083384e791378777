"""Structured output from a decision model, through real clients. The numbers must be those of `/v1/systemone`."""

import json
import math
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.server.bodies import STATE, assert_refused
from tests.server.process import Server

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": STATE}]
QUESTIONS = {
    "dinner": {"type": "choice", "instructions": "What is for dinner?", "criteria": ["pasta", "pizza", "nothing"]},
    "tired": {"type": "noul", "instructions": "The writer is tired."},
}


class Evening(BaseModel):
    dinner: Literal["pasta", "pizza", "nothing"] = Field(description="What is for dinner?")
    tired: bool = Field(description="The writer is tired.")


class Explained(Evening):
    reason: str


SCHEMA = Evening.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "evening", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "evening", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def answers(server):
    return server.answer("/v1/systemone", {"state": STATE, "questions": QUESTIONS})["answers"]


@pytest.fixture(scope="module")
def expected(answers):
    return Evening(dinner=answers["dinner"]["choice"], tired=answers["tired"]["noul"] >= 0.5)


@pytest.fixture(scope="module")
def client(server):
    import openai

    options = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as sdk:
        yield sdk


def assert_logprobs_match(logprobs, answers):
    dinner, tired = ({top["token"]: math.exp(top["logprob"]) for top in each["top_logprobs"]} for each in logprobs)
    assert dinner == pytest.approx(answers["dinner"]["probabilities"])
    assert tired == pytest.approx({"true": answers["tired"]["noul"], "false": 1 - answers["tired"]["noul"]})
    assert logprobs[0]["token"] == answers["dinner"]["choice"]


def test_the_sdk_parses_a_chat_completion(client, answers, expected):
    request = {"model": "any", "messages": MESSAGES, "response_format": Evening, "temperature": 0}
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in client.chat.completions.parse(**request), streamed:
        [choice] = reply.choices
        assert (choice.message.parsed, choice.message.role, choice.finish_reason) == (expected, "assistant", "stop")
        assert reply.model_extra == {"answers": answers} and reply.usage.prompt_tokens > 0
        assert_logprobs_match(choice.logprobs.model_dump()["content"], answers)


def test_a_class_gives_the_same_numbers_in_python(client, tiny_model):
    class Night(Evening):
        drink: Literal["tea", "beer"] | None = None
        missing: list[Literal["food", "sleep"]] = Field(description="The writer lacks")
        tomorrow: Evening

    reply = client.chat.completions.parse(model="tiny", messages=MESSAGES, response_format=Night)
    result = tiny_model.decide(STATE, Night)
    assert reply.choices[0].message.parsed == result.value and list(reply.answers) == list(result.answers)
    for name, answer in result.to_dict()["answers"].items():
        assert answer.items() <= reply.answers[name].items()


def test_the_sdk_parses_a_response(client, answers, expected):
    request = {"model": "any", "input": STATE, "text_format": Evening}
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in client.responses.parse(**request), streamed:
        assert (reply.output_parsed, reply.answers, reply.status) == (expected, answers, "completed")
        assert "warnings" not in reply.model_extra


def test_a_required_function_gets_the_decision_as_its_arguments(client, answers, expected):
    other = {"type": "function", "function": {"name": "other"}}
    for tools, choice in ([TOOL], "required"), ([other, TOOL], {"type": "function", "function": {"name": "evening"}}):
        request = {"model": "any", "messages": MESSAGES, "tools": tools, "tool_choice": choice}
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        for reply in client.chat.completions.create(**request), streamed:
            [call] = reply.choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("evening", expected.model_dump())
            assert (reply.answers, reply.choices[0].finish_reason) == (answers, "tool_calls")
    tools = [{"type": "function", **TOOL["function"]}]
    [call] = client.responses.create(model="any", input=STATE, tools=tools, tool_choice="required").output
    assert json.loads(call.arguments) == expected.model_dump()


def test_a_whole_conversation_is_the_state(server):
    call = {"id": "a", "function": {"name": "look", "arguments": '{"at": "fridge"}'}}
    messages = [{"role": "system", "content": "Plan."}, *MESSAGES, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "Empty"})
    state = [
        *messages[:2],
        {"type": "function_call", "name": "look", "content": '{"at": "fridge"}'},
        {"type": "function_call_output", "name": "look", "content": "Empty"},
    ]
    controls = {"min_confidence": 0.9}
    wanted = server.answer("/v1/systemone", {"state": state, "questions": QUESTIONS, **controls})["answers"]
    assert server.answer(CHAT, {"messages": messages, "response_format": FORMAT, **controls})["answers"] == wanted


def test_what_is_not_read_is_named_in_warnings(server, answers):
    body = {"messages": [{"role": "user", "content": "Hi"}], "state": STATE, "guided_json": SCHEMA}
    reply = server.answer(CHAT, body | {"tools": [TOOL], "colour": "red"})
    assert reply["answers"] == answers and len(reply["warnings"]) == 3
    for warning, word in zip(reply["warnings"], ("colour", "tools", "messages"), strict=True):
        assert word in warning


def test_a_long_state_is_refused_or_cut_as_asked(server):
    text = "word " * 3000
    for route, body in (
        (CHAT, {"messages": [{"role": "user", "content": text}], "response_format": FORMAT}),
        (RESPONSES, {"input": text, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ):
        assert assert_refused(server.post(route, body | {"stream": True}), 400)["code"] == "context_length_exceeded"
        assert server.answer(route, body | {"allow_truncation": True})["usage"]["cuts"]["dinner"]["state"] > 0


@pytest.mark.full
def test_openais_routes_name_the_options_that_a_tournament_left_out(small):
    labels = [f"team number {number}" for number in range(120)]
    schema = {"type": "json_schema", "schema": {"enum": labels}}
    choice = {"type": "choice", "instructions": "value", "choices": [{"value": label} for label in labels]}
    with Server(small, "--device", "cpu", "--threads", 1, "--tournament") as server:
        body = {"state": STATE, "questions": {"value": {"type": "choice", "criteria": labels}}}
        expected = server.answer("/v1/systemone", body)["usage"]["left_out"]["value"]
        for route, body in (
            (CHAT, {"messages": MESSAGES, "response_format": schema}),
            (RESPONSES, {"input": STATE, "text": {"format": schema}}),
            ("/v1/decisions", {"input": STATE, "questions": [choice]}),
        ):
            assert list(server.answer(route, body)["usage"]["left_out"].values()) == [expected]


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"guided_json": Explained.model_json_schema()}, "'reason' needs free text"),
        ({"guided_json": {"properties": {f"f{i}": {"type": "boolean"} for i in range(401)}}}, "--max-questions"),
        ({"guided_json": {"enum": list(range(256))}}, "--max-options"),
        ({"response_format": {"type": "json_object"}}, 'give a JSON schema in "response_format"'),
        ({"tools": [TOOL]}, '"tool_choice"'),
        ({"tools": [TOOL, {"function": {"name": "other"}}], "tool_choice": "required"}, "cannot choose a tool"),
        ({"response_format": FORMAT, "messages": []}, '"messages" is empty'),
    ],
)
def test_what_a_decision_cannot_give_is_refused(server, fields, fragment):
    assert_refused(server.post(CHAT, {"messages": MESSAGES} | fields), 400, fragment)


@pytest.mark.full
@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_its_structured_output(server, answers, expected, monkeypatch, method, responses):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=f"{server.url}/v1", api_key="-", use_responses_api=responses)
    assert list(model.with_structured_output(Evening, method=method).stream(STATE))[-1] == expected
    reply = model.with_structured_output(Evening, method=method, include_raw=True).invoke(STATE)
    assert reply["parsed"] == expected
    if not responses:
        assert_logprobs_match(reply["raw"].response_metadata["logprobs"]["content"], answers)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("native", [False, True])
def test_pydantic_ai_gets_its_output(server, answers, expected, kind, native):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, kind)("any", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="-"))
    agent = Agent(model, output_type=NativeOutput(Evening) if native else Evening)
    result = agent.run_sync(STATE)
    assert result.output == expected
    if native or kind == "OpenAIChatModel":
        holders = [result.response, *result.response.parts]
        [logprobs] = [
            each.provider_details["logprobs"] for each in holders if "logprobs" in (each.provider_details or {})
        ]
        assert_logprobs_match(logprobs, answers)
    with agent.run_stream_sync(STATE) as stream:
        assert stream.get_output() == expected
