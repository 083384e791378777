"""Keeping an engine busy from a stream of requests, and getting them back in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from adjudge.errors import AdjudgeError
from adjudge.tasks.task import PreparedT, Task

Item = TypeVar("Item")

_BATCHES = 2  # one runs while the next is prepared


class Streamer(Generic[Item, PreparedT]):
    """Reads one stream a few batches ahead of its consumer, and submits each entry as soon as it is read.

    An entry is an item of the caller's and the prepared requests that belong to it, which may be none. Entries come
    out in order, perhaps before their jobs have ended. Closing the stream cancels whatever has not been finished.
    If the source fails, its earlier entries still come out, and its error is raised last.
    """

    def __init__(self, task: Task[Any, PreparedT, Any], most_entries: int = 512) -> None:
        """`most_entries` bounds those that have few tokens or none, such as failed requests."""
        self._task = task
        self._most_tokens, self._most_entries = _BATCHES * task.batch_tokens, most_entries
        self._entries: deque[tuple[Item, Sequence[PreparedT]]] = deque()
        self._tokens = 0

    def stream(
        self, source: Iterable[tuple[Item, Sequence[PreparedT]]], would_block: Callable[[], bool] = lambda: False
    ) -> Generator[tuple[Item, Sequence[PreparedT]], None, None]:
        """Read in the caller's thread, since a source such as a database's cursor may be bound to it.

        While `would_block` says that the source has nothing yet, the entries that were read come out instead.
        """
        remaining = iter(source)
        try:
            while True:
                try:
                    entry = next(remaining)
                except StopIteration:
                    break
                except Exception:
                    yield from self._yield_while(lambda: True)
                    raise
                self._add(entry)
                yield from self._yield_while(lambda: self._is_full() or self._oldest_has_ended() or would_block())
            yield from self._yield_while(lambda: True)
        finally:
            self._cancel()

    async def astream(
        self, source: AsyncGenerator[tuple[Item, Sequence[PreparedT]], None]
    ) -> AsyncGenerator[tuple[Item, Sequence[PreparedT]], None]:
        """Read in an asyncio task of its own, so that no result waits for the next request."""
        arrived, left = asyncio.Event(), asyncio.Event()

        async def read() -> None:
            async with aclosing(source):
                async for entry in source:
                    self._add(entry)
                    arrived.set()
                    while self._is_full():
                        left.clear()
                        await left.wait()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: arrived.set())
        try:
            while self._entries or not reader.done():
                if self._entries:
                    yield self._entries[0]
                    self._drop_oldest()
                    left.set()
                else:
                    arrived.clear()
                    await arrived.wait()
            reader.result()
        finally:
            reader.cancel()
            self._cancel()
            await asyncio.gather(reader, return_exceptions=True)

    def _add(self, entry: tuple[Item, Sequence[PreparedT]]) -> None:
        self._entries.append(entry)
        self._tokens += _tokens(entry[1])
        self._task.submit(*entry[1])

    def _yield_while(self, is_due: Callable[[], bool]) -> Generator[tuple[Item, Sequence[PreparedT]], None, None]:
        while self._entries and is_due():
            yield self._entries[0]  # it stays until the consumer is back, so that closing cancels it too
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._tokens -= _tokens(self._entries.popleft()[1])

    def _is_full(self) -> bool:
        """The oldest entry's tokens do not count, so that even the largest has another behind it."""
        behind = self._tokens - _tokens(self._entries[0][1]) if self._entries else 0
        return behind >= self._most_tokens or len(self._entries) >= self._most_entries

    def _oldest_has_ended(self) -> bool:
        return all(each.job.ended for each in self._entries[0][1])

    def _cancel(self) -> None:
        while self._entries:
            for each in self._entries.popleft()[1]:
                each.job.cancel()


def detached(error: AdjudgeError) -> AdjudgeError:
    """Drop the frames of a refusal that a stream keeps, since they hold its tokens and the model."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _tokens(prepared: Sequence[PreparedT]) -> int:
    return sum([each.tokens for each in prepared])
