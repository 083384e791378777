"""Batching for decoders: chunked prefill and decode in the same batches, over one paged KV cache."""

import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from adjudge.backends.executor import Executor
from adjudge.engine.batcher import Batcher, Scheduling
from adjudge.engine.job import DecodeJob, Job
from adjudge.engine.kv_cache import KvCache
from adjudge.engine.scheduler import PagedStep, Scheduler
from adjudge.engine.sequences import DecodingSequence, PagedSequence, scored_sequences
from adjudge.engine.sizing import reserve
from adjudge.errors import DeviceError, TokenBudgetError
from adjudge.plan.batch import Batch, Outputs
from adjudge.plan.cache import PAGE_TOKENS, Chunk, is_bidirectional, pack_chunks
from adjudge.plan.candidates import Draw, ResidentRows
from adjudge.plan.ops import POSITIONS

_LEAST_CHUNK_TOKENS = 512
_MOST_SELECTED_FLOATS = 2**23  # of one batch's prefills: the logits of one token can be a megabyte


@dataclass(eq=False)
class _Launched:
    """A step that the device has been given."""

    step: PagedStep
    batch: Batch
    rows: ResidentRows
    missed: set[PagedSequence] = field(default_factory=set)  # it ran on a wrong guess for these, and is ignored


class PagedBatcher(Batcher[PagedStep]):
    """A job's sequences, which need only `ids`, are prefilled. A `DecodeJob` then decodes.

    There is one executor and one thread, since all sequences share one cache.

    On a device that keeps its outputs, decode steps overlap with the host's work: the next one is launched on the
    device's guesses before this one's tokens are chosen. As with drafts, the job has the last word.
    """

    def __init__(
        self,
        executor: Executor,
        scheduling: Scheduling = Scheduling(),  # noqa: B008
        cache_tokens: int | None = None,
        reuse: bool = True,
        chunk_tokens: int | None = None,
    ) -> None:
        """Reserve the cache, or close the executor. Without `reuse`, only the sequences of one job share a prefix."""
        self.executors = [executor]
        self.context = executor.plan.inputs[POSITIONS]
        try:
            self._capacity = reserve(executor, self.context, cache_tokens, reuse)
        except BaseException:
            executor.close()
            raise
        self._size, self._reuse = self._capacity.size, reuse
        self._in_blocks = is_bidirectional(executor.plan)
        self._by_priority = scheduling.policy == "priority"
        self._chunk_tokens = chunk_tokens or max(_LEAST_CHUNK_TOKENS, executor.batch_tokens // 2)
        self._scheduler = self._new_scheduler()
        self._ahead: _Launched | None = None  # the next step, if it is running already
        self._arrivals = count(1)
        self._inbox: deque[list[PagedSequence]] = deque()  # so that only the engine's thread touches the scheduler

    def add(self, jobs: Sequence[Job]) -> None:
        self._inbox.append([sequence for job in jobs for sequence in self._sequences(job)])

    def has_work(self) -> bool:
        return bool(self._inbox)  # `schedule` goes on until the scheduler is empty

    def waiting(self) -> int:
        arrived = [each for sequences in self._inbox.copy() for each in sequences if not each.job.ended]
        return len({sequence.job for sequence in (*arrived, *self._scheduler.waiting())})

    def running(self) -> int:
        """Count the sequences that hold a place in the cache."""
        return len(self._scheduler.running)

    def cached_tokens(self) -> int:
        """Return the room that running sequences and cached prefixes take."""
        return PAGE_TOKENS * self._scheduler.cache.used_pages

    def schedule(self, executor: Executor) -> Iterator[PagedStep]:
        while True:
            while self._ahead:
                yield self._ahead.step
            self._admit_arrivals()
            step = self._scheduler.schedule()
            if not step:
                return
            for sequence in step:
                sequence.job.started = sequence.job.started or time.perf_counter()
            yield step

    def pack(self, executor: Executor, step: PagedStep) -> Batch:
        if self._ahead:
            return self._ahead.batch
        return pack_chunks(executor.plan, self._size, list(step.values()))

    def run(self, executor: Executor, step: PagedStep, batch: Batch) -> None:
        current, self._ahead = self._ahead, None
        if current is None and executor.launches:
            current = self._launch(executor, step, batch)
        if current is None:
            super().run(executor, step, batch)
            return
        ahead, rows = self._launch_ahead(executor, current), current.rows
        rows.wait()
        self._hand_out(executor, step, lambda each, chunk, row: each.take_resident(chunk, rows, row), current.missed)
        if ahead:
            for row, (sequence, chunk) in enumerate(ahead.step.items()):
                ahead.step[sequence] = chunk._replace(ids=sequence.ids[-1:])  # in case it fails and is run again
                if sequence.job.ended or sequence.ids[-1] != rows.guess(row):
                    ahead.missed.add(sequence)
            self._ahead = ahead

    def complete(self, executor: Executor, step: PagedStep, batch: Batch, outputs: Outputs) -> None:
        def take(sequence: PagedSequence, chunk: Chunk, start: int) -> None:
            sequence.take(chunk, outputs[0][start : start + len(chunk.selected)])

        self._hand_out(executor, step, take)

    def split(self, step: PagedStep) -> Iterator[PagedStep]:
        """Retry each sequence alone. The failed batch may have changed recurrent state, so that is computed again."""
        for sequence, chunk in step.items():
            chunks = []
            if self._capacity.recurrent:
                start = sequence.length = 0
                while start < chunk.start:
                    end = min(sequence.chunk_end(start, self._chunk_tokens), chunk.start)
                    chunks.append(Chunk(sequence.ids[start:end], start, sequence.block_table, (), sequence.slot))
                    start = end
            for each in *chunks, chunk:
                if not sequence.job.ended:
                    yield {sequence: each}

    def fail(self, executor: Executor, step: PagedStep, error: Exception) -> None:
        [sequence] = step
        if isinstance(error, MemoryError):
            problem = f"has no memory for a sequence of {len(sequence.ids):,} tokens; lower --context"
            error = DeviceError(f"{executor.device} {problem}")
        sequence.length = 0  # so that nothing of it is reused
        sequence.job.end(error)

    def drain(self) -> list[Job]:
        self._ahead = None
        self._admit_arrivals()
        abandoned, self._scheduler = self._scheduler, self._new_scheduler()
        return [sequence.job for sequence in (*abandoned.running, *abandoned.waiting())]

    def _hand_out(
        self,
        executor: Executor,
        step: PagedStep,
        take: Callable[[PagedSequence, Chunk, int], None],
        missed: Container[PagedSequence] = (),
    ) -> None:
        """Advance each sequence, and have it `take` its outputs, which start at the given row."""
        end = 0
        for sequence, chunk in step.items():
            start, end = end, end + len(chunk.selected)
            if sequence in missed:
                continue
            try:
                self._scheduler.advance(sequence, chunk)
                if chunk.selected and not sequence.job.ended:
                    take(sequence, chunk, start)
            except Exception as error:
                self.fail(executor, {sequence: chunk}, error)

    def _launch(self, executor: Executor, step: PagedStep, batch: Batch) -> _Launched | None:
        if not any(isinstance(each.job, DecodeJob) and each.job.takes_candidates for each in step):
            return None
        draws = [sequence.draw(0) or Draw() for sequence, chunk in step.items() for _ in chunk.selected]
        rows = executor.launch(batch, draws)
        return _Launched(step, batch, rows) if rows else None

    def _launch_ahead(self, executor: Executor, current: _Launched) -> _Launched | None:
        """Launch the step after one that is running, unless a request has arrived or the guesses will not do."""
        if self._inbox or current.missed:
            return None
        draws = [draw for sequence in current.step if (draw := sequence.draw(1))]
        step = self._scheduler.schedule_ahead(current.step) if len(draws) == len(current.step) else {}
        if not step:
            return None
        batch = self.pack(executor, step)
        rows = executor.launch(batch, draws, chained=True)
        return _Launched(step, batch, rows) if rows else None

    def _new_scheduler(self) -> Scheduler:
        [executor] = self.executors
        most_selected = max(1, _MOST_SELECTED_FLOATS // executor.plan.outputs[0].width)
        return Scheduler(KvCache(self._capacity, executor), self._chunk_tokens, most_selected, self._reuse)

    def _sequences(self, job: Job) -> Sequence[PagedSequence]:
        """Return what the scheduler must run for a job. A job that needs nothing, or cannot run, is ended."""
        arrival = next(self._arrivals)
        rank = (job.priority if self._by_priority else 0, arrival)
        group = 0 if self._reuse else arrival
        sequences: Sequence[PagedSequence]
        if isinstance(job, DecodeJob):
            sequences = [DecodingSequence(job, rank, group)] if job.most_tokens else []
        else:
            sequences = scored_sequences(job, rank, group, self._in_blocks)
        longest = max((len(sequence.ids) for sequence in sequences), default=0)
        if longest > self.context:
            job.end(TokenBudgetError(f"a row has {longest:,} tokens, and --context is {self.context:,}; raise it"))
            return []
        if not sequences:
            job.end()
        return sequences

    def _admit_arrivals(self) -> None:
        while self._inbox:
            for sequence in self._inbox.popleft():
                self._scheduler.add(sequence)
