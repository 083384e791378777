"""What a type checker must know of a caller's results. `make lint` runs mypy on this file, and nothing runs it."""

from dataclasses import dataclass
from typing import assert_type

from adjudge import AdjudgeError, Model, Result, TypedResult


@dataclass
class Triage:
    refund: bool


async def call(model: Model, tickets: list[str]) -> None:
    assert_type(model.decide("text", Triage).value, Triage)
    assert_type((await model.adecide("text", Triage, min_confidence=0.5)).value.refund, bool)
    for result in model.decide_many(tickets, Triage):
        assert_type(result.value, Triage)
    for outcome in model.decide_many(tickets, Triage, return_errors=True):
        assert_type(outcome, TypedResult[Triage] | AdjudgeError)
    async for later in model.adecide_many(tickets, Triage):
        assert_type(later.value, Triage)

    questions = {"refund": {"type": "noul"}}
    assert_type(model.decide("text", questions), Result)
    assert_type(next(model.decide_many({"state": ticket, "questions": questions} for ticket in tickets)), Result)
