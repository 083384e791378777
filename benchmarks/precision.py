"""The faster modes beside float32, and beside the int8 modes of ONNX Runtime and OpenVINO. Prints Markdown tables.

Engines answer the same requests in turn. With ADJUDGE_ISA=avx2, the official runtime is held to AVX2 too, and the other
peers, which have no such switch in common, are left out.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

import adjudge
from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.cpu.machine import default_threads
from adjudge.measuring.modes import agreement
from benchmarks import cpu_peers, held_out
from benchmarks.report import print_row
from tests.support import recorded
from tests.support.standins import standin

Body = dict[str, Any]
Engine = Callable[[Sequence[Body]], list[adjudge.Result]]

_SETTLE_SECONDS = 0.1  # until the last engine's threads have stopped spinning
_ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_INT8_PEERS = {
    "ONNX Runtime, dynamic int8": partial(cpu_peers.open_onnx_runtime, rounding="dynamic"),
    "ONNX Runtime, int8 in blocks of 32": partial(cpu_peers.open_onnx_runtime, rounding="blocks"),
    "OpenVINO, int8 weights": partial(cpu_peers.open_openvino, int8=True),
}


def ours(source: Path | str, threads: int, *precisions: str) -> dict[str, Engine]:
    models = (adjudge.load(source, device="cpu", precision=each, threads=threads, decimals=12) for each in precisions)
    return {model.precision: lambda bodies, model=model: list(model.decide_many(bodies)) for model in models}


def peer(engine: cpu_peers.Engine) -> Engine:
    def answer(bodies: Sequence[Body]) -> list[adjudge.Result]:
        results = engine([body["state"] for body in bodies], bodies[0]["questions"])
        return [msgspec.convert(result | {"model": ""}, adjudge.Result) for result in results]

    return answer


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
    parser.add_argument("models", nargs="*", default=["base", "bart", "large"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--requests", type=int, default=250, help="of four questions each, for base and bart")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*temperature")  # the stand-ins have one out of range, as Laya does
    threads, only_avx2 = arguments.threads, os.environ.get("ADJUDGE_ISA") == "avx2"
    if only_avx2:
        os.environ |= _ONLY_AVX2  # before torch is imported
    print_row(["Model", "Mode", "Speed", "Same decision", "Mean change", "Largest change", "Rerun"], header=True)
    for model in arguments.models:
        if model == "large":  # beside the official runtime, a request of five questions at a time
            checkpoint = standin(model)
            has_bf16 = not only_avx2 and any(isa in BF16_ISAS for isa in supported_isas())
            engines = {"official": peer(cpu_peers.open_official(checkpoint, threads))}
            engines |= ours(checkpoint, threads, "int8", *("bf16", "compensated") * has_bf16)
            peers = {} if only_avx2 else _INT8_PEERS
            engines |= {name: peer(open_peer(checkpoint, threads)) for name, open_peer in peers.items()}
            compare(model, engines, [[ticket] for ticket in recorded.requests("tickets-250")[-10:]])
        else:  # beside our own float32
            source = "facebook/bart-large-mnli" if model == "bart" else standin(model)
            bodies = held_out.requests(arguments.requests)
            calls = [bodies[start : start + 25] for start in range(0, len(bodies), 25)]
            compare(model, ours(source, threads, "fp32", "int8", "adaptive"), calls)


if __name__ == "__main__":
    main()
