"""Putting a command's output in place, so that it is either whole or as it was."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from adjudge.errors import FileError


def destination(output: Path) -> Path:
    """Returns the file that an output names. A symbolic link is written through, and stays a link."""
    return Path(os.path.realpath(output)) if output.is_symlink() else output


def require_writable(output: Path) -> None:
    """Raises now what would otherwise waste a run."""
    target = destination(output)
    if target.is_symlink():
        raise FileError(f"{output} is a link that leads back to itself; choose another output")
    if not target.parent.is_dir():
        raise FileError(f"the folder {target.parent} does not exist; create it, or choose another output")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise FileError(f"the folder {target.parent} cannot be written; choose another output")


def open_like(path: Path, mode: str, output: Path) -> BinaryIO:
    """Opens a file that holds part of `output`. If it is new, it is closed to those who cannot read `output`."""
    permissions = (output.stat().st_mode & 0o666 | 0o600) if output.exists() else 0o666
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))  # type: ignore[return-value]


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the owner, group and mode of `old`, as far as the user and the file system allow."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):
        new.chmod(stat.S_IMODE(status.st_mode))


def move_into_place(finished: Path, output: Path) -> None:
    """`finished` must be on the file system of the output's destination."""
    copy_access(output, finished)
    finished.replace(destination(output))


@contextmanager
def naming_failures(output: Path | str, advice: str = "") -> Iterator[None]:
    """Turns the system's error, such as a full disk's, into one that names the output."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{output} cannot be written: {error.strerror or error}{advice}") from error
