"""Jobs of several stages, on any engines. The Python between two stages runs on a thread of its own."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from adjudge.engine.job import Job
from adjudge.errors import ClosedError

Value = TypeVar("Value")


class JobRunner(Protocol):
    """An engine or a relay."""

    def submit(self, jobs: Sequence[Job], /) -> None: ...


class Work(Protocol):
    engine: JobRunner
    job: Job


@dataclass
class Allowance:
    """The tokens that later stages may still add. The jobs of one call may share it."""

    tokens: int


# Yields each stage's work, which is never empty, and is resumed once all of that has run.
Stages = Generator[Sequence[Work], Allowance, Value]


class StagedJob(Job, Generic[Value]):
    """It ends with its last stage or its first failure, and ending it cancels the stage that runs."""

    __slots__ = ("_stages", "_value", "allowance", "stage")

    def __init__(self, stages: Stages[Value], allowance: Allowance) -> None:
        """The first stage is prepared here, in the caller's thread."""
        super().__init__(())
        self._stages: Stages[Value] | None = stages
        self.stage, self.allowance = next(stages), allowance

    def value(self) -> Value:
        """Wait for the end, and return what the stages did."""
        self.result()
        value: Value = self._value
        return value

    def advance(self) -> bool:
        """Prepare the next stage, or end the job and return False."""
        stages, starts = self._stages, [each.job.started for each in self.stage if each.job.started]
        self.started = self.started or min(starts, default=None)
        if stages is None:
            return False
        try:
            self.stage = stages.send(self.allowance)
        except StopIteration as last:
            self._value = last.value
            self.end()
        except Exception as error:
            self.end(error)
        return not self.ended

    def end(self, error: Exception | None = None) -> None:
        super().end(error)
        stage, self.stage, self._stages = self.stage, (), None
        for each in stage:
            each.job.cancel()


class Relay:
    """Runs staged jobs, so that neither an engine's thread nor an event loop tokenizes for a later stage.

    It needs no closing: its jobs fail with their engines, and its thread ends when it is collected.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "adjudge-relay")
        self._ready: deque[StagedJob[Any]] = deque()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs' current stages together, so that they can share batches."""
        work: list[Work] = []
        for job in jobs:
            assert isinstance(job, StagedJob)
            stage = job.stage
            unfinished = count(len(stage) - 1, -1)
            for each in stage:
                each.job._on_end = partial(self._count_down, job, each.job, unfinished)
            work += stage
        submit_together(work)

    def _count_down(self, job: StagedJob[Any], part: Job, unfinished: "count[int]") -> None:
        if part._error:
            job.end(part._error)
        elif not next(unfinished):
            self._ready.append(job)
            try:
                self._thread.submit(self._advance)
            except RuntimeError:  # Python is exiting
                job.end(ClosedError("the model was closed before this request ended"))

    def _advance(self) -> None:
        ready = [self._ready.popleft() for _ in range(len(self._ready))]
        jobs = [job for job in ready if job.advance()]
        try:
            self.submit(jobs)
        except Exception as error:
            for job in jobs:
                job.end(error)


def submit_together(work: Iterable[Work]) -> None:
    jobs: defaultdict[JobRunner, list[Job]] = defaultdict(list)
    for each in work:
        jobs[each.engine].append(each.job)
    for engine, own in jobs.items():
        engine.submit(own)
