"""A job is one request's work for an engine, and the handle by which its caller waits for it or cancels it."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import ClosedError
from adjudge.plan.batch import Outputs, TokenSequence
from adjudge.plan.candidates import Candidates, Draw

# From a sequence's index, some of its selected positions and the outputs there, to a matrix with as many rows.
Reduce = Callable[[int, Sequence[int], Floats], Floats]


class Job:
    """Sequences whose outputs are wanted. A job ends once, from any thread: complete, failed or cancelled.

    It is not a `concurrent` future, which would cost far more.
    """

    __slots__ = (
        *("_ending", "_error", "_on_end", "_pending"),
        *("ended", "outputs", "priority", "reduce", "scheduled", "sequences", "started"),
    )

    def __init__(self, sequences: Sequence[TokenSequence], priority: int = 0, reduce: Reduce | None = None) -> None:
        """A decoder's outputs pass through `reduce` on the engine's thread, so that whole logits are never kept."""
        self.sequences, self.priority, self.reduce = sequences, priority, reduce
        self.scheduled = 0  # how many of its sequences a packed batch has taken
        self.started: float | None = None  # when its first batch began, by `time.perf_counter`
        self.outputs: dict[int, Outputs] = {}  # by the index of the sequence
        self.ended = False
        self._error: Exception | None = None
        self._on_end: Callable[[], object] | None = None
        self._ending = threading.Lock()  # taken by the first call of `end`, for good
        self._pending = threading.Lock()  # held until then
        self._pending.acquire()

    def deliver(self, index: int, outputs: Outputs) -> None:
        """Store one sequence's outputs, and end the job if they were the last."""
        self.outputs[index] = outputs
        if len(self.outputs) == len(self.sequences):
            self.end()

    def end(self, error: Exception | None = None) -> None:
        if self._ending.acquire(False):
            self._error, self.ended = error, True
            self._pending.release()
            callback, self._on_end = self._on_end, None  # it may refer to this job, and make a cycle
            if callback:
                callback()

    def cancel(self) -> None:
        """End the job, unless it has ended. What no batch has taken yet never runs."""
        self.end(ClosedError("the request was cancelled"))

    def result(self) -> list[Outputs]:
        """Wait for the end, and return each sequence's outputs. An interrupted wait cancels the job."""
        try:
            with self._pending:
                pass
        except BaseException:
            self.cancel()
            raise
        if self._error:
            raise self._error
        return [self.outputs[index] for index in range(len(self.sequences))]

    def ending(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Return a future for one task of `loop` to await, after which `result` does not block."""
        waiter = loop.create_future()
        self._on_end = partial(_wake_from_thread, loop, waiter)
        if self.ended:  # checked last, so that one of the two threads sees what the other did
            waiter.set_result(None)
        return waiter

    async def wait(self) -> None:
        """Await the end. Cancelling the asyncio task cancels the job."""
        try:
            await self.ending(asyncio.get_running_loop())
        except asyncio.CancelledError:
            self.cancel()
            raise


class ChainedJob(Job, ABC):
    """A job whose outputs decide whether a second one must run. It ends when that one does, and cancels it."""

    __slots__ = ("_has_followed", "sequel")

    def __init__(self, sequences: Sequence[TokenSequence], priority: int = 0, reduce: Reduce | None = None) -> None:
        super().__init__(sequences, priority, reduce)
        self.sequel: Job | None = None
        self._has_followed = False

    @abstractmethod
    def follow(self, outputs: list[Outputs]) -> Job | None:
        """Submit the second job to any engine and return it, if one is needed. This runs on the engine's thread."""

    def end(self, error: Exception | None = None) -> None:
        if error is None and not self._has_followed and not self.ended:
            self._has_followed = True
            try:
                self.sequel = self.follow([self.outputs[index] for index in range(len(self.sequences))])
            except Exception as failure:
                error = failure
            if self.sequel and not self.ended:
                self._end_after(self.sequel)
                return
        super().end(error)
        if self.sequel:
            self.sequel.cancel()

    def _end_after(self, sequel: Job) -> None:
        sequel._on_end = lambda: self.end(sequel._error)
        if sequel.ended:
            sequel._on_end = None
            self.end(sequel._error)


class DecodeJob(Job, ABC):
    """A prompt that is prefilled and then grows by a token in each decode step, until the job ends itself."""

    takes_candidates = False  # whether `extend_from` is worth trying

    def __init__(self, prompt: Sequence[int], most_tokens: int, priority: int = 0) -> None:
        super().__init__((), priority)
        self.prompt, self.most_tokens = prompt, most_tokens
        self.cached_tokens = 0  # of the prompt, which the prefix cache supplied
        self.drafted_tokens = self.accepted_tokens = 0  # each that was accepted saved a step

    @abstractmethod
    def extend(self, logits: Floats) -> int:
        """Choose the next token. This runs on the engine's thread, like `draft`."""

    def extend_from(self, candidates: Candidates) -> int | None:
        """Do exactly as `extend` would, from the largest logits alone. Return None if that takes all of them."""
        return None

    def draw(self, ahead: int) -> Draw | None:
        """Say how the token after `ahead` more will be chosen, so that a device can guess it, if a `Draw` can say."""
        return None

    def draft(self, most: int, step_tokens: int) -> Sequence[int]:
        """Guess up to `most` tokens that follow the last. One step checks them all, and `extend` has the last word.

        That step has `step_tokens` without any drafts. The more it has, the less a right guess saves.
        """
        return ()


def _wake_from_thread(loop: asyncio.AbstractEventLoop, waiter: asyncio.Future[None]) -> None:
    try:  # noqa: SIM105 - `suppress` costs as much as the call
        loop.call_soon_threadsafe(_wake, waiter)
    except RuntimeError:  # the loop has closed
        pass


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
