"""What every format is read into, and the rules that they share for the names of columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from adjudge.errors import FileError, quote
from adjudge.tables.cells import repaired

_FILLER = re.compile("[\\s_\u200b\ufeff]+")
_LISTED = 12


class Record(NamedTuple):
    number: int  # of its line or row in the file, from 1
    cells: list[Any]  # one for each column
    error: str | None = None  # why it cannot be answered
    doubt: str | None = None  # why it is answered with a warning
    faults: Mapping[int, str] = {}  # by column: why a cell can be neither a text nor a label
    after_gap: bool = False  # an empty row is above it


@dataclass(frozen=True)
class ReadOptions:
    required: Sequence[str] = ()  # names that the header must have
    likely: Sequence[str] = ()  # and some that it may
    encoding: str | None = None
    sheet: str | None = None


class Table:
    path: Path
    columns: list[str]
    unit = "row"  # what a record's number counts
    text_setting = "--text-column"  # how a user names the column to read
    skipped = 0  # rows of text above the header
    wants_bom = False  # it came from a program that would misread plain UTF-8
    # Set while reading, if the first release took other rows from the file. Its journal would not fit.
    reinterpreted = False

    def records(self) -> Iterator[Record]:
        """Streams the file from its start at each call."""
        raise NotImplementedError

    def place(self, record: Record) -> str:
        return f"{self.unit} {record.number}"

    def find(self, name: str) -> int | None:
        found = matches(name, self.columns)
        if len(found) > 1:
            numbers = " and ".join(str(index + 1) for index in found[:2])
            raise FileError(f"{self.path}: columns {numbers} are both named {quote(name)}; rename one")
        return found[0] if found else None


def loose(name: str) -> str:
    """Letter case, stray spaces and underscores make no difference."""
    return _FILLER.sub(" ", unicodedata.normalize("NFKC", name)).strip().casefold()


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """The exact ones, or else the loose ones."""
    exact = [index for index, name in enumerate(names) if name.strip() == wanted.strip()]
    return exact or [index for index, name in enumerate(names) if loose(name) == loose(wanted)]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(quote(name, 30) for name in names[:_LISTED]) + more


def distinct(names: Iterable[str]) -> list[str]:
    """Make column names distinct, for formats that know a column only by its name."""
    wanted = [repaired(name) or f"column_{number}" for number, name in enumerate(names, 1)]
    taken, counts, result = set(wanted), Counter[str](), []
    for name in wanted:
        counts[name] += 1
        own = name
        while counts[name] > 1 and own in taken:
            own = f"{name}_{counts[name]}"
            counts[name] += own in taken
        taken.add(own)
        result.append(own)
    return result
