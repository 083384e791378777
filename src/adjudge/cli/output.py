"""Writing results to stdout."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from adjudge.errors import FileError

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)}


def reopen_closed_streams() -> None:
    """What is written to a stream that the caller closed is discarded, and no output file takes its descriptor."""
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115


def print_json(value: object) -> None:
    """One line of UTF-8, whatever the locale, flushed so that a program at the other end of a pipe can answer it."""
    with _writing():
        sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def print_lines(*lines: str) -> None:
    with _writing():
        print(*map(visible, lines), sep="\n")


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), numbers: Sequence[int] = ()) -> None:
    """Cells are plain text or Rich objects. The columns in `numbers` are aligned to the right."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*(cell if hasattr(cell, "__rich_console__") else visible(str(cell)) for cell in row))
    for index, column in enumerate(table.columns):
        column.overflow, column.justify = "fold", "right" if index in numbers else "left"
    with _writing():
        Console(markup=False, emoji=False, highlight=False).print(table)


def visible(text: str, kept: str = "") -> str:
    """Users' text must not steer the terminal, nor fail on one that lacks its characters."""
    escaped = "".join(repr(each)[1:-1] if ord(each) in _CONTROLS and each not in kept else each for each in text)
    return escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


@contextmanager
def _writing() -> Iterator[None]:
    """Flushes stdout, and names it in a failure. A reader that has left, as `head` does, ends the command quietly."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would otherwise fail again at exit, on what is still in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise FileError(f"stdout cannot be written: {error.strerror or error}") from error
