"""Packed batches on the engine's threads, over an executor that the test controls."""

import asyncio
import threading
from contextlib import closing
from queue import Queue
from types import SimpleNamespace

import pytest

from adjudge import ClosedError, DeviceError
from adjudge.engine.batcher import Scheduling
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.packed import PackedBatcher
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import RowKind

FOREVER = 600  # a window that no test outlives


class Echo:
    """A row's output is its first token. Each batch reports its tokens, then waits for leave to finish."""

    plan = SimpleNamespace(inputs={"ids": 1000}, outputs=[SimpleNamespace(rows=RowKind.SELECTED)])
    device, batch_tokens = "a mock", 4

    def __init__(self, concurrency=1, memory=100, leave=0):
        self.concurrency, self._memory = concurrency, memory
        self._begun, self.leave = Queue(), threading.Semaphore(leave)

    def run(self, batch):
        ids = batch.inputs["ids"]
        if len(ids) > self._memory:
            raise MemoryError
        self._begun.put(ids.tolist())
        assert self.leave.acquire(timeout=300)
        return (ids[batch.selected, None],)

    def next_batch(self):
        return self._begun.get(timeout=300)

    def close(self):
        pass


def submit(engine, *rows):
    engine.submit([job := Job([TokenSequence([0], ids=ids) for ids in rows])])
    return job


def echoes(job):
    return [matrix.item() for (matrix,) in job.result()]


def test_a_second_batch_waits_only_until_it_is_full_or_its_executor_is_idle():
    with closing(Engine(PackedBatcher([echo := Echo(concurrency=2)], Scheduling(window=FOREVER)))) as engine:
        first = submit(engine, [1])
        assert echo.next_batch() == [1]
        submit(engine, [2])
        submit(engine, [3, 3, 3])
        assert echo.next_batch() == [2, 3, 3, 3] and not first.ended
        last = submit(engine, [4])
        echo.leave.release(3)
        assert echoes(last) == [4]


def test_a_second_batch_starts_when_the_window_ends():
    with closing(Engine(PackedBatcher([echo := Echo(concurrency=2)], Scheduling(window=0.01)))) as engine:
        for token in 1, 2:
            submit(engine, [token])
            assert echo.next_batch() == [token]
        echo.leave.release(2)


def test_a_long_job_is_shared_between_replicas_and_keeps_its_order():
    with closing(Engine(PackedBatcher(replicas := [Echo(), Echo()], Scheduling(window=FOREVER)))) as engine:
        job = submit(engine, [1] * 4, [2] * 4)
        assert sorted(replica.next_batch()[0] for replica in replicas) == [1, 2]
        for replica in replicas:
            replica.leave.release()
        assert echoes(job) == [1, 2]


def test_the_rest_of_a_cancelled_job_never_runs():
    with closing(Engine(PackedBatcher([echo := Echo()]))) as engine:
        job = submit(engine, [1] * 4, [2] * 4)
        assert echo.next_batch() == [1] * 4
        job.cancel()
        submit(engine, [3])
        echo.leave.release(2)
        assert echo.next_batch() == [3]
        with pytest.raises(ClosedError):
            job.result()


def test_a_batch_that_does_not_fit_is_halved_and_a_row_that_never_will_fails_alone():
    with closing(Engine(PackedBatcher([Echo(memory=2, leave=100)]))) as engine:
        jobs = [Job([TokenSequence([0], ids=ids)]) for ids in ([1], [2, 2, 2], [3], [4], [5], [6])]
        engine.submit(jobs)
        with pytest.raises(DeviceError, match="no memory for a row of 3 tokens"):
            jobs.pop(1).result()
        assert list(map(echoes, jobs)) == [[1], [3], [4], [5], [6]]


def test_a_job_wakes_its_task_whenever_it_ends_and_outlives_the_loop():
    async def main():
        loop, early, late = asyncio.get_running_loop(), Job([]), Job([])
        early.end()
        waiters = early.ending(loop), late.ending(loop)
        forgotten.ending(loop)
        await asyncio.to_thread(late.end)
        await asyncio.wait_for(asyncio.gather(*waiters), 60)

    forgotten = Job([])
    asyncio.run(main())
    forgotten.end()
    forgotten.cancel()
    assert forgotten.result() == []
