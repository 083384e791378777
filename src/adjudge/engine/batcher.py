"""What an engine asks of a batching policy."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from adjudge.backends.executor import Executor
from adjudge.engine.job import Job
from adjudge.plan.batch import Batch, Outputs

QueueOrder = Literal["fcfs", "priority"]
Step = TypeVar("Step", bound=Sized)  # a batcher's record of what one batch holds, with an entry for each sequence


@dataclass(frozen=True)
class Scheduling:
    policy: QueueOrder = "priority"
    max_jobs: int = sys.maxsize  # in one packed batch
    window: float = 0.0  # seconds that a packed batch may wait to fill, while its executor is running another


class Batcher(ABC, Generic[Step]):
    """Holds the jobs that have not ended, and chooses what runs next. It starts no thread and runs no batch.

    Any thread may call the first three methods. The engine's threads call the rest.
    """

    executors: Sequence[Executor]  # one for each replica

    @abstractmethod
    def add(self, jobs: Sequence[Job]) -> None: ...

    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def waiting(self) -> int:
        """Count the jobs that have a sequence which is not running."""

    def threads(self, executor: Executor) -> int:
        """Return how many of the engine's threads may schedule for one executor at once."""
        return 1

    @abstractmethod
    def schedule(self, executor: Executor) -> Iterator[Step]:
        """Yield steps until nothing is left to run. Each is completed or failed before the next is asked for."""

    @abstractmethod
    def pack(self, executor: Executor, step: Step) -> Batch: ...

    def run(self, executor: Executor, step: Step, batch: Batch) -> None:
        """Run a step's batch and complete it. A batcher may launch the next step meanwhile."""
        self.complete(executor, step, batch, executor.run(batch))

    @abstractmethod
    def complete(self, executor: Executor, step: Step, batch: Batch, outputs: Outputs) -> None:
        """Hand a batch's outputs to their jobs."""

    @abstractmethod
    def split(self, step: Step) -> Iterable[Step]:
        """Return smaller steps that do the work of one that failed."""

    @abstractmethod
    def fail(self, executor: Executor, step: Step, error: Exception) -> None:
        """End the jobs of a step that failed with a single sequence."""

    @abstractmethod
    def drain(self) -> list[Job]:
        """Forget every job that waits or holds part of the cache, and return them."""
