"""`--fallback`: a second model for the answers that need review, and for the questions that the first cannot take."""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import asdict, replace

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Result, Usage
from adjudge.engine.engine import Engine
from adjudge.engine.relay import Stages
from adjudge.errors import RequestError, RequestTooLargeError
from adjudge.families.family import Reading
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.decide.staged import Decided, Staged, prepare_later

_SUMMED = ("input_tokens", "output_tokens")


class _Share(NamedTuple):
    """Some of a request's questions, on one of the two models."""

    model: Decider
    decision: Decision


class Fallback(Staged):
    def __init__(self, inner: Decider, fallback: Decider) -> None:
        super().__init__(inner)
        self.fallback = fallback

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        foreign = tuple(question for question in request.questions if not self._takes(question))
        own = tuple(question for question in request.questions if question not in foreign)
        asked = [(self.inner, own)] if own or not foreign else []
        asked += [(self.fallback, foreign)] if foreign else []
        shares, tokens = [], 0
        for model, questions in asked:
            decision = model.prepare(replace(request, questions=questions), allowance - tokens)
            shares.append(_Share(model, decision))
            tokens += decision.tokens
        return self._staged(request, self._stages(request, shares), shares[0].decision, tokens, allowance)

    @property
    def digest(self) -> str:
        return self.inner.digest + self.fallback.digest

    @property
    def engines(self) -> list[Engine]:
        return list(dict.fromkeys([*self.inner.engines, *self.fallback.engines]))

    def _takes(self, question: Question) -> bool:
        """Tell whether the first model answers a question. Only one that stores questions may refuse others."""
        if not self.family.questions or question in self.family.questions:
            return True
        try:
            self.inner.prompt(question, self._short_state, self.budget, sys.maxsize)
        except RequestError:
            return False
        return True

    def _stages(self, request: Request, shares: list[_Share]) -> Stages[Decided]:
        spare = yield [share.decision for share in shares]
        results = [model.finish(decision) for model, decision in shares]
        first = shares[0].decision.request.questions if shares[0].model is self.inner else ()
        unsure = tuple(question for question in first if results[0].answers[question.id].review)
        second = self._second_opinion(replace(request, questions=unsure), spare.tokens) if unsure else None
        if second:
            spare.tokens -= second.tokens
            yield [second]
            shares.append(_Share(self.fallback, second))
            results.append(self.fallback.finish(second))
        latest = {
            name: replace(each, model=result.model) for result in results for name, each in result.answers.items()
        }
        answers = {question.id: latest[question.id] for question in request.questions}
        usage = reduce(_together, [result.usage for result in results])
        return Decided(Result(self.name, answers, usage), partial(_readings, request, shares))

    def _second_opinion(self, request: Request, allowance: int) -> Decision | None:
        """Return None if the fallback cannot read the request. The first answers then stand, and still need review."""
        try:
            return prepare_later(self.fallback, request, allowance)
        except RequestTooLargeError:
            raise
        except RequestError:
            return None


def _readings(request: Request, shares: Sequence[_Share]) -> list[Reading]:
    latest: dict[Question, Reading] = {}
    for model, decision in shares:
        latest.update(zip(decision.request.questions, model.readings(decision), strict=True))
    return [latest[question] for question in request.questions]


def _together(first: Usage, second: Usage) -> Usage:
    """Add up the tokens that two models read, and keep all that either reports."""
    fields = asdict(first)
    for name, later in asdict(second).items():
        earlier = fields[name]
        if earlier is None or later is None:
            fields[name] = later if earlier is None else earlier
        elif isinstance(later, dict):
            fields[name] = earlier | later
        elif isinstance(later, list):
            fields[name] = list(dict.fromkeys(earlier + later))
        else:
            fields[name] = earlier + later if name in _SUMMED else max(earlier, later)
    return Usage(**fields)
