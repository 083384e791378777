"""The JSON that users keep between runs: their questions, and files that name their format and its version."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from adjudge.decisions.keys import unknown_keys
from adjudge.decisions.questions import Question
from adjudge.decisions.request import parse_questions
from adjudge.decisions.strict_json import parse_json
from adjudge.errors import FileError, RequestError, explain_mismatch

Shape = TypeVar("Shape")

_MOST_BYTES = 2**24

_log = logging.getLogger("adjudge")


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


def read_questions(path: Path) -> tuple[Question, ...]:
    """Read an object of questions by id, or a whole request that holds one."""
    content = read_json(path)
    inner = content.get("questions") if isinstance(content, dict) else None
    if isinstance(content, dict) and isinstance(inner, dict) and not isinstance(inner.get("type"), str):
        for warning in unknown_keys(content, frozenset(["questions", "state", "model", "id"]), str(path)):
            _log.warning("%s", warning)
        content = inner
    try:
        questions = parse_questions(content)
        if not questions:
            raise RequestError('it has no question; write one such as {"urgent": {"type": "noul"}}')
    except RequestError as error:
        raise FileError(f"{path}: {error}") from None
    return questions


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
