"""Batching for decoders: chunked prefill and decode in the same batches, over one paged KV cache."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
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
from adjudge.plan.ops import POSITIONS

_LEAST_CHUNK_TOKENS = 512
_MOST_SELECTED_FLOATS = 2**23  # of one batch's prefills: the logits of one token can be a megabyte


class PagedBatcher(Batcher[PagedStep]):
    """A job's sequences, which need only `ids`, are prefilled. A `DecodeJob` then decodes.

    There is one executor and one thread, since all sequences share one cache.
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
            self._admit_arrivals()
            step = self._scheduler.schedule()
            if not step:
                return
            for sequence in step:
                sequence.job.started = sequence.job.started or time.perf_counter()
            yield step

    def pack(self, executor: Executor, step: PagedStep) -> Batch:
        return pack_chunks(executor.plan, self._size, list(step.values()))

    def complete(self, executor: Executor, step: PagedStep, batch: Batch, outputs: Outputs) -> None:
        end = 0
        for sequence, chunk in step.items():
            start, end = end, end + len(chunk.selected)
            try:
                self._scheduler.advance(sequence, chunk)
                if chunk.selected and not sequence.job.ended:
                    sequence.take(chunk, outputs[0][start:end])
            except Exception as error:
                self.fail(executor, {sequence: chunk}, error)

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
        self._admit_arrivals()
        abandoned, self._scheduler = self._scheduler, self._new_scheduler()
        return [sequence.job for sequence in (*abandoned.running, *abandoned.waiting())]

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
