"""A repository's list of files, which is kept beside a cached copy because only it can show that the copy is whole."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec


@dataclass(frozen=True)
class Listing:
    """The files of a repository at one commit."""

    repo: str
    files: frozenset[str]
    commit: str | None = None  # None where the hub does not say


class _Kept(msgspec.Struct):
    """adjudge lists the names, and huggingface_hub maps them to their sizes and digests."""

    format_version: Literal[1]
    files: list[str] | dict[str, object]


def read_listing(path: Path) -> frozenset[str] | None:
    """The names in a kept listing. None if it is absent or unreadable, since the hub can be asked again."""
    try:
        return frozenset(msgspec.json.decode(path.read_bytes(), type=_Kept).files)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def write_listing(path: Path, files: frozenset[str]) -> None:
    write_if_possible(path, msgspec.json.encode(_Kept(1, sorted(files))))


def write_if_possible(path: Path, content: bytes) -> None:
    """Write atomically, or not at all: a read-only cache may hold the model already."""
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(exist_ok=True)
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
