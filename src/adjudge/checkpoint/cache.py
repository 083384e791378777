"""Where adjudge keeps what it can fetch or compute again, and how it knows that a file is unchanged."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_WORTH_REMEMBERING = 2**26  # bytes; hashing a smaller file takes under a tenth of a second


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "adjudge")


def fingerprint(paths: Iterable[Path]) -> list[tuple[str, str]]:
    """The name and digest of each file that exists. Sizes and dates would not do, since copying tools keep them."""
    return [(path.name, file_digest(path)) for path in paths if path.is_file()]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. A large one is read again only when its inode has changed, which every write does."""
    status = path.stat()
    if status.st_size < _WORTH_REMEMBERING:
        return _sha256(path)
    key = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_root() / "digests" / hashlib.sha256(ascii(key).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        digest = note.read_text()
        if re.fullmatch("[0-9a-f]{64}", digest):
            return digest
    digest = _sha256(path)
    with suppress(OSError):  # a read-only cache only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
