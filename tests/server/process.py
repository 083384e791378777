"""A real `adjudge serve` on a free loopback port, and a plain client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
ADJUDGE = (sys.executable, "-m", "adjudge")
PATIENCE = 300  # seconds. It only ends a test that would hang


@dataclass
class Response:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def wait_until(condition, seconds=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def with_short_timeout(check):
    """Runs `check(seconds)`, which gives a server that timeout and must at times beat it.

    A busy machine may be too slow for that, and gets longer ones. A fault in the server fails with all of them.
    """
    for seconds in 0.3, 3:
        with suppress(AssertionError, ConnectionError):
            return check(seconds)
    return check(30)


def read_response(connection):
    """The next reply on a socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Response(response.status, response.headers, response.read())


def http_request(path, body, headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{headers}\r\n".encode() + body


class Server:
    def __init__(self, *arguments, command=(*ADJUDGE, "serve"), env=None):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments), "--port", "0"],
                stdin=subprocess.PIPE,
                stderr=log,
                env=inherited | (env or {}),
                cwd=Path(__file__).parents[2],
            )
        try:
            self.port = int(wait_until(self._announced)[1])
        except BaseException:
            self.__exit__()
            raise
        self.url = f"http://{HOST}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return socket.create_connection((HOST, self.port), timeout=PATIENCE)

    def begin(self, path, body):
        """A socket on which the request has been sent."""
        (connection := self.connect()).sendall(http_request(path, body))
        return connection

    def request(self, method, path, body=None, headers=None):
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def answer(self, path, body, headers=None):
        response = self.post(path, body, headers)
        assert response.status == 200, response.body
        return response.json

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def memory(self, field="VmRSS"):
        """In MiB. `VmHWM` is the peak."""
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    def _announced(self):
        found = re.search(rf"at http://{HOST}:(\d+)\n", self.log)
        assert found or self.process.poll() is None, self.log
        return found
