"""Enum members and NumPy values are read as the built-in values that they stand for."""

import json
from enum import Enum, IntEnum, StrEnum

import numpy as np
import pytest

import adjudge
from adjudge import RequestError
from tests.checkpoint.helpers import refused
from tests.decisions.helpers import ask, choice, noul, score
from tests.support.decoders import random_decider


def member(kind, mixin=None):
    return lambda value: kind("Team", {"a": value}, type=mixin).a


def same(value):
    return value


# How each spells a string, an integer, a float and a boolean.
SPELLINGS = {
    "a mixed-in Enum": (member(Enum, str), member(Enum, int), member(Enum, float), same),
    "StrEnum and IntEnum": (member(StrEnum), member(IntEnum), same, same),
    "a bare Enum": (member(Enum),) * 4,
    "NumPy": (np.str_, np.int64, np.float32, np.bool_),
    "other NumPy types": (np.str_, np.uint8, np.float64, np.bool_),
}


def body(text, integer, real, boolean):
    return {
        "state": {text("note"): text("late"), integer(3): [integer(4), real(0.1), boolean(True)]},
        "questions": {
            text("team"): choice([text("billing"), integer(2), real(0.1), boolean(False)], text("Which team?")),
            "described": choice({text("a"): text("one"), integer(7): integer(8)}, option_order=[integer(1), 0]),
            integer(5): {"type": text("score"), "criteria": [text("low"), real(2.5), {"hours": integer(2)}]},
            text("asked by id"): {"type": "noul"},
            "worded": noul(
                {"ask": text("late")},
                criteria={boolean(True): text("it is"), text("false"): "it is not"},
                labels={text("false"): text("stays"), "true": text("leaves")},
            ),
        },
        "min_confidence": {text("default"): real(0.4)},
        "allow_truncation": boolean(True),
        "max_len": integer(200),
        "lang": text("en"),
    }


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Its family spells content that is not a string in its own way."""
    with adjudge.load(random_decider(tmp_path_factory.mktemp("values") / "decider"), device="cpu") as model:
        yield model


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_the_value_is_read_and_the_result_is_plain(model, decoder, spelling):
    for each in model, decoder:
        result, expected = ask(each, **body(*spelling)), ask(each, **body(same, same, same, same))
        assert json.dumps(result.to_dict()) == json.dumps(expected.to_dict())
        assert repr(result) == repr(expected)
        assert each.decide(spelling[0]("late"), {"q": noul()}) == each.decide("late", {"q": noul()})


def test_arrays_are_read_as_lists(model):
    labels = np.unique(["late", "early", "late"])
    arrays = {"a": choice(labels, option_order=np.array([1, 0])), "b": score(np.arange(3))}
    lists = {"a": choice(["early", "late"], option_order=[1, 0]), "b": score([0, 1, 2])}
    assert model.decide(np.eye(2, dtype=np.float32), arrays) == model.decide([[1.0, 0.0], [0.0, 1.0]], lists)


@pytest.mark.parametrize(
    ("state", "question", "fragment"),
    [
        ("late", choice([member(Enum)("a"), "a"]), "'a' appears twice"),
        ({member(Enum)("a"): 1, "a": 2}, noul(), "the same value"),
        ([np.float32("nan")], noul(), "NaN"),
        ([np.datetime64("2026-01-01", "ns")], noul(), "is not JSON"),
        ([np.timedelta64(5, "ns")], noul(), "is not JSON"),
    ],
)
def test_a_value_that_would_lose_its_meaning_is_refused(model, state, question, fragment):
    with refused(RequestError, fragment):
        model.decide(state, {"q": question})
