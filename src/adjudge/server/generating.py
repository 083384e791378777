"""Running a call that generates text, for one reply or a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from adjudge.engine.job import Job
from adjudge.generation.results import Completion
from adjudge.server.dispatcher import Dispatcher
from adjudge.server.exchange import EVENTS, Reply, encode
from adjudge.server.metrics import Metrics
from adjudge.server.protocols.text import TextCall
from adjudge.tasks.generate.generation import Generation, astream

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # the second is for nginx
_COMMENT = b": keep-alive\n\n"
_SILENCE_SECONDS = 15.0  # proxies and clients give up on a silent stream, commonly after 30 or 60


class Generating:
    def __init__(self, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._dispatcher, self._metrics = dispatcher, metrics

    async def __call__(self, call: TextCall, arrived: float) -> Reply:
        if call.streams:
            events = self._events(call, arrived)
            return Reply(await anext(events), _STREAM_HEADERS, EVENTS, rest=events)
        async with self._admitted(call, arrived) as generations:
            await _run(call, call.first_jobs)
            await _run(call, generations)
        return Reply(await asyncio.to_thread(lambda: encode(call.reply([each.completion() for each in generations]))))

    async def _events(self, call: TextCall, arrived: float) -> AsyncGenerator[bytes, None]:
        """The first item is empty, and comes once the call can no longer be refused."""
        async with self._admitted(call, arrived) as generations:
            yield b""
            try:
                async with aclosing(kept_alive(_chunks(call, generations), _SILENCE_SECONDS)) as events:
                    async for data in events:
                        yield data
            except Exception:
                yield call.framing.write(call.failure_chunks())
                raise
        yield call.framing.ending

    @asynccontextmanager
    async def _admitted(self, call: TextCall, arrived: float) -> AsyncIterator[list[Generation]]:
        """Leaving drops whatever has not run."""
        generations: list[Generation] = []
        with self._dispatcher.holding(call.count):
            try:
                generations = await asyncio.to_thread(call.prepare)
                yield generations
            finally:
                for job in *call.first_jobs, *generations:
                    job.cancel()
                self._metrics.count_generations(call.generator.name, generations, arrived)


async def kept_alive(events: AsyncGenerator[bytes, None], seconds: float) -> AsyncGenerator[bytes, None]:
    """Yields the events, and a comment line whenever they have given no bytes for `seconds`.

    A stream is silent while it is queued, while its prompt is read, and while a tool call is written.
    """
    clock = asyncio.get_running_loop().time
    due = clock() + seconds
    coming = asyncio.ensure_future(anext(events, None))
    try:
        while True:
            await asyncio.wait([coming], timeout=max(0, due - clock()))
            data: bytes | None = b""
            if coming.done():
                data = coming.result()
                if data is None:
                    return
                coming = asyncio.ensure_future(anext(events, None))
            if data or clock() >= due:
                yield data or _COMMENT
                due = clock() + seconds
    finally:
        coming.cancel()
        await asyncio.gather(coming, return_exceptions=True)
        await events.aclose()


async def _chunks(call: TextCall, generations: Sequence[Generation]) -> AsyncGenerator[bytes, None]:
    yield call.framing.write(call.first_chunks())
    await _run(call, call.first_jobs)
    ends: dict[int, Completion] = {}
    async with aclosing(astream(generations, call.generator.engine.submit)) as groups:
        async for parts in groups:
            ends |= {index: part for index, part in parts if part.finish_reason}
            yield call.framing.write([chunk for index, part in parts for chunk in call.chunks(index, part)])
    yield call.framing.write(call.last_chunks([ends[index] for index in sorted(ends)]))


async def _run(call: TextCall, jobs: Sequence[Job]) -> None:
    if jobs:
        call.generator.engine.submit(jobs)
    for job in jobs:
        await job.ending(asyncio.get_running_loop())
        job.result()
