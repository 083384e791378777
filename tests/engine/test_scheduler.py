"""The bookkeeping of pages and slots, driven step by step over a backend that shows any mistake in it."""

import random
from array import array
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from adjudge.engine.job import DecodeJob, Job
from adjudge.engine.kv_cache import Capacity, KvCache
from adjudge.engine.scheduler import Scheduler
from adjudge.engine.sequences import DecodingSequence, PagedSequence, scored_sequences
from adjudge.plan.batch import TokenSequence
from adjudge.plan.cache import pack_chunks, pages_for
from tests.support.fingerprints import WIDTH, Fingerprints, continuation, fingerprint

CONTEXT = 200


class Greedy(DecodeJob):
    """With `rng`, it drafts the true continuation, but for a token here and there."""

    def __init__(self, prompt, count, rng):
        super().__init__(prompt, count)
        self.ids, self.rng = list(prompt), rng

    def extend(self, logits):
        self.ids.append(int(logits.argmax()))
        if len(self.ids) == len(self.prompt) + self.most_tokens:
            self.end()
        return self.ids[-1]

    def draft(self, most, step_tokens):
        true = continuation(self.ids, min(most, self.rng.choice([0, 1, 4, 20]))) if self.rng else []
        return [(token + (self.rng.random() < 0.15)) % WIDTH for token in true]


def check_books(scheduler):
    cache, capacity = scheduler.cache, scheduler.cache.capacity
    running = Counter(page for sequence in scheduler.running for page in sequence.block_table)
    kept = Counter(page for prefix in cache.prefixes for page in prefix.block_table)
    assert running == cache._running_pages and kept == cache._prefix_pages
    assert sorted([*(running | kept), *cache._free_pages]) == list(range(capacity.pages))
    assert len(kept) <= capacity.prefix_pages and len(cache.prefixes) <= capacity.prefixes
    assert len(scheduler.running) <= capacity.sequences
    if capacity.recurrent:
        held = [span.slot for span in (*scheduler.running, *cache.prefixes)]
        held += [slot for _, _, slot in scheduler._snapshots]
        assert sorted(held + cache._free_slots) == list(range(capacity.size.slots))


def random_ids(rng, earlier):
    """Mostly the start of an earlier sequence, and then something new."""
    start = list(rng.choice(earlier))[: rng.choice([0, rng.randrange(CONTEXT), CONTEXT])]
    return (start + rng.choices(range(WIDTH), k=rng.randint(1, 70)))[: CONTEXT - 1]


@pytest.mark.parametrize("seed", range(48))
def test_any_traffic_ends_with_the_right_outputs_and_no_page_lost(seed):
    rng, recurrent, reuse = random.Random(seed), bool(seed % 2), seed % 8 < 6
    pages = pages_for(CONTEXT) + rng.choice([0, 1, 5, 40])
    capacity = Capacity(pages, rng.choice([1, 3, 8]), rng.randint(1, pages), rng.choice([1, 2, 8]), recurrent)
    backend = Fingerprints(CONTEXT, recurrent)
    scheduler = Scheduler(KvCache(capacity, backend), rng.choice([7, 64, 512]), rng.choice([1, 100]), reuse)
    earlier, replies, jobs, cancelled, steps = [[]], [], [], set(), 0

    def step():
        work = scheduler.schedule()
        check_books(scheduler)
        if work:
            outputs = iter(backend.run(pack_chunks(backend.plan, capacity.size, list(work.values())))[0])
            for sequence, chunk in work.items():
                scheduler.advance(sequence, chunk)
                if chunk.selected:
                    sequence.take(chunk, np.array([next(outputs) for _ in chunk.selected]))
        return work

    for arrival in range(1, 21):
        ids, rank, group = random_ids(rng, earlier), (rng.randint(0, 1), arrival), 0 if reuse else arrival
        if rng.random() < 0.6:
            job = Greedy(ids, rng.randint(1, min(30, CONTEXT - len(ids))), rng if seed % 3 else None)
            sequence = DecodingSequence(job, rank, group)
            replies.append(sequence)
            earlier.append(sequence.ids)
            scheduler.add(sequence)
        else:
            rows = [(ids + rng.choices(range(WIDTH), k=rng.randint(0, 20)))[:CONTEXT] for _ in range(rng.randint(1, 5))]
            jobs.append(
                Job(
                    [
                        TokenSequence([len(row) - 1 - rng.randrange(min(len(row), 9)) for _ in "ab"], ids=row)
                        for row in rows
                    ]
                )
            )
            earlier += rows
            for sequence in scored_sequences(jobs[-1], rank, group):
                scheduler.add(sequence)
        for _ in range(rng.choice([0, 1, 3, 20])):
            step()
        if rng.random() < 0.15 and not (victim := rng.choice(jobs + [sequence.job for sequence in replies])).ended:
            cancelled.add(victim)
            victim.cancel()
    while step():
        assert (steps := steps + 1) < 20_000

    assert not scheduler.running and not scheduler.waiting()
    for sequence in replies:
        job = sequence.job
        count = len(job.ids) - len(job.prompt) if job in cancelled else job.most_tokens
        assert list(sequence.ids) == job.prompt + continuation(job.prompt, count)
    for job in set(jobs) - cancelled:
        assert job.ended
        for row, [outputs] in zip(job.sequences, job.result(), strict=True):
            assert np.array_equal(outputs, [fingerprint(row.inputs["ids"][: end + 1]) for end in row.selected])


def test_abandoned_sequences_do_not_pile_up_in_the_queue():
    scheduler = Scheduler(KvCache(Capacity(4, 1, 4, 1), Fingerprints()), 8, 8)
    for arrival in range(1000):
        scheduler.add(PagedSequence(array("i", [1]), job=SimpleNamespace(ended=arrival > 0), rank=(0, arrival)))
    assert len(scheduler.waiting()) == 1 and len(scheduler._queues[0]) <= 64
