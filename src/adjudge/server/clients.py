"""All open connections together: what their unsent replies hold, and the deadlines for writing and for draining."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Protocol

from adjudge.errors import ClosedError
from adjudge.server.config import Limits

_SWEEP_SECONDS = 0.25
_DRAINING_WRITE_SECONDS = 5  # Docker kills a container 10 s after its SIGTERM
_FAREWELL_SECONDS = 1  # for the 503s of the drain's deadline to leave

_log = logging.getLogger(__name__)


class Client(Protocol):
    def stalled_seconds(self, now: float) -> float: ...
    def interrupt(self, error: Exception) -> None: ...
    def drop(self) -> None: ...


class Clients:
    """One sweep checks every deadline, so a reply costs no timer of its own."""

    def __init__(self, limits: Limits, hold: Callable[[int], None]) -> None:
        """`hold` takes that many places under `--queue-cap`, or gives them back if it is negative."""
        self.limits, self.hold = limits, hold
        self._open: set[Client] = set()
        self._sweeping = False
        self._drain_deadline = self._farewell_deadline = math.inf

    def add(self, client: Client) -> None:
        self._open.add(client)
        if not self._sweeping:
            self._schedule_sweep()

    def remove(self, client: Client) -> None:
        self._open.discard(client)

    def drain(self) -> None:
        """The first call starts the time that accepted requests have left."""
        now = asyncio.get_running_loop().time()
        self._drain_deadline = min(self._drain_deadline, now + self.limits.drain_timeout)

    def _schedule_sweep(self) -> None:
        self._sweeping = bool(self._open)
        if self._sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._schedule_sweep()
        now, patience = asyncio.get_running_loop().time(), self.limits.write_timeout
        if self._drain_deadline < math.inf:
            patience = min(patience, _DRAINING_WRITE_SECONDS)
        for client in list(self._open):
            if client.stalled_seconds(now) > patience:
                _log.warning("dropped a client that read none of its reply for %g s (--write-timeout)", patience)
                client.drop()
            elif now > self._drain_deadline:
                client.interrupt(ClosedError("the server stopped before this request ended (--drain-timeout)"))
                # It counts from the first 503s, so that they leave even if this sweep is late.
                self._farewell_deadline = min(self._farewell_deadline, now + _FAREWELL_SECONDS)
                if now > self._farewell_deadline:
                    client.drop()
