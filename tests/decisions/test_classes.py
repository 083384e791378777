"""Classes as questions, and objects as states. Pydantic's own schemas and JSON are the oracle."""

import asyncio
import dataclasses
import datetime
import decimal
import json
import pickle
import subprocess
import sys
import uuid
from enum import Enum, auto
from typing import Annotated, Literal

import pydantic
import pytest

import adjudge
from adjudge.decisions.request import parse_questions, parse_request
from adjudge.decisions.schema import parse_schema
from tests.decisions.helpers import choice, noul

STATE = "I was charged twice."


class Team(Enum):
    """Which team?"""

    SALES = "sales"
    BILLING = "billing"


@dataclasses.dataclass
class Customer:
    angry: bool = dataclasses.field(metadata={"description": "The customer is angry."})


@dataclasses.dataclass(frozen=True, slots=True)
class Triage:
    team: Team
    stars: Literal[3, 1, 2] | None = dataclasses.field(metadata={"description": "How many?"})
    copies: frozenset[Team] = dataclasses.field(metadata={"description": "Who must know?", "min_length": 1})
    customer: Customer


class TriageModel(pydantic.BaseModel, strict=True):
    team: Team
    stars: Literal[3, 1, 2] | None = pydantic.Field(description="How many?")
    copies: frozenset[Team] = pydantic.Field(description="Who must know?", min_length=1)
    customer: Customer


QUESTIONS = {
    "team": choice(["sales", "billing"], "Which team?"),
    "stars": choice([3, 1, 2, "none of these"], "How many?"),
    "copies.sales": noul("Who must know? sales"),
    "copies.billing": noul("Who must know? billing"),
    "customer.angry": noul("The customer is angry."),
}


@pytest.mark.parametrize("cls", [Triage, TriageModel])
def test_a_class_gives_the_numbers_of_its_questions_and_an_instance(model, cls):
    expected = model.decide(STATE, QUESTIONS)
    answers, body = expected.answers, {"state": STATE, "questions": cls}
    shares = {team: answers[f"copies.{team.value}"].noul for team in Team}
    value = cls(
        team=Team(answers["team"].choice),
        stars=int(answers["stars"].choice) if answers["stars"].choice.isdigit() else None,
        copies=frozenset(team for team in Team if shares[team] >= min(0.5, max(shares.values()))),
        customer=Customer(answers["customer.angry"].noul >= 0.5),
    )

    async def asked():
        return [await model.adecide(STATE, cls), *[result async for result in model.adecide_many([STATE], cls)]]

    results = [model.decide(STATE, cls), *model.decide_many([body]), *model.decide_many([STATE], cls)]
    results += asyncio.run(asked())
    for result in *results, pickle.loads(pickle.dumps(results[0])):
        assert isinstance(result, adjudge.Result) and (result.value, result.to_dict()) == (value, expected.to_dict())


@dataclasses.dataclass
class Mixed:
    late: Annotated[bool, pydantic.Field(description="It is late.")]
    triage: TriageModel


@dataclasses.dataclass
class Unions:
    either: Team | Literal["nobody"] | bool
    many: tuple[Literal["b", "a"], ...] | None
    maybe: bool | None = None


@pytest.mark.parametrize("cls", [Triage, Mixed, Unions, Team])
def test_a_dataclass_is_asked_as_the_schema_that_pydantic_writes_for_it(model, cls):
    adapter = pydantic.TypeAdapter(cls)
    schema = parse_schema(adapter.json_schema())
    assert parse_questions(cls) == schema.questions
    result = model.decide(STATE, cls)
    assert result.value == adapter.validate_json(json.dumps(schema.value(result.answers)))


def test_text_in_an_annotation_is_the_instructions():
    cls = dataclasses.make_dataclass("Late", [("late", Annotated[bool, "It is late."])])
    assert parse_questions(cls) == parse_questions({"late": noul("It is late.")})


@dataclasses.dataclass
class Tree:
    parent: "Tree | None"


@pytest.mark.parametrize(
    ("questions", "problem"),
    [
        (pydantic.create_model("Note", late=bool, reason=str), "Note: the field 'reason' needs free text"),
        (dataclasses.make_dataclass("Note", [("count", int)]), "Note: the field 'count' needs a number"),
        (dataclasses.make_dataclass("Note", [("tags", list[str])]), "'tags' needs free text"),
        (dataclasses.make_dataclass("Note", [("team", "Unknown")]), "'Unknown' is not defined"),
        (pydantic.create_model("Note", team="Unknown"), "Note: it has no JSON schema"),
        (Tree, "contains itself"),
        (dict, "use a Pydantic 2 model"),
        (Customer(True), "give the class itself"),
    ],
)
def test_what_cannot_be_the_questions_says_why(model, questions, problem):
    with pytest.raises(adjudge.RequestError, match=problem):
        model.decide(STATE, questions)


def test_a_class_that_rejects_its_answers_fails_only_its_request(model):
    class Picky(pydantic.BaseModel):
        late: bool

        @pydantic.model_validator(mode="after")
        def check(self):
            raise ValueError("never")

    bodies = [{"state": STATE, "questions": cls} for cls in (Picky, Customer)]
    error, result = model.decide_many(bodies, return_errors=True)
    assert "Picky rejects the answers" in str(error) and "never" in str(error) and type(result.value) is Customer


@pytest.mark.parametrize("states", [STATE, [{"state": STATE}]])
def test_a_lone_state_or_a_request_is_not_taken_for_states(model, states):
    with pytest.raises(adjudge.RequestError, match="decide_many takes"):
        next(model.decide_many(states, Customer))


def test_an_enum_of_numbers_earns_a_warning(model):
    level = Enum("Level", {"LOW": auto(), "HIGH": auto()})
    for cls in dataclasses.make_dataclass("Note", [("level", level)]), pydantic.create_model("Note", level=level):
        with pytest.warns(UserWarning, match="reads the values of Level"):
            assert model.decide(STATE, cls).value.level in level


def test_an_object_is_read_as_the_json_that_pydantic_writes_for_it():

    values = {
        "opened": datetime.datetime(2026, 1, 2, 3, 4, 5, 600, datetime.UTC),
        "due": [datetime.date(2026, 2, 3), datetime.time(4, 5)],
        "amount": decimal.Decimal("1.50"),
        "id": uuid.UUID(int=7),
        "team": Team.SALES,
        "tags": {"one"},
        "customer": Customer(True),
    }
    types = {name: type(value) for name, value in values.items()}
    ticket = pydantic.create_model("Ticket", **types)(**values)
    expected = json.loads(ticket.model_dump_json())

    def read(state):
        request = parse_request({"state": state, "questions": Customer})
        return request.state, request.keeps_end

    for state in ticket, dataclasses.make_dataclass("Ticket", types.items(), slots=True)(**values):
        assert (read(state), read([state])) == (read(expected), read([expected]))
    assert read({"on": datetime.date(2026, 2, 3)}) == read({"on": "2026-02-03"})
    assert read(pydantic.RootModel[list[str]](["a"])) == read(["a"])


@pytest.mark.full
def test_a_dataclass_needs_no_pydantic(small):
    program = (
        "import dataclasses, sys; sys.modules['pydantic'] = None; import adjudge\n"
        "Late = dataclasses.make_dataclass('Late', [('late', bool)])\n"
        "assert type(adjudge.load(sys.argv[1], device='cpu').decide(Late(True), Late).value) is Late"
    )
    subprocess.run([sys.executable, "-c", program, small], check=True)
