"""The engine: threads that take steps from a batcher, run them on its executors, and hand back the outputs."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adjudge.backends.executor import Executor
from adjudge.engine.batcher import Batcher
from adjudge.engine.cores import CoreLock
from adjudge.engine.job import Job
from adjudge.errors import ClosedError
from adjudge.plan.batch import Batch
from adjudge.plan.ops import RowKind


@dataclass
class Activity:
    """What an engine has handed to its executors."""

    batches: int = 0
    sequences: int = 0
    tokens: int = 0
    latest_sequences: int = 0


class Engine:
    """Runs one plan. An idle executor takes what is queued at once, so batches grow only under load."""

    def __init__(self, batcher: Batcher[Any], cores: CoreLock | None = None, others: Sequence[Executor] = ()) -> None:
        """The engine owns the batcher's executors, and any `others` that its jobs run on its threads.

        Engines that are given the same `cores` never run at once.
        """
        self.batcher, self.executors = batcher, batcher.executors
        self.activity = Activity()
        self._cores, self._others = cores, others
        self._changed = threading.Condition()
        self._counting = threading.Lock()
        self._closed = False
        self._process = os.getpid()
        self._threads = [
            threading.Thread(target=self._serve, args=(executor,), name="adjudge-engine", daemon=True)
            for executor in self.executors
            for _ in range(batcher.threads(executor))
        ]
        self._serving = len(self._threads)
        for thread in self._threads:
            thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue jobs together, so that they can share a batch."""
        if os.getpid() != self._process:
            raise ClosedError("the model was loaded before this process forked; load it in each worker process")
        with self._changed:
            if self._closed:
                raise ClosedError("the model is closed; load it again")
            self.batcher.add(jobs)
            self._changed.notify_all()

    def close(self) -> None:
        """Let the running batches end, fail every unfinished job, and release the executors."""
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # The garbage collector may call this on one of our own threads, even inside the lock. They all end unaided.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _serve(self, executor: Executor) -> None:
        with np.errstate(all="ignore"):  # outputs that are not finite are reported by whoever reads them
            while self._wait_for_work():
                self._work(executor)
        with self._changed:
            self._serving -= 1
            is_last = not self._serving
        if is_last:
            self._fail_all(ClosedError("the model was closed before this request ended"))
            for each in *self.executors, *self._others:
                each.close()

    def _wait_for_work(self) -> bool:
        """Return False once the engine is closed."""
        with self._changed:
            while not self._closed and not self.batcher.has_work():
                self._changed.wait()
            return not self._closed

    def _work(self, executor: Executor) -> None:
        """Run steps until none is left."""
        cores = self._cores
        if cores:
            cores.acquire(self)
        try:
            for step in self.batcher.schedule(executor):
                self._run(executor, step)
                if cores:
                    cores.give_way(self)
                if self._closed:
                    break
        except Exception as error:  # such as a failed copy within the KV cache, which can then no longer be trusted
            self._fail_all(error)
        finally:
            if cores:
                cores.release()

    def _run(self, executor: Executor, step: Any) -> None:
        """Run one batch. If it fails, smaller ones isolate the sequence at fault, or fit the memory."""
        try:
            batch = self.batcher.pack(executor, step)
            self._count(batch)
            self.batcher.run(executor, step, batch)
            return
        except Exception as error:
            if len(step) == 1:
                self.batcher.fail(executor, step, error)
                return
        for smaller in self.batcher.split(step):  # outside the handler, whose traceback holds the batch's memory
            self._run(executor, smaller)

    def _count(self, batch: Batch) -> None:
        activity, sequences = self.activity, batch.sequences
        with self._counting:
            activity.batches += 1
            activity.sequences += sequences
            activity.tokens += batch.rows(RowKind.TOKENS)
            activity.latest_sequences = sequences

    def _fail_all(self, error: Exception) -> None:
        for job in self.batcher.drain():
            job.end(error)
