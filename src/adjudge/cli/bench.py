"""`adjudge bench`"""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from adjudge.backends import PRECISIONS
from adjudge.backends.webgpu.adapters import APIS
from adjudge.cli.documents import Document, read_documents
from adjudge.cli.options import Json, ModelFlags, option, with_model_flags
from adjudge.cli.output import print_json, print_table
from adjudge.decisions.request import Request
from adjudge.decisions.samples import sample_requests
from adjudge.errors import RequestError, SettingError
from adjudge.measuring.modes import ModeReport, compare_modes
from adjudge.measuring.speed import Speed, measure, measure_generation, measure_texts
from adjudge.tasks.decide.decider import Decider

_UNROUNDED = 12


@with_model_flags
def bench(
    flags: ModelFlags,
    file: Annotated[
        Path | None, option("FILE", "Your own requests. [default: sample tickets, or text]", "--input")
    ] = None,
    seconds: Annotated[float, option("N", "The least time to spend on each case.")] = 5,
    modes: Annotated[bool, typer.Option(help="Compare each precision, or the chosen one, with fp32.")] = True,
    json: Json = False,
) -> None:
    """Measure a model's speed on this machine, and what each precision does to its decisions."""
    if not 0 <= seconds <= 3600:
        raise SettingError(f"--seconds must be from 0 to 3,600, not {seconds}")
    documents = [] if file is None else list(read_documents(file))
    # Rounds repeat their input, which a prefix cache would not compute again. Replies to random tokens loop,
    # so speculation would flatter them.
    with closing(replace(flags, prefix_cache=False, speculate=0).load()) as model:
        generator, executor = model.generator if file is None else None, model.decider.executor
        precision = model.decider.precision
        requests = (
            model.decider.suited(sample_requests()) if file is None else _requests(file, documents, model.decider)
        )
        decides = not generator and bool(requests[0].questions)  # a regression model answers none
        rates = measure_generation(generator, seconds) if generator else []
        speeds = measure(model.decider, requests, seconds) if decides else []
        texts = measure_texts(model, seconds) if file is None else []
    compared = []
    if modes and decides and flags.precision != "fp32":
        device = executor.backend if flags.device == "auto" else flags.device
        # A calibration belongs to one precision.
        alike = replace(flags, device=device, decimals=_UNROUNDED, prefix_cache=False, calibration=None, fallback=None)
        others = ["fp16"] if executor.backend in APIS else PRECISIONS[2:]  # there, the rest would load fp32 again
        wanted = others if flags.precision == "auto" else [flags.precision]
        compared = compare_modes(lambda mode: replace(alike, precision=mode).load(), wanted, requests, seconds)
    if json:
        where = {"device": executor.device, "precision": precision}
        print_json({"model": model.name, **where, "cases": rates or speeds, "texts": texts, "modes": compared})
        return
    print_table([[f"{model.name} on {executor.device}, {precision}"]])
    if rates:
        print_table([(rate.case, f"{rate.tokens_per_second:,.1f}") for rate in rates], ["Each call", "Tokens/s"], [1])
    if texts:
        cells = [(each.case, f"{each.median_ms:,.1f}", f"{each.texts_per_second:,.1f}") for each in texts]
        print_table(cells, ["Each call", "Median ms", "Texts/s"], [1, 2])
    if speeds:
        _print_speeds(speeds)
    if compared:
        _print_modes(compared)


def _requests(file: Path, documents: list[Document], decider: Decider) -> list[Request]:
    requests = [request for each in documents for _, request in each.requests(decider.questions) if request.questions]
    if not requests:
        raise RequestError(f"{file} holds no question")
    for warning in dict.fromkeys(warning for request in requests for warning in request.warnings):
        logging.getLogger("adjudge").warning("%s: %s", file, warning)
    return requests


def _print_speeds(speeds: list[Speed]) -> None:
    rows = [
        (
            speed.case,
            f"{speed.median_ms:,.1f}",
            f"{speed.questions_per_second:,.1f}",
            f"{speed.tokens_per_second:,.0f}",
            "" if speed.share_of_peak is None else f"{speed.share_of_peak:.0%}",
        )
        for speed in speeds
    ]
    print_table(rows, ["Each call", "Median ms", "Questions/s", "Tokens/s", "Of FMA peak"], numbers=range(1, 5))


def _print_modes(modes: list[ModeReport]) -> None:
    rows = [
        (
            *(mode.precision, f"{mode.questions_per_second:,.1f}", f"{mode.speedup:.2f}x"),
            f"{mode.agreement.equal_decisions:.1%}",
            *(f"{change:.2g}" for change in (mode.agreement.mean_change, mode.agreement.largest_change)),
            "" if mode.agreement.rerun is None else f"{mode.agreement.rerun:.0%}",
        )
        for mode in modes
    ]
    print_table([[f"Beside fp32 on {modes[0].agreement.questions:,} questions; raise --seconds for more"]])
    header = ["Precision", "Questions/s", "Speed", "Same decision", "Mean change", "Largest", "Rerun"]
    print_table(rows, header, numbers=range(1, 7))
