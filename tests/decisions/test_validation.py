"""Which requests are refused, and which different spellings are the same request."""

import json
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

import adjudge
from adjudge import RequestError
from adjudge.decisions.strict_json import parse_json
from tests.checkpoint.helpers import refused
from tests.decisions.helpers import ask, choice, noul, score
from tests.support.properties import examples

NAN, SURROGATE = float("nan"), "caf\udce9"
CYCLE = []
CYCLE.append(CYCLE)


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), "late")


@pytest.mark.parametrize(
    ("question", "fragment"),
    [
        (None, "must be an object"),
        ("Is it late?", "must be an object"),
        ({"instructions": "Is it late?"}, "has no type"),
        ({"type": "bool"}, 'the type \'bool\' is unknown; use "choice", "score", or "noul"'),
        ({"type": ["noul"]}, "is unknown"),
        (noul(" \n"), '"instructions" is empty'),
        (noul({}), '"instructions" is empty'),
        (noul(SURROGATE), "lone surrogate at character 3"),
        (noul({"limit": NAN}), "NaN"),
        (choice([]), "at least one option"),
        (choice({}), "at least one option"),
        (choice(None), "at least one option"),
        (choice("a, b"), "at least one option"),
        (choice(["a", None]), "label None must be a string"),
        (choice([["a"]]), "must be a string"),
        (choice(["a", "b", "a"]), "label 'a' appears twice"),
        (choice([1, "1"]), "label '1' appears twice"),
        (choice({1: "one", "1": "uno"}), "label '1' appears twice"),
        (choice([True, "true"]), "label 'true' appears twice"),
        (choice([True, "True"]), "appears twice"),
        (choice([NAN, 1]), "NaN"),
        (choice([SURROGATE]), "lone surrogate"),
        (choice({"a": {1, 2}}), "is not JSON"),
        (choice(["a", "b"], labels={"false": "n", "true": "y"}), '"labels" is for noul'),
        (score([]), "at least one level"),
        (score({"low": None}), "must be a list"),
        (score(["low", None]), "a level is null"),
        (noul(criteria=["no", "yes"]), 'describes "true", "false"'),
        (noul(criteria={"yes": "late"}), 'describes "true", "false"'),
        (noul(criteria={"true": "a", "True": "b"}), "twice"),
        (noul(labels={"true": "yes"}), "two different words"),
        (noul(labels={"false": "x", "true": " x "}), "two different words"),
        (noul(labels={"false": " ", "true": "yes"}), "two different words"),
        (noul(labels={"false": 0, "true": 1}), "two different words"),
        *(
            (choice(["a", "b"], option_order=order), "each number from 0 to 1 once")
            for order in ([0], [0, 0], [1, 2], [0, 1, 2], [True, False], [1.0, 0.0], "10")
        ),
    ],
    ids=ascii,
)
def test_a_bad_question_is_named_with_its_fix(model, question, fragment):
    with refused(RequestError, "question 'mine'", fragment):
        model.decide("state", {"fine": noul(), "mine": question})


BAD_KEYS = {
    "no state": ({"state": None}, '"state" is missing'),
    "NaN as the state": ({"state": NAN}, '"state" holds NaN'),
    "an infinity in the state": ({"state": {"total": [-float("inf")]}}, '"state" holds NaN or an infinity'),
    "bytes as the state": ({"state": b"late"}, '"state" is not JSON'),
    "a surrogate in a key": ({"state": {SURROGATE: 1}}, '"state" holds a lone surrogate'),
    "a cycle": ({"state": CYCLE}, '"state" is not JSON'),
    "deep": ({"state": nested(65)}, '"state" is nested more than 64'),
    "past the recursion limit": ({"state": nested(5000)}, '"state" is nested more than 64'),
    "a huge state": ({"state": "x" * 2_000_001}, '"state" has 2,000,001 characters'),
    "no questions": ({"questions": None}, '"questions" must be an object'),
    "a list of questions": ({"questions": [noul()]}, '"questions" must be an object'),
    "a blank id": ({"questions": {" ": noul()}}, "question id ' '"),
    "a null id": ({"questions": {None: noul()}}, "question id None"),
    "an id twice": ({"questions": {7: noul(), "7": noul()}}, "id '7' appears twice"),
    "a long id with line breaks": ({"questions": {"a\n\u2028" * 999: None}}, "question 'a\\n\\u2028"),
    "max_len 0": ({"max_len": 0}, '"max_len" must be an integer'),
    "max_len past the model": ({"max_len": 8193}, "at most 8,192 tokens"),
    "head_max_len as text": ({"head_max_len": "64"}, '"head_max_len" must be an integer'),
    "allow_truncation as text": ({"allow_truncation": "false"}, '"allow_truncation" must be true or false'),
    "priority as a boolean": ({"priority": True}, '"priority" must be an integer'),
    **{
        f"min_confidence {value}": ({"min_confidence": value}, '"min_confidence"')
        for value in (-0.1, 1.1, NAN, True, "0.5", {}, {"choice:4": 0.5}, {"default": None})
    },
}


@pytest.mark.parametrize(("keys", "fragment"), BAD_KEYS.values(), ids=BAD_KEYS)
def test_a_bad_key_of_a_request_is_named(model, keys, fragment):
    with refused(RequestError, fragment):
        ask(model, **{"state": "late", "questions": {"q": noul()}} | keys)


@pytest.mark.parametrize(
    ("document", "fragment"),
    [
        ('{"questions": {"team": {}, "team": {}}}', "key 'team' appears twice"),
        ('{"criteria": {"billing": "a", "b\\u0069lling": "b"}}', "key 'billing' appears twice"),
        ('{"state": "late"', "invalid JSON"),
        ("9" * 5000, "invalid JSON"),
        ("[" * 10**5, "nested more than 64"),
        ('{"state": "café"}'.encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_json_text_that_would_lose_something_is_refused(document, fragment):
    with refused(RequestError, fragment):
        parse_json(document)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_the_encodings_that_editors_write(encoding):
    assert parse_json('{"state": "café 返金"}'.encode(encoding)) == {"state": "café 返金"}


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ({"type": "noul"}, noul("late")),
        (noul(None, criteria=None, labels=None, option_order=None), noul("late")),
        (noul(criteria={"TRUE": "it is", "false": ""}), noul(criteria={"true": "it is"})),
        (noul(criteria={True: "it is"}), noul(criteria={"true": "it is"})),
        (noul(labels={"true": " true ", "false": "false"}), noul()),
        (noul({"ask": ["é", 1.0, 1e21, None]}), noul('{"ask": ["é", 1.0, 1e+21, null]}')),
        (choice(("a", 2, 2.5)), choice({"a": None, "2": "", "2.5": None})),
        (choice({"a": 0, "b": False}), choice({"a": "0", "b": "false"})),
        (choice(["a", "b"], option_order=[0, 1]), choice(["a", "b"])),
        (score([1, {"hours": 2}]), score(["1", '{"hours": 2}'])),
    ],
    ids=ascii,
)
def test_another_spelling_of_a_question_gets_the_same_answer(model, spelling, plain):
    assert model.decide("My parcel is late.", {"late": spelling}) == model.decide("My parcel is late.", {"late": plain})


@pytest.mark.parametrize(
    ("state", "text"),
    [({"b": "é", "a": [True]}, '{"b": "é", "a": [true]}'), (0, "0"), (False, "false"), ([], "[]"), ((1, 2), "[1, 2]")],
)
def test_a_state_is_read_as_its_json(model, state, text):
    assert model.decide(state, {"q": noul()}) == model.decide(text, {"q": noul()})


def test_an_empty_state_and_the_deepest_one_are_answered(model):
    assert model.decide("", {"q": noul()}).usage.state_tokens == 0
    assert list(model.decide(nested(64), {"q": noul()}).answers) == ["q"]


def test_no_questions_give_no_answers_and_two_zero_counts(model):
    expected = {"model": "small", "answers": {}, "usage": {"input_tokens": 0, "output_tokens": 0}}
    assert model.decide("late", {}).to_dict() == expected


KEYS = st.sampled_from(["true", "false", "default", "noul:2", ""]) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.just(SURROGATE),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
QUESTIONS = st.fixed_dictionaries(
    {"type": st.sampled_from(["choice", "score", "noul"]), "criteria": VALUES},
    optional=dict.fromkeys(["instructions", "labels", "option_order"], VALUES),
)
CONTROLS = st.dictionaries(
    st.sampled_from(["max_len", "head_max_len", "min_confidence", "priority"]), VALUES, max_size=1
)


@examples(200)
@given(state=VALUES, question=QUESTIONS, controls=CONTROLS)
def test_any_json_is_answered_or_refused_in_a_line(model, state, question, controls):
    body = {"state": state, "questions": {"q": question}, "allow_truncation": True, **controls}
    (result,) = model.decide_many([body], return_errors=True)
    if isinstance(result, adjudge.Result):
        assert list(json.loads(json.dumps(result.to_dict(), allow_nan=False))["answers"]) == ["q"]
    else:
        assert isinstance(result, RequestError) and len(str(result).encode().splitlines()) == 1
