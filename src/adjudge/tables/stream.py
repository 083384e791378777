"""Keeping a model busy with rows, and getting them back in order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import TypeVar

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Answer
from adjudge.engine.relay import StagedJob
from adjudge.errors import RequestError
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.streaming import Streamer

Origin = TypeVar("Origin")
Group = list[tuple[Origin, Decision | RequestError]]

_GROUP_BATCHES = 4  # enough for rows of like length to meet; a kill loses the work on one group
_GROUP_ITEMS = 1024  # closes a group of rows that have no tokens, such as failed ones


def decided(
    model: Decider,
    items: Iterable[Origin],
    request: Callable[[Origin], Request],
    progress: Callable[[int], None] = lambda _: None,
) -> Generator[tuple[Origin, Decision | RequestError], None, None]:
    """Yield each item with its decision, which has run. A group runs, sorted by length, while the next is prepared.

    `progress` gets the number of items that have run, at the moments when it is exact.
    """
    remaining, done = iter(items), 0
    groups = iter(lambda: _prepare(model, remaining, request), [])
    streamer = Streamer[Group[Origin], Decision](model, most_entries=2)
    with closing(streamer.stream((group, _by_length(group)) for group in groups)) as entries:
        for group, decisions in entries:
            for count, decision in enumerate(decisions, done):
                if not decision.job.ended:
                    progress(count)
                with suppress(RequestError):  # a later stage may refuse one row
                    decision.job.result()
            done += len(group)
            progress(done)
            yield from ((item, _outcome(decision)) for item, decision in group)


def check_questions(model: Decider, questions: tuple[Question, ...]) -> None:
    """Raise now what would otherwise fail every row."""
    model.prepare(Request("", questions))


def chosen(question: Question, answer: Answer) -> int:
    """Return the index of the likeliest option. The answer must be unrounded."""
    if answer.probabilities is None:
        return int((answer.noul or 0) > 0.5)
    return max(range(len(question.options)), key=list(answer.probabilities.values()).__getitem__)


def _prepare(model: Decider, items: Iterator[Origin], request: Callable[[Origin], Request]) -> Group[Origin]:
    group: Group[Origin] = []
    room = _GROUP_BATCHES * model.batch_tokens
    for item in islice(items, _GROUP_ITEMS):
        try:
            decision = model.prepare(request(item))
            group.append((item, decision))
            room -= decision.tokens
            if room <= 0:
                break
        except RequestError as error:
            group.append((item, RequestError(str(error))))  # without the frames, which hold its tokens
    return group


def _outcome(decision: Decision | RequestError) -> Decision | RequestError:
    if isinstance(decision, Decision) and isinstance(decision.job, StagedJob):
        try:
            decision.job.result()
        except RequestError as error:
            return error
    return decision


def _by_length(group: Group[Origin]) -> list[Decision]:
    return sorted((each for _, each in group if isinstance(each, Decision)), key=lambda each: each.tokens)
