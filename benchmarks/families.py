"""Decision models on Qwen3.5 on the CPU: a state of 500 tokens, with one question and with eight. Prints Markdown.

Weights are random. Every request goes over HTTP and has a new state, so that only its own questions can share one.
Memory is the server's peak resident size, which counts the mapped weights that were read. llama-server runs with and
without flash attention in the first round, and from then on with what was faster. A ratio is the median over rounds.
"""

import argparse
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from adjudge.backends.cpu.machine import default_threads
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from benchmarks.cpu_peers import serve_llama
from benchmarks.decision_files import decision_file
from benchmarks.report import print_row
from tests.server.process import HOST, Server
from tests.support import recorded

Ask = Callable[[Any, dict[str, Any]], dict[str, Any]]

_PRESETS = ("Q8_0", "Q4_K_M")
_STATE_TOKENS = 500
_COUNTS = {"One question": 1, "Eight questions": 8}


def first_questions(count: int) -> dict[str, Any]:
    asked = [*recorded.requests("tickets-250")[0]["questions"].values()]
    topics = "a deadline", "a competitor", "an earlier ticket"
    asked += [{"type": "noul", "instructions": f"Does the customer mention {topic}?"} for topic in topics]
    return {f"q{index}": question for index, question in enumerate(asked[:count])}


def new_states(path: Path) -> Iterator[str]:
    """Yield states of `_STATE_TOKENS` that differ from their first tokens on."""
    words = " ".join(str(ticket["state"]) for ticket in recorded.requests("tickets-250")).split()
    encode = open_tokenizer(Location(path.stem, path.parent, path)).encode
    length = bisect_left(range(_STATE_TOKENS), _STATE_TOKENS - 4, key=lambda n: len(encode(" ".join(words[:n]))))
    for number in count():
        yield " ".join([f"{number:03}"[::-1], *words[:length]])


def seconds(ask: Ask, state: str, questions: dict[str, Any]) -> float:
    start = time.perf_counter()
    assert ask(state, questions)["answers"].keys() == questions.keys()
    return time.perf_counter() - start


def serve(path: Path, threads: int, stack: ExitStack) -> tuple[Server, Ask]:
    server = stack.enter_context(Server(path, "--host", HOST, "--device", "cpu", "--threads", threads))

    def ask(state: Any, questions: dict[str, Any]) -> dict[str, Any]:
        return server.answer("/v1/systemone", {"state": state, "questions": questions})

    ask("Warm up.", first_questions(1))
    return server, ask


def alone(path: Path, threads: int, rounds: int) -> list[str]:
    states, cells = new_states(path), [path.stem, f"{path.stat().st_size / 1e9:.2f}"]
    with ExitStack() as stack:
        server, ask = serve(path, threads, stack)
        for questions in map(first_questions, _COUNTS.values()):
            taken = statistics.median(seconds(ask, next(states), questions) for _ in range(rounds))
            cells += [f"{taken:.2f}", f"{server.memory('VmHWM') * 2**20 / 1e9:.2f}"]
    return cells


def beside_llama_server(path: Path, threads: int, rounds: int) -> list[str]:
    states, cells = new_states(path), [path.stem]
    flags = ["-np", 8, "-c", 8 * 1024, "-b", 2048, "-ub", 2048]  # a slot for each question, so that they share a state
    with ExitStack() as stack:
        _, ask = serve(path, threads, stack)
        both = [serve_llama(path, threads, [*flags, "-fa", flash], stack) for flash in ("on", "off")]
        for peer in both:
            peer("Warm up.", first_questions(1))
        for questions in map(first_questions, _COUNTS.values()):
            peers, pairs = both, []
            for _ in range(rounds):
                state = next(states)
                theirs = {peer: seconds(peer, state, questions) for peer in peers}
                peers = [min(theirs, key=theirs.__getitem__)]
                pairs.append((seconds(ask, state, questions), theirs[peers[0]]))
            cells.append(f"{statistics.median(ours for ours, _ in pairs):.2f}")
            cells.append(f"{statistics.median(other / ours for ours, other in pairs):.2f}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["joey", "kev"], help="kev needs llama-server, which takes minutes to build")
    parser.add_argument("--presets", nargs="+", choices=_PRESETS, default=_PRESETS)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the benchmark itself")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.only != "kev":
        columns = [column for name in _COUNTS for column in (f"{name}, s", "Peak, GB")]
        print_row(["At joey-1's shapes", "File, GB", *columns], header=True)
        for preset in arguments.presets:
            path = decision_file("base-labs", "tiny" if arguments.tiny else "2b", preset)
            print_row(alone(path, arguments.threads, arguments.rounds))
        print()
    if arguments.only != "joey":
        columns = [column for name in _COUNTS for column in (f"{name}, s", "Speed over llama-server")]
        print_row(["At kev-0.8b's shapes", *columns], header=True)
        for preset in arguments.presets:
            path = decision_file("kev", "tiny" if arguments.tiny else "0.8b", preset)
            print_row(beside_llama_server(path, arguments.threads, arguments.rounds))


if __name__ == "__main__":
    main()
