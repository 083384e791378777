"""Warnings about rows that are answered, although they may not hold what their author meant."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator

from adjudge.tables.cells import cell_text, is_blank
from adjudge.tables.table import Record, Table

# What spreadsheets, data frames and databases save in place of a value, and the rule below a typed header.
_PLACEHOLDER = re.compile(r"#N/A|#NV|#NAME\?|#[A-Z/0]+!|#{3,}|NaN|nan|<NA>|NULL|null|\\N|\[object Object\]|:?-{3,}:?")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)

log = logging.getLogger("adjudge")


def warn_of_doubts(table: Table, text_columns: Collection[int]) -> None:
    """Reads the whole table, and logs one line for each kind of doubt, with the first row that has it."""
    places: dict[str, str] = {}
    counts = Counter[str]()
    for record in table.records():
        for doubt in _doubts(record, text_columns):
            places.setdefault(doubt, table.place(record))
            counts[doubt] += 1
    for doubt, place in places.items():
        others = f" and {counts[doubt] - 1:,} more" if counts[doubt] > 1 else ""
        log.warning("%s, %s%s: %s", table.path, place, others, doubt)


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text.strip()) is not None


def _doubts(record: Record, text_columns: Collection[int]) -> Iterator[str]:
    if record.error or any(index in record.faults for index in text_columns):
        return  # it fails, with its own message
    if record.doubt:
        yield record.doubt
    texts = [record.cells[index] for index in text_columns if not is_blank(record.cells[index])]
    if any(isinstance(text, str) and is_placeholder(text) for text in texts):
        yield "its text looks like a missing value or a spreadsheet's error, and is decided as it stands"
    elif len(text_columns) == 1 and texts and not isinstance(texts[0], str | bytes | dict | list | bool):
        yield "its text is a number or a date, and is decided as it stands"
    first = next((cell for cell in record.cells if not is_blank(cell)), None)
    if texts and _TOTAL.fullmatch(cell_text(first).strip()):
        yield "it looks like a row of totals, and is decided like any other; remove it if it is one"
