"""What the parts of `benchmarks.gpu` share."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import adjudge
from benchmarks.report import print_row


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(columns, header=True)


def row(*cells: object) -> None:
    print_row(list(map(str, cells)))


def pair(cells: Iterable[str]) -> str:
    return " / ".join(cells)


def median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Calls take turns, in an order that alternates, after a round that warms up."""
    seconds: list[list[float]] = [[] for _ in calls]
    for turn in range(1 + rounds):
        for call, own in list(zip(calls, seconds, strict=True))[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in seconds]


def compile_kernels(loads: Sequence[tuple[Path, dict[str, Any]]]) -> None:
    """Load each model with its settings, all at once. Triton keeps their kernels on disk for the loads that follow."""
    if on_gpu := [(source, settings) for source, settings in loads if settings["device"] != "cpu"]:
        with ProcessPoolExecutor(len(on_gpu), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_load, *zip(*on_gpu, strict=True)))


def _load(source: Path, settings: dict[str, Any]) -> None:
    adjudge.load(source, **settings).close()
