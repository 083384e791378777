"""What clients written for OpenAI and for other servers send to a language model, and expect back."""

import asyncio
import json

import pytest

from adjudge.server.generating import kept_alive
from tests.server.bodies import assert_refused
from tests.server.process import Server, wait_until
from tests.support import reciting
from tests.support.decoders import CHAT_TEMPLATE, random_decoder
from tests.support.reciting import say

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FREE = {"messages": say("Free text"), "prompt": "«Free text»"}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
LOOSE = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
TOO_LONG = say("word " * 5000)
CONTEXT = 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = CHAT_TEMPLATE + "{% if reasoning_effort %}«effort {{ reasoning_effort }}»{% endif %}"
    return random_decoder(tmp_path_factory.mktemp("clients") / "writer", template=template)


@pytest.fixture(scope="module")
def served(folder):
    flags, env = ("--device", "cpu", "--threads", 1, "-c", CONTEXT), {"GATE": str(folder / "gate"), "SILENCE": "0.01"}
    with Server(folder, *flags, command=(*reciting.COMMAND, "serve"), env=env) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(served):
    import openai

    with openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as sdk:
        yield sdk


def replies(server, route, body):
    """Returns the chunks of a stream, or a list of the one whole reply."""
    response = server.post(route, body)
    assert response.status == 200, response.body
    if not body.get("stream"):
        return [response.json]
    return [json.loads(line[6:]) for line in response.body.decode().split("\n\n") if line.startswith("data: {")]


def said(server, route, body):
    choices = [reply["choices"][0] for reply in replies(server, route, body)]
    return "".join(
        each.get("text") or each.get("message", each.get("delta", {})).get("content", "") for each in choices
    )


everywhere = pytest.mark.parametrize(("route", "stream"), [(CHAT, False), (CHAT, True), (TEXT, False), (TEXT, True)])


@everywhere
def test_a_schema_is_enforced_under_any_servers_name(served, route, stream):
    for fields in (
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA), "disable_fallback": True, "regex": None}},
        {"guided_json": SCHEMA, "guided_decoding_backend": "xgrammar"},
        {"nvext": {"guided_json": SCHEMA}},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"json_schema": json.dumps(SCHEMA), "guided_json": SCHEMA},
        {"json_schema": {"name": "reply", "schema": SCHEMA}},
        {"format": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "value": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
    ):
        assert json.loads(said(served, route, FREE | fields | {"stream": stream})) == {"a": 1}, fields
    for fields in {"structured_outputs": {"json_object": True}}, {"format": "json"}, {"json_schema": {}}:
        assert said(served, route, FREE | fields | {"stream": stream, "max_tokens": 2}).startswith("{"), fields


@everywhere
def test_any_other_constraint_is_refused_by_name(served, route, stream):
    names = ["grammar", "ebnf", "regex", "guided_regex", "guided_grammar", "guided_choice", "guided_later", "bad_words"]
    cases = {name: {name: "a"} for name in [*names, "guided_json", "structured_outputs"]}
    for key in "regex", "grammar", "structural_tag", *["choice"] * (route == TEXT):
        cases[f"structured_outputs.{key}"] = {"structured_outputs": {key: "a"}}
    cases["response_format.type"] = {"response_format": {"type": "grammar"}}
    cases["text.format"] = {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    cases["structured_outputs.json"] = {"structured_outputs": {"json": LOOSE}}
    cases["json_schema"] = {"json_schema": SCHEMA, "guided_json": {"type": "string"}}
    for name, fields in cases.items():
        assert_refused(served.post(route, FREE | fields | {"stream": stream}), 400, name)


@everywhere
def test_a_constraint_that_is_empty_asks_for_nothing(served, route, stream):
    fields = {"grammar": "", "guided_json": None, "bad_words": [], "structured_outputs": {}, "format": "text"}
    fields |= {"text": {"format": {"type": "text"}}, "response_format": {"type": "text"}, "stream": stream}
    assert said(served, route, FREE | fields) == "Free text"
    assert not any("warnings" in reply for reply in replies(served, route, FREE | fields))


@everywhere
def test_what_is_left_out_is_named_once_in_the_reply_and_in_the_log(served, route, stream):
    loose = {"type": "json_schema", "json_schema": {"schema": LOOSE, "strict": False}}
    body = FREE | {"response_format": loose, "min_tokens": 3, "stream": stream}
    first, *others = replies(served, route, body)
    ignored, pruned = first["warnings"]
    assert "min_tokens" in ignored and "uniqueItems" in pruned and pruned in served.log
    assert said(served, route, body) == "[1]" and not any("warnings" in other for other in others)


@everywhere
def test_minus_one_token_is_no_limit(served, route, stream):
    text = "x" * 40
    assert (
        said(served, route, {"messages": say(text), "prompt": f"«{text}»", "max_tokens": -1, "stream": stream}) == text
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_fields_of_a_chat_reach_its_prompt(served, stream):
    assert said(served, CHAT, FREE | {"reasoning_effort": "low", "stream": stream}) == "effort low"
    messages = [*say("ana"), {"role": "assistant", "content": "The ban"}]
    opening = "<|im_start|>user\n«ana»<|im_end|>\n<|im_start|>assistant\nThe ban"
    for fields, prompt in [
        ({"continue_final_message": True}, opening),
        ({"continue_final_message": True, "add_generation_prompt": False}, opening),
        ({"add_generation_prompt": False}, f"{opening}<|im_end|>\n"),
    ]:
        body = {"messages": messages, "stream": stream, "stream_options": {"include_usage": True}} | fields
        expected = served.answer(TEXT, {"prompt": prompt})["usage"]["total_tokens"]
        assert replies(served, CHAT, body)[-1]["usage"]["total_tokens"] == expected


def test_the_sdk_calls_an_allowed_tool_that_pydantic_describes(client):
    from pathlib import Path

    from pydantic import BaseModel

    class Tag(BaseModel):
        file: Path
        marks: set[int]

    tools = [{"type": "function", "function": {"name": name, "parameters": Tag.model_json_schema()}} for name in "ab"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    call = '<tool_call>\n{"name": "a", "arguments": {"file": "x", "marks": [1]}}\n</tool_call>'
    request = {"model": "writer", "messages": say(call), "tools": tools, "tool_choice": choice}
    reply = client.chat.completions.create(**request)
    [made] = reply.choices[0].message.tool_calls
    assert (made.function.name, Tag.model_validate_json(made.function.arguments).marks) == ("b", {1})
    assert "the tool 'b' is enforced without 'format', 'uniqueItems'" in reply.warnings[0]

    [cut] = client.chat.completions.create(**request, max_tokens=9).choices
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == ("", None, "length")
    assert not any(
        each.choices[0].delta.content for each in client.chat.completions.create(**request, max_tokens=9, stream=True)
    )

    made.function.arguments = made.function.arguments[:12]
    later = [*say(""), {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "«Again»"}]
    assert client.chat.completions.create(model="writer", messages=later).choices[0].message.content == "Again"


@everywhere
def test_an_overflow_has_the_words_that_clients_look_for(served, route, stream):
    response = served.post(route, {"messages": TOO_LONG, "prompt": [5] * CONTEXT, "stream": stream})
    assert_refused(response, 400, f"this model's maximum context length is {CONTEXT} tokens", "context_length_exceeded")


def test_a_decision_that_overflows_as_a_chat_has_them_too(served):
    response = served.post(CHAT, {"messages": TOO_LONG, "options": ["a", "b"]})
    error = assert_refused(response, 400, "this model's maximum context length is", "context_length_exceeded")
    assert error["code"] == "context_length_exceeded"


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")  # the client's own
def test_litellm_raises_its_overflow_error(served, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    target = {"api_base": f"{served.url}/v1", "api_key": "-", "max_retries": 0}
    assert litellm.completion("openai/writer", say("Hi"), **target).choices[0].message.content == "Hi"
    for stream in False, True:
        for provider in "openai", "hosted_vllm":
            with pytest.raises(litellm.ContextWindowExceededError):
                list(litellm.completion(f"{provider}/writer", TOO_LONG, stream=stream, **target))
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("text-completion-openai/writer", TOO_LONG, **target)


@pytest.mark.full
def test_langchain_raises_its_overflow_error(served, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="writer", base_url=f"{served.url}/v1", api_key="-", max_retries=0)
    assert "".join(part.content for part in model.stream(say("Hi"))) == "Hi"
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG))


@pytest.mark.parametrize(("route", "fields"), [(CHAT, {}), (TEXT, {}), (TEXT, {"echo": True, "logprobs": 0})])
def test_a_stream_has_comment_lines_while_it_waits_for_the_model(served, folder, route, fields):
    (folder / "gate").touch()
    try:
        before = served.metric("adjudge_batches_total")
        with served.begin(CHAT, FREE):
            wait_until(lambda: served.metric("adjudge_batches_total") == before + 4)
            with served.begin(route, FREE | fields | {"stream": True}) as waiting, waiting.makefile("rb") as lines:
                events = (line for line in lines if line.startswith((b":", b"data:")))
                assert [next(events), next(events)] == [b": keep-alive\n"] * 2
                (folder / "gate").unlink()
                assert b"data: [DONE]\n" in events
    finally:
        (folder / "gate").unlink(missing_ok=True)


def test_events_without_bytes_do_not_put_off_a_comment_and_closing_ends_their_source():
    closed = []

    async def held_back():
        try:
            while True:
                yield b""
        finally:
            closed.append(True)

    async def first():
        events = kept_alive(held_back(), 0.01)
        comment = await anext(events)
        await events.aclose()
        return comment, list(closed)

    assert asyncio.run(first()) == (b": keep-alive\n\n", [True])
