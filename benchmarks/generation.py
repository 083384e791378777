"""Prompts and generation on the CPU beside a natively built llama-bench. Prints Markdown tables.

The two take turns on the same file. llama-bench runs with and without flash attention in the first round, and from
then on with what was faster for each case. It does not sample; adjudge's times include sampling and decoding the text.
A ratio is the median over rounds. No prefix is reused.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import adjudge
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.machine import default_threads
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from adjudge.models.decoder import open_decoder
from adjudge.plan.ops import multiplied_weights
from benchmarks.llm_files import MODELS, PRESETS, gguf_file
from benchmarks.report import print_row
from tests.support import llama_cpp, recorded

_PROMPT, _REPLY, _STREAMS = 512, 128, 8
_STATE_TOKENS = 1000
_PROBE_BYTES = 2**30  # far past any cache


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peer_rate(path: Path, threads: int, prompt: int, reply: int, flash: int) -> float:
    flags = ["-m", path, "-t", threads, "-p", prompt, "-n", reply, "-fa", flash, "-r", 1, "-o", "json"]
    output = subprocess.check_output([llama_cpp.tool("llama-bench"), *map(str, flags)], stderr=subprocess.DEVNULL)
    return json.loads(output)[0]["avg_ts"]


def compare(name: str, preset: str, threads: int, rounds: int, probe: np.ndarray) -> list[str]:
    path = gguf_file(name, preset)
    decoder = open_decoder(_location(path))
    meter = CpuExecutor(plan := decoder.plan(_PROMPT), threads)
    model = adjudge.load(path, device="cpu", threads=threads, prefix_cache=False, speculate=0)

    def generate(prompt: int, reply: int) -> None:
        ids = random.choices(range(decoder.vocabulary_size), k=prompt)
        model.generate(ids, max_tokens=reply, ignore_eos=True)

    cases = {"prompt": (_PROMPT, 0), "reply": (0, _REPLY)}
    flash_settings = {case: [0, 1] for case in cases}
    ours, ratios = ({case: [] for case in cases} for _ in range(2))
    peak, bandwidths = 0.0, []
    for _ in range(rounds):
        for case, (prompt, reply) in cases.items():
            theirs = {flash: peer_rate(path, threads, prompt, reply, flash) for flash in flash_settings[case]}
            flash_settings[case] = [max(theirs, key=theirs.get)]
            generate(prompt or 1, 1)  # llama-bench warms up in the same way
            ours[case].append((prompt + reply) / seconds(lambda: generate(prompt or 1, reply or 1)))  # noqa: B023
            ratios[case].append(ours[case][-1] / max(theirs.values()))
        peak = max(peak, meter.peak_flops())
        bandwidths.append(max(meter.read_speed(probe) for _ in range(3)))
    with model, ThreadPoolExecutor(_STREAMS) as pool:
        together = seconds(lambda: list(pool.map(generate, [1] * _STREAMS, [_REPLY] * _STREAMS)))

    prompt_rate, reply_rate = map(statistics.median, ours.values())
    read = sum(weight.data.nbytes for op in plan.ops for weight in multiplied_weights(op))
    bandwidth = statistics.median(bandwidths)
    return [
        *(name, preset, f"{prompt_rate:,.0f}", f"{statistics.median(ratios['prompt']):.2f}x"),
        f"{plan.flops(_PROMPT, 1) * prompt_rate / _PROMPT / peak:.0%} of {peak / 1e9:.0f}",
        *(f"{reply_rate:.1f}", f"{statistics.median(ratios['reply']):.2f}x"),
        f"{read * reply_rate / bandwidth:.0%} of {bandwidth / 1e9:.1f}",
        f"{_STREAMS * _REPLY / together / reply_rate:.1f}x",
    ]


def fork(name: str, preset: str, threads: int, rounds: int) -> list[str]:
    """Eight questions about one long state, beside one."""
    tickets = recorded.requests("tickets-250")
    asked = [*tickets[0]["questions"].values()]
    topics = "a deadline", "a competitor", "an earlier ticket"
    asked += [{"type": "noul", "instructions": f"Does the customer mention {topic}?"} for topic in topics]
    questions = {f"q{i}": question for i, question in enumerate(asked)}
    words = " ".join(str(ticket["state"]) for ticket in tickets).split()
    encode = open_tokenizer(_location(path := gguf_file(name, preset))).encode
    count = bisect_left(range(len(words)), _STATE_TOKENS, key=lambda count: len(encode(" ".join(words[:count]))))
    state, first = " ".join(words[:count]), {"q0": asked[0]}
    with adjudge.load(path, device="cpu", threads=threads, prefix_cache=False) as model:
        model.decide(state, first)
        pairs = [[seconds(lambda: model.decide(state, each)) for each in (first, questions)] for _ in range(rounds)]  # noqa: B023
    one, eight = map(statistics.median, zip(*pairs, strict=True))
    return [
        name,
        preset,
        f"{1000 * one:,.0f}",
        f"{1000 * eight:,.0f}",
        f"{statistics.median(b / a for a, b in pairs):.2f}x",
    ]


def _location(path: Path) -> Location:
    return Location(path.stem, path.parent, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-questions", action="store_true", help="leave out the table of decisions")
    arguments = parser.parse_args()
    files = [(name, preset) for name in arguments.models for preset in arguments.presets]
    for file in files:  # before anything is timed
        gguf_file(*file)
    probe = np.ones(_PROBE_BYTES, np.uint8)
    prompt = ["Prompt tokens/s", "Over llama.cpp", "Float32 peak, GFLOP/s"]
    reply = ["Reply tokens/s", "Over llama.cpp", "Memory bandwidth, GB/s", "Eight streams over one"]
    print_row(["Model", "File", *prompt, *reply], header=True)
    for file in files:
        print_row(compare(*file, arguments.threads, arguments.rounds, probe))
    if arguments.no_questions:
        return
    print()
    print_row(["Model", "File", "One question, ms", "Eight questions, ms", "Ratio"], header=True)
    for name in arguments.models:
        print_row(fork(name, arguments.presets[-1], arguments.threads, arguments.rounds))


if __name__ == "__main__":
    main()
