"""Batching for encoders: whole sequences, packed end to end up to a token budget."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from adjudge.backends.executor import Executor
from adjudge.engine.batcher import Batcher, Scheduling
from adjudge.engine.job import Job
from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, Outputs, TokenSequence, pack, unpack

# Each distinct sequence of a batch, and the jobs that wait for it, with its index in each.
PackedStep = dict[TokenSequence, list[tuple[Job, int]]]

_LEAST_SWEEP = 64


class PackedBatcher(Batcher[PackedStep]):
    """Replicas share one queue. An executor with room for two batches has one packed while the other runs."""

    def __init__(self, executors: Sequence[Executor], scheduling: Scheduling = Scheduling()) -> None:  # noqa: B008
        self.executors = executors
        self._window = scheduling.window
        self._queue = JobQueue(scheduling)
        self._running: Counter[Executor] = Counter()  # batches
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # only a batching window waits for it

    def add(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            for job in jobs:
                if job.sequences:
                    self._queue.push(job)
                else:
                    job.end()
            if self._window:
                self._changed.notify_all()

    def has_work(self) -> bool:
        return bool(self._queue)

    def waiting(self) -> int:
        with self._lock:
            self._queue.drop_ended()
            return len(self._queue)

    def threads(self, executor: Executor) -> int:
        return executor.concurrency

    def schedule(self, executor: Executor) -> Iterator[PackedStep]:
        while self._queue:
            with self._lock:
                if self._window:
                    self._changed.wait_for(lambda: self._gains_nothing_by_waiting(executor), self._window)
                step = self._queue.take(executor.batch_tokens, time.perf_counter())
                if not step:
                    return
                self._running[executor] += 1
            try:
                yield step
            finally:
                with self._lock:
                    self._running[executor] -= 1
                    if self._window:
                        self._changed.notify_all()

    def pack(self, executor: Executor, step: PackedStep) -> Batch:
        return pack(executor.plan, list(step))

    def complete(self, executor: Executor, step: PackedStep, batch: Batch, outputs: Outputs) -> None:
        for places, own in zip(step.values(), unpack(executor.plan, batch, outputs), strict=True):
            for job, index in places:
                job.deliver(index, own)

    def split(self, step: PackedStep) -> Iterable[PackedStep]:
        entries, half = list(step.items()), len(step) // 2
        return dict(entries[:half]), dict(entries[half:])

    def fail(self, executor: Executor, step: PackedStep, error: Exception) -> None:
        [(sequence, places)] = step.items()
        if isinstance(error, MemoryError):
            problem = f"has no memory for a row of {sequence.length:,} tokens; lower --max-len"
            error = DeviceError(f"{executor.device} {problem}")
        for job, _ in places:
            job.end(error)

    def drain(self) -> list[Job]:
        with self._lock:
            return self._queue.drain()

    def _gains_nothing_by_waiting(self, executor: Executor) -> bool:
        return not self._running[executor] or self._queue.fills(executor.batch_tokens)


class JobQueue:
    """Jobs in order of arrival. Under the `priority` policy, lower priorities go first."""

    def __init__(self, scheduling: Scheduling = Scheduling()) -> None:  # noqa: B008
        self._scheduling = scheduling
        self._heap: list[tuple[int, int, Job]] = []
        self._arrivals = count()
        self._sweep_at = _LEAST_SWEEP

    def __len__(self) -> int:
        return len(self._heap)

    def push(self, job: Job) -> None:
        # Abandoned jobs would otherwise pile up behind a long one. Doubling keeps the cost per job constant.
        if len(self._heap) >= self._sweep_at:
            self.drop_ended()
            self._sweep_at = max(_LEAST_SWEEP, 2 * len(self._heap))
        rank = job.priority if self._scheduling.policy == "priority" else 0
        heapq.heappush(self._heap, (rank, next(self._arrivals), job))

    def drop_ended(self) -> None:
        """Forget jobs that were cancelled or failed while they waited."""
        self._heap = [entry for entry in self._heap if not entry[-1].ended]
        heapq.heapify(self._heap)

    def drain(self) -> list[Job]:
        jobs, self._heap = [job for *_, job in self._heap], []
        return jobs

    def fills(self, token_budget: int) -> bool:
        """Tell whether the next batch could not grow by waiting."""
        if len(self._heap) >= self._scheduling.max_jobs:
            return True
        for *_, job in self._heap:
            token_budget -= sum(sequence.length for sequence in job.sequences[job.scheduled :])
            if token_budget <= 0:
                return True
        return False

    def take(self, token_budget: int, now: float = 0.0) -> PackedStep:
        """Remove and return the next sequences that fit the budget. One that is longer than all of it runs alone."""
        step: PackedStep = {}
        tokens = jobs = 0
        while self._heap and jobs < self._scheduling.max_jobs:
            job = self._heap[0][-1]
            if not job.ended:
                jobs += 1
                for index in range(job.scheduled, len(job.sequences)):
                    sequence = job.sequences[index]
                    if sequence in step:
                        step[sequence].append((job, index))
                    elif step and tokens + sequence.length > token_budget:
                        return step
                    else:
                        step[sequence] = [(job, index)]
                        tokens += sequence.length
                    if not index:
                        job.started = now
                    job.scheduled += 1
            heapq.heappop(self._heap)
        return step
