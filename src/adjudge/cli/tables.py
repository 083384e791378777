"""What `batch`, `evaluate`, `calibrate` and `train` share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adjudge.cli.options import SOURCES, ModelFlags, option
from adjudge.errors import AdjudgeError, SettingError
from adjudge.settings import UNROUNDED
from adjudge.tables.progress import duration as duration
from adjudge.tables.progress import progress_line
from adjudge.tasks.decide.decider import Decider

if TYPE_CHECKING:
    from adjudge.tables.inputs import Inputs

_LIBRARIES = ("chardet", "matplotlib", "openpyxl", "pyarrow", "safetensors", "scipy")
_LEAST_ERROR = 1e-6

progress = progress_line

Sources = Annotated[
    list[str],
    typer.Argument(metavar="[MODEL] TABLE", help=f"{SOURCES}; then a CSV, TSV, JSON Lines, Parquet or xlsx file."),
]
Questions = Annotated[Path | None, option("FILE", "A JSON object of questions by id. [default: the model's own]")]
LabelColumns = Annotated[
    list[str] | None, option("NAME", "A column of labels. Without other questions, it becomes one. Repeat it.")
]
TextColumns = Annotated[list[str] | None, option("NAME", "What the model reads. Repeat it for several columns.")]
Encoding = Annotated[str | None, option("NAME", "Of a text file that is not Unicode, such as cp1250.")]
Sheet = Annotated[str | None, option("NAME", "Of a workbook with several tables.")]
MaxError = Annotated[float, option("SHARE", "The error allowed among answers that need no review.")]


def check_max_error(max_error: float) -> None:
    if not _LEAST_ERROR <= max_error < 1:
        raise SettingError(f"--max-error must be a share between 0 and 1, such as 0.05 for 5%, not {max_error:g}")


def table_path(source: list[str]) -> Path:
    """Return the last argument, once it is known that a table can be read there."""
    if len(source) > 2:
        raise SettingError(
            f"give a model and one table, not {len(source)} arguments; put quotes around a name with spaces"
        )
    if not all(map(find_spec, _LIBRARIES)):
        raise AdjudgeError("this command needs adjudge's extra `tables`; install it with that extra")
    from adjudge.tables.formats import require_table

    require_table(Path(source[-1]))
    return Path(source[-1])


@contextmanager
def labelled_table(
    flags: ModelFlags,
    source: list[str],
    questions: Path | None,
    label_columns: list[str] | None,
    text_columns: list[str] | None,
    encoding: str | None,
    sheet: str | None,
) -> Iterator[tuple["Inputs", Callable[[], Decider]]]:
    """Yield the table, and a function that returns the model. That is loaded first only for its stored questions."""
    table = table_path(source)
    from adjudge.tables.examples import open_labelled

    with ExitStack() as stack:
        model = cache(lambda: stack.enter_context(unrounded_model(flags, source)))
        asked = questions or model().questions
        [inputs] = open_labelled([table], asked, label_columns or (), text_columns or (), encoding, sheet)
        yield inputs, model


def model_source(source: list[str]) -> str | None:
    return source[0] if len(source) > 1 else None


@contextmanager
def unrounded_model(flags: ModelFlags, source: list[str]) -> Iterator[Decider]:
    """Rounding could hide which level of a score is likeliest."""
    with closing(replace(flags, source=model_source(source), decimals=UNROUNDED).open()) as model:
        yield model


def fail_on_rows(failed: int, first: str | None, fate: str) -> None:
    if failed:
        raise AdjudgeError(f"{failed:,} {'row' if failed == 1 else 'rows'} could not be answered, {fate}; {first}")
