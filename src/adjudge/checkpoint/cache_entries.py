"""Building an entry of the cache: by one process at a time, and whole or not at all."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Look at the entry again inside: another process may have built it during the wait."""
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        yield


@contextmanager
def drafted(entry: Path) -> Iterator[Path]:
    """Where to make the file or folder that becomes the entry if the block ends well. The caller holds the lock."""
    draft = entry.with_suffix(".partial")
    for stale in draft, entry:
        _remove(stale)
    try:
        yield draft
        draft.replace(entry)
    finally:
        _remove(draft)


@dataclass(frozen=True)
class StampedFolder:
    """An entry with a file that says what it was made from, and what its other files were like."""

    path: Path
    stamp_name: str
    version: int
    inputs: object  # any JSON value

    def is_current(self) -> bool:
        with suppress(OSError):
            return (self.path / self.stamp_name).read_bytes() == self._stamp(self.path)
        return False

    def build(self, write: Callable[[Path], None], always: bool = False) -> None:
        """`write` fills an empty folder. Raises OSError."""
        with locked(self.path):
            if always or not self.is_current():
                with drafted(self.path) as draft:
                    draft.mkdir()
                    write(draft)
                    (draft / self.stamp_name).write_bytes(self._stamp(draft))

    def _stamp(self, folder: Path) -> bytes:
        """Only adjudge writes here, so sizes and dates are enough for the entry's own files."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != self.stamp_name)
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return json.dumps({"version": self.version, "inputs": self.inputs, "files": files}).encode()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
