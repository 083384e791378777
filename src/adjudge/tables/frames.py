"""Deciding the rows of a data frame: pandas, polars or pyarrow, through narwhals."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from adjudge.decisions.questions import Question
from adjudge.decisions.values import as_boolean, plain
from adjudge.errors import FileError, RequestError, quote
from adjudge.tables.answering import LocalAnswerer, profile
from adjudge.tables.columns import Columns
from adjudge.tables.inputs import Inputs
from adjudge.tables.progress import progress_line
from adjudge.tables.table import Record, Table
from adjudge.tasks.decide.decider import Decider

_SLICE_ROWS = 4096  # that become Python objects at once
_TYPES = {str: nw.String, float: nw.Float64, bool: nw.Boolean, int: nw.Int64}
_PANDAS_TYPES = {bool: "boolean", int: "Int64"}  # NumPy's own have no missing value

log = logging.getLogger("adjudge")


class FrameTable(Table):
    """Its records are numbered by position, from 0, and hold only the cells of the columns in `read`."""

    path = Path("the frame")
    text_setting = "text="

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame, self.columns = frame, list(map(str, frame.columns))
        self.read: Sequence[int] = ()

    def records(self) -> Iterator[Record]:
        series = {index: self._frame.get_column(self._frame.columns[index]) for index in self.read}
        for start in range(0, len(self._frame) if series else 0, _SLICE_ROWS):
            values = [_values(each[start : start + _SLICE_ROWS]) for each in series.values()]
            for number, own in enumerate(zip(*values, strict=True), start):
                cells: list[Any] = [None] * len(self.columns)
                for index, value in zip(series, own, strict=True):
                    cells[index] = value
                yield Record(number, cells)


def decide_frame(
    model: Decider,
    native: Any,
    questions: tuple[Question, ...],
    text: str | Sequence[str],
    progress: bool | Callable[[int, int], object],
) -> Any:
    """Return a new frame of the same kind, with the columns that `batch` adds."""
    frame = _opened(native)
    table, rows = FrameTable(frame), len(frame)
    try:
        inputs = Inputs(table, questions, list(map(str, text)) if isinstance(text, list | tuple) else [str(text)])
    except FileError as error:
        raise RequestError(str(error)) from None
    table.read = list(inputs.text_columns.values())
    columns = Columns(inputs, model.settings, profile(model, questions).reviews)
    columns.warn_of_names()
    with _reporter(progress) as report:
        answers = LocalAnswerer(columns, model).answers(table.records(), range(rows), lambda done: report(done, rows))
        with closing(answers):
            cells = [own for own, _ in answers]
    errors = [own[-1] for own in cells if own[-1]]
    if errors:
        log.warning("%d of %d rows could not be answered, as the last column says; %s", len(errors), rows, errors[0])
    added = [
        _series(frame, name, kind, [own[i] for own in cells]) for i, (name, kind) in enumerate(columns.added.items())
    ]
    return frame.with_columns(added).to_native()


def _reporter(wanted: bool | Callable[[int, int], object]) -> AbstractContextManager[Callable[[int, int], Any]]:
    if callable(wanted):
        return nullcontext(wanted)
    return progress_line() if as_boolean("progress", wanted) else nullcontext(lambda done, total: None)


def _opened(native: Any) -> nw.DataFrame[Any]:
    try:
        frame: nw.DataFrame[Any] = nw.from_native(native, eager_only=True)
    except TypeError:
        kind = quote(type(native).__name__)
        raise RequestError(
            f"decide_frame takes a pandas, polars or pyarrow table that is in memory, not {kind}"
        ) from None
    except nw.exceptions.DuplicateError:
        raise RequestError("two of the frame's columns have one name; rename one") from None
    return frame


def _values(series: nw.Series[Any]) -> list[Any]:
    """Return None for each of a library's own marks of a missing value."""
    return [
        None if missing else plain(value)
        for value, missing in zip(series.to_list(), series.is_null().to_list(), strict=True)
    ]


def _series(frame: nw.DataFrame[Any], name: str, kind: type, values: list[Any]) -> nw.Series[Any]:
    if frame.implementation.is_pandas():
        pandas = nw.get_native_namespace(frame)
        dtype = "float64" if kind is float else _PANDAS_TYPES.get(kind, "string")
        series: nw.Series[Any] = nw.from_native(
            pandas.Series(values, frame.to_native().index, dtype, name), series_only=True
        )
        return series
    return nw.new_series(name, values, _TYPES[kind](), backend=frame.implementation)
