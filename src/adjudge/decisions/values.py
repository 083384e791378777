"""Python callers' values as the built-in ones that they stand for."""

from enum import Enum
from typing import Any

import numpy as np

from adjudge.errors import AdjudgeError, RequestError, quote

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


def as_boolean(name: str, value: object, error: type[AdjudgeError] = RequestError) -> bool:
    """Check a keyword that is on or off. 1, 0 and None mean what they seem to, but a text such as "false" does not."""
    value = plain(value)
    if value is None or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise error(f"{name} must be True or False, not {quote(value)}")
