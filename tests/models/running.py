"""Decoders on a backend, with no engine in between."""

from contextlib import closing
from itertools import pairwise

import numpy as np

from adjudge.backends import open_executors
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.location import Location
from adjudge.models.decoder import open_decoder
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks, pages_for

IDS = np.random.default_rng(0).integers(0, 1024, 45).tolist()  # past Mistral's window, and into a third page


def opened(path):
    return open_decoder(Location(path.name, path) if path.is_dir() else Location(path.stem, path.parent, path))


def stepper(plan, backend="reference"):
    """An executor, and a function that feeds it one sequence's next tokens."""
    executor = ReferenceExecutor(plan) if backend == "reference" else open_executors(plan, backend, "fp32", 2, 1)[0]
    executor.reserve_cache(size := CacheSize(pages_for(plan.inputs["positions"])))

    def step(ids, start, selected):
        return executor.run(pack_chunks(plan, size, [Chunk(ids, start, range(size.pages), selected)]))[0]

    return closing(executor), step


def logits(path, ids=IDS, cuts=(), backend="reference", head=True):
    """Of every token. `cuts` are where chunks start."""
    executor, step = stepper(opened(path).plan(len(ids), head), backend)
    with executor:
        return np.concatenate([step(ids[a:b], a, range(b - a)) for a, b in pairwise([0, *cuts, len(ids)])])
