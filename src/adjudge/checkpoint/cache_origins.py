"""A note beside a cache entry of the model that it was made from, since the entry's own name is only a digest."""

import json
from contextlib import suppress
from pathlib import Path

SUFFIX = ".origin"

_VERSION = 1


def note_origin(entry: Path, model: Path) -> None:
    """A cache that cannot be written only loses the name, and a note that was cut short is written again."""
    model = model.absolute()
    if read_origin(entry) != model:
        with suppress(OSError):
            entry.with_suffix(SUFFIX).write_text(json.dumps({"version": _VERSION, "model": str(model)}))


def read_origin(entry: Path) -> Path | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        note = json.loads(entry.with_suffix(SUFFIX).read_bytes())
        if note["version"] == _VERSION:
            return Path(note["model"])
    return None
