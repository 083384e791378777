"""A table and its questions, as requests."""

import logging
import math
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request, build_request
from adjudge.decisions.stored import read_questions
from adjudge.errors import FileError, RequestError, SettingError, quote
from adjudge.tables.cells import cell_text, is_blank, is_damaged
from adjudge.tables.doubts import warn_of_doubts
from adjudge.tables.formats import open_table
from adjudge.tables.formats.delimited import unguarded
from adjudge.tables.formats.json_lines import UNREAD, JsonLinesTable
from adjudge.tables.header import HEADER_SEARCH_ROWS
from adjudge.tables.output import Kind, draft_of, require_kind
from adjudge.tables.table import ReadOptions, Record, Table, listed, loose, matches
from adjudge.writing import require_writable

LABEL_NAMES = ("label", "labels", "category", "class", "intent", "target")
SUGGESTED = "suggested"  # ends the name of the column with a model's answers, in a file of `batch --review`

_TEXT_NAMES = ("text", "message", "body", "description", "content")

log = logging.getLogger("adjudge")


class Inputs:
    def __init__(
        self,
        table: Path | Table,
        questions: Path | Sequence[Question],
        text_columns: Sequence[str] = (),
        encoding: str | None = None,
        sheet: str | None = None,
        label_columns: Sequence[str] = (),
    ) -> None:
        """Without questions, the table's labels are expected in `label_columns`, or under a usual name."""
        self.files = [each for each in (table, questions) if isinstance(each, Path)]
        self.questions = read_questions(questions) if isinstance(questions, Path) else tuple(questions)
        self.label_columns: dict[str, str] = {}  # by question id, where it is not the column's name
        labels = [*label_columns, *(question.id for question in self.questions)] or list(LABEL_NAMES)
        self.options = ReadOptions(text_columns, [*_TEXT_NAMES, *labels], encoding, sheet)
        self.table = open_table(table, self.options) if isinstance(table, Path) else table
        reviewed = [name for name in self.table.columns if self.has_suggestions(name)]
        self.is_review = bool(reviewed)
        skipped = self.table.skipped
        if skipped:
            log.warning("%s: the header is %s; left out above it: %d", table, listed(self.table.columns), skipped)
        self.text_columns = {name: self.column(name) for name in text_columns} or self._obvious_column(labels, reviewed)
        warn_of_doubts(self.table, self.text_columns.values())

    def request(self, record: Record, questions: tuple[Question, ...]) -> Request:
        return build_request(self.state(record), questions, {})

    def state(self, record: Record) -> Any:
        """Returns what the model reads. Several columns become an object, under the names that the user gave."""
        if record.error:
            raise RequestError(record.error)
        for index in self.text_columns.values():
            if index in record.faults:
                raise RequestError(record.faults[index])
        cells = {name: record.cells[index] for name, index in self.text_columns.items()}
        if self.is_review:
            cells = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
        if all(map(_is_empty, cells.values())):
            raise RequestError("its text is empty")
        if len(cells) > 1:
            return {name: _content(cell) for name, cell in cells.items()}
        (cell,) = cells.values()
        if isinstance(cell, bool) or (isinstance(cell, float) and math.isinf(cell)):
            raise RequestError(f"it has {cell_text(cell)} in place of a text")
        return _content(cell)

    def protect(self, output: Path, *others: Path | None, kind: Kind | None = None) -> None:
        """Raises if `output` cannot be written, is an input under any name, or is not of its `kind`."""
        for source in filter(None, (*self.files, *others)):
            for path in output, draft_of(output):
                if path.exists() and source.exists() and path.samefile(source):
                    raise SettingError(f"{path} is an input, and is never overwritten; choose another output")
        if output.exists() and not output.is_file():
            raise FileError(f"{output} is not a regular file; choose another output")
        require_writable(output)
        if kind:
            require_kind(output, kind)

    def has_suggestions(self, name: str) -> bool:
        """Tell whether `batch --review` wrote a model's answers for this column of labels."""
        return bool(matches(f"{name}_{SUGGESTED}", self.table.columns))

    def column(self, name: str) -> int:
        index = self.table.find(name)
        if index is None:
            problem = f"{self.table.path} has no column {quote(name)}; it has {listed(self.table.columns)}"
            raise FileError(problem + self._lower_header(name))
        return index

    def _lower_header(self, name: str) -> str:
        """Returns the end of a message, if one of the first rows holds the name."""
        for record in islice(self.table.records(), HEADER_SEARCH_ROWS):
            if matches(name, list(map(cell_text, record.cells))):
                return f". If {self.table.place(record)} is the header, delete the rows above it"
        return ""

    def _obvious_column(self, labels: Sequence[str], reviewed: Sequence[str]) -> dict[str, int]:
        """The only one with a usual name, or else the only one that holds no labels."""
        others = {"", loose(UNREAD), *map(loose, labels)}
        added = tuple(f"{loose(name)} " for name in reviewed)
        if added:
            others |= {loose(name) for name in self.table.columns if f"{loose(name)} ".startswith(added)} | {"error"}
        usual = (*_TEXT_NAMES, "state") if isinstance(self.table, JsonLinesTable) else _TEXT_NAMES
        named = [(name, index) for index, name in enumerate(self.table.columns) if loose(name) not in others]
        found = [pair for pair in named if loose(pair[0]) in usual] or named
        setting = self.table.text_setting
        if len(found) != 1 or is_id(found[0][0]):
            columns = listed(self.table.columns)
            raise FileError(f"{self.table.path}: it is not clear which of {columns} is the text; give {setting}")
        if loose(found[0][0]) != "text":
            log.warning("reading the column %s; %s picks another", quote(found[0][0]), setting)
        return dict(found)


def is_id(name: str) -> bool:
    return loose(name).split()[-1] == "id"


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, dict | list):
        return all(map(_is_empty, cell.values() if isinstance(cell, dict) else cell))
    return is_blank(cell) or cell == b""


def _content(cell: Any) -> Any:
    """The same for every format, and for every system's line ends and accents."""
    if isinstance(cell, dict | list):
        return cell
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    text = cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell_text(cell)
    if is_damaged(text):
        raise RequestError("its text is not valid Unicode; correct it")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
