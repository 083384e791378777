"""A Python caller's request on an event loop, which a large one must not hold up."""

import asyncio
from collections.abc import Mapping

import numpy as np

from adjudge.decisions.request import parse_request
from adjudge.decisions.results import Result
from adjudge.engine.deciding.decider import Decision
from adjudge.engine.deciding.routing import Model

# Past these, a step takes more than a few milliseconds. Below them, the hop to a thread would cost too much.
_HEAVY_CHARACTERS = 8192
_HEAVY_ROWS = 64
_VALUE_CHARACTERS = 8  # what a number, or the punctuation around any value, is counted as


def prepare(model: Model, body: object) -> Decision:
    return model.prepare(parse_request(body))


async def aprepare(model: Model, body: object) -> Decision:
    return await asyncio.to_thread(prepare, model, body) if _is_heavy(body) else prepare(model, body)


async def afinish(decision: Decision) -> Result:
    """Await a submitted decision's answers. Cancelling the task cancels its job."""
    await decision.job.wait()
    if len(decision.job.rows) > _HEAVY_ROWS:
        return await asyncio.to_thread(decision.decider.finish, decision)
    return decision.decider.finish(decision)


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
    return room < 0
