"""Python callers' values as the built-in ones that they stand for."""

import dataclasses
import datetime
from enum import Enum
from typing import Any

import msgspec
import numpy as np

from adjudge.errors import AdjudgeError, RequestError, first_line, quote

_BUILT_IN = frozenset([str, int, float, bool, type(None), dict, list, tuple])


def plain(value: Any) -> Any:
    """Return an Enum member's value, or a NumPy scalar's or array's. What a container holds is left as it is."""
    if type(value) in _BUILT_IN:
        return value
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, str):
        return str.__str__(value)  # its characters, however the subclass prints itself
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else plain(value[()])
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 stays 0.1, where widening would add digits
    if isinstance(value, np.generic) and value.dtype.kind in "biu":
        return value.item()
    return value


def plain_content(value: Any) -> Any:
    """`plain`, for what a model reads. A Pydantic object, a dataclass or a date is spelled as in Pydantic's JSON."""
    value = plain(value)
    if type(value) in _BUILT_IN:
        return value
    if is_record(value):
        return _fields(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().replace("+00:00", "Z")
    if type(value) is datetime.timedelta or type(value).__module__ in ("decimal", "uuid"):
        return msgspec.to_builtins(value)
    return value


def is_record(value: object) -> bool:
    """Whether it is an instance of a Pydantic model or of a dataclass."""
    return hasattr(type(value), "__pydantic_serializer__") or hasattr(type(value), "__dataclass_fields__")


def _fields(record: Any) -> Any:
    if hasattr(record, "__pydantic_serializer__"):
        try:
            return record.__pydantic_serializer__.to_python(record, mode="json")
        except ValueError as error:
            raise RequestError(f"a {type(record).__name__} is not JSON: {first_line(error)}") from error
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # A set's own order differs from one run to the next, and the answer would too.
    return {name: sorted(each, key=str) if isinstance(each, set | frozenset) else each for name, each in values.items()}


def as_boolean(name: str, value: object, error: type[AdjudgeError] = RequestError) -> bool:
    """Check a keyword that is on or off. 1, 0 and None mean what they seem to, but a text such as "false" does not."""
    value = plain(value)
    if value is None or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise error(f"{name} must be True or False, not {quote(value)}")
