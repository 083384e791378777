"""`--shortlist` and `--tournament`: a choice among many options is narrowed to a few before the model answers it."""

import sys
from collections.abc import Sequence

from msgspec.structs import replace

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget, Request
from adjudge.decisions.results import Result
from adjudge.engine.engine import Engine
from adjudge.engine.relay import Stages
from adjudge.errors import CheckpointError, TokenBudgetError
from adjudge.families.family import LEFT_OUT, Reading
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.decide.staged import Decided, Staged, prepare_later

_GROUP = 16  # the most options in one match of a tournament, as in Laya's official runtime

# For each choice that is narrowed, the options that are still in it, by index and in the order of its prompt.
_Field = dict[Question, list[int]]
_Groups = list[tuple[Question, list[int]]]


class Narrowing(Staged):
    """With both an embedder and a tournament, the shortlist plays the tournament."""

    def __init__(self, inner: Decider, embedder: Decider | None) -> None:
        super().__init__(inner)
        self.embedder = embedder

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        budget = replace(request.budget.over(self.budget), allow_truncation=False)
        wide = [question for question in request.questions if self._is_wide(question, budget)]
        if not wide:
            return self.inner.prepare(request, allowance)
        field = {question: list(question.order or range(len(question.options))) for question in wide}
        ranking = None
        if self.embedder:
            ranking = self.embedder.prepare(replace(request, questions=tuple(wide), budget=Budget()), allowance)
        # A rehearsal with the first options refuses now what the model would, and counts the tokens of all rounds.
        tokens = ranking.tokens if ranking else 0
        rehearsal = {each: self._shortlist(each, kept, budget) for each, kept in field.items()} if ranking else field
        while groups := self._groups(rehearsal, budget):
            tokens += self.inner.prepare(_round(request, groups), allowance - tokens).tokens
            rehearsal = _winners(rehearsal, groups, [0] * len(groups))
        final = self.inner.prepare(_final(request, rehearsal), allowance - tokens)
        stages = self._stages(request, field, ranking, budget, allowance)
        return self._staged(request, stages, final, tokens + final.tokens, allowance)

    @property
    def engines(self) -> list[Engine]:
        return self.inner.engines + (self.embedder.engines if self.embedder else [])

    def _stages(
        self, request: Request, field: _Field, ranking: Decision | None, budget: Budget, allowance: int
    ) -> Stages[Decided]:
        tokens = 0
        if self.embedder and ranking:
            yield [ranking]
            tokens += ranking.tokens
            for question, reading in zip(field, _finite(self.embedder, ranking), strict=True):
                ranked = sorted(field[question], key=reading.logits.__getitem__, reverse=True)
                field[question] = self._shortlist(question, ranked, budget)
        while groups := self._groups(field, budget):
            matches = prepare_later(self.inner, _round(request, groups), allowance - tokens)
            yield [matches]
            tokens += matches.tokens
            field = _winners(
                field, groups, [each.logits.index(max(each.logits)) for each in _finite(self.inner, matches)]
            )
        final = prepare_later(self.inner, _final(request, field), allowance - tokens)
        yield [final]
        return self._widened(request, field, final, tokens)

    def _widened(self, request: Request, field: _Field, final: Decision, earlier_tokens: int) -> Decided:
        """Answer the caller's own questions from the last round, with a probability of 0 for what was left out."""
        result, readings = self.inner.finish(final), self.inner.readings(final)
        answers, left_out = dict(result.answers), {}
        for place, question in enumerate(request.questions):
            if question in field:
                logits = dict(zip(field[question], readings[place].logits, strict=True))
                whole = [logits.get(index, LEFT_OUT) for index in range(len(question.options))]
                readings[place] = replace(readings[place], logits=whole, windows=())
                answers[question.id] = self.inner.answer(request, question, readings[place])
                left_out[question.id] = [each.key for index, each in enumerate(question.options) if index not in logits]
        usage = replace(result.usage, input_tokens=result.usage.input_tokens + earlier_tokens, left_out=left_out)
        return Decided(Result(result.model, answers, usage), readings.copy)

    def _is_wide(self, question: Question, budget: Budget) -> bool:
        count = len(question.options)
        if question.type != "choice" or count <= 2:
            return False
        limits = [self.settings.shortlist_size] * bool(self.embedder) + [_GROUP] * self.settings.tournament
        return count > min(limits) or not self._fits(question, budget)

    def _fits(self, question: Question, budget: Budget) -> bool:
        """Tell whether the model can read all of a question's options at once. Other faults are left to `prepare`."""
        try:
            self.inner.prompt(question, self._short_state, budget, sys.maxsize)
        except TokenBudgetError as error:
            return not error._too_many_options
        return True

    def _shortlist(self, question: Question, ranked: list[int], budget: Budget) -> list[int]:
        """Return the best options in the prompt's order. Without a tournament, only as many as fit."""
        shown = question.order or range(len(question.options))
        size = min(self.settings.shortlist_size, len(ranked))
        while True:
            best = set(ranked[:size])
            kept = [index for index in shown if index in best]
            if size <= 2 or self.settings.tournament or self._fits(_among(question, kept), budget):
                return kept
            size -= 1

    def _groups(self, field: _Field, budget: Budget) -> _Groups:
        """Return the matches of the tournament's next round, and none once every choice is ready for its final."""
        groups: _Groups = []
        for question, kept in field.items() if self.settings.tournament else ():
            for size in range(min(_GROUP, max(len(kept), 2)), 1, -1):
                count = -(-len(kept) // size)
                parts = [kept[i * len(kept) // count : (i + 1) * len(kept) // count] for i in range(count)]
                if all(self._fits(_among(question, part), budget) for part in parts):
                    break
            if count > 1:
                groups += [(question, part) for part in parts]
        return groups


def _among(question: Question, kept: Sequence[int]) -> Question:
    return replace(question, options=tuple(question.options[index] for index in kept), order=None, whole=question)


def _round(request: Request, groups: _Groups) -> Request:
    matches = [replace(_among(each, part), id=f"{each.id} (group {i})") for i, (each, part) in enumerate(groups, 1)]
    return replace(request, questions=tuple(matches))


def _final(request: Request, field: _Field) -> Request:
    questions = (_among(each, field[each]) if each in field else each for each in request.questions)
    return replace(request, questions=tuple(questions))


def _winners(field: _Field, groups: _Groups, places: Sequence[int]) -> _Field:
    """Return the field after a round, in which the option at each group's place has won."""
    winners: _Field = {}
    for (question, part), place in zip(groups, places, strict=True):
        winners.setdefault(question, []).append(part[place])
    return field | winners


def _finite(model: Decider, decision: Decision) -> list[Reading]:
    readings = model.readings(decision)
    if not all(reading.is_finite for reading in readings):
        raise CheckpointError(f"{model.name}'s output is not a number; its weights are damaged")
    return readings
