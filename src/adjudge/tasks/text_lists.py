"""Running a Python caller's list of texts, of any length, in bounded memory and without holding up an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import aclosing, closing
from typing import Any

import msgspec
import numpy as np

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import RequestError, quote
from adjudge.tasks.streaming import Streamer
from adjudge.tasks.texts import PreparedTexts, TextRequestT, TextTask

_TOKEN_CHARACTERS = 4  # as in prose
_TEXT_CHARACTERS = 8  # what a text's special tokens are counted as
# Past this, tokenizing takes more than a few milliseconds. Below it, the hop to a thread would cost too much.
_HEAVY_CHARACTERS = 8192


def as_texts(texts: Any) -> list[Any]:
    """Return the texts of any ordered iterable, such as a generator, an array or a data frame's column."""
    if isinstance(texts, str):
        raise RequestError("texts must be a list of strings; for one, write [text]")
    # These would give their keys, their bytes or their columns' names, or give no order.
    if isinstance(texts, Mapping | Set | bytes | bytearray) or hasattr(texts, "columns"):
        raise RequestError(f"texts must be a list of strings, not a {type(texts).__name__}")
    for conversion in "tolist", "to_pylist":
        texts = getattr(texts, conversion)() if hasattr(texts, conversion) else texts
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise RequestError(f"texts must be a list of strings, not {quote(texts)}")
    return list(texts)


def run_texts(task: TextTask[TextRequestT], request: TextRequestT) -> Floats:
    """Return the values of all texts. Only a few batches of them are tokenized at a time."""
    if len(request.texts) <= 1:
        return task.run(request)[0].values
    values = _Values(len(request.texts))
    entries = ((None, [task.prepare(part)]) for part in _parts(task, request))
    with closing(Streamer[None, PreparedTexts](task).stream(entries)) as stream:
        for _, [prepared] in stream:
            values.fill(prepared.request.places, task.finish(prepared).values)
    return values.all


async def arun_texts(task: TextTask[TextRequestT], request: TextRequestT) -> Floats:
    """`run_texts`, without blocking the event loop. Cancelling it drops the work that has not run."""
    if len(request.texts) * _TEXT_CHARACTERS < _HEAVY_CHARACTERS and sum(_sizes(request)) < _HEAVY_CHARACTERS:
        prepared = task.prepare(request)
        task.submit(prepared)
        return (await task.afinish(prepared)).values

    async def entries() -> AsyncGenerator[tuple[None, list[PreparedTexts]], None]:
        for part in await asyncio.to_thread(list, _parts(task, request)):
            yield None, [await asyncio.to_thread(task.prepare, part)]

    values = _Values(len(request.texts))
    async with aclosing(Streamer[None, PreparedTexts](task).astream(entries())) as stream:
        async for _, [prepared] in stream:
            values.fill(prepared.request.places, (await task.afinish(prepared)).values)
    return values.all


class _Values:
    """The rows of all texts. Their shape is known once the first have come."""

    all: Floats

    def __init__(self, count: int) -> None:
        self._count, self._is_allocated = count, False

    def fill(self, places: Sequence[int], rows: Floats) -> None:
        if not self._is_allocated:
            self.all, self._is_allocated = np.empty((self._count, *rows.shape[1:]), np.float32), True
        self.all[places] = rows


def _parts(task: TextTask[TextRequestT], request: TextRequestT) -> Iterator[TextRequestT]:
    """Yield requests of about a batch each.

    What is empty or no text comes first, and then the longest, so that a refusal comes before much work is lost.
    """
    texts, sizes = request.texts, _sizes(request)
    is_text = [bool(_characters(text)) for text in texts]
    order = sorted(range(len(texts)), key=lambda index: (is_text[index], -sizes[index]))
    places: list[int] = []
    room = most = _TOKEN_CHARACTERS * task.batch_tokens
    for index in order:
        places.append(index)
        room -= sizes[index]
        if room <= 0 or index == order[-1]:
            yield msgspec.structs.replace(request, texts=[texts[place] for place in places], places=places)
            places, room = [], most


def _sizes(request: TextRequestT) -> list[int]:
    """Estimate each sequence's length in characters."""
    shared = _TEXT_CHARACTERS + _characters(getattr(request, "query", ""))
    return [shared + _characters(text) for text in request.texts]


def _characters(text: object) -> int:
    if isinstance(text, str):
        return len(text)
    if isinstance(text, list | tuple):  # a pair, or token ids
        return sum([len(part) if isinstance(part, str) else _TOKEN_CHARACTERS for part in text])
    return 0
