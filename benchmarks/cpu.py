"""Decisions in float32 beside the official runtime, ONNX Runtime and OpenVINO. Prints a Markdown table.

All engines answer the same tickets in turn, in an order that rotates, and every answer is checked against the
official runtime's. A ratio is the median over calls of the peer's time divided by ours.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import adjudge
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.machine import default_threads
from adjudge.loading.families import open_encoder
from benchmarks import cpu_peers
from benchmarks.cpu_peers import Engine
from benchmarks.report import print_row
from tests.support import recorded
from tests.support.standins import standin

Call = tuple[list[Any], dict[str, Any]]  # states, questions

_SETTLE_SECONDS = 0.1  # until the last engine's threads have stopped spinning
_ROUNDED_TOLERANCE = 2.01e-4  # 1e-4, and a step of rounding


def open_adjudge(checkpoint: Path, threads: int, precision: str = "auto") -> Engine:
    model = adjudge.load(checkpoint, device="cpu", precision=precision, threads=threads)
    return lambda states, questions: [
        result.to_dict() for result in model.decide_many({"state": state, "questions": questions} for state in states)
    ]


ENGINES: dict[str, Callable[[Path, int], Engine]] = {
    "adjudge": partial(open_adjudge, precision="fp32"),
    "official": cpu_peers.open_official,
    "ONNX Runtime": cpu_peers.open_onnx_runtime,
    "OpenVINO": cpu_peers.open_openvino,
}


def workloads(scale: float) -> dict[str, list[Call]]:
    tickets = recorded.requests("tickets-250")
    states, questions = [body["state"] for body in tickets], tickets[0]["questions"]
    single = [{name: question} for name, question in questions.items()]
    cases: dict[str, list[Call]] = {
        "1 question": [([states[i]], single[i % 5]) for i in range(19)],
        "5 questions": [([state], questions) for state in states[19:26]],
        "8 requests": [(states[i : i + 8], questions) for i in (26, 34, 42)],
    }
    return {name: calls[: max(1, round(scale * len(calls)))] for name, calls in cases.items()}


def compare(size: str, threads: int, scale: float) -> None:
    checkpoint = standin(size)
    engines = {name: open_engine(checkpoint, threads) for name, open_engine in ENGINES.items()}
    meter = CpuExecutor(plan := open_encoder(checkpoint).plan, threads)
    cases = workloads(scale)
    for engine in engines.values():
        engine(*cases["5 questions"][0])
    for case, calls in cases.items():
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        tokens, peak = 0, 0.0
        for turn, call in enumerate(calls):
            names, results = list(engines), {}
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                time.sleep(_SETTLE_SECONDS)
                start = time.perf_counter()
                results[name] = engines[name](*call)
                seconds[name].append(time.perf_counter() - start)
                peak = max(peak, meter.peak_flops()) if name == "adjudge" else peak
            for answered in results.values():
                for result, official in zip(answered, results["official"], strict=True):
                    recorded.assert_same_answer(result["answers"], official["answers"], _ROUNDED_TOLERANCE)
            tokens += sum(result["usage"]["input_tokens"] for result in results["official"])
        ours = seconds.pop("adjudge")
        cells = [size, case, f"{1000 * statistics.median(ours):,.0f}", f"{tokens / sum(ours):,.0f}"]
        cells += [f"{statistics.median(map(float.__truediv__, theirs, ours)):.2f}x" for theirs in seconds.values()]
        cells += [f"{plan.flops(tokens, 0) / sum(ours) / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"]
        print_row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["base", "large"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--scale", type=float, default=1, help="the share of the calls to run")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*temperature")  # the stand-ins have one out of range, as Laya does
    header = [
        "Model",
        "Each call",
        "Median ms",
        "Tokens/s",
        *(f"Over {name}" for name in list(ENGINES)[1:]),
        "FMA peak",
    ]
    print_row(header, header=True)
    for size in arguments.sizes:
        compare(size, arguments.threads, arguments.scale)


if __name__ == "__main__":
    main()
