"""A GPU beside the official runtimes: `python -m benchmarks.gpu [engine] [serving] [decoder] [compile]`.

engine   `compensated` beside its float32, and `fp16` beside its float16, from text to answers
serving  `adjudge serve` beside `laya.serve`
decoder  prompts and generation with Qwen3-0.6B's shapes, beside transformers in float32 and float16
compile  `fp16` beside its torch.compile backend, which takes minutes to start

It needs no network: checkpoints have seeded weights in the published shapes. Engines take each call in turn, in an
order that rotates. "Error" is the largest distance of a probability from the official runtime's in float32.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import adjudge
from adjudge.backends.cuda.driver import list_gpus
from adjudge.backends.cuda.modes import modes_of
from benchmarks import llm_files
from tests.support import recorded
from tests.support.checkpoints import SHAPES, random_laya
from tests.support.decoders import random_decoder

Call = tuple[list[str], dict[str, Any]]  # states, questions
Engine = Callable[[list[str], dict[str, Any]], list[dict[str, Any]]]
TextGenerator = Callable[[list[list[int]], int], object]  # continues these prompts together, by this many tokens
Truth = dict[tuple[str, str], dict[str, Any]]  # the official float32 answer, by state and question

PARTS = ("engine", "serving", "decoder", "compile")
_BATCH_SIZES = (1, 2, 4, 8)
_PEER_STATES_PER_PASS = 16  # 80 rows, sorted by length: enough to fill a GPU, with little padding
EXACT_ERROR = 2.01e-4  # 1e-4, and a step of rounding
_SERVING_PACKAGES = ("laya", "fastapi", "httptools", "prometheus_client", "starlette", "uvicorn", "uvloop")
_GENERATIONS = {"prompt of 512": (1, 512, 1), "generating 128": (1, 4, 128), "8 streams of 128": (8, 4, 128)}
_TIME_LIMIT = 560  # seconds for a whole run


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


def open_adjudge(stack: ExitStack, folder: Path, device: str, precision: str) -> Engine:
    start = time.perf_counter()
    model = stack.enter_context(adjudge.load(folder, device=device, precision=precision))
    print(f"{model.precision} on {model.device} loaded in {time.perf_counter() - start:.1f} s", flush=True)
    return lambda states, questions: [
        result.to_dict() for result in model.decide_many({"state": state, "questions": questions} for state in states)
    ]


def open_official(folder: Path, device: str, precision: str, backend: str = "eager") -> Engine:
    import laya
    import torch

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


def serving(options: argparse.Namespace, folder: Path, truth: Truth, precisions: list[str]) -> None:
    from benchmarks.load import Run, load
    from benchmarks.serving import ROUTE, laya_serve, workload
    from tests.server.process import Server, http_request

    work = [body for ticket, body in workload(1) if ticket < len(options.tickets)]
    requests = [http_request(ROUTE, {"model": "standin", **body}) for body in work]
    with ExitStack() as stack:
        ports = {"laya.serve": stack.enter_context(laya_serve(folder, os.cpu_count() or 1, options.device))}
        for precision in precisions:
            flags = "--device", options.device, "--precision", precision, "--no-access-log"
            ports[f"adjudge, {precision}"] = stack.enter_context(Server(folder, *flags)).port
        table("One question a request", "Clients", "Server", "Requests/s", "Ratio", "p50, ms", "p99, ms", "Error")
        for port in ports.values():
            load(port, requests, 8, len(work))
        for clients in 1, 8, min(64, len(work) // 2):  # fewer than there are rows, so that no two in flight are equal
            runs = {name: Run() for name in ports}
            for turn in range(options.rounds):
                for name in list(ports)[:: -1 if turn % 2 else 1]:
                    passes = 1 if name == "laya.serve" else min(clients, 16)  # so that each takes seconds
                    runs[name] += load(ports[name], requests, clients, passes * len(work))
            for name, run in runs.items():
                assert {status for _, status, _ in run.replies} == {200}
                worst = error(truth, ((work[index]["state"], json.loads(body)) for index, _, body in set(run.replies)))
                rates = f"{run.rate:,.1f}", f"{run.rate / runs['laya.serve'].rate:.1f}"
                row(clients, name, *rates, *(f"{run.milliseconds(p):.1f}" for p in (50, 99)), f"{worst:.4f}")


def open_writer(stack: ExitStack, folder: Path, device: str, precision: str) -> TextGenerator:
    model = stack.enter_context(adjudge.load(folder, device=device, precision=precision, prefix_cache=False))
    pool = stack.enter_context(ThreadPoolExecutor(max(streams for streams, *_ in _GENERATIONS.values())))
    generate = partial(model.generate, temperature=0, ignore_eos=True)
    return lambda prompts, count: list(pool.map(partial(generate, max_tokens=count), prompts))


def open_transformers(folder: Path, device: str, precision: str) -> TextGenerator:
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def write(prompts: list[list[int]], count: int) -> object:
        ids, lengths = torch.tensor(prompts, device=device), {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).tolist()

    return write


def decoder(options: argparse.Namespace, folder: Path, precision: str) -> None:
    with ExitStack() as stack:
        writers = [open_transformers(folder, options.device, precision)] if find_spec("transformers") else []
        writers.insert(
            0, open_writer(stack, folder, options.device, precision)
        )  # last, as its cache takes what is free
        table(f"{precision}: adjudge / transformers", "Call", "Tokens/s", "Ratio")
        for case, (streams, length, count) in _GENERATIONS.items():
            prompts = [list(range(100 + stream, 100 + stream + length)) for stream in range(streams)]
            seconds: dict[TextGenerator, list[float]] = {writer: [] for writer in writers}
            for turn in range(1 + options.rounds):  # the first warms up
                for writer in writers[:: -1 if turn % 2 else 1]:
                    start = time.perf_counter()
                    writer(prompts, count)
                    seconds[writer].append(time.perf_counter() - start)
            rates = [streams * max(length, count) / statistics.median(times[1:]) for times in seconds.values()]
            row(case, pair(f"{rate:,.0f}" for rate in rates), pair(f"{rates[0] / rate:.2f}" for rate in rates[1:]))


def compile_within(seconds: float, *arguments: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=compare, args=(*arguments, "compile"))
    process.start()
    process.join(max(0, seconds))
    if process.is_alive():
        process.kill()
        print("\ntorch.compile ran out of time; run `python -m benchmarks.gpu compile` alone")
    elif process.exitcode:
        sys.exit("the torch.compile part failed")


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


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def pair(cells: Iterable[str]) -> str:
    return " / ".join(cells)


def write_checkpoint(scratch: str, size: str) -> Path:
    warnings.filterwarnings("ignore", ".*temperature")  # the checkpoint has one out of range, as Laya does
    return random_laya(Path(scratch, "standin"), size, encoder={"vocab_size": 50368})


def workload_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=list(SHAPES), default="large")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--count", type=int, default=50, choices=range(8, 51), metavar="8..50", help="of tickets")
    return parser


def parse_options() -> argparse.Namespace:
    parser = workload_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    options.parts, options.tickets = options.parts or PARTS, recorded.requests("tickets-250")[: options.count]
    options.peer_device = options.device
    return options


def main() -> None:
    options, deadline = parse_options(), time.monotonic() + _TIME_LIMIT
    os.environ["HF_HUB_OFFLINE"] = "1"
    gpus = list_gpus() if options.device == "cuda" else []
    if options.device == "cuda" and not gpus:
        sys.exit("no NVIDIA GPU is visible")
    precisions = ["compensated" if "compensated" in modes_of(gpus[0]) else "fp32", "fp16"] if gpus else ["fp32"]
    exact_error = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        if set(options.parts) != {"decoder"}:
            folder = write_checkpoint(scratch, options.size)
            truth = float32_answers(options, folder)
        if "engine" in options.parts:
            exact_error, *_ = [compare(options, folder, truth, precision, "eager") for precision in precisions]
        if "serving" in options.parts:
            if missing := [name for name in _SERVING_PACKAGES if not find_spec(name)]:
                print(f"\nserving is left out: it needs {', '.join(missing)}")
            else:
                serving(options, folder, truth, precisions)
        if "decoder" in options.parts:
            architecture, *parts = llm_files.SHAPES["qwen3-0.6b"]
            sizes = dict(ChainMap(*parts)) if options.size == "large" else {}
            llm = random_decoder(Path(scratch, "decoder"), architecture, config=sizes, dtype="F16")
            for precision in precisions:
                decoder(options, llm, precision)
        if "compile" in options.parts and gpus and find_spec("laya"):
            compile_within(deadline - time.monotonic(), options, folder, truth, "fp16")
    if exact_error > EXACT_ERROR:
        sys.exit(f"{precisions[0]} is {exact_error:.4f} from the float32 answers")


if __name__ == "__main__":
    main()
