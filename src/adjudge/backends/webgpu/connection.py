"""Starting `worker.py`, calling it, and turning its failures into errors of ours."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from adjudge.errors import DeviceError

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("worker.py")))
_LAST_WORDS = 4096  # bytes of a dead worker's output that are searched for the cause
_DIED = "died"  # in the place of an error's class
_LOST = re.compile(r"device (is |was )?lost", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"MemoryError|not enough memory|out of memory", re.IGNORECASE)


class WorkerConnection:
    """One worker. `name` is what messages call its device."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - open until `close`
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"}
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=self._output, env=environment)
        except OSError as error:
            raise DeviceError(f"the process for {name} cannot be started: {error}") from None

    def call(self, method: str, *arguments: object) -> Any:
        """A method of the `Worker`. Raises MemoryError or DeviceError. A lost device stays lost."""
        with self._lock:
            if self._failure is None:
                problem, result = self._exchange(method, arguments)
                if problem is None:
                    return result
                if problem != _DIED and not _LOST.search(result):
                    if _OUT_OF_MEMORY.search(f"{problem} {result}"):
                        raise MemoryError
                    raise DeviceError(f"{self.name} failed: {_cause(result) or problem}; --device cpu works without it")
                self._failure = self._loss(_cause(result))
                self._process.kill()
            raise DeviceError(self._failure)

    def lost(self) -> str | None:
        """Also notices a worker that ended between calls."""
        status = self._process.poll()
        if self._failure is None and status is not None:
            return self._loss(f"its process ended with status {status}")
        return self._failure

    def close(self) -> None:
        """The driver frees what the process held."""
        self._process.kill()
        with suppress(OSError), self._output, self._process:
            pass

    def _loss(self, cause: str) -> str:
        return f"{self.name} was lost ({cause}); load the model again, or use --device cpu"

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> tuple[str | None, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            problem, result = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            status = self._process.wait()
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LAST_WORDS))
            words = self._output.read().decode(errors="replace")
            return _DIED, words if "Caused by:" in words else f"its process ended with status {status}"
        return problem, result


def _cause(message: str) -> str:
    """wgpu's messages lead from the call that failed down to the cause, which ends the paragraph."""
    chain = message.rpartition("Caused by:")[2].strip().partition("\n\n")[0]
    return chain.rpartition("\n")[2].strip()[:200]
