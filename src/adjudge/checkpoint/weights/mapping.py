"""Mapping a model file into memory."""

import mmap
from pathlib import Path

from adjudge.checkpoint.config import damaged, refuse_lfs_pointer, unreadable
from adjudge.errors import CheckpointError

_SHORTEST_HEADER = 8


class IncompleteFileError(CheckpointError):
    """A file ends before what it describes."""


def map_file(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            require_bytes(path, path.stat().st_size, _SHORTEST_HEADER)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise unreadable(path, error) from error
    refuse_lfs_pointer(path, content[:64])
    return content


def require_bytes(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise IncompleteFileError(
            f"{path} is incomplete: it has {size:,} bytes and needs {needed:,}; download it again"
        )


def refuse_surplus(path: Path, size: int, described: int) -> None:
    """Bytes added in the middle of a file would shift its values in silence."""
    if size > described:
        raise damaged(path, f"it has {size:,} bytes, and its header describes {described:,}")
