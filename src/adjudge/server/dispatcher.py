"""Admission for an event loop: a bounded number of requests, for any task of any model, awaited without a thread."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from adjudge.engine.job import Job
from adjudge.engine.relay import Allowance, JobRunner, StagedJob
from adjudge.errors import ClosedError, OverloadedError, RequestError, RequestTooLargeError
from adjudge.server.coalescing import Coalesced
from adjudge.tasks.decide.decider import Decider
from adjudge.tasks.task import Prepared, Task

AnyTask = Task[Any, Any, Any]
# A task and a request for it. An error keeps the place of a request that could not be read.
Submission = tuple[AnyTask, Any] | RequestError
_Started = tuple[AnyTask, Prepared] | Exception


class Outcome(msgspec.Struct):
    results: list[Any]  # for each item, its task's result or an exception
    queue_seconds: float  # until the first sequence ran
    inference_seconds: float  # from then until the last one had


class Dispatcher:
    """All calls come from one event loop. Cancelling one drops whatever of its work has not run."""

    def __init__(self, capacity: int, max_tokens: int) -> None:
        self.admitted = 0  # requests that are being tokenized, queued or run
        self._capacity = capacity
        self._max_tokens = max_tokens
        self._unsent: defaultdict[JobRunner, list[Job]] = defaultdict(list)
        self._preparing, self._finishing = Coalesced(self._prepare), Coalesced(_finish)

    def check_room(self) -> None:
        if self.admitted >= self._capacity:
            raise OverloadedError(f"{self.admitted:,} requests are waiting, and --queue-cap is {self._capacity:,}")

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Admit requests that run elsewhere."""
        self.check_room()
        self.admitted += count
        try:
            yield
        finally:
            self.admitted -= count

    async def run(
        self, items: Sequence[Submission], heavy: bool = False, whole: bool = False, places: int = 0
    ) -> Outcome:
        """Prepare, submit and finish items. They are admitted together, so the last call may pass the capacity.

        A `heavy` call is tokenized and read on another thread. A `whole` one raises the first error of its items.
        The call takes `places` of the queue, and by default one for each item.
        """
        self.check_room()
        places = places or len(items)
        self.admitted += places
        jobs: list[Job] = []
        try:
            entries = await self._preparing(heavy, items)
            prepared = [entry[1] for entry in entries if isinstance(entry, tuple)]
            if whole and len(prepared) < len(entries):
                index, error = next((i, entry) for i, entry in enumerate(entries) if isinstance(entry, Exception))
                raise at_index(error, index, len(items))
            jobs = [each.job for each in prepared]
            queued, loop = time.perf_counter(), asyncio.get_running_loop()
            self._submit(prepared, loop)
            for job in jobs:
                await job.ending(loop)
            ended = time.perf_counter()
            started = min([job.started for job in jobs if job.started], default=ended)
            heavy = heavy or any(each.is_heavy for each in prepared)
            return Outcome(await self._finishing(heavy, entries, whole), started - queued, ended - started)
        except BaseException:
            for job in jobs:
                job.cancel()
            raise
        finally:
            self.admitted -= places

    def _prepare(self, items: Sequence[Submission]) -> list[_Started]:
        entries: list[_Started] = []
        allowance = Allowance(self._max_tokens)
        for item in items:
            try:
                if isinstance(item, RequestError):
                    raise item
                task, request = item
                prepared = task.prepare(request, allowance.tokens)
                entries.append((task, prepared))
                allowance.tokens -= prepared.tokens
                if isinstance(prepared.job, StagedJob):  # the limit is the whole call's
                    prepared.job.allowance = allowance
            except RequestTooLargeError:
                cause = ", since every question holds a copy of its state" if isinstance(task, Decider) else ""
                raise RequestTooLargeError(
                    f"the rows of this call have more than {self._max_tokens:,} tokens (--max-call-tokens){cause}; "
                    "split the call"
                ) from None
            except Exception as error:
                entries.append(error)
        return entries

    def _submit(self, prepared: Sequence[Prepared], loop: asyncio.AbstractEventLoop) -> None:
        """Submit at the end of the loop's turn, or an idle engine would start with only one of that turn's requests."""
        if prepared and not self._unsent:
            loop.call_soon(self._flush)
        for each in prepared:
            self._unsent[each.engine].append(each.job)

    def _flush(self) -> None:
        while self._unsent:
            engine, jobs = self._unsent.popitem()
            try:
                engine.submit(jobs)
            except ClosedError as error:
                for job in jobs:
                    job.end(error)


def at_index(error: Exception, index: int, count: int) -> Exception:
    """Name the request of an array that is at fault, counting from 1 as `adjudge decide` does."""
    if count > 1 and isinstance(error, RequestError):
        error.args = (f"request {index + 1}: {error}",)
    return error


def _finish(entries: Sequence[_Started], whole: bool) -> list[Any]:
    results = []
    for entry in entries:
        try:
            results.append(entry[0].finish(entry[1]) if isinstance(entry, tuple) else entry)
        except Exception as error:
            if whole:
                raise
            results.append(error)
    return results
