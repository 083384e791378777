"""Each precision beside float32, on one model and the same requests: how fast, and how alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import msgspec

from adjudge.decisions.request import Request
from adjudge.decisions.results import Answer, Result
from adjudge.errors import DeviceError
from adjudge.loading.loader import LoadedModel
from adjudge.tasks.decide.decider import Decider

_GROUP = 4  # requests that are submitted together


class Agreement(msgspec.Struct, frozen=True):
    questions: int
    equal_decisions: float  # a share. A score's decision is its likeliest level
    mean_change: float  # over questions, of the largest change in an option's probability
    largest_change: float
    rerun: float | None  # the share of questions that got a second pass


class ModeReport(msgspec.Struct, frozen=True):
    precision: str
    questions_per_second: float
    speedup: float
    agreement: Agreement


def agreement(results: Sequence[Result], exact: Sequence[Result]) -> Agreement:
    pairs = [
        (_shares(result.answers[name]), _shares(answer))
        for result, true in zip(results, exact, strict=True)
        for name, answer in true.answers.items()
    ]
    changes = [max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) for ours, theirs in pairs]
    equal = statistics.fmean(ours.index(max(ours)) == theirs.index(max(theirs)) for ours, theirs in pairs)
    reruns = [len(each.usage.rerun_questions) for each in results if each.usage.rerun_questions is not None]
    return Agreement(
        len(pairs), equal, statistics.fmean(changes), max(changes), sum(reruns) / len(pairs) if reruns else None
    )


def compare_modes(
    load: Callable[[str], LoadedModel], precisions: Iterable[str], requests: Sequence[Request], seconds: float
) -> list[ModeReport]:
    """Compare the modes on as many requests as float32 answers in `seconds`. One model is open at a time.

    A mode that the device lacks, or runs as another, is left out.
    """
    with closing(load("fp32")) as model:
        exact, exact_seconds = _answer(model.decider, requests, seconds)
    runs = {"fp32": (exact, exact_seconds)}
    for precision in precisions:
        try:
            model = load(precision)
        except DeviceError:
            continue
        with closing(model):
            if model.decider.precision not in runs:
                runs[model.decider.precision] = _answer(model.decider, requests[: len(exact)], float("inf"))
    questions = sum(len(result.answers) for result in exact)
    return [
        ModeReport(precision, questions / taken, exact_seconds / taken, agreement(results, exact))
        for precision, (results, taken) in runs.items()
    ]


def _answer(model: Decider, requests: Sequence[Request], seconds: float) -> tuple[list[Result], float]:
    model.run(requests[0])  # pages the weights in
    results: list[Result] = []
    start = time.perf_counter()
    while not results or (len(results) < len(requests) and time.perf_counter() - start < seconds):
        results += model.run(*requests[len(results) : len(results) + _GROUP])
    return results, time.perf_counter() - start


def _shares(answer: Answer) -> list[float]:
    if answer.noul is not None:
        return [1 - answer.noul, answer.noul]
    return list((answer.probabilities or {}).values())
