"""Laya's parts of `benchmarks.gpu`, from text to answers.

Engines take each call in turn, in an order that alternates. "Error" is the largest distance of a probability from the
official runtime's in float32.
"""

import argparse
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import adjudge
from benchmarks.gpu_timing import compile_kernels, median_seconds, pair, row, table
from tests.support.checkpoints import SHAPES, random_laya

Call = tuple[list[str], dict[str, Any]]  # states, questions
Engine = Callable[[list[str], dict[str, Any]], list[dict[str, Any]]]
Truth = dict[tuple[str, str], dict[str, Any]]  # the official float32 answer, by state and question

_FOLDER = "standin"
_SERVED_COLUMNS = "Tokens/s", "p50, ms", "p99, ms", "Error"
_BATCH_SIZES = (1, 2, 4, 8)
_PEER_STATES_PER_PASS = 16  # 80 rows, sorted by length: enough to fill a GPU, with little padding
_EXACT_ERROR = 2.01e-4  # 1e-4, and a step of rounding


def workloads(tickets: list[dict[str, Any]]) -> dict[str, list[Call]]:
    """A batch of N is one question about each of N tickets. Equal rows are too far apart to meet in a batch."""
    states, questions = [body["state"] for body in tickets], tickets[0]["questions"]
    cases = {
        f"batch of {size}": [
            (states[start : start + size], {name: question})
            for name, question in questions.items()
            for start in range(0, len(states) - size + 1, size)
        ]
        for size in _BATCH_SIZES
    }
    return cases | {f"{len(states) * len(questions)} at once": [(states, questions)]}


def open_adjudge(stack: ExitStack, folder: Path, device: str, precision: str, threads: int | None = None) -> Engine:
    start = time.perf_counter()
    model = stack.enter_context(adjudge.load(folder, device=device, precision=precision, threads=threads))
    if threads is None:
        print(f"\n{model.precision} on {model.device} loaded in {time.perf_counter() - start:.1f} s", flush=True)
    return lambda states, questions: [
        result.to_dict() for result in model.decide_many({"state": state, "questions": questions} for state in states)
    ]


def open_official(folder: Path, device: str, precision: str, backend: str = "eager") -> Engine:
    import laya
    import torch

    warnings.filterwarnings("ignore", ".*temperature")  # the checkpoint has one out of range, as Laya does
    agent = laya.load(str(folder), device=device)
    agent.amp_enabled = precision == "fp16"
    agent.dtype = torch.float16 if agent.amp_enabled else torch.float32
    agent.set_backend(backend, strict=True)

    def answer(states: list[str], questions: dict[str, Any]) -> list[dict[str, Any]]:
        several_passes = len(states) > _PEER_STATES_PER_PASS
        results = agent.predict_batch(states, questions, _PEER_STATES_PER_PASS, sort_by_length=several_passes)
        assert agent.device.type == device and not agent.cpu_fallback_count, "the peer has left the GPU"
        return results

    return answer


def error(truth: Truth, answered: Iterable[tuple[str, dict[str, Any]]]) -> float:
    """`answered` has states and their wire-form results."""

    def probabilities(answer: dict[str, Any]) -> list[float]:
        return [*answer["probabilities"].values()] if "probabilities" in answer else [answer["noul"]]

    return max(
        abs(ours - official)
        for state, result in answered
        for name, answer in result["answers"].items()
        for ours, official in zip(probabilities(answer), probabilities(truth[state, name]), strict=True)
    )


def compare(options: argparse.Namespace, folder: Path, truth: Truth, precision: str, backend: str) -> float:
    """Prints a table, and returns our largest error."""
    with ExitStack() as stack:
        engines = [open_adjudge(stack, folder, options.device, precision)]
        if find_spec("laya"):
            engines.append(open_official(folder, options.peer_device, precision, backend))
        table(f"{precision}: adjudge / official, {backend}", "Call", "Median ms", "Tokens/s", "Ratio", "Error")
        errors = []
        for case, calls in workloads(options.tickets).items():
            for call in calls * (1 if backend == "eager" else 3):  # torch.compile replays a shape from its third use
                for engine in engines:
                    engine(*call)
            seconds: dict[Engine, list[float]] = {engine: [] for engine in engines}
            answered: dict[Engine, list[tuple[str, dict[str, Any]]]] = {engine: [] for engine in engines}
            for turn, (states, questions) in enumerate(
                calls * (options.rounds if len(calls) > 1 else 5 * options.rounds)
            ):
                for engine in engines[:: -1 if turn % 2 else 1]:
                    start = time.perf_counter()
                    results = engine(states, questions)
                    seconds[engine].append(time.perf_counter() - start)
                    answered[engine] += zip(states, results, strict=True)
            tokens = sum(result["usage"]["input_tokens"] for _, result in answered[engines[0]])
            totals = [sum(times) for times in seconds.values()]
            errors.append([error(truth, results) for results in answered.values()])
            row(
                case,
                pair(f"{1000 * statistics.median(times):.2f}" for times in seconds.values()),
                pair(f"{tokens / total:,.0f}" for total in totals),
                pair(f"{total / totals[0]:.2f}" for total in totals[1:]),
                pair(f"{each:.4f}" for each in errors[-1]),
            )
    return max(ours for ours, *_ in errors)


def serving(options: argparse.Namespace) -> None:
    from benchmarks.load import Run, load
    from benchmarks.serving import ROUTE, laya_serve, workload
    from tests.server.process import Server, http_request

    folder, truth = prepared(options)
    work = [body for ticket, body in workload(1) if ticket < len(options.tickets)]
    requests = [http_request(ROUTE, {"model": "standin", **body}) for body in work]
    with ExitStack() as stack:
        ports = {"laya.serve": stack.enter_context(laya_serve(folder, os.cpu_count() or 1, options.device))}
        for precision in options.precisions:
            flags = "--device", options.device, "--precision", precision, "--no-access-log"
            ports[f"adjudge, {precision}"] = stack.enter_context(Server(folder, *flags)).port
        table("One question a request", "Clients", "Server", "Requests/s", "Ratio", *_SERVED_COLUMNS)
        for port in ports.values():
            load(port, requests, 8, len(work))
        for clients in min(64, len(work) // 2), 1, 8:  # fewer than there are rows, so that no two in flight are equal
            runs = {name: Run() for name in ports}
            for turn in range(options.rounds):
                for name in list(ports)[:: -1 if turn % 2 else 1]:
                    passes = 0.5 if name == "laya.serve" else min(clients, 16)  # so that each takes a second or more
                    runs[name] += load(ports[name], requests, clients, int(passes * len(work)))
            for name, run in runs.items():
                assert {status for _, status, _ in run.replies} == {200}
                worst = error(truth, ((work[index]["state"], json.loads(body)) for index, _, body in set(run.replies)))
                tokens = sum(json.loads(body)["usage"]["input_tokens"] for *_, body in run.replies) / run.seconds
                rates = f"{run.rate:,.1f}", f"{run.rate / runs['laya.serve'].rate:.1f}", f"{tokens:,.0f}"
                row(clients, name, *rates, *(f"{run.milliseconds(p):.1f}" for p in (50, 99)), f"{worst:.4f}")


def prepare(options: argparse.Namespace) -> None:
    folder = write_checkpoint(options.scratch, options.size)
    compile_kernels([(folder, {"device": options.device, "precision": each}) for each in options.precisions])


def in_process(options: argparse.Namespace) -> None:
    folder, truth = prepared(options)
    errors = [compare(options, folder, truth, precision, "eager") for precision in options.precisions]
    require_exact(errors[0])


def compiled(options: argparse.Namespace) -> None:
    compare(options, *prepared(options), "fp16", "compile")


def cores(options: argparse.Namespace) -> None:
    """The CPU backend in its default precision."""
    calls, available = workloads(options.tickets), len(os.sched_getaffinity(0))
    table("The CPU backend", "Cores", "One question, ms", "Batch of 8, ms", "Over one core")
    first: list[float] = []
    for threads in (count for count in (1, 2, 4, 8, 16) if count <= available):
        with ExitStack() as stack:
            ours = open_adjudge(stack, options.scratch / _FOLDER, "cpu", "auto", threads)
            work = [partial(ours, *calls[f"batch of {size}"][0]) for size in (1, 8)]
            seconds = median_seconds(work, 1 if threads < 4 else options.rounds)
        first = first or seconds
        gains = pair(f"{alone / own:.1f}" for alone, own in zip(first, seconds, strict=True))
        row(threads, *(f"{1000 * each:,.0f}" for each in seconds), gains)


def require_exact(largest_error: float) -> None:
    if largest_error > _EXACT_ERROR:
        sys.exit(f"the exact precision is {largest_error:.4f} from the float32 answers")


def prepared(options: argparse.Namespace) -> tuple[Path, Truth]:
    """Return the checkpoint and its float32 answers, which the first part to ask computes."""
    folder, kept = options.scratch / _FOLDER, options.scratch / "answers.json"
    if not kept.exists():
        kept.write_text(json.dumps(list(float32_answers(options, folder).items())))
    return folder, {(state, name): answer for (state, name), answer in json.loads(kept.read_text())}


def float32_answers(options: argparse.Namespace, folder: Path) -> Truth:
    states, questions = [body["state"] for body in options.tickets], options.tickets[0]["questions"]
    with ExitStack() as stack:
        if find_spec("laya"):
            engine = open_official(folder, options.peer_device, "fp32")
        else:
            print("laya is not installed: there is no peer, and errors are measured from adjudge's own fp32")
            engine = open_adjudge(stack, folder, options.device, "fp32")
        results = zip(states, engine(states, questions), strict=True)
    return {(state, name): answer for state, result in results for name, answer in result["answers"].items()}


def write_checkpoint(scratch: Path, size: str) -> Path:
    return random_laya(scratch / _FOLDER, size, encoder={"vocab_size": 50368})


def workload_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=list(SHAPES), default="large")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--count", type=int, default=50, choices=range(8, 51), metavar="8..50", help="of tickets")
    return parser
