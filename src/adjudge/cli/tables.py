"""What `batch`, `evaluate` and `calibrate` share."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adjudge.cli.options import SOURCES, ModelFlags, option
from adjudge.errors import AdjudgeError, SettingError
from adjudge.tasks.decide.decider import Decider

if TYPE_CHECKING:
    from adjudge.tables.inputs import Inputs

_LIBRARIES = ("chardet", "matplotlib", "openpyxl", "pyarrow", "scipy")
_LOG_SECONDS = 10

Sources = Annotated[
    list[str],
    typer.Argument(metavar="[MODEL] TABLE", help=f"{SOURCES}; then a CSV, TSV, JSON Lines, Parquet or xlsx file."),
]
Questions = Annotated[Path, option("FILE", "A JSON object of questions by id.")]
TextColumns = Annotated[list[str] | None, option("NAME", "What the model reads. Repeat it for several columns.")]
Encoding = Annotated[str | None, option("NAME", "Of a text file that is not Unicode, such as cp1250.")]
Sheet = Annotated[str | None, option("NAME", "Of a workbook with several tables.")]


def open_inputs(
    source: list[str], questions: Path, text_columns: list[str] | None, encoding: str | None, sheet: str | None
) -> "Inputs":
    if len(source) > 2:
        raise SettingError(
            f"give a model and one table, not {len(source)} arguments; put quotes around a name with spaces"
        )
    if not all(map(find_spec, _LIBRARIES)):
        raise AdjudgeError("this command needs adjudge's extra `tables`; install it with that extra")
    from adjudge.tables.inputs import Inputs

    return Inputs(Path(source[-1]), questions, text_columns or (), encoding, sheet)


def model_source(source: list[str]) -> str | None:
    return source[0] if len(source) > 1 else None


@contextmanager
def unrounded_model(flags: ModelFlags, source: list[str]) -> Iterator[Decider]:
    from adjudge.tables.stream import UNROUNDED

    with closing(replace(flags, source=model_source(source), decimals=UNROUNDED).open()) as model:
        yield model


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """A line that is redrawn on a terminal, and added to a log now and then."""
    live = sys.stderr.isatty()
    first: int | None = None
    start = shown = 0.0

    def show(done: int, total: int) -> None:
        nonlocal first, start, shown
        now = time.monotonic()
        if first is None:
            first, start, shown = done, now, now
        elif now - shown < (0.2 if live else _LOG_SECONDS):
            return
        shown, line = now, f"{done:,} of {total:,} rows ({done / max(total, 1):.0%})"
        if done > first:
            rate = (done - first) / (now - start)
            line += f", {rate:,.1f} a second, about {duration((total - done) / rate)} left"
        if live or done > first:
            with suppress(OSError):  # a log that nobody reads any more must not end the run
                print(f"\r{line:<78}" if live else line, end="" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if live:
            print(f"\r{'':<78}\r", end="", file=sys.stderr)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def fail_on_rows(failed: int, first: str | None, fate: str) -> None:
    if failed:
        raise AdjudgeError(f"{failed:,} {'row' if failed == 1 else 'rows'} could not be answered, {fate}; {first}")
