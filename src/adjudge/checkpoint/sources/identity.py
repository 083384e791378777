"""A digest that tells one model from another, wherever it is stored and whatever it is called."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.layout import needed_files
from adjudge.checkpoint.weights.gguf import part_names
from adjudge.checkpoint.weights.safetensors import SHARD_INDEX

_WORTH_REMEMBERING = 2**26  # bytes; hashing a smaller file takes under a tenth of a second


def model_digest(location: Location) -> str:
    """Covers every byte of the weights, the configs and the tokenizer."""
    folder = location.folder
    if location.file:
        names = [*part_names(location.file.name), *location.family_files]
    else:
        present = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        names = needed_files(present, "", location.family_files)
        if SHARD_INDEX in names:
            names += sorted(path.name for path in folder.glob("*.safetensors"))
    digests = [_remembered_digest(folder / name) for name in names if (folder / name).is_file()]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _WORTH_REMEMBERING:
        return file_digest(path)
    key = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_root() / "digests" / hashlib.sha256(ascii(key).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}", digest := note.read_text()):
            return digest
    digest = file_digest(path)
    with suppress(OSError):  # a read-only cache only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
