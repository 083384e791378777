"""Excel workbooks: the values of one sheet."""

import datetime
import logging
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.writer.excel import ExcelWriter

from adjudge.errors import FileError, first_line, quote
from adjudge.tables.cells import ABSENT, cell_text, is_blank, narrowed, repaired
from adjudge.tables.header import HEADER_SEARCH_ROWS, RepeatedHeader, find_header
from adjudge.tables.table import ReadOptions, Record, Table, listed, matches

MOST_ROWS = 2**20 - 1  # below a header
_LONGEST_CELL = 32_767
_EXACT_INTEGERS = 10**15  # Excel keeps 15 digits
# The format spells what XML cannot hold as _xHHHH_.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_ESCAPED = re.compile("_x(00[01][0-9A-F]|FFF[EF])_")
_RECALCULATE = re.compile(rb'fullCalcOnLoad="(1|true)"')
_NO_RESULT = "a formula without a saved result; open the workbook in a spreadsheet program, and save it"

log = logging.getLogger("adjudge")

warnings.filterwarnings("ignore", module=r"openpyxl\.")  # about the styles and drawings that it leaves out


class ExcelTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        with self._open() as book:
            names = [each.title for each in book.worksheets if each.sheet_state == "visible" or options.sheet]
            self._uncalculated = _awaits_calculation(path)
        if options.sheet is not None:
            found = matches(options.sheet, names)
            if not found:
                raise FileError(f"{path} has no sheet {quote(options.sheet)}; it has {listed(names)}")
            names = [names[found[0]]]
        starts = {name: first for name in names if (first := list(islice(self._rows(name), HEADER_SEARCH_ROWS)))}
        headers = {name: find_header(first, options) for name, first in starts.items()}
        if not headers:
            raise FileError(f"{path} is empty")
        fitting = [name for name, (_, hits) in headers.items() if hits] or list(headers)
        if len(fitting) > 1:
            raise FileError(f"{path} has a table on each of {listed(fitting)}; pick one with --sheet")
        self._sheet = fitting[0]
        if len(headers) > 1:
            log.warning("reading the sheet %s of %s; --sheet picks another", quote(self._sheet), listed(list(headers)))
        self.skipped = headers[self._sheet][0]
        header = starts[self._sheet][self.skipped]
        self._start = header.number
        self.columns = list(map(cell_text, header.cells))
        # Cells past the header's end are columns without a name.
        width = max(len(record.cells) for record in self._rows(self._sheet) if record.number >= self._start)
        self.columns += [""] * (width - len(self.columns))

    def records(self) -> Iterator[Record]:
        header = RepeatedHeader(self)
        for record in self._rows(self._sheet):
            if record.number > self._start:
                record = record._replace(cells=record.cells + [None] * (len(self.columns) - len(record.cells)))
                if header.is_in(record):
                    self.reinterpreted = True
                else:
                    yield record

    def _rows(self, sheet: str) -> Iterator[Record]:
        """Yields the rows that are not empty. The results of formulas come from a second reading of the file."""
        with ExitStack() as books:
            results, last = None, 0
            for number, row in _numbered(books.enter_context(self._open()), sheet):
                formulas = [index for index, cell in enumerate(row) if cell.data_type == "f"]
                if formulas:
                    results = results or _numbered(books.enter_context(self._open(results=True)), sheet)
                    row = next(each for place, each in results if place == number)
                record = self._record(number, row, formulas)
                if record.faults or not all(map(is_blank, record.cells)):
                    yield record._replace(after_gap=number > last + 1)
                    last = number
                elif formulas:
                    self.reinterpreted = True

    def _record(self, number: int, row: Sequence[Any], formulas: list[int]) -> Record:
        cells = list(map(_value, row))
        faults = {
            index: f"cell {cell.coordinate} holds the error {cell.value}; correct it"
            for index, cell in enumerate(row)
            if cell.data_type == "e"
        }
        doubt = None
        for index in formulas:
            # An empty result has the type of a string. XlsxWriter, and so pandas, saves 0 for every formula.
            if row[index].data_type == "n" and (cells[index] is None or (cells[index] == 0 and self._uncalculated)):
                faults[index] = f"cell {get_column_letter(index + 1)}{number} holds {_NO_RESULT}"
                doubt = f"it has {_NO_RESULT}"
        while cells and cells[-1] is None and len(cells) - 1 not in faults:
            cells.pop()
        return Record(number, cells, None, doubt, faults)

    @contextmanager
    def _open(self, results: bool = False) -> Iterator[Any]:
        try:
            with (
                self.path.open("rb") as file,
                closing(openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)) as book,
            ):
                yield book
        except FileError:
            raise
        except Exception as error:  # the library has no error of its own for damage
            problem = f"{self.path} cannot be read as a workbook ({first_line(error)})"
            raise FileError(f"{problem}; save it again as .xlsx, without a password") from error


def _awaits_calculation(path: Path) -> bool:
    """A library that cannot calculate asks the next program to. openpyxl reports that flag as set when it is absent."""
    with zipfile.ZipFile(path) as archive:
        parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        return any(_RECALCULATE.search(archive.read(name)) for name in parts)


def _numbered(book: Any, sheet: str) -> Iterator[tuple[int, Sequence[Any]]]:
    book[sheet].reset_dimensions()  # some programs state wrong ones
    return enumerate(book[sheet].iter_rows(), 1)


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # its leading zeros are only in the format
        return str(value).zfill(len(cell.number_format))
    return value


def write(file: BinaryIO, table: Table, added: Iterable[str], rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"
    try:
        sheet.append([_cell(sheet, name) for name in (*table.columns, *added)])
        for row in rows:
            values = list(map(_storable, map(narrowed, row)))
            if any(isinstance(value, str) and len(value) > _LONGEST_CELL for value in values):
                note = f"a cell was cut to the {_LONGEST_CELL:,} characters that Excel allows"
                values[-1] = "; ".join(filter(None, [values[-1], note]))
            sheet.append([_cell(sheet, value) for value in values])
    finally:
        sheet.close()
    # `book.save` leaves its archive open when the disk is full, and Python then prints a traceback at exit.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        ExcelWriter(book, archive).save()


def _storable(value: Any) -> Any:
    if value is None or value is ABSENT or value == "":
        return None
    if isinstance(value, int) and abs(value) < _EXACT_INTEGERS:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta) and not getattr(value, "tzinfo", None):
        return value
    return cell_text(value)


def _cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    cell = WriteOnlyCell(sheet, _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", repaired(value)))
    if cell.data_type != "s":  # it was taken for a formula or an error
        cell.data_type, cell.quotePrefix = "s", True
    return cell
