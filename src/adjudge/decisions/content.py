"""Content (a state, instructions or a description) as the text that a model reads."""

import json
from typing import Any

from adjudge.decisions.strict_json import MAX_DEPTH
from adjudge.decisions.values import plain, plain_content
from adjudge.errors import RequestError, first_line

# Tokenizing takes about a second for each million characters, and no model reads a hundredth of this.
MAX_CHARACTERS = 2_000_000

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class Structured(str):
    """The JSON of content that was not a string, for the families that spell such content their own way."""

    __slots__ = ()


class Blank(str):
    """A description that was given as the empty string. Some families show it, unlike one that was left out."""

    __slots__ = ()


class Null(str):
    """A noul's description that was given as null. Clef gives a default only to one that was left out."""

    __slots__ = ()


class Implied(str):
    """The id that stands for instructions which were left out. Some families have words of their own for that."""

    __slots__ = ()


def as_given(text: str) -> Any:
    """Return the JSON value that a text was made from."""
    if isinstance(text, Structured):
        return json.loads(text)
    return None if isinstance(text, Null | Implied) or not (text or isinstance(text, Blank)) else str(text)


def as_content(content: object, where: str) -> str:
    """`as_text`, for a text that only a model reads."""
    text = as_text(content, where)
    return text if isinstance(plain(content), str) else Structured(text)


def as_text(content: object, where: str) -> str:
    """A string as it is; anything else as the official runtime spells it, which is Python's JSON."""
    content = plain(content)
    text = content if isinstance(content, str) else _as_json(content, where)
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{where} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{where} holds a lone surrogate at character {error.start:,}; remove it") from error
    return text


def _as_json(content: object, where: str) -> str:
    try:
        try:
            text = _ENCODER.encode(content)
        except TypeError:  # only now is the walk worth its time
            content = _plain_throughout(content)
            text = _ENCODER.encode(content)
    except RecursionError as error:
        raise _too_deep(where) from error
    except (TypeError, ValueError) as error:
        if "Out of range float" in str(error):
            raise RequestError(f"{where} holds NaN or an infinity, which JSON cannot express; use a string") from error
        raise RequestError(f"{where} is not JSON: {first_line(error)}") from error
    if nests_deeper(content, MAX_DEPTH):
        raise _too_deep(where)
    return text


def _plain_throughout(content: object) -> object:
    content = plain_content(content)
    if isinstance(content, list | tuple):
        return [_plain_throughout(item) for item in content]
    if not isinstance(content, dict):
        return content
    members = {plain_content(key): _plain_throughout(value) for key, value in content.items()}
    if len(members) < len(content):
        raise ValueError("two keys of an object have the same value")
    return members


def nests_deeper(content: object, depth: int) -> bool:
    level = [content]
    for _ in range(depth + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _too_deep(where: str) -> RequestError:
    return RequestError(f"{where} is nested more than {MAX_DEPTH} levels deep")
