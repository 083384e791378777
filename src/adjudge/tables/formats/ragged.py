"""Telling a delimited file's rows from the pieces of rows, which unquoted line breaks and stray quotes leave.

The evidence is a row's width and its key: a first cell that is spelled like most rows', such as 17 or T-204.
A row fails only where both speak against it. Where one does, it is answered with a warning.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from adjudge.tables.table import Record

_DIGITS = re.compile(r"\d+")
_KEY = re.compile(r"\S*0\S*( 0\S*( [AP]M)?)?")  # a shape with a number in it, or a date with its time
_QUOTE_IT = "put quotes around text that holds a line break"
_BROKEN = f"it is a piece of a row that was split over several lines; {_QUOTE_IT}"
_SHORT = f"it has fewer cells than the header, so the rest are taken as empty; if it is part of a row, {_QUOTE_IT}"
_UNLIKE = f"it does not start like the other rows; remove it if it is no row, or {_QUOTE_IT}"


class RaggedLayout:
    """What a whole row looks like, judged from the header and the first rows."""

    def __init__(self, header: Sequence[str], rows: Sequence[Record]) -> None:
        self._width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=len(header))
        self._key = None
        if rows and self._width > 1:
            # A piece is narrow, so it has less say than a whole row.
            whole = [row for row in rows if len(row.cells) >= self._width] or rows
            ((shape, count),) = Counter(_shape(row.cells[0]) for row in whole).most_common(1)
            if _KEY.fullmatch(shape) and 2 * count >= len(whole):
                self._key = shape

    def checked(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yields the records with their errors and doubts. Each is held back until the next has been seen."""
        held = None
        for record in records:
            short, unlike = len(record.cells) < self._width, self._is_unlike(record.cells[0])
            if unlike and held and len(held.cells) < self._width:
                held = held._replace(error=held.error or _BROKEN)
                record = record._replace(error=record.error or _BROKEN)
            elif unlike and short:
                record = record._replace(error=record.error or _BROKEN)
                if held:
                    held = held._replace(doubt=f"its last cell may go on in the next line; {_QUOTE_IT}")
            elif (unlike or short) and not record.doubt:
                record = record._replace(doubt=_SHORT if short else _UNLIKE)
            if held:
                yield held
            held = record
        if held:
            yield held

    def are_rows(self, lines: Sequence[Sequence[str]]) -> bool:
        """Says whether each of the lines, split without regard to quotes, could be a row."""
        return all(len(cells) == self._width and self._key in (None, _shape(cells[0])) for cells in lines)

    def may_be_rows(self, lines: Sequence[Sequence[str]]) -> bool:
        """Says whether the lines of one row look enough like several for a warning."""
        if self._key is not None:
            return any(len(cells) > 1 and _shape(cells[0]) == self._key for cells in lines[1:])
        return self.are_rows(lines)

    def _is_unlike(self, first: str) -> bool:
        """A key such as 17b among numbers is still a key, but words are not."""
        shape = _shape(first)
        if self._key is None or not shape:
            return False
        return "0" not in shape or shape.count(" ") > self._key.count(" ")


def _shape(cell: str) -> str:
    return _DIGITS.sub("0", cell.strip())
