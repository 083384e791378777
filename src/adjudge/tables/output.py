"""The files that the table commands write: where their drafts lie, and what they may replace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from adjudge.errors import SettingError
from adjudge.writing import destination, move_into_place, naming_failures, open_like

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods")


class Kind(NamedTuple):
    """A kind of output whose format does not follow its suffix."""

    name: str
    example: str
    mark: bytes  # near the start of every such file, in lower case
    foreign: tuple[str, ...]  # the suffixes that promise something else


REPORT = Kind("an HTML report", "report.html", b"<!doctype html", (*TABLE_SUFFIXES, ".json"))
CALIBRATION = Kind("a calibration", "calibration.json", b"adjudge-calibration", (*TABLE_SUFFIXES, ".html"))


def require_kind(output: Path, kind: Kind) -> None:
    """Raises if the output is named like, or already is, a file of another kind."""
    advice = f"choose a name such as {kind.example}"
    if {output.suffix.lower(), destination(output).suffix.lower()} & set(kind.foreign):
        raise SettingError(f"this command writes {kind.name}, which {output} is not; {advice}")
    if output.is_file() and not (kind is REPORT and output.suffix.lower() in (".html", ".htm")):
        with output.open("rb") as file:
            start = file.read(2**16)
        if start.strip() and kind.mark not in start.lower():
            raise SettingError(f"{output} exists and is not {kind.name}; delete it, or {advice}")


def beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def draft_of(path: Path) -> Path:
    return beside(destination(path), "partial")


@contextmanager
def replacing(path: Path, advice: str = "") -> Iterator[BinaryIO]:
    """Yields a draft, which takes the place of `path` once it is whole. `advice` ends the message of a failure."""
    draft = draft_of(path)
    with naming_failures(path, advice):
        draft.unlink(missing_ok=True)  # it may be a link
        try:
            with open_like(draft, "xb", path) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move_into_place(draft, path)
        finally:
            draft.unlink(missing_ok=True)
