"""Text over HTTP, from a server that holds a language model and a decision model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adjudge
from tests.server.bodies import assert_refused
from tests.server.mutation import mutated
from tests.server.process import Server, read_response, wait_until
from tests.support import reciting
from tests.support.decoders import random_decoder
from tests.support.properties import examples
from tests.support.reciting import say

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": ["é"]}}}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_decoder(tmp_path_factory.mktemp("served") / "writer")


@pytest.fixture(scope="module")
def both(folder, small):
    flags = "--device", "cpu", "--threads", 1, "--queue-cap", 8
    gate = {"GATE": str(folder / "gate")}
    with Server(folder, small, *flags, command=(*reciting.COMMAND, "serve"), env=gate) as server:
        yield server


@pytest.fixture(scope="module")
def client(both):
    import openai

    with openai.OpenAI(base_url=f"{both.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def local(folder):
    with adjudge.load(folder, device="cpu", threads=1) as model:
        yield model


@contextmanager
def held(folder):
    """Inside, the first reply to reach its fourth token stops the model."""
    (folder / "gate").touch()
    try:
        yield
    finally:
        (folder / "gate").unlink()


def events(response):
    return [line.removeprefix("data: ") for line in response.body.decode().split("\n\n")[:-1]]


def test_the_sdk_gets_what_python_gets(client, local):
    options = {"max_tokens": 20, "temperature": 1.2, "top_p": 0.8, "frequency_penalty": 0.5, "logit_bias": {70: 3}}
    others = {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3, "ignore_eos": True}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = client.chat.completions.create(model="writer", messages=parts, n=3, seed=5, extra_body=others, **options)
    expected = [local.chat(HELLO, seed=5 + index, **options, **others) for index in range(3)]
    assert [choice.message.content for choice in reply.choices] == [each.text for each in expected]
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [(i, "length") for i in range(3)]
    usage, read = reply.usage, expected[0].prompt_tokens
    assert (reply.model, usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        "writer",
        read,
        60,
        read + 60,
    )


def test_a_stream_adds_up_to_the_whole_reply(client):
    request = {"model": "writer", "messages": say("<think>Hm 🙂</think>\n\nGrüße STOP no"), "stop": " STOP", "n": 2}
    request |= {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 100}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm 🙂", "Grüße")
        assert "".join(each.delta.content or "" for each in own) == "Grüße"
        assert "".join(getattr(each.delta, "reasoning_content", "") for each in own) == "Hm 🙂"
        assert [token for each in own if each.logprobs for token in each.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, [each.finish_reason for each in own[-2:]]) == ("assistant", [None, "stop"])
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {chunk.id for chunk in chunks} == {last.id} and not any(chunk.usage for chunk in chunks)


def test_a_chats_logprobs_spell_its_text(client):
    [choice] = client.chat.completions.create(model="writer", messages=say("é 🙂"), logprobs=True).choices
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == "é 🙂"
    assert all(token.top_logprobs == [] and -1e-6 < token.logprob <= 0 for token in choice.logprobs.content)


def test_tool_calls_come_whole_or_streamed_and_go_back(client):
    request = {"model": "writer", "messages": say(f"Wait.\n{CALL}\n{CALL}"), "tools": TOOLS}
    whole = client.chat.completions.create(**request)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    for [choice] in whole.choices, state.get_final_completion().choices:
        calls = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason, len({call.id for call in calls})) == (
            "Wait.",
            "tool_calls",
            2,
        )
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("f", {"a": "é"})] * 2
    request["messages"] += [
        whole.choices[0].message,
        {"role": "tool", "tool_call_id": calls[0].id, "content": "«Done»"},
    ]
    assert client.chat.completions.create(**request).choices[0].message.content == "Done"
    forced = client.chat.completions.create(**request, tool_choice="required", parallel_tool_calls=False, seed=0)
    assert forced.choices[0].message.content is None and len(forced.choices[0].message.tool_calls) == 1


def test_the_sdk_parses_a_reply_into_its_model(client):
    from pydantic import BaseModel

    class Verdict(BaseModel):
        urgent: bool

    [choice] = client.chat.completions.parse(model="writer", messages=HELLO, response_format=Verdict).choices
    assert isinstance(choice.message.parsed, Verdict)
    request = {"model": "writer", "response_format": {"type": "json_object"}}
    assert (
        client.chat.completions.create(messages=say('{"a": 1} and more'), **request).choices[0].message.content
        == '{"a": 1}'
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for this route
def test_completions_take_texts_and_ids(client, local):
    options = {"seed": 1, "extra_body": {"ignore_eos": True}, "model": "writer"}
    for prompt, prompts in [("Hi", ["Hi"]), ([20, 30], [[20, 30]]), (["Hi", "Ho"],) * 2, ([[20], [30, 40]],) * 2]:
        expected = [
            local.generate(one, max_tokens=16, seed=1 + i, ignore_eos=True) for one in prompts for i in range(2)
        ]
        reply = client.completions.create(prompt=prompt, n=2, **options)
        assert [choice.text for choice in reply.choices] == [each.text for each in expected]
        assert reply.usage.prompt_tokens == sum(each.prompt_tokens for each in expected[::2])


def test_a_completion_streams_as_events(both):
    response = both.post(TEXT, {"prompt": "«One two»", "stream": True, "echo": True})
    *chunks, done = events(response)
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert (response.headers["content-type"], done, choices[-1]["finish_reason"]) == (
        "text/event-stream",
        "[DONE]",
        "stop",
    )
    assert "".join(choice["text"] for choice in choices) == "«One two»One two"


@pytest.mark.parametrize("more", [0, 2])
def test_an_echo_has_the_prompts_logprobs(both, local, more):
    ids = [40, 50, 60, 70, 80]
    body = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": more, "temperature": 0}
    [choice] = both.answer(TEXT, body)["choices"]
    ids += local.generate(ids, max_tokens=more, temperature=0).token_ids
    logits = local.logits(ids)[:-1].astype(np.float64)
    expected, listed = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), choice["logprobs"]
    assert listed["token_logprobs"] == [None, *map(pytest.approx, expected[range(len(logits)), ids[1:]])]
    assert [max(top.values()) for top in listed["top_logprobs"][1:]] == pytest.approx(expected.max(axis=1))
    assert listed["text_offset"][:5] == [0, 1, 2, 3, 4] and choice["text"].startswith("".join(listed["tokens"][:5]))


def test_each_request_goes_to_the_model_that_can_answer_it(both, client):
    assert [model.id for model in client.models.list()] == ["writer", "small"]
    assert both.answer(CHAT, {"messages": HELLO, "max_tokens": 1})["model"] == "writer"
    assert both.answer(CHAT, {"messages": HELLO, "options": ["a", "b"]})["model"] == "small"
    assert both.answer(CHAT, {"messages": HELLO, "options": ["a", "b"], "model": "writer"})["model"] == "writer"
    assert_refused(both.post(CHAT, {"messages": HELLO, "model": "small"}), 400, "small cannot generate text")
    assert_refused(both.post(TEXT, {"prompt": "a", "model": "gpt"}), 404, "writer, small")


def test_a_server_without_a_language_model_says_so(server):
    assert_refused(server.post(TEXT, {"prompt": "Hello"}), 400, "cannot generate text")


def test_a_stream_that_cannot_fit_the_context_is_refused_before_any_event(both):
    response = both.post(CHAT, {"messages": say("word " * 5000), "stream": True})
    assert assert_refused(response, 400, "the context is 4,096")["code"] == "context_length_exceeded"


@pytest.mark.parametrize("streams", [True, False])
def test_a_client_that_leaves_frees_its_place_within_a_step(both, folder, streams):
    with held(folder):
        before = both.metric("adjudge_batches_total", model="writer")
        with both.begin(CHAT, ENDLESS | {"stream": streams}) as connection, connection.makefile("rb") as lines:
            for _ in range(2 * streams):
                next(line for line in lines if line.startswith(b"data: "))
            wait_until(lambda: both.metric("adjudge_batches_total", model="writer") == before + 4)
            assert both.metric("adjudge_running_sequences") == 1
        wait_until(lambda: both.metric("adjudge_in_flight") == 0)
    wait_until(lambda: both.metric("adjudge_running_sequences") == 0)
    assert both.metric("adjudge_batches_total", model="writer") == before + 4


def test_a_chats_prefix_is_still_cached_after_a_request_for_a_title(both):
    chat = [{"role": "user", "content": "Tell me more. " * 300 + "«Yes»"}]
    first, before = both.answer(CHAT, {"messages": chat}), both.metric("adjudge_generation_tokens_total", kind="cached")
    title = both.answer(CHAT, {"messages": [{"role": "system", "content": "Give a title."}, *chat]})
    second = both.answer(CHAT, {"messages": [*chat, first["choices"][0]["message"], *say("No")]})
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (title, second)]
    assert cached[1] == first["usage"]["total_tokens"] - 1
    assert both.metric("adjudge_generation_tokens_total", kind="cached") == before + sum(cached)


@pytest.mark.parametrize("model", ["small", "writer"])
def test_long_generations_do_not_starve_decisions(both, model):
    with both.begin(CHAT, ENDLESS | {"n": 4}):
        wait_until(lambda: both.metric("adjudge_running_sequences") == 4)
        for _ in range(3):
            both.answer("/v1/noul", {"claim": "It rains.", "model": model})
        assert both.metric("adjudge_in_flight") == 4
    wait_until(lambda: both.metric("adjudge_in_flight") == 0)


def test_replies_count_towards_the_queue_cap(both, folder):
    with held(folder):
        first = both.begin(CHAT, ENDLESS | {"n": 8, "max_tokens": 5})
        wait_until(lambda: both.metric("adjudge_in_flight") == 8)
        for route, body in (CHAT, ENDLESS | {"stream": True}), (TEXT, {"prompt": "a"}), ("/v1/noul", {"claim": "a"}):
            assert_refused(response := both.post(route, body), 503, "--queue-cap")
            assert response.headers["retry-after"] == "1"
    with first:
        assert read_response(first).json["usage"]["completion_tokens"] == 40


def test_a_failure_ends_its_own_request_alone_and_hides_its_cause(both, client):
    import openai

    failing = ENDLESS | {"messages": [{"role": "user", "content": reciting.FAIL}]}
    with ThreadPoolExecutor(2) as pool:
        bad, good = pool.map(lambda body: both.post(CHAT, body | {"max_tokens": 50}), [failing, ENDLESS])
    assert "secret" not in assert_refused(bad, 500)["message"] and good.json["usage"]["completion_tokens"] == 50
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(client.chat.completions.create(model="writer", messages=failing["messages"], stream=True, seed=0))
    assert "secret" in both.log


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"temperature": -1}, "temperature must be a number from 0"),
        (CHAT, {"n": 0}, "n: expected `int` >= 1"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"word": 1}}, "must be token ids"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 'needs "json_schema"'),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"const": 1}}}}},
            "enforced",
        ),
        (CHAT, {"functions": [{"name": "f"}]}, 'send "tools"'),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "text only"),
        (TEXT, {"suffix": "end"}, '"suffix" is not supported'),
        (TEXT, {"prompt": ["a", 1]}, "text or a flat list"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "--max-states"),
    ],
)
def test_a_bad_field_is_named(both, route, fields, cause):
    assert_refused(both.post(route, {"messages": HELLO, "prompt": "a", "stream": True} | fields), 400, cause)


COMMON = {"temperature": 0.5, "top_k": 5, "stop": ["x"], "logit_bias": {"5": 1}, "seed": 1, "stream": False}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
BODIES = {
    CHAT: COMMON
    | {"messages": [*HELLO, CALLED], "tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": {"a": 1}},
    TEXT: COMMON
    | {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}},
}


@examples(200)
@given(st.sampled_from(list(BODIES)), st.data())
def test_a_nearly_valid_body_is_answered_or_refused_and_never_a_server_error(both, route, data):
    body = mutated(BODIES[route], data)
    response = both.post(route, json.dumps(body | {"max_tokens": 2} if isinstance(body, dict) else body))
    assert response.status in (200, 400, 404), both.log[-2000:]


@pytest.mark.full
@pytest.mark.parametrize("route", BODIES)
def test_bodies_and_replies_fit_the_document(both, route):
    import jsonschema

    document, body = both.get("/openapi.json").json, BODIES[route] | {"max_tokens": 60}
    operation = document["paths"][route]["post"]
    for value, part in (body, operation["requestBody"]), (both.answer(route, body), operation["responses"]["200"]):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )
