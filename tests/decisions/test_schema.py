"""JSON schemas as questions, and answers as values."""

import pytest

from adjudge import Answer, RequestError
from adjudge.decisions.request import parse_questions
from adjudge.decisions.schema import parse_schema
from tests.decisions.helpers import choice, noul

TEAM = {"enum": ["billing", "sales"], "type": "string", "title": "Team", "description": "A team."}
NULL, BOOLEAN, REFERENCE = {"type": "null"}, {"type": "boolean"}, {"$ref": "#/$defs/Team"}
TEAMS = ["billing", "sales"]


def record(**fields):
    return {"type": "object", "properties": fields, "$defs": {"Team": TEAM}}


def answers(given):
    def answer(value):
        fields = {"type": "choice", "choice": value} if isinstance(value, str) else {"type": "noul", "noul": value}
        return Answer(**fields, confidence=1, answer_confidence=1)

    return {name: answer(value) for name, value in given.items()}


@pytest.mark.parametrize(
    ("field", "questions", "given", "value"),
    [
        (REFERENCE, {"x": choice(TEAMS, "A team.")}, {"x": "sales"}, "sales"),
        (REFERENCE | {"description": "Who?"}, {"x": choice(TEAMS, "Who?")}, {"x": "sales"}, "sales"),
        ({"allOf": [REFERENCE], "description": "Who?"}, {"x": choice(TEAMS, "Who?")}, {"x": "sales"}, "sales"),
        ({"enum": [1, 2.5, True], "title": "X"}, {"x": choice([1, 2.5, True], "x")}, {"x": "true"}, True),
        ({"enum": [1, 2]}, {"x": choice([1, 2], "x")}, {"x": "2"}, 2),
        (
            {"anyOf": [REFERENCE, NULL]},
            {"x": choice([*TEAMS, "none of these"], "A team.")},
            {"x": "none of these"},
            None,
        ),
        (
            {"oneOf": [{"const": "a", "description": "first"}, {"const": "b"}]},
            {"x": choice({"a": "first", "b": None}, "x")},
            {"x": "a"},
            "a",
        ),
        (BOOLEAN | {"description": "It is late."}, {"x": noul("It is late.")}, {"x": 0.5}, True),
        ({"type": ["boolean", "null"]}, {"x": noul("x")}, {"x": 0.49}, False),
        (
            {"type": "array", "items": REFERENCE, "description": "Who should know?"},
            {"x.billing": noul("Who should know? billing"), "x.sales": noul("Who should know? sales")},
            {"x.billing": 0.6, "x.sales": 0.9},
            TEAMS,
        ),
        (
            {"anyOf": [record(late=BOOLEAN, kind={"const": "k"}), NULL]},
            {"x.late": noul("x.late")},
            {"x.late": 0.9},
            {"late": True, "kind": "k"},
        ),
    ],
)
def test_a_field_becomes_questions_and_their_answers_its_value(field, questions, given, value):
    schema = parse_schema(record(x=field))
    assert schema.questions == parse_questions(questions)
    assert repr(schema.value(answers(given))) == repr({"x": value})


@pytest.mark.parametrize(
    ("bounds", "shares", "labels"),
    [({}, (0.1, 0.4), []), ({"minItems": 1}, (0.1, 0.4), ["sales"]), ({"maxItems": 1}, (0.9, 0.6), ["billing"])],
)
def test_an_array_keeps_to_its_bounds_with_the_likeliest_labels(bounds, shares, labels):
    schema = parse_schema(record(x={"type": "array", "items": REFERENCE, **bounds}))
    assert schema.value(answers(dict(zip(["x.billing", "x.sales"], shares, strict=True)))) == {"x": labels}


@pytest.mark.parametrize(
    ("field", "problem"),
    [
        ({"type": "string"}, "'x' needs free text"),
        ({"anyOf": [REFERENCE, {"type": "string"}]}, "'x' needs free text"),
        ({"type": "array", "items": {"type": "string"}}, "'x' needs free text"),
        (record(y={"type": "integer"}), "'x.y' needs a number"),
        ({"type": "object"}, "'x' is an object"),
        ({"type": "array", "items": BOOLEAN}, "'x' is an array of something other"),
        ({"type": "array", "items": REFERENCE, "minItems": 3}, "minItems"),
        ({"$ref": "#"}, "contains itself"),
        ({"$ref": "#/properties/x"}, "contains itself"),
        ({"$ref": "other.json#/Team"}, "not in the schema"),
        ({"enum": []}, "allows no value"),
        ({"enum": [[1], 2]}, "a label must be"),
        ({"enum": [1, "1"]}, "appears twice"),
        (REFERENCE | {"not": {"const": "sales"}}, 'uses "not"'),
        (True, "may be anything"),
        ({"const": 1}, "nothing to decide"),
    ],
)
def test_a_field_that_no_decision_can_fill_is_refused_by_name(field, problem):
    with pytest.raises(RequestError, match=problem):
        parse_schema(record(x=field))


def test_references_that_multiply_are_refused():
    levels = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 10} for i in range(9)}
    with pytest.raises(RequestError, match="parts once its references are followed"):
        parse_schema({"$ref": "#/$defs/0", "$defs": levels | {"9": BOOLEAN}})
