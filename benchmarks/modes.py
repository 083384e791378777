"""Each precision on `large` beside the official runtime and the peers that users would pick. Prints Markdown tables.

Engines answer the same tickets in turn, in an order that rotates. A speed is the median over calls of the official
runtime's time divided by the engine's. Busy neighbours slow AMX's tiles severalfold from one second to the next, so
their peak is measured before and after each of our calls. With ADJUDGE_ISA=avx2, the official runtime is held to AVX2
too, and the other peers, which have no such switch in common, are left out.
"""

import argparse
import os
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import adjudge
from adjudge.backends.cpu.abi import BF16_ISAS
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.machine import default_threads
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.loading.families import open_encoder
from benchmarks import cpu_peers
from benchmarks.cpu import open_adjudge
from benchmarks.cpu_peers import Engine
from benchmarks.report import print_row
from tests.support import recorded
from tests.support.standins import standin

Call = tuple[list[Any], dict[str, Any]]  # states, questions

_SETTLE_SECONDS = 0.1  # until the last engine's threads have stopped spinning
_ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_STATE_TOKENS = 500, 4000


def modes() -> list[str]:
    return ["auto", *["bf16"] * (chosen_isa() in BF16_ISAS), "int8"]


def peers(stack: ExitStack) -> dict[str, Callable[[Path, int], Engine]]:
    return {
        "OpenVINO, its default precision": partial(cpu_peers.open_openvino, precision=None),
        "OpenVINO, int8 weights": partial(cpu_peers.open_openvino, precision=None, int8=True),
        "ONNX Runtime, dynamic int8": partial(cpu_peers.open_onnx_runtime, rounding="dynamic"),
        "ONNX Runtime, int8 in blocks of 32": partial(cpu_peers.open_onnx_runtime, rounding="blocks"),
        "llama-server, Q8_0": partial(cpu_peers.open_llama_server, stack=stack),
    }


def probabilities(results: list[dict[str, Any]]) -> list[list[float]]:
    answers = [answer for result in results for answer in result["answers"].values()]
    return [
        [1 - each["noul"], each["noul"]] if "noul" in each else [*each["probabilities"].values()] for each in answers
    ]


def compare(case: str, engines: dict[str, Engine], calls: list[Call], checkpoint: Path, threads: int) -> None:
    meter = CpuExecutor(open_encoder(checkpoint).plan, threads)
    names = list(engines)
    seconds, results, peaks = defaultdict(list), defaultdict(list), defaultdict(list)
    for turn, call in enumerate(calls):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(_SETTLE_SECONDS)
            before = meter.peak_flops(tiles=chosen_isa() == "amx") if name in modes() else None
            time.sleep(0.01)
            start = time.perf_counter()
            results[name] += engines[name](*call)
            seconds[name].append(time.perf_counter() - start)
            if before:
                peaks[name].append((before + meter.peak_flops(tiles=chosen_isa() == "amx")) / 2)
    flops = [meter.plan.flops(result["usage"]["input_tokens"], 0) for result in results["official"]]
    for name in names[1:]:
        ratios = sorted(map(float.__truediv__, seconds["official"], seconds[name]))
        pairs = list(zip(probabilities(results[name]), probabilities(results["official"]), strict=True))
        changes = [max(abs(a - b) for a, b in zip(*pair, strict=True)) for pair in pairs]
        same = sum(ours.index(max(ours)) == theirs.index(max(theirs)) for ours, theirs in pairs)
        shares = [work / taken / peak for work, taken, peak in zip(flops, seconds[name], peaks[name], strict=False)]
        peak = f"{statistics.median(shares):.0%} of {statistics.median(peaks[name]) / 1e9:,.0f}" if shares else ""
        cells = [case, f"adjudge `{name}`" if shares else name, f"{1000 * statistics.median(seconds[name]):,.0f}"]
        cells += [f"{statistics.median(ratios):.2f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})", peak]
        print_row([*cells, f"{same} of {len(pairs)}", f"{statistics.fmean(changes):.4f}", f"{max(changes):.4f}"])


def compare_lengths(size: str, precision: str, threads: int, rounds: int) -> None:
    """The rate on a long state, as a share of that on a short one. Both get the same number of tokens in a round."""
    words = " ".join(str(ticket["state"]) for ticket in recorded.requests("tickets-250")).split() * 4
    question = {"q": {"type": "noul", "instructions": "The customer wants a refund."}}
    rates = defaultdict(list)
    settings = {"device": "cpu", "precision": precision, "threads": threads, "allow_truncation": True}
    with ExitStack() as stack:
        models = {n: stack.enter_context(adjudge.load(standin(size), max_len=n, **settings)) for n in _STATE_TOKENS}
        for _ in range(rounds + 1):
            for tokens, model in models.items():
                state = " ".join(words[:tokens])
                start = time.perf_counter()
                for _ in range(_STATE_TOKENS[-1] // tokens):
                    assert model.decide(state, question).usage.input_tokens == tokens
                rates[tokens].append(_STATE_TOKENS[-1] / (time.perf_counter() - start))
    short, long = (rate[1:] for rate in rates.values())  # the first round warms up
    kept = statistics.median(map(float.__truediv__, long, short))
    print_row([size, precision, *(f"{statistics.median(rate):,.0f}" for rate in (short, long)), f"{kept:.0%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "lengths"], help="peers, official or lengths")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--calls", type=int, default=10, help="of five questions; there are twice as many of one")
    parser.add_argument("--sizes", nargs="+", default=["base", "large"], help="the stand-ins of `lengths`")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*temperature")  # the stand-ins have one out of range, as Laya does
    threads, checkpoint, only_avx2 = arguments.threads, standin("large"), chosen_isa() == "avx2"
    if only_avx2:
        os.environ |= _ONLY_AVX2  # before torch is imported
    if {"peers", "official"} & set(arguments.parts):
        with ExitStack() as stack:
            openers = {"official": cpu_peers.open_official} | {
                mode: partial(open_adjudge, precision=mode) for mode in modes()
            }
            openers |= peers(stack) if "peers" in arguments.parts and not only_avx2 else {}
            engines = {name: open_engine(checkpoint, threads) for name, open_engine in openers.items()}
            tickets = recorded.requests("tickets-250")
            five = [([ticket["state"]], ticket["questions"]) for ticket in tickets[-arguments.calls :]]
            single = [dict([question]) for question in tickets[0]["questions"].items()]
            one = [([ticket["state"]], single[i % 5]) for i, ticket in enumerate(tickets[: 2 * arguments.calls])]
            for engine in engines.values():
                engine(*five[0])
            header = ["Questions", "Engine", "Median ms", "Over official", "Share of peak GFLOP/s", "Same decision"]
            print_row([*header, "Mean change", "Largest change"], header=True)
            compare("5", engines, five, checkpoint, threads)
            compare("1", engines, one, checkpoint, threads)
    if "lengths" in arguments.parts:
        print()
        print_row(["Model", "Mode", "Tokens/s at 500", "At 4,000", "Kept"], header=True)
        for size in arguments.sizes:
            for mode in modes()[1:]:
                compare_lengths(size, mode, threads, 3)


if __name__ == "__main__":
    main()
