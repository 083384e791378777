"""The values that a cell can hold in any format, and their text."""

import json
import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any

ABSENT: Any = type("Absent", (), {})()  # the cell of a key that a JSON line lacks, which is not the same as null

_SURROGATE = re.compile("[\ud800-\udfff]")
_BLANK = re.compile("[\\s\0\u200b\ufeff]*")


class Number(float):
    """A JSON number that remembers how it was typed, so that an output has the same digits."""

    def __init__(self, text: str) -> None:
        self.text = text

    def narrowed(self) -> float | str:
        """Returns a plain float if one has the same value, and otherwise the text."""
        try:
            exact = math.isnan(self) or Decimal(self.text) == Decimal(repr(self))
        except InvalidOperation:  # an exponent past even Decimal's range
            exact = False
        return float(self) if exact else self.text


def narrowed(cell: Any) -> Any:
    """Returns the cell as a format that stores numbers in binary can hold it."""
    return cell.narrowed() if isinstance(cell, Number) else cell


def is_blank(cell: Any) -> bool:
    """NaN counts as blank, since data frames write it for a missing value."""
    if isinstance(cell, str):
        return _BLANK.fullmatch(cell) is not None
    return cell is None or cell is ABSENT or (isinstance(cell, float) and math.isnan(cell))


def cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or cell is ABSENT:
        return ""
    if isinstance(cell, bool | dict | list | Number):
        return as_json(cell)
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def as_json(cell: Any) -> str:
    """Numbers from JSON stay as typed. Another format's NaN becomes null, and its infinities become text."""
    if isinstance(cell, Number):
        return cell.text
    if isinstance(cell, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(value)}" for key, value in cell.items()) + "}"
    if isinstance(cell, list | tuple):
        return "[" + ", ".join(map(as_json, cell)) + "]"
    if isinstance(cell, float) and not math.isfinite(cell):
        return "null" if math.isnan(cell) else f'"{cell}"'
    return _ENCODER.encode(cell)


def is_damaged(text: str) -> bool:
    """Readers turn bytes that they cannot decode into surrogates."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def repaired(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=cell_text)
