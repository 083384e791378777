"""Clients that read late, slowly or never."""

import asyncio
import json
import re
import socket
import time
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import pytest

from adjudge.errors import AdjudgeError
from adjudge.server.clients import Clients
from adjudge.server.config import Limits, ServerConfig
from adjudge.server.run import run
from adjudge.settings import Settings
from tests.server.bodies import assert_refused
from tests.server.process import HOST, Server, http_request, read_response, wait_until, with_short_timeout

NAME, STATES = "q" * 100_000, 160  # each result repeats the name, so the reply has 16 MB: more than sockets hold
LARGE = {"states": ["late"] * STATES, "questions": {NAME: {"type": "noul", "instructions": "It is late."}}}
CLAIM = {"claim": "a"}
NEVER = 3600


def narrow(server):
    """A connection whose kernel takes little of a reply that nobody reads."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    connection.settimeout(300)
    connection.connect((HOST, server.port))
    return connection


def stalled(server, headers="", then=b""):
    """A connection on which a large reply has begun to arrive."""
    connection = narrow(server)
    connection.sendall(http_request("/v1/systemone/batch", LARGE, headers) + then)
    assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    return connection


@pytest.fixture(scope="module")
def patient(small):
    with Server(small, "--device", "cpu", "--queue-cap", 4, "--write-timeout", NEVER) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("ending", ["reads", "leaves"])
def test_an_unsent_reply_counts_towards_the_queue_cap(patient, ending):
    with stalled(patient) as connection:
        wait_until(lambda: patient.metric("adjudge_in_flight") >= 4)
        assert_refused(patient.post("/v1/noul", CLAIM), 503, "--queue-cap")
        assert (patient.get("/ready").status, patient.get("/health").status) == (503, 200)
        if ending == "reads":
            assert len(read_response(connection).json["results"]) == STATES
    wait_until(lambda: patient.metric("adjudge_in_flight") == 0)
    assert patient.post("/v1/noul", CLAIM).status == 200


def test_pipelined_requests_are_all_answered_in_order(patient):
    ids = [f"id{number}" for number in range(300)]
    bodies = [CLAIM | {"model": "m" * (70_000 if number % 100 == 50 else 1)} for number in range(len(ids))]
    requests = [
        http_request("/v1/noul", body, f"X-Request-Id: {name}\r\n") for body, name in zip(bodies, ids, strict=True)
    ]
    with patient.connect() as connection:
        connection.sendall(b"".join(requests) + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = b"".join(iter(lambda: connection.recv(65_536), b"")).decode()
    assert re.findall(r"\nx-request-id: (id\d+)", replies) == ids
    assert replies.count("HTTP/1.1 200") == len(ids) + 1


def test_a_flood_of_pipelined_requests_is_not_read_ahead(patient):
    def answered():
        return patient.metric("adjudge_http_requests_total", route="/playground.js")

    before = patient.memory()
    with narrow(patient) as connection:
        connection.setblocking(False)
        start = answered()
        flood = memoryview(b"GET /playground.js HTTP/1.1\r\n\r\n" * 500_000)
        for wanted in range(1, 50):  # each reply is a chance for the server to read more
            with suppress(BlockingIOError):
                flood = flood[connection.send(flood) :]
            while answered() < start + wanted:
                with suppress(BlockingIOError):
                    connection.recv(2**20)
        assert patient.memory() - before < 20  # parsed, the requests would take 800
    wait_until(lambda: patient.metric("adjudge_in_flight") == 0)


def test_a_client_that_reads_nothing_is_dropped_however_its_connection_would_end(small):
    def check(seconds):
        kinds = [{}, {"headers": "Connection: close\r\n"}, {"then": http_request("/v1/noul", CLAIM) * 3}]
        with Server(small, "--device", "cpu", "--write-timeout", seconds) as server, ExitStack() as stack:
            connections = [stack.enter_context(stalled(server, **kind)) for kind in kinds]
            wait_until(lambda: server.log.count("(--write-timeout)") >= len(kinds))
            wait_until(lambda: server.metric("adjudge_in_flight") == 0)
            for connection in connections:
                with suppress(ConnectionResetError):
                    assert sum(map(len, iter(lambda: connection.recv(2**20), b""))) < STATES * len(NAME)  # noqa: B023
            assert server.log.count("(--write-timeout)") == len(kinds) and "Traceback" not in server.log

    with_short_timeout(check)


@pytest.mark.verify
def test_a_slow_reader_gets_a_reply_that_takes_longer_than_the_write_timeout(small):
    with Server(small, "--device", "cpu", "--write-timeout", 10) as server:
        with stalled(server, "Connection: close\r\n") as connection, connection.makefile("rb") as file:
            reply = b""
            while part := file.read(2**20):
                reply += part
                time.sleep(1)
        assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["results"]) == STATES


def test_at_the_drains_deadline_requests_get_503_and_the_server_exits(gated):
    with gated("--drain-timeout", 0.2, "--write-timeout", NEVER) as server, stalled(server):
        with server.held() as running, server.begin("/v1/noul", CLAIM) as queued:
            server.wait_for_queue(1)
            server.process.terminate()
            for connection in running, queued:
                assert_refused(read_response(connection), 503, "--drain-timeout")
        assert server.process.wait(300) == 0 and "Traceback" not in server.log


def test_a_sweep_that_comes_late_still_leaves_time_for_the_503s():
    async def main():
        clients.add(client)
        clients._drain_deadline = asyncio.get_running_loop().time() - NEVER
        clients._sweep()
        assert client.interrupt.called and not client.drop.called

    clients, client = Clients(Limits(), hold=None), Mock(stalled_seconds=lambda now: 0)
    asyncio.run(main())


@pytest.mark.parametrize(
    ("part", "name"), [("HttpToolsProtocol.shutdown", "shutdown"), ("RequestResponseCycle.__init__", "disconnected")]
)
def test_a_uvicorn_that_lacks_a_private_part_is_refused_before_loading(monkeypatch, tmp_path, part, name):
    target = f"uvicorn.protocols.http.httptools_impl.{part}"
    if part.endswith("__init__"):
        monkeypatch.setattr(target, lambda self: None)
    else:
        monkeypatch.delattr(target)
    with pytest.raises(AdjudgeError, match=rf"cannot run on uvicorn .* has no {name}"):
        run([(str(tmp_path / "absent"), None)], (), Settings(), ServerConfig(port=0))
