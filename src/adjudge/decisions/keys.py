"""Keys that adjudge does not read. Each earns a warning, or a refusal if the answer would be wrong without it."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from adjudge.decisions.values import plain
from adjudge.errors import RequestError, quote

Names = tuple[str, ...] | frozenset[str]

# What other routes and other tools call the same thing.
INSTRUCTIONS_NAMES = (
    *("instructions", "instruct", "instr", "question", "question_text"),
    *("claim", "statement", "hypothesis", "prompt", "query"),
)
CRITERIA_NAMES = ("criteria", "criterion", "options", "choices", "levels")
STATE_NAMES = ("state", "states", "input")

_LEAST_LIKENESS = 0.8  # one slip in a word of five letters
_LONGEST_NAME = 40
_MOST_KEYS = 16  # of one object, so that one with thousands is neither slow nor echoed whole


def unknown_keys(members: Mapping[Any, Any], known: frozenset[str], where: str = "") -> list[str]:
    """Return a warning for each key that is not `known`. `where` names the object, unless it is the request."""
    if known.issuperset(members):
        return []
    prefix = f"{where}: " if where else ""
    keys = list(_strangers(members, known))
    warnings = []
    for key in keys[:_MOST_KEYS]:
        meant = _nearest(key, known)
        hint = f'; did you mean "{meant}"?' if meant else ""
        warnings.append(f"{prefix}the key {quote(key)} is unknown here, and was ignored{hint}")
    if len(keys) > _MOST_KEYS:
        warnings.append(f"{prefix}{len(keys) - _MOST_KEYS:,} more keys are unknown here, and were ignored")
    return warnings


def refuse_misnamed(members: Mapping[Any, Any], wanted: str, names: Names, where: str = "") -> None:
    """Raise if `wanted` is absent, and another key is one of its other `names` or nearly so."""
    if members.get(wanted) is not None:
        return
    for key in islice(_strangers(members, ()), 4 * _MOST_KEYS):
        if _nearest(key, names) and not str(key).lower().endswith("id"):  # `question_id` holds no question
            prefix = f"{where}: " if where else ""
            raise RequestError(f'{prefix}"{wanted}" is missing, and the key {quote(key)} is not read; rename it')


def _strangers(members: Mapping[Any, Any], known: Collection[str]) -> Iterable[object]:
    """A null asks for nothing, so nothing is lost by passing over it."""
    return (plain(key) for key, value in members.items() if key not in known and value is not None)


def _nearest(key: object, names: Names) -> str | None:
    if not isinstance(key, str) or len(key) > _LONGEST_NAME:
        return None
    return _remembered_nearest(key.strip().lower(), names)


@lru_cache(256)  # a client sends the same keys in every request
def _remembered_nearest(key: str, names: Names) -> str | None:
    return next(iter(get_close_matches(key, names, 1, _LEAST_LIKENESS)), None)
