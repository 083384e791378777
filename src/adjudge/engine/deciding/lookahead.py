"""Reading a stream of requests a few batches ahead of its results."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Mapping
from typing import Any

from adjudge.decisions.results import Result
from adjudge.engine.deciding.decider import Decision
from adjudge.engine.deciding.preparing import afinish, aprepare, prepare
from adjudge.engine.deciding.routing import Model
from adjudge.errors import AdjudgeError, RequestError

Body = Mapping[str, Any]
Answered = tuple[Result | AdjudgeError, tuple[str, ...]]  # with its request's warnings

_BATCHES = 2  # one runs while the next is prepared
_MOST_REQUESTS = 512  # bounds those that have no tokens, such as failed ones


class Lookahead:
    """The requests between a stream's source and its consumer. Each is submitted as soon as it is read.

    If the source fails, what it gave before is still answered, and its error is raised last.
    """

    def __init__(self, decider: Model, requests: object) -> None:
        if isinstance(requests, Mapping):
            raise RequestError("decide_many takes an iterable of requests; for one, use decide")
        self._decider = decider
        self._most_tokens = _BATCHES * decider.batch_tokens
        self._items: deque[Decision | AdjudgeError] = deque()
        self._tokens = 0

    def results(self, requests: Iterable[Body]) -> Generator[Answered, None, None]:
        """Read in the caller's thread, since a source such as a database's cursor may be bound to it."""
        source = iter(requests)
        try:
            while True:
                try:
                    body = next(source)
                except StopIteration:
                    break
                except Exception:
                    yield from self._rest()
                    raise
                self._add(self._prepared(body))
                while self._is_full or self._has_answer:
                    yield self._pop()
            yield from self._rest()
        finally:
            self._cancel()

    async def aresults(self, requests: Iterable[Body] | AsyncIterable[Body]) -> AsyncGenerator[Answered, None]:
        """Read in a task of its own, so that no answer waits for the next request."""
        arrived, left = asyncio.Event(), asyncio.Event()
        reader = asyncio.create_task(self._read(requests, arrived, left))
        reader.add_done_callback(lambda _: arrived.set())
        try:
            while self._items or not reader.done():
                if self._items:
                    answered = await self._apop()
                    left.set()
                    yield answered
                else:
                    arrived.clear()
                    await arrived.wait()
            reader.result()
        finally:
            reader.cancel()
            self._cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(
        self, requests: Iterable[Body] | AsyncIterable[Body], arrived: asyncio.Event, left: asyncio.Event
    ) -> None:
        async for body in requests if isinstance(requests, AsyncIterable) else _asynchronous(requests):
            self._add(await self._aprepared(body))
            arrived.set()
            while self._is_full:
                left.clear()
                await left.wait()

    @property
    def _is_full(self) -> bool:
        """The oldest request does not count, so that even the largest has another behind it."""
        oldest = self._items[0] if self._items else None
        behind = self._tokens - oldest.tokens if isinstance(oldest, Decision) else self._tokens
        return behind >= self._most_tokens or len(self._items) >= _MOST_REQUESTS

    @property
    def _has_answer(self) -> bool:
        return bool(self._items) and (isinstance(self._items[0], AdjudgeError) or self._items[0].job.ended)

    def _prepared(self, body: Body) -> Decision | AdjudgeError:
        try:
            return prepare(self._decider, body)
        except AdjudgeError as error:
            return _detached(error)

    async def _aprepared(self, body: Body) -> Decision | AdjudgeError:
        try:
            return await aprepare(self._decider, body)
        except AdjudgeError as error:
            return _detached(error)

    def _add(self, item: Decision | AdjudgeError) -> None:
        if isinstance(item, Decision):
            self._decider.submit(item)
            self._tokens += item.tokens
        self._items.append(item)

    def _take(self) -> Decision | AdjudgeError:
        item = self._items.popleft()
        if isinstance(item, Decision):
            self._tokens -= item.tokens
        return item

    def _pop(self) -> Answered:
        item = self._take()
        if isinstance(item, AdjudgeError):
            return item, ()
        try:
            return self._decider.finish(item), item.request.warnings
        except AdjudgeError as error:
            return error, item.request.warnings

    async def _apop(self) -> Answered:
        item = self._take()
        if isinstance(item, AdjudgeError):
            return item, ()
        try:
            return await afinish(item), item.request.warnings
        except AdjudgeError as error:
            return error, item.request.warnings

    def _rest(self) -> Generator[Answered, None, None]:
        while self._items:
            yield self._pop()

    def _cancel(self) -> None:
        while self._items:
            item = self._take()
            if isinstance(item, Decision):
                item.job.cancel()


def _detached(error: AdjudgeError) -> AdjudgeError:
    """Drop the frames of a refusal that is kept, since they hold its tokens and the model."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


async def _asynchronous(requests: Iterable[Body]) -> AsyncIterator[Body]:
    for body in requests:
        yield body
