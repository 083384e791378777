"""What each protocol makes of a body."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge.server.protocols.system_one import jev_confidence
from tests.server.bodies import (
    DINNER,
    OFFICIAL,
    OPTIONS,
    QUESTIONS,
    ROUTES,
    STATE,
    TICKETS,
    TOO_LATE,
    assert_refused,
    official_fields,
    on_every_route,
)
from tests.support.recorded import assert_same_answer

LONG = "late " * 600
PREDICATE = {"type": "predicate", "instructions": TOO_LATE}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def text(words):
    return {"type": "input_text", "text": words}


def noul(server, state, instructions=TOO_LATE):
    body = {"state": state, "questions": {"q": {"type": "noul", "instructions": instructions}}}
    return server.answer("/v1/systemone", body)["answers"]["q"]["noul"]


@pytest.mark.full
def test_the_extensions_work_as_in_the_official_runtime(server, tiny):
    import laya
    from laya.confidence import jev_confidence as official_jev_confidence

    questions = TICKETS[0]["questions"] | {
        "mood": TICKETS[0]["questions"]["mood"] | {"option_order": [1, 0]},
        "churn": TICKETS[0]["questions"]["churn"] | {"labels": {"false": "stays", "true": "leaves"}},
    }
    controls = {"min_confidence": {"noul:2": 0.99, "default": 0.1}, "max_len": 90, "head_max_len": 40}
    official = laya.load(str(tiny), device="cpu").predict(TICKETS[0]["state"], questions, **controls)["answers"]
    body = TICKETS[0] | {"questions": questions, "allow_truncation": True, **controls}
    answers = server.answer("/v1/systemone", body)["answers"]
    assert_same_answer(official_fields(answers), official)
    for answer in answers.values():
        assert answer.get("x_jev_confidence") == pytest.approx(official_jev_confidence(answer), abs=1e-4)


def test_typesafes_confidence_of_a_published_answer():
    assert jev_confidence("choice", [0.0124, 0.0786, 0.909]) == pytest.approx(0.8635)


@given(st.lists(st.floats(0.001, 1), min_size=2, max_size=12))
def test_typesafes_confidence_of_a_score_follows_its_formula(weights):
    shares, count = [weight / sum(weights) for weight in weights], len(weights)
    uniform = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    spread = sum(share * abs(level - shares.index(max(shares))) for level, share in enumerate(shares))
    assert jev_confidence("score", weights) == pytest.approx(max(0, 1 - spread / uniform), abs=1e-9)


def test_system_one_answers_one_option_and_no_question(server):
    reply = server.answer("/v1/systemone", {"state": "", "questions": {"q": {"type": "choice", "criteria": ["a"]}}})
    assert (reply["answers"]["q"]["choice"], reply["answers"]["q"]["x_jev_confidence"]) == ("a", 1)
    assert server.answer("/v1/systemone", {"state": STATE, "questions": {}})["answers"] == {}


def test_a_failed_state_of_a_batch_takes_only_its_own_place(server):
    states = [TICKETS[0]["state"], LONG, None, "\ud800", TICKETS[1]["state"]]
    reply = server.answer("/v1/systemone/batch", {"states": states, "questions": TICKETS[0]["questions"]})
    first, *failed, last = reply["results"]
    assert_same_answer(official_fields(first["answers"]), OFFICIAL[0]["answers"])
    assert_same_answer(official_fields(last["answers"]), OFFICIAL[1]["answers"])
    for result, fragment in zip(failed, ["max_len 512", "missing", "surrogate"], strict=True):
        assert result["error"]["type"] == "invalid_request" and fragment in result["error"]["message"]
    tokens = OFFICIAL[0]["usage"]["input_tokens"] + OFFICIAL[1]["usage"]["input_tokens"]
    assert reply["total_usage"] == {"input_tokens": tokens, "output_tokens": 0}


@pytest.mark.parametrize(("state", "fragment"), [(LONG, "max_len 512"), (None, "missing")], ids=["long", "absent"])
def test_an_array_on_predict_fails_as_one_and_names_the_request(server, state, fragment):
    batches = server.metric("adjudge_batches_total")
    assert_refused(server.post("/predict", [TICKETS[0], TICKETS[0] | {"state": state}]), 400, "request 2: ", fragment)
    assert server.metric("adjudge_batches_total") == batches


@pytest.mark.parametrize("route", ROUTES)
def test_a_cut_is_refused_or_reported_on_every_route(server, route):
    assert "max_len 512" in server.post(route, on_every_route(LONG)[route]).body.decode()
    reply = server.answer(route, on_every_route(LONG, allow_truncation=True)[route])
    assert all(cut["state"] > 0 for cut in reply.get("results", [reply])[0]["usage"]["cuts"].values())


def test_a_stream_reports_a_cut_and_is_refused_before_any_event(server):
    route = "/v1/chat/completions"
    assert_refused(server.post(route, on_every_route(LONG, stream=True)[route]), 400, "max_len 512")
    events = server.post(route, on_every_route(LONG, stream=True, allow_truncation=True)[route]).body.split(b"\n\n")
    assert json.loads(events[0].removeprefix(b"data: "))["cuts"]["choice"]["state"] > 0
    assert events[1:] == [b"data: [DONE]", b""]


@pytest.mark.parametrize(
    ("items", "state"),
    [
        ([{"role": "user", "content": "a"}, {"role": "user", "content": [text("b"), text("c")]}], "a\nb\nc"),
        (
            [
                {"role": "system", "content": "a"},
                {"role": "assistant", "content": [{"type": "refusal", "refusal": "b"}]},
            ],
            [{"role": "system", "content": "a"}, {"role": "assistant", "content": "b"}],
        ),
        (
            [{"type": "message", "role": "user", "content": [text("a"), {"type": "input_json", "data": {"b": 1}}]}],
            [{"role": "user", "content": ["a", {"b": 1}]}],
        ),
        (
            [
                {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": [text("empty")]},
                {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
                {"type": "custom_tool_call_output", "call_id": "2", "output": "pasta"},
            ],
            [
                {"type": "function_call", "name": "look", "content": "{}"},
                {"type": "function_call_output", "name": "look", "content": "empty"},
                {"type": "custom_tool_call", "name": "shell", "content": "ls"},
                {"type": "custom_tool_call_output", "name": "shell", "content": "pasta"},
            ],
        ),
    ],
    ids=["user text", "other roles", "a JSON part", "tools"],
)
def test_the_input_of_a_decision_becomes_a_state(server, items, state):
    (answer,) = server.answer("/v1/decisions", {"input": items, "questions": [PREDICATE]})["answers"]
    assert answer["probability"] == noul(server, state)


def test_decisions_may_repeat_names_split_instructions_and_offer_true_twice(server):
    choice = {"type": "choice", "instructions": DINNER, "choices": [{"value": True}, {"value": "true"}]}
    questions = [PREDICATE | {"name": "q"}, PREDICATE | {"name": "q", "instructions": [text("a"), text("b")]}, choice]
    first, second, third = server.answer("/v1/decisions", {"input": STATE, "questions": questions})["answers"]
    assert (first["probability"], second["probability"]) == (noul(server, STATE), noul(server, STATE, "a\nb"))
    assert json.dumps([entry["value"] for entry in third["probabilities"]]) == '[true, "true"]'
    assert third["choice"] == max(third["probabilities"], key=lambda entry: entry["probability"])["value"]


def test_a_chat_takes_the_last_user_message_and_vllms_name_for_options(server):
    route, parts = "/v1/chat/completions", [{"type": "text", "text": DINNER}]
    messages = [{"role": "user", "content": "Hi"}, {"role": "user", "content": parts}, {"role": "assistant"}]
    reply = server.answer(route, {"state": STATE, "messages": messages, "structured_outputs": {"choice": OPTIONS}})
    assert reply["verdict"] == server.answer(route, on_every_route()[route])["verdict"]
    reply = server.answer(route, {"state": STATE, "messages": messages, "claim": ""})
    assert reply["verdict"] == {"probability": noul(server, STATE, DINNER)}


def test_the_state_of_a_single_question_is_optional_and_may_be_json(server):
    assert server.answer("/v1/noul", {"claim": TOO_LATE})["probability"] == noul(server, "")
    assert server.answer("/v1/noul", {"claim": TOO_LATE, "state": {"a": 1}})["probability"] == noul(server, {"a": 1})


def asking(**question):
    return {"questions": [{"instructions": DINNER, **question}]}


@pytest.mark.parametrize(
    ("route", "change", "fragment"),
    [
        ("/v1/systemone", {"state": None}, '"state" is missing'),
        ("/v1/systemone", {"questions": {"q": {"type": "box"}}}, "question 'q': the type 'box' is unknown"),
        ("/v1/systemone", {"assets": {"a": {"type": "image"}}}, "text only"),
        ("/v1/systemone", {"model": 3}, '"model" must be a string'),
        ("/v1/systemone", {"priority": "high"}, '"priority" must be an integer'),
        ("/v1/systemone", {"lang": 3}, '"lang" must be a language code'),
        ("/v1/systemone/batch", {"states": []}, '"states" must be an array'),
        ("/v1/systemone/batch", {"max_len": 0}, '"max_len" must be an integer'),
        ("/v1/choice", {"options": ["a", "a"]}, "'a' appears twice"),
        ("/v1/choice", {"options": ["a", " "]}, "options[1] is empty"),
        ("/v1/choice", {"options": ["a", 1]}, "options[1]: expected `str`"),
        ("/v1/choice", {"question": " "}, "the question is empty"),
        ("/v1/choice", {"question": "\udc00"}, "surrogate"),
        ("/v1/choice", {"\udc00": 1, "options": []}, ""),
        ("/v1/score", {"levels": ["a"]}, "levels must contain at least 2 items (got 1)"),
        ("/v1/noul", {"claim": None}, "claim: expected `str`"),
        ("/v1/decisions", {"questions": []}, "questions: expected `array` of length >= 1"),
        ("/v1/decisions", {"input": []}, "input: expected `array` of length >= 1"),
        (
            "/v1/decisions",
            {"input": [{"role": "user", "content": [IMAGE]}]},
            "input[0]: this server's models read text",
        ),
        ("/v1/decisions", {"input": [{"content": "a"}]}, "input[0]: 'message' needs \"role\""),
        ("/v1/decisions", asking(type="choice", choices=[{"value": "a"}]), "questions[0].choices"),
        ("/v1/decisions", asking(type="choice", choices=[{"value": True}] * 2), "'true' appears twice"),
        ("/v1/decisions", asking(type="score", levels=[{"label": "a"}]), "questions[0].levels"),
        ("/v1/decisions", asking(type="predicate", name="\ud800"), "surrogate"),
        ("/v1/decisions", asking(type="\ud800"), "surrogate"),
        ("/v1/chat/completions", {"options": None}, "does not generate text"),
        ("/v1/chat/completions", {"claim": "a"}, "give only one of"),
        ("/v1/chat/completions", {"messages": []}, "no user message"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only"),
    ],
    ids=ascii,
)
def test_an_invalid_request_is_400_and_names_the_cause(server, route, change, fragment):
    assert (
        assert_refused(server.post(route, on_every_route()[route] | change), 400, fragment)["type"] == "invalid_request"
    )


def test_fields_that_a_local_model_has_no_use_for_are_accepted(server):
    extras = {"safety_identifier": "a", "temperature": 0.2, "batch_size": 8, "sort_by_length": True, "hooks": None}
    for route, body in on_every_route(**extras).items():
        assert server.post(route, body).status == 200
    assert server.post("/v1/systemone", {"state": STATE, "questions": QUESTIONS, "assets": {}}).status == 200


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_key_is_named_in_the_reply(server, route):
    assert "warnings" not in server.answer(route, on_every_route(model="tiny", lang="en", lang_guess="en")[route])
    (warning,) = server.answer(route, on_every_route(alow_truncation=True)[route])["warnings"]
    assert "'alow_truncation'" in warning and '"allow_truncation"' in warning


@pytest.mark.parametrize("route", ["/v1/decisions", "/v1/choice", "/v1/chat/completions"])
def test_a_key_that_only_another_route_honours_is_named(server, route):
    assert "'min_confidence'" in server.answer(route, on_every_route(min_confidence=0.5)[route])["warnings"][0]


def test_a_stream_and_an_array_carry_their_warnings(server):
    bodies = on_every_route(examples=[])
    stream = server.post("/v1/chat/completions", bodies["/v1/chat/completions"] | {"stream": True})
    assert "'examples'" in json.loads(stream.body.splitlines()[0].removeprefix(b"data: "))["warnings"][0]
    (warning,) = server.answer("/predict", [on_every_route()["/predict"], bodies["/predict"]])["warnings"]
    assert warning.startswith("request 2: the key 'examples'")


@pytest.mark.parametrize("route", ["/v1/systemone", "/v1/systemone/batch", "/predict"])
def test_the_keys_of_a_system_one_question_are_checked(server, route):
    body = on_every_route()[route]
    reply = server.answer(route, body | {"questions": {"q": QUESTIONS["too_late"] | {"examples": []}}})
    assert reply["warnings"] == ["question 'q': the key 'examples' is unknown here, and was ignored"]
    misnamed = body | {"questions": {"q": {"type": "noul", "question": TOO_LATE}}}
    assert_refused(server.post(route, misnamed), 400, "the key 'question'")


def test_the_keys_of_a_decisions_body_are_checked_at_every_depth(server):
    odd = {"note": 1}
    questions = [
        {"type": "predicate", "instructions": [text(TOO_LATE) | odd], "choices": []},
        {"type": "choice", "instructions": DINNER, "choices": [{"value": "a"}, {"value": "b"} | odd]},
        {"type": "score", "instructions": DINNER, "levels": [{"label": "a"} | odd, {"label": "b"}]},
    ]
    body = {"input": [{"role": "user", "content": [text(STATE) | odd]} | odd], "questions": questions}
    assert [warning.split(":")[0] for warning in server.answer("/v1/decisions", body)["warnings"]] == [
        *("questions[0]", "questions[0].instructions[0]", "questions[1].choices[1]", "questions[2].levels[0]"),
        *("input[0]", "input[0].content[0]"),
    ]


@pytest.mark.parametrize(
    ("route", "body", "key"),
    [
        ("/v1/decisions", {"input": STATE, "questions": [{"type": "predicate", "question": TOO_LATE}]}, "question"),
        ("/v1/noul", {"state": STATE, "question": TOO_LATE}, "question"),
        ("/v1/choice", {"state": STATE, "instructions": DINNER, "options": OPTIONS}, "instructions"),
        ("/v1/noul", {"input": STATE, "claim": TOO_LATE}, "input"),
        ("/v1/score", {"State": STATE, "question": DINNER, "levels": OPTIONS}, "State"),
        ("/v1/chat/completions", {"stat": STATE, "claim": TOO_LATE, "messages": []}, "stat"),
    ],
)
def test_a_question_or_a_state_under_another_name_is_refused(server, route, body, key):
    assert_refused(server.post(route, body), 400, "is missing", f"the key {key!r}")


@pytest.mark.full
def test_no_field_of_a_real_client_earns_a_warning(server):
    from laya import serve
    from openai.types import decision_create_params
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    def named(route, keys):
        body = on_every_route()[route]
        read = {"max_len": 400, "head_max_len": 100, "min_confidence": 0.5, "stream": False, "stream_options": {}}
        return server.answer(route, {key: read.get(key, "tiny") for key in keys} | body).get("warnings")

    assert not named("/v1/systemone", serve.BODY_CONTROLS)
    assert not named("/v1/systemone/batch", serve.BATCH_BODY_CALL_CONTROLS + serve.BATCH_BODY_ITEM_CONTROLS)
    assert not named("/v1/decisions", decision_create_params.DecisionCreateParams.__annotations__)
    assert not named("/v1/chat/completions", CompletionCreateParamsStreaming.__annotations__)
    part = text(STATE) | {"prompt_cache_breakpoint": {"mode": "explicit"}}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", "id": "i", "namespace": "n"}
    items = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "a", "phase": "commentary"}]
    body = {"input": [*items, call | {"status": "completed"}], "questions": [PREDICATE | {"name": "late"}]}
    assert "warnings" not in server.answer("/v1/decisions", body)
