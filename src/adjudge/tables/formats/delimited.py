"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, BinaryIO

from adjudge.errors import FileError
from adjudge.tables.cells import cell_text, is_damaged, repaired
from adjudge.tables.formats.ragged import RaggedLayout
from adjudge.tables.formats.text import LONGEST_LINE, choose_encoding, read_lines
from adjudge.tables.header import HEADER_SEARCH_ROWS, RepeatedHeader, find_header
from adjudge.tables.table import ReadOptions, Record, Table

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # in no text, so that commas in a lone column need no quotes
_STATED = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_HARMLESS = re.compile(r"[+-]?[\d.,]*([eE][+-]?\d+)?%?")  # a number, or a lone sign
_PAIR_QUOTES = 'write a quote inside a cell as "", with quotes around the cell'

csv.field_size_limit(LONGEST_LINE)


class DelimitedTable(Table):
    unit = "line"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._encoding = path, choose_encoding(path, options.encoding)
        self.wants_bom = self._encoding != "utf-8"
        self._padded = False
        self._layout: RaggedLayout | None = None  # known once the header is
        stated = _STATED.fullmatch(next(read_lines(path, self._encoding), ""))
        self._start = 1 if stated else 0  # the last line that is not data
        delimiters = stated[1] if stated else "\t" * (path.suffix.lower() != ".csv") + _DELIMITERS + _ONE_COLUMN
        # Of equally good ones, the first wins.
        self._delimiter = max(delimiters, key=lambda each: _fit(self._first(each), options, each == _ONE_COLUMN))
        first = self._first(self._delimiter)
        if not first:
            raise FileError(f"{path} is empty")
        self.skipped, _ = find_header(first, options)
        later = [cell for record in first[self.skipped :] for cell in record.cells[1:] if cell]
        if later and all(cell.startswith(" ") for cell in first[self.skipped].cells[1:]):  # typed as `a, "b, c"`
            self._padded = mode(cell[0] == " " for cell in later) or any(cell.startswith(' "') for cell in later)
            first = self._first(self._delimiter)
        header = first[self.skipped]
        self.columns, self._start = header.cells, header.number
        rows = first[self.skipped + 1 :]
        self._layout = RaggedLayout(self.columns, rows)
        self._usual_width = max(len(self.columns), mode([len(row.cells) for row in rows] or [0]))

    def records(self) -> Iterator[Record]:
        assert self._layout
        return map(self._fitted, self._layout.checked(self._without_headers()))

    def _without_headers(self) -> Iterator[Record]:
        header, width = RepeatedHeader(self), len(self.columns)
        for record in self._parse(self._delimiter):
            cells = self._fitted(record).cells if len(record.cells) != width else record.cells
            if not header.is_in(record._replace(cells=cells)):
                yield record
            elif cells != self.columns:
                self.reinterpreted = True

    def _fitted(self, record: Record) -> Record:
        """Returns the record with one cell for each column. Surplus text stays in the last."""
        cells, width = record.cells, len(self.columns)
        if len(cells) <= width:
            return record._replace(cells=cells + [""] * (width - len(cells)))
        advice = f"put quotes around text that holds {self._delimiter!r}"
        if "".join(cells[width:]).strip():
            error = record.error or f"it has {len(cells)} cells, and the header has {width}; {advice}"
            return record._replace(cells=[*cells[: width - 1], self._delimiter.join(cells[width - 1 :])], error=error)
        if len(cells) > self._usual_width:
            record = record._replace(doubt=f"it has more cells than the other rows, so they may be shifted; {advice}")
        return record._replace(cells=cells[:width])

    def _first(self, delimiter: str) -> list[Record]:
        return list(islice(self._parse(delimiter), HEADER_SEARCH_ROWS))

    def _parse(self, delimiter: str) -> Iterator[Record]:
        """The rows that are not empty. A stray quote costs its own line, and not those that it would swallow."""
        lines = _Lines(read_lines(self.path, self._encoding))
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=self._padded)
        number, after_gap = 1, False
        while True:
            error = doubt = None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = lines.keep_first().rstrip("\r\n").split(delimiter)
                if delimiter != "\t":  # many programs write TSV without quoting anything
                    error = f"its quotes do not pair up; {_PAIR_QUOTES}"
            else:
                if self._layout and number > self._start and '"' in lines.taken[0]:
                    cells, doubt = self._second_look(self._layout, cells, lines)
            text = "".join(cells)
            empty = not text.strip(" \t\r\n\xa0\x1a")
            if number > self._start and not empty:
                if is_damaged(text):
                    error = f"it has bytes that are not {self._encoding}; correct it, or give the file's --encoding"
                yield Record(number, cells, error, doubt, after_gap=after_gap)
            number, after_gap = number + len(lines.taken), empty
            lines.taken.clear()

    def _second_look(self, layout: RaggedLayout, cells: list[str], lines: "_Lines") -> tuple[list[str], str | None]:
        """Two stray quotes pair up, and join all that lies between them. Returns the row's cells, and any doubt."""
        split = [line.rstrip("\r\n").split(self._delimiter) for line in lines.taken if line.strip()]
        escapes = any('""' in line for line in lines.taken)  # so its writer quotes on purpose
        if self._delimiter == "\t" and not escapes and "\t" in "".join(cells) and layout.are_rows(split):
            self.reinterpreted = True
            lines.keep_first()
            return split[0], "a quote opens a cell that would swallow other cells, so it is read as plain text"
        if len(split) > 1 and layout.may_be_rows(split):
            return cells, f"a quoted cell runs over lines that look like rows; if they are, {_PAIR_QUOTES}"
        return cells, None


class _Lines:
    """Remembers the lines of the row that is being parsed, so that they can be read again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.taken: list[str] = []
        self._lines, self._returned = lines, deque[str]()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        return line

    def keep_first(self) -> str:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0]


def _fit(first: list[Record], options: ReadOptions, one_column: bool) -> tuple[int, float, int]:
    """How well a delimiter does: the header's expected names, the rows that are as wide as it, and its width."""
    if not first:
        return 1, 0, 0  # a file of nothing but this delimiter
    index, hits = find_header(first, options)
    width = len(first[index].cells)
    if width == 1 and not one_column:
        return 0, 0, 0
    widths = Counter(len(record.cells) for record in first[index:] if not record.error)
    share = widths[width] / len(first[index:])
    if one_column:  # which every file fits, so it wins only where no delimiter fits most rows
        return hits, min(share, 0.75), 1
    return hits, share * (0.7 if index > 3 and not hits else 1), width


def write(file: BinaryIO, table: Table, added: Iterable[str], rows: Iterable[Sequence[Any]], delimiter: str) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig" if table.wants_bom else "utf-8", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(map(_inert, [*table.columns, *added]))
        writer.writerows(map(_inert, row) for row in rows)
    finally:
        text.detach()


def unguarded(text: str) -> str:
    """Return a text without the apostrophe that `write` puts before what starts like a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _inert(cell: Any) -> str:
    """An apostrophe stops a spreadsheet from running the text as a formula."""
    text = repaired(cell_text(cell))
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text.strip(" ")) else text
