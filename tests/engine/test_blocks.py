"""Blocks of bidirectional attention in the paged batcher, on a real backend."""

import random
from contextlib import closing

import numpy as np
import pytest

from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.paged import PagedBatcher
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for
from adjudge.plan.ops import RowKind
from tests.support.decoder_cases import Case

CONTEXT, BUDGET = 256, 64


def two_layers(recurrent):
    """The second layer's keys depend on what the first one saw."""
    case = Case("blocks")
    trace, x = case.trace, case.input(16)
    for _ in range(2):
        x = trace.causal_conv(x, case.tensor(16, 3)) if recurrent else x
        x = trace.rope(x, rope_table(100, 16, CONTEXT))
        x = trace.add(x, trace.cached_attention(x, x, x, 16, 0.1, causal=False))
    return trace.plan(trace.gather_rows(x))


def block_by_block(plan, sequence):
    with closing(CpuExecutor(plan, 1)) as executor:
        executor.reserve_cache(size := CacheSize(pages_for(CONTEXT)))
        ids, parts = sequence.inputs["ids"].tolist(), []
        for start, end in zip((0, *sequence.block_starts), (*sequence.block_starts, len(ids)), strict=True):
            selected = [index - start for index in sequence.selected if start <= index < end]
            parts += executor.run(pack_chunks(plan, size, [Chunk(ids[start:end], start, range(size.pages), selected)]))
    return np.concatenate(parts)


def random_sequence(rng):
    """Many start with the same tokens, and have other blocks."""
    length = rng.choice([70, 130, 200])
    ids = [rng.randrange(2) if at in (60, 110, 190) else at % 7 for at in range(length)]
    starts = [start for start in (50, 64, 100, 120) if start < length and rng.random() < 0.6]
    return TokenSequence(sorted({rng.randrange(length), length - 1 - rng.randrange(9)}), starts, ids=ids)


@pytest.mark.parametrize("failures", [0, 0.3])
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_block_is_never_cut_and_only_whole_equal_ones_are_reused(recurrent, failures, monkeypatch):
    plan, rng, steps = two_layers(recurrent), random.Random(1), []
    executor = CpuExecutor(plan, 1)
    run = executor.run

    def faltering(batch):
        outputs = run(batch)
        steps.append((batch.sequences, batch.rows(RowKind.TOKENS)))
        if batch.sequences > 1 and len(steps) % 10 < 10 * failures:
            raise MemoryError
        return outputs

    monkeypatch.setattr(executor, "run", faltering)
    jobs = [Job([random_sequence(rng) for _ in range(rng.randint(1, 4))]) for _ in range(24)]
    with closing(Engine(PagedBatcher(executor, cache_tokens=3 * CONTEXT, chunk_tokens=BUDGET))) as engine:
        for first in range(0, len(jobs), 6):
            engine.submit(jobs[first : first + 6])
            for job in jobs[first : first + 6]:
                for sequence, (ours,) in zip(job.sequences, job.result(), strict=True):
                    np.testing.assert_array_equal(ours, block_by_block(plan, sequence))
    assert all(sequences == 1 or tokens <= BUDGET for sequences, tokens in steps)
    assert max(steps)[0] > 1 and max(tokens for _, tokens in steps) > BUDGET
    if not failures:
        assert sum(tokens for _, tokens in steps) < 0.95 * sum(each.length for job in jobs for each in job.sequences)
