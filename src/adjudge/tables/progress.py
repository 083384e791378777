"""How far a run over many rows has come, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_LOG_SECONDS = 10


@contextmanager
def progress_line() -> Iterator[Callable[[int, int], None]]:
    """A line that is redrawn on a terminal or in a notebook, and added to a log now and then."""
    live = sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))
    first: int | None = None
    start = shown = 0.0

    def show(done: int, total: int) -> None:
        nonlocal first, start, shown
        now = time.monotonic()
        if first is None:
            first, start, shown = done, now, now
        elif now - shown < (0.2 if live else _LOG_SECONDS):
            return
        shown, line = now, f"{done:,} of {total:,} rows ({done / max(total, 1):.0%})"
        if done > first:
            rate = (done - first) / (now - start)
            line += f", {rate:,.1f} a second, about {duration((total - done) / rate)} left"
        if live or done > first:
            with suppress(OSError):  # a log that nobody reads any more must not end the run
                print(f"\r{line:<78}" if live else line, end="" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if live:
            print(f"\r{'':<78}\r", end="", file=sys.stderr)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
