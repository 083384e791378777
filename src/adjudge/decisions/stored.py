"""The JSON that users keep between runs. Each kind names its format and its version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from adjudge.decisions.strict_json import parse_json
from adjudge.errors import FileError, RequestError, explain_mismatch

Shape = TypeVar("Shape")

_MOST_BYTES = 2**24


def read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from error
    if len(content) > _MOST_BYTES:
        raise FileError(f"{path} has over {_MOST_BYTES:,} bytes; check that it is the right file")
    try:
        return parse_json(content)
    except RequestError as error:
        raise FileError(f"{path}: {error}") from None


def as_stored(path: Path, content: object, name: str, version: int, shape: type[Shape], fix: str) -> Shape:
    """`name` and `version` are those of the newest format that fits `shape`."""
    if not isinstance(content, dict) or content.get("format") != name:
        raise FileError(f'{path} is not an "{name}" file; {fix}')
    stated = content.get("version")
    if type(stated) is not int or stated < 1:
        raise FileError(f"{path} is damaged: it has no version; {fix}")
    if stated > version:
        raise FileError(f"{path} has format version {stated}, and this adjudge reads up to {version}; upgrade adjudge")
    try:
        return msgspec.convert(content, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise FileError(f"{path} is damaged: {explain_mismatch(error)}; {fix}") from None
