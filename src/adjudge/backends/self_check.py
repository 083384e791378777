"""Whether an executor computes what the CPU does. `--device auto` takes no GPU on trust."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from adjudge.backends.cpu import open_cpu
from adjudge.backends.executor import Executor, has_cache
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, TokenSequence, pack
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for, slot_floats
from adjudge.plan.ops import IDS, POSITIONS, Plan

# Two sequences, the second past one tile of attention and past ModernBERT's window. A CPU takes under a second.
_LENGTHS = (10, 70)
# A decoder's three sequences grow past a page in three batches, one for each size of its GEMMs' tiles.
_STEPS = (range(14), range(14, 17), range(17, 18))
CHECK_CACHE = CacheSize(pages=6, slots=3)
# As a share of the outputs' size. Rounding stays under a fifth of these, and a wrong kernel lands near 1.
_TOLERANCES = {"fp32": 1e-3, "compensated": 1e-3, "fp16": 0.05, "bf16": 0.25}


def check_against_cpu(executors: Sequence[Executor], threads: int | None) -> None:
    """Raises DeviceError unless all of them agree with it. They run one plan."""
    plan = executors[0].plan
    batches = _chunks(plan) if has_cache(plan) else [_rows(plan)]
    for executor in executors:
        _require_room(executor)
    with closing(open_cpu(plan, "fp32", threads, 1)[0]) as cpu:
        expected = _results(cpu, batches)
    for executor in executors:
        for ours, theirs in zip(_results(executor, batches), expected, strict=True):
            difference = _difference(ours, theirs)
            if not difference <= _TOLERANCES[executor.precision]:  # NaN fails too
                problem = f"its results are {difference:.1%} away from the CPU's"
                raise DeviceError(f"{executor.device} failed its self-check: {problem}")


def _require_room(executor: Executor) -> None:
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


def _rows(plan: Plan) -> Batch:
    rng, sequences = np.random.default_rng(0), []
    for length in _LENGTHS:
        inputs = {name: rng.integers(limit, size=length, dtype=np.int32) for name, limit in plan.inputs.items()}
        inputs[POSITIONS] = np.arange(length, dtype=np.int32) % plan.inputs[POSITIONS]
        sequences.append(TokenSequence(range(0, length, 5), **inputs))
    return pack(plan, sequences)


def _difference(ours: Floats, theirs: Floats) -> float:
    """Return the median row's error. On random tokens, a trained model magnifies rounding in a few rows."""
    squares = np.median(np.square(ours - theirs).sum(axis=1))
    return float(np.sqrt(squares / max(np.square(theirs).sum(axis=1).mean(), 1e-30)))
