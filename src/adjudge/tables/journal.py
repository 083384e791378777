"""The state that `--resume` reads: a line that identifies the run, then a line of answers for each finished row."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from adjudge.decisions.stored import as_stored
from adjudge.errors import FileError
from adjudge.writing import open_like

FORMAT, VERSION = "adjudge-resume", 1

_ROW = msgspec.json.Decoder(list[str | float | bool | int | None])
_AFRESH = "delete it to start again"


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """All that the answers depend on. The first three are digests."""

    format: str = FORMAT
    version: int = VERSION
    table: str
    questions: str
    model: str
    flags: dict[str, Any]  # by name; one that is absent has its default


class Journal:
    """A row is one write, so a kill tears at most the last line. `finished` counts the whole ones before it."""

    def __init__(self, path: Path, run: Run, width: int, resume: bool, output: Path) -> None:
        self.path, self.finished = path, 0
        end = self._check(run, width, resume) if path.exists() else 0
        self._file = open_like(path, "ab", output)
        self._file.truncate(end)
        if not end:
            self.append(run)

    def replay(self) -> Iterator[list[Any]]:
        with self.path.open("rb") as file:
            yield from map(_ROW.decode, islice(file, 1, 1 + self.finished))

    def append(self, entry: Run | Sequence[Any]) -> None:
        self._file.write(msgspec.json.encode(entry) + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _check(self, run: Run, width: int, resume: bool) -> int:
        """Returns how many bytes are worth keeping."""
        with self.path.open("rb") as file:
            first = file.readline(2**20)
            if not first.endswith(b"\n") and msgspec.json.encode(run).startswith(first):
                return 0
            try:
                header = msgspec.json.decode(first)
            except (ValueError, RecursionError):
                header = None
            stored, end = as_stored(self.path, header, FORMAT, VERSION, Run, _AFRESH), len(first)
            for line in file:
                try:
                    if not line.endswith(b"\n") or (stored == run and len(_ROW.decode(line)) != width):
                        break
                except ValueError:
                    break
                self.finished, end = self.finished + 1, end + len(line)
        if not self.finished:
            return 0
        if not resume:
            raise FileError(
                f"{self.path} holds {self.finished:,} rows of an interrupted run; add --resume, or {_AFRESH}"
            )
        changed = [
            f"the {name}" for name in ("table", "questions", "model") if getattr(stored, name) != getattr(run, name)
        ]
        changed += [name for name in run.flags | stored.flags if stored.flags.get(name) != run.flags.get(name)]
        if changed:
            raise FileError(f"{self.path} cannot be resumed: {' and '.join(changed)} changed; undo that, or {_AFRESH}")
        return end
