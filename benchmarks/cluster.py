"""What a replica on Ray costs: `python -m benchmarks.cluster`.

Ray runs in a namespace that has only loopback, which this makes. Every reply is checked, after the clock stops.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from adjudge.backends.cpu.machine import default_threads, processor_name
from benchmarks.load import load
from benchmarks.report import print_row
from benchmarks.serving import ROUTE, check, micro_model, workload
from tests.cluster.namespace import inside, isolated, refusal
from tests.cluster.nodes import titled
from tests.server.process import Server, http_request
from tests.support import recorded
from tests.support.standins import standin

DECISIONS = {"tiny": 32, "base": 160, "large": 80}  # about 25 s of the last two on two cores
CLIENTS = 16
CALL_STATES = 50


@dataclass
class Engine:
    rate: float  # decisions a second
    resident: float  # GB, like the next
    own: float  # without what is mapped from files, which a node's replicas share


@contextmanager
def on_ray(folder: Path, threads: int) -> Iterator[tuple[Server, psutil.Process]]:
    """With its one replica."""
    with Server(folder, "--device", "cpu", "--threads", threads, "--replicas", 1, "--ray") as server:
        [replica] = titled(psutil.Process(server.process.pid), "ray::ServeReplica")
        yield server, replica
        server.process.terminate()
        server.process.wait()


def engine(size: str, threads: int) -> Engine:
    work = workload(1)
    requests = [http_request(ROUTE, body) for _, body in work]
    official = [line["answers"] for line in recorded.lines(f"official/tickets-250.{size}")]
    with on_ray(standin(size), threads) as (server, replica):
        load(server.port, requests, 2, 4, len(work) - 4)
        run = check(load(server.port, requests, CLIENTS, DECISIONS[size]), work, official)
        memory = replica.memory_info()
    return Engine(run.rate, memory.rss / 1e9, (memory.rss - memory.shared) / 1e9)


def cpu_seconds(server: Server, processes: list[psutil.Process], count: int) -> tuple[dict[int, list[float]], dict]:
    """Each process's for a request, by the decisions in one; and the answers."""
    bodies = [body for _, body in workload(1)]
    call = {"states": [body["state"] for body in bodies[:CALL_STATES]], "questions": bodies[0]["questions"]}
    kinds = {1: [http_request(ROUTE, body) for body in bodies], CALL_STATES: [http_request(f"{ROUTE}/batch", call)]}
    costs, answers = {}, {}
    for decisions, requests in kinds.items():
        load(server.port, requests, CLIENTS, 2 * CLIENTS)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        run = load(server.port, requests, CLIENTS, sent := count if decisions == 1 else count // 10)
        after = [sum(process.cpu_times()[:2]) for process in processes]
        costs[decisions] = [(end - start) / sent for start, end in zip(before, after, strict=True)]
        for index, status, body in set(run.replies):
            assert status == 200, body
            assert answers.setdefault((decisions, index), json.loads(body)) == json.loads(body)
    return costs, answers


def overhead(count: int) -> dict[int, list[float]]:
    """CPU seconds for a request in a server without Ray, in the front and in a replica, by the decisions in it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = micro_model(Path(scratch, "micro"))
        with Server(folder, "--device", "cpu", "--threads", 1) as alone:
            plain, expected = cpu_seconds(alone, [psutil.Process(alone.process.pid)], count)
        with on_ray(folder, 1) as (server, replica):
            spread, answers = cpu_seconds(server, [psutil.Process(server.process.pid), replica], count)
    assert answers == expected
    return {decisions: plain[decisions] + spread[decisions] for decisions in plain}


def report(engines: dict[str, Engine], costs: dict[int, list[float]], threads: int) -> None:
    print(f"Measured on {processor_name()}, for a replica of {threads} threads in float32:\n")
    print_row(["Stand-in", "Decisions/s", "Core ms per decision", "Resident GB", "Of that, unshared"], header=True)
    for size, each in engines.items():
        rates = f"{each.rate:,.1f}", f"{1000 * threads / each.rate:,.0f}"
        print_row([f"`{size}`", *rates, f"{each.resident:.2f}", f"{each.own:.2f}"])
    print()
    print_row(["CPU ms per request of", "Server without Ray", "Front", "Replica"], header=True)
    for decisions, seconds in costs.items():
        print_row([f"{decisions} decision{'s' * (decisions > 1)}", *(f"{1000 * each:.1f}" for each in seconds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=DECISIONS, default=["base", "large"], help="the stand-ins")
    parser.add_argument("--threads", type=int, default=default_threads(), help="of a replica")
    parser.add_argument("--requests", type=int, default=3000, help="for the cost of a request")
    options = parser.parse_args()
    for size in "tiny", *options.sizes:
        standin(size)  # which may need the network
    if reason := refusal():
        sys.exit(reason)
    if os.getppid() != 1 or not inside():
        sys.exit(subprocess.run(isolated(sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:])).returncode)
    engines = {size: engine(size, options.threads) for size in options.sizes}
    report(engines, overhead(options.requests), options.threads)


if __name__ == "__main__":
    main()
