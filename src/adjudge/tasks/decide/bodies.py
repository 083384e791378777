"""Deciding a Python caller's request bodies, alone or as a stream. A large one must not hold up an event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing

import numpy as np

from adjudge.decisions.request import parse_request
from adjudge.decisions.results import Result
from adjudge.decisions.values import is_record
from adjudge.errors import AdjudgeError, RequestError
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.streaming import Streamer, detached

Answered = tuple[Result | AdjudgeError, tuple[str, ...]]  # with its request's warnings
_Attempt = tuple[AdjudgeError | None, Sequence[Decision]]  # a refusal, or one decision

# Past this, tokenizing takes more than a few milliseconds. Below it, the hop to a thread would cost too much.
_HEAVY_CHARACTERS = 8192
_VALUE_CHARACTERS = 8  # what a number, or the punctuation around any value, is counted as


def prepare(decider: Decider, body: object) -> Decision:
    return decider.prepare(parse_request(body, decider.questions))


async def aprepare(decider: Decider, body: object) -> Decision:
    return await asyncio.to_thread(prepare, decider, body) if _is_heavy(body) else prepare(decider, body)


def finish(decider: Decider, decision: Decision) -> Result:
    return _typed(decider.finish(decision), decision.request.question_class)


async def afinish(decider: Decider, decision: Decision) -> Result:
    return _typed(await decider.afinish(decision), decision.request.question_class)


def answer_all(decider: Decider, bodies: Iterable[object], questions: object = None) -> Generator[Answered, None, None]:
    """Yield each body's result or error, in order. With `questions`, states stand in place of the bodies."""

    def entry(body: object) -> _Attempt:
        try:
            return None, [prepare(decider, _asking(body, questions))]
        except AdjudgeError as error:
            return detached(error), []

    _require_many(bodies)
    with closing(Streamer[AdjudgeError | None, Decision](decider).stream(map(entry, bodies))) as entries:
        for refusal, decisions in entries:
            try:
                outcome = refusal or finish(decider, decisions[0])
            except AdjudgeError as error:
                outcome = error
            yield outcome, decisions[0].request.warnings if decisions else ()


async def aanswer_all(
    decider: Decider, bodies: Iterable[object] | AsyncIterable[object], questions: object = None
) -> AsyncGenerator[Answered, None]:
    """`answer_all`, without blocking the event loop."""

    async def entry(body: object) -> _Attempt:
        try:
            return None, [await aprepare(decider, _asking(body, questions))]
        except AdjudgeError as error:
            return detached(error), []

    async def source() -> AsyncGenerator[_Attempt, None]:
        if isinstance(bodies, AsyncIterable):
            async for body in bodies:
                yield await entry(body)
        else:
            for body in bodies:
                yield await entry(body)

    _require_many(bodies)
    async with aclosing(Streamer[AdjudgeError | None, Decision](decider).astream(source())) as entries:
        async for refusal, decisions in entries:
            try:
                outcome = refusal or await afinish(decider, decisions[0])
            except AdjudgeError as error:
                outcome = error
            yield outcome, decisions[0].request.warnings if decisions else ()


def _typed(result: Result, cls: type | None) -> Result:
    if cls is None:
        return result
    from adjudge.decisions.classes import question_class

    return question_class(cls).typed(result)


def _require_many(bodies: object) -> None:
    if isinstance(bodies, Mapping | str) or is_record(bodies):
        raise RequestError("decide_many takes an iterable of requests; for one, use decide")


def _asking(item: object, questions: object) -> object:
    """Return the body for an item of a stream."""
    if questions is None:
        return item
    if isinstance(item, Mapping) and "state" in item and item.keys() <= {"state", "questions"}:
        raise RequestError("with `questions`, decide_many takes states and not requests; give each state itself")
    return {"state": item, "questions": questions}


def _is_heavy(body: object) -> bool:
    """Estimate the length of its JSON, and stop at the limit, so that any size or a cycle costs little."""
    room, unseen = _HEAVY_CHARACTERS, [body]
    while unseen and room >= 0:
        value = unseen.pop()
        if isinstance(value, str):
            room -= len(value)
        elif isinstance(value, np.ndarray):
            room -= _VALUE_CHARACTERS * value.size + value.nbytes
        elif isinstance(value, list | tuple | Mapping):
            room -= _VALUE_CHARACTERS * len(value)
            if room >= 0:
                unseen += [*value, *value.values()] if isinstance(value, Mapping) else value
        elif is_record(value):
            unseen.append([getattr(value, name, None) for name in _field_names(value)])
    return room < 0


def _field_names(record: object) -> Iterable[str]:
    names: Iterable[str] = getattr(record, "__dataclass_fields__", None) or getattr(record, "__dict__", ())
    return names
