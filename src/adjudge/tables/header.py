"""Finding the header of a sheet or a delimited file, below its titles and again where two files were joined."""

from collections import Counter
from collections.abc import Sequence

from adjudge.errors import FileError
from adjudge.tables.cells import cell_text, is_blank
from adjudge.tables.table import ReadOptions, Record, Table, loose

HEADER_SEARCH_ROWS = 50

_LONGEST_NAME = 200


def find_header(rows: Sequence[Record], options: ReadOptions) -> tuple[int, int]:
    """Returns the header's index among a file's first rows that are not empty, and how many expected names it has.

    A title is narrower than the table, or has an empty row below it. So a name further down is data.
    """
    required, likely = set(map(loose, options.required)), set(map(loose, options.likely))
    filled = [sum(not is_blank(cell) for cell in row.cells) for row in rows]
    usual = max(Counter(filled).items(), key=lambda pair: (pair[1], pair[0]))[0]
    names = [set(_names(row)) for row in rows]
    hits = [len(each & (required | likely)) for each in names]
    first_full = next(index for index, count in enumerate(filled) if count >= usual)
    first_wide = next(index for index, count in enumerate(filled) if 2 * count > usual)
    if usual > 2 and filled[first_wide] == usual - 1 and is_blank(rows[first_wide].cells[0]):
        first_full = first_wide  # a data frame's index has no name

    def may_be_header(index: int) -> bool:
        if index > first_wide and cell_text(rows[index].cells[0]).strip().isdecimal():
            return False
        if index <= first_full:
            return True
        return rows[index].after_gap and (hits[index] > 1 or bool(names[index] & required))

    named = [index for index, count in enumerate(hits) if count and may_be_header(index)]
    if not named:
        return first_wide, 0
    first = named[0]
    if filled[first] == 1 and first_full in named and hits[first_full] >= hits[first]:  # a title such as "Text"
        first = first_full
    return first, hits[first]


class RepeatedHeader:
    """Recognises the header of a second file that was appended to a table."""

    def __init__(self, table: Table) -> None:
        self._table, self._names = table, _names(Record(0, table.columns))
        self._set = set(self._names) - {""}

    def is_in(self, record: Record) -> bool:
        """Raises if the names come in another order, since every row below would be misread."""
        first = next((cell for cell in record.cells if cell), None)
        if len(self._names) < 2 or not isinstance(first, str) or loose(first[:_LONGEST_NAME]) not in self._set:
            return False
        names = _names(record)
        if names != self._names and sorted(names) == sorted(self._names):
            place = f"{self._table.path}, {self._table.place(record)}"
            raise FileError(f"{place}: the header is repeated in another order; put all rows in the same order")
        return names == self._names


def _names(row: Record) -> list[str]:
    return [loose(cell_text(cell)[:_LONGEST_NAME]) for cell in row.cells]
