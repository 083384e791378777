"""Whether an executor computes what the CPU does. No GPU is taken on trust."""

import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from adjudge.backends.cpu import open_cpu
from adjudge.backends.executor import Executor, has_cache
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, TokenSequence, pack
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for, slot_floats
from adjudge.plan.candidates import LEAST_CANDIDATES, Draw
from adjudge.plan.ops import IDS, POSITIONS, Plan

# Two sequences, the second past one tile of attention and past ModernBERT's window. A CPU takes under a second.
_LENGTHS = (10, 70)
# A decoder's three sequences grow past a page in three batches, one for each size of its GEMMs' tiles.
_STEPS = (range(14), range(14, 17), range(17, 18))
CHECK_CACHE = CacheSize(pages=6, slots=3)
# As a share of the outputs' size. Rounding stays under a fifth of these, and a wrong kernel lands near 1.
_TOLERANCES = {"fp32": 1e-3, "compensated": 1e-3, "fp16": 0.05, "bf16": 0.25}


def check_against_cpu(executors: Sequence[Executor], threads: int | None, full_batch: bool = True) -> None:
    """Raises DeviceError unless all of them agree with it. They run one plan.

    With `full_batch`, an encoder also runs as many copies of the sequences as a batch holds, for its largest tiles.
    """
    plan = executors[0].plan
    batches = _chunks(plan) if has_cache(plan) else [pack(plan, _sequences(plan))]
    with closing(open_cpu(plan, "fp32", threads, 1)[0]) as cpu:
        expected = _results(cpu, batches)
    for executor in executors:
        if executor.launches:
            _check_candidates(executor, batches[0])
        copies = _copies(executor) if full_batch and not has_cache(plan) else []
        for results in _results(executor, batches), *copies:
            for ours, theirs in zip(results, expected, strict=True):
                difference = _difference(ours, theirs)
                if not difference <= _TOLERANCES[executor.precision]:  # NaN fails too
                    problem = f"its results are {difference:.1%} away from the CPU's"
                    advice = "use another --precision or --device"
                    raise DeviceError(f"{executor.device} failed its self-check: {problem}; {advice}")


def require_faster_than_cpu(executor: Executor, threads: int | None) -> None:
    """Raises DeviceError if the CPU's default precision takes less time for an encoder's two sequences."""
    batch = pack(executor.plan, _sequences(executor.plan))
    with closing(open_cpu(executor.plan, "auto", threads, 1)[0]) as cpu:
        ours, theirs = (min(_seconds(each, batch) for _ in range(2)) for each in (executor, cpu))
    if ours > theirs:
        times = f"{1000 * ours:,.0f} ms against {1000 * theirs:,.0f}"
        raise DeviceError(f"{executor.device} is slower ({times}); --device {executor.backend} takes it all the same")


def require_room(executor: Executor) -> None:
    """A decoder needs one full context, and a slot to spare for a prefix."""
    plan, context = executor.plan, executor.plan.inputs[POSITIONS]
    needed = pages_for(context) * executor.page_bytes + 2 * 4 * slot_floats(plan)
    free = executor.free_memory() if needed else None
    if free is not None and free < needed:
        problem = f"has too little free memory for a context of {context:,} tokens"
        raise DeviceError(f"{executor.device} {problem}; free some, or lower --context")


def _results(executor: Executor, batches: list[Batch]) -> list[Floats]:
    if has_cache(executor.plan):
        executor.reserve_cache(CHECK_CACHE)
    return [matrix for batch in batches for matrix in executor.run(batch)]


def _chunks(plan: Plan) -> list[Batch]:
    rng, batches = np.random.default_rng(0), []
    for step in _STEPS:
        count = len(range(step.start, min(step.stop, plan.inputs[POSITIONS])))
        if count:
            ids = rng.integers(plan.inputs[IDS], size=(CHECK_CACHE.slots, count)).tolist()
            chunks = [Chunk(own, step.start, (i, i + len(ids)), range(count), i) for i, own in enumerate(ids)]
            batches.append(pack_chunks(plan, CHECK_CACHE, chunks))
    return batches


def _sequences(plan: Plan) -> list[TokenSequence]:
    rng, sequences = np.random.default_rng(0), []
    for length in _LENGTHS:
        inputs = {name: rng.integers(limit, size=length, dtype=np.int32) for name, limit in plan.inputs.items()}
        inputs[POSITIONS] = np.arange(length, dtype=np.int32) % plan.inputs[POSITIONS]
        sequences.append(TokenSequence(range(0, length, 5), **inputs))
    return sequences


def _copies(executor: Executor) -> list[list[Floats]]:
    """Return the outputs of each copy of the sequences in a full batch."""
    count = executor.batch_tokens // sum(_LENGTHS)
    if count < 2:
        return []
    batch = pack(executor.plan, _sequences(executor.plan) * count)
    try:
        outputs = executor.run(batch)
    except MemoryError:
        raise DeviceError(f"{executor.device} has too little free memory for a batch; free some") from None
    return [list(copy) for copy in zip(*(np.split(matrix, count) for matrix in outputs), strict=True)]


def _check_candidates(executor: Executor, batch: Batch) -> None:
    """A token is sampled from the candidates that the device finds, so they must be a row's largest logits."""
    executor.reserve_cache(CHECK_CACHE)
    rows = executor.launch(batch, [Draw()] * len(batch.selected))
    if rows is None:
        return
    rows.wait()
    for row, logits in enumerate(rows.fetch(0, len(batch.selected))):
        if found := rows.candidates(row):
            ids = np.flatnonzero(logits >= found.floor)
            is_right = np.array_equal(found.ids, ids) and np.array_equal(found.values, logits[ids])
            if not is_right or len(ids) < LEAST_CANDIDATES:
                problem = "it misses some of the largest logits; use another --device"
                raise DeviceError(f"{executor.device} failed its self-check: {problem}")


def _seconds(executor: Executor, batch: Batch) -> float:
    start = time.perf_counter()
    executor.run(batch)
    return time.perf_counter() - start


def _difference(ours: Floats, theirs: Floats) -> float:
    """Return the median row's error. On random tokens, a trained model magnifies rounding in a few rows."""
    squares = np.median(np.square(ours - theirs).sum(axis=1))
    return float(np.sqrt(squares / max(np.square(theirs).sum(axis=1).mean(), 1e-30)))
