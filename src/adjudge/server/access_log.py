"""A line for each request, on stderr. It holds none of the request's text: no body, no query, no unknown path."""

import asyncio
import json
import re
import sys
import time
from contextlib import suppress
from functools import lru_cache

# Lines are written in groups, because `logging` and a system call for each would cost a tenth of a small request.
_FLUSH_SECONDS = 0.1


class AccessLog:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, request: str, status: int, seconds: float, model: str, error: str) -> None:
        """`request` is its id, client, method and route. `model` and `error` may be empty."""
        if not self._lines:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        stamp = _stamp(int(time.time()))
        notes = _note("model", model) + _note("error", error)
        self._lines.append(f"{stamp} {request} {status} {1000 * seconds:.1f}ms{notes}\n")

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        with suppress(OSError):  # a log that nobody reads any more must not stop the answers
            sys.stderr.write("".join(lines))
            sys.stderr.flush()


@lru_cache(256)
def _note(key: str, value: str) -> str:
    """A model is named after its folder, so its name may need quotes."""
    if not value:
        return ""
    return f" {key}={value if re.fullmatch(r'[-+.:@/a-zA-Z0-9_]+', value) else json.dumps(value)}"


@lru_cache(1)
def _stamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
