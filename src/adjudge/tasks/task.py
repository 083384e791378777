"""The interface of a task: request -> `prepare` -> job -> engine -> outputs -> `finish` -> result."""

import asyncio
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.relay import JobRunner, submit_together

# Past this many, `finish` takes more than a few milliseconds. Below, the hop to a thread would cost too much.
_HEAVY_SEQUENCES = 64


@dataclass(eq=False, slots=True)
class Prepared:
    """A request that is tokenized and ready to submit. A task's subclass adds what `finish` needs."""

    engine: JobRunner
    job: Job
    tokens: int  # in all its sequences

    @property
    def is_heavy(self) -> bool:
        """Whether `finish` takes too long for an event loop."""
        return len(self.job.sequences) > _HEAVY_SEQUENCES


RequestT = TypeVar("RequestT")
PreparedT = TypeVar("PreparedT", bound=Prepared)
ResultT = TypeVar("ResultT")


class Task(ABC, Generic[RequestT, PreparedT, ResultT]):
    """Thread-safe. `prepare` and `finish` run in the caller's thread, so that the engine's threads only run batches."""

    def __init__(self, name: str, engine: Engine) -> None:
        self.name, self.engine = name, engine

    @abstractmethod
    def prepare(self, request: RequestT, allowance: int = sys.maxsize) -> PreparedT:
        """Check and tokenize a request. Raise RequestTooLargeError as soon as it has more tokens than `allowance`."""

    @abstractmethod
    def finish(self, prepared: PreparedT) -> ResultT:
        """Wait for a submitted request's outputs, and return its result."""

    @property
    def batch_tokens(self) -> int:
        """The tokens that it takes to keep every replica busy."""
        return sum(executor.batch_tokens for executor in self.engine.executors)

    def submit(self, *prepared: PreparedT) -> None:
        """Queue requests together, so that they can share a batch."""
        submit_together(prepared)

    def run(self, *requests: RequestT) -> list[ResultT]:
        """Prepare, submit and finish requests together."""
        prepared = [self.prepare(request) for request in requests]
        self.submit(*prepared)
        return [self.finish(each) for each in prepared]

    async def afinish(self, prepared: PreparedT) -> ResultT:
        """`finish`, without blocking the event loop. Cancelling the asyncio task cancels the job."""
        await prepared.job.wait()
        if prepared.is_heavy:
            return await asyncio.to_thread(self.finish, prepared)
        return self.finish(prepared)
