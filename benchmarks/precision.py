"""The faster modes beside our own float32, on many questions. They answer in turn. Prints a Markdown table."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import adjudge
from adjudge.backends.cpu.abi import BF16_ISAS
from adjudge.backends.cpu.machine import default_threads
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.measuring.modes import agreement
from benchmarks import held_out
from benchmarks.report import print_row
from tests.support.standins import standin

Body = dict[str, Any]
Engine = Callable[[Sequence[Body]], list[adjudge.Result]]

_SETTLE_SECONDS = 0.1  # until the last engine's threads have stopped spinning


def ours(source: Path | str, threads: int, *precisions: str) -> dict[str, Engine]:
    models = (adjudge.load(source, device="cpu", precision=each, threads=threads, decimals=12) for each in precisions)
    return {model.precision: lambda bodies, model=model: list(model.decide_many(bodies)) for model in models}


def compare(model: str, engines: Mapping[str, Engine], calls: Sequence[Sequence[Body]]) -> None:
    """The first engine is the one that the others are measured against."""
    names = list(engines)
    seconds, results = ({name: [] for name in names} for _ in range(2))
    for engine in engines.values():
        engine(calls[0][:1])
    for turn, call in enumerate(calls):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            results[name] += engines[name](call)
            seconds[name].append(time.perf_counter() - start)
    for name in names[1:]:
        alike = agreement(results[name], results[names[0]])
        speed = statistics.median(map(float.__truediv__, seconds[names[0]], seconds[name]))
        same = f"{round(alike.equal_decisions * alike.questions):,} of {alike.questions:,}"
        rerun = "" if alike.rerun is None else f"{alike.rerun:.0%}"
        print_row(
            [model, name, f"{speed:.2f}x", same, f"{alike.mean_change:.4f}", f"{alike.largest_change:.3f}", rerun]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["base", "bart"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--requests", type=int, default=250, help="of four questions each")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*temperature")  # the stand-ins have one out of range, as Laya does
    modes = ["fp32", *["bf16"] * (chosen_isa() in BF16_ISAS), "int8", "adaptive"]
    print_row(["Model", "Mode", "Speed", "Same decision", "Mean change", "Largest change", "Rerun"], header=True)
    for model in arguments.models:
        source = "facebook/bart-large-mnli" if model == "bart" else standin(model)
        bodies = held_out.requests(arguments.requests)
        calls = [bodies[start : start + 25] for start in range(0, len(bodies), 25)]
        compare(model, ours(source, arguments.threads, *modes), calls)


if __name__ == "__main__":
    main()
