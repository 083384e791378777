"""A small model that guesses a larger one's next tokens. It runs between that one's steps, on its engine's thread."""

import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from adjudge.backends.executor import Executor
from adjudge.engine.job import DecodeJob
from adjudge.engine.kv_cache import common_length
from adjudge.errors import DeviceError
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for, slot_floats
from adjudge.plan.ops import IDS, POSITIONS

_LANES = 4  # with more replies in a step, running a model for each of them cannot pay
_CHUNK_TOKENS = 256  # the most that one call prefills, since every reply waits for it


@dataclass(eq=False)
class _Lane:
    """One context of the cache. Recurrent state follows real tokens in `slot`, and guesses in the slot after it."""

    block_table: range
    slot: int
    ids: "array[int]" = field(default_factory=lambda: array("i"))  # those in the cache
    owner: "weakref.ref[DecodeJob] | None" = None

    def running_job(self) -> DecodeJob | None:
        job = self.owner() if self.owner else None
        return None if job is None or job.ended else job


class DraftModel:
    """A reply keeps a lane of the cache until it ends. One that finds no free lane gets no guesses."""

    def __init__(self, executor: Executor, reuse: bool) -> None:
        """With `reuse`, a reply starts from what another left."""
        self.executor, self._reuse = executor, reuse
        self._context = executor.plan.inputs[POSITIONS]
        self._recurrent = bool(slot_floats(executor.plan))
        pages = pages_for(self._context)
        self._size = CacheSize(_LANES * pages, 2 * _LANES)
        self._lanes = [_Lane(range(i * pages, (i + 1) * pages), 2 * i) for i in range(_LANES)]
        try:
            executor.reserve_cache(self._size)
        except MemoryError:
            raise DeviceError(f"{executor.device} has no room for the draft model's cache; lower --context") from None

    def guesses(self, job: DecodeJob, ids: "array[int]", vocabulary_size: int) -> Iterator[tuple[int, float]]:
        """Yield the likeliest tokens after `ids`, each with its probability. Each takes a step of the model.

        There are none until several calls have prefilled a long prompt, and none past the model's context. Two models
        may pad one vocabulary differently, so guesses stay below the larger model's `vocabulary_size`.
        """
        lane = self._lane(job, ids) if len(ids) <= self._context else None
        if lane is None:
            return
        start = self._reusable(lane, ids)
        fresh = ids[start : start + _CHUNK_TOKENS]
        if max(fresh) >= self.executor.plan.inputs[IDS]:
            return
        cached, lane.ids = lane.ids[:start], array("i")  # a batch that fails leaves the lane empty
        token, probability = self._step(fresh, start, lane, lane.slot, vocabulary_size)
        lane.ids = cached + fresh
        if len(lane.ids) < len(ids):
            return
        yield token, probability
        if self._recurrent:
            self.executor.copy_slot(lane.slot, lane.slot + 1)
        for position in range(len(ids), self._context):
            guess = token
            token, probability = self._step([guess], position, lane, lane.slot + 1, vocabulary_size)
            if not self._recurrent:
                lane.ids.append(guess)
            yield token, probability

    def _lane(self, job: DecodeJob, ids: "array[int]") -> _Lane | None:
        """Return the job's lane, or give it the free one that shares most with `ids`."""
        for lane in self._lanes:
            if lane.running_job() is job:
                return lane
        free = [lane for lane in self._lanes if lane.running_job() is None]
        if not free:
            return None
        lane = max(free, key=lambda each: self._reusable(each, ids))
        lane.owner = weakref.ref(job)
        if not self._reuse:
            lane.ids = array("i")
        return lane

    def _reusable(self, lane: _Lane, ids: "array[int]") -> int:
        """Count the tokens that need not run again. Recurrent state cannot be wound back."""
        common = common_length(lane.ids, ids, len(ids) - 1)
        return 0 if self._recurrent and common < len(lane.ids) else common

    def _step(self, ids: Sequence[int], start: int, lane: _Lane, slot: int, vocabulary_size: int) -> tuple[int, float]:
        chunk = Chunk(ids, start, lane.block_table, [len(ids) - 1], slot)
        [outputs] = self.executor.run(pack_chunks(self.executor.plan, self._size, [chunk]))
        logits = outputs[0, :vocabulary_size]
        token = int(logits.argmax())
        return token, 1 / float(np.exp(logits - logits[token]).sum())
