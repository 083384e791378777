"""A question's way back to its System One form."""

import json

import pytest

from adjudge.decisions.questions import definition_of, parse_question


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "noul"},
        {"type": "noul", "instructions": {"a": [1]}, "criteria": {"TRUE": "late"}, "option_order": [1, 0]},
        {"type": "noul", "labels": {"true": "ja", "false": "nein"}},
        {"type": "score", "criteria": ["low", {"days": 2}, ""]},
        {"type": "choice", "criteria": [True, False, 2, 1.5, "a: b"]},
        {"type": "choice", "criteria": {"2": "two", "1": None, "0": ["a"]}, "option_order": [2, 0, 1]},
    ],
    ids=str,
)
def test_a_stored_definition_is_the_same_question(definition):
    question = parse_question("q", definition)
    assert parse_question("q", json.loads(json.dumps(definition_of(question)))) == question
