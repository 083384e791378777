"""The queue, clients that leave, faults and shutdown."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.bodies import OFFICIAL, ROUTES, TICKETS, assert_refused, official_fields, on_every_route
from tests.server.gated import POISON
from tests.server.process import ADJUDGE, Server, http_request, read_response, wait_until, with_short_timeout
from tests.support.recorded import assert_same_answer

pytestmark = pytest.mark.full  # each test starts processes


def claim(words, **fields):
    """The more words, the longer its row."""
    return {"claim": "a", "state": " the" * words, **fields}


def queue_up(server, stack, bodies):
    """In this order."""
    connections = []
    for depth, body in enumerate(bodies, 1):
        connections.append(stack.enter_context(server.begin("/v1/noul", body)))
        server.wait_for_queue(depth)
    return connections


def test_64_requests_at_once_each_get_their_own_answer(server):
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(lambda i: server.answer("/v1/systemone", TICKETS[i % 50]), range(64)))
    for i, reply in enumerate(replies):
        assert_same_answer(official_fields(reply["answers"]), OFFICIAL[i % 50]["answers"])


def test_past_the_queue_cap_every_route_says_to_retry_and_nothing_accepted_is_lost(gated):
    with gated("--queue-cap", 4) as server, ExitStack() as stack:
        with server.held():
            accepted = queue_up(server, stack, map(claim, range(3)))
            for response in *(server.post(*pair) for pair in on_every_route().items()), server.get("/ready"):
                assert assert_refused(response, 503, "--queue-cap is 4")["type"] == "overloaded"
                assert response.headers["Retry-After"] == "1"
            assert server.get("/health").status == 200
        assert [read_response(each).json["usage"]["state_tokens"] for each in accepted] == [0, 1, 2]
        assert [server.post(*pair).status for pair in on_every_route().items()] == [200] * len(ROUTES)
        assert server.get("/ready").status == 200


def test_more_clients_than_the_usual_limit_on_open_files_are_served(small):
    command = "sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *ADJUDGE, "serve"
    with Server(small, "--device", "cpu", command=command) as server, ExitStack() as stack:
        connections = [stack.enter_context(server.begin("/v1/noul", claim(1))) for _ in range(100)]
        assert {read_response(each).status for each in connections} == {200}


@pytest.mark.parametrize("padding", [0, 200_000], ids=["small bodies", "large bodies"])
def test_the_work_of_clients_that_left_is_dropped(gated, padding):
    with gated() as server, ExitStack() as stack:
        with server.held():
            with ExitStack() as leaving:
                queue_up(server, leaving, [claim(400 + i, unused=" " * padding) for i in range(10)])
            wait_until(lambda: server.metric("adjudge_in_flight") == 1)
            (staying,) = queue_up(server, stack, [claim(1)])
        tokens = read_response(staying).json["usage"]["input_tokens"]
        assert server.batches[1:] == [[tokens]]
        assert server.metric("adjudge_http_requests_total", status="499") >= 10
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])])
def test_the_policy_orders_the_queue(gated, policy, order):
    with gated("--policy", policy, "--max-batch-size", 1) as server, ExitStack() as stack:
        with server.held():
            queued = queue_up(server, stack, [claim(0, priority=5), claim(1), claim(2, priority=-1), claim(3)])
        lengths = [read_response(each).json["usage"]["input_tokens"] for each in queued]
        assert server.batches[1:] == [[lengths[i]] for i in order]


def test_queued_requests_share_a_batch_in_which_equal_rows_run_once(gated):
    # With this window, an engine that waited while it was idle would time the test out.
    with gated("--batch-window-ms", 60_000) as server, ExitStack() as stack:
        with server.held():
            queued = queue_up(server, stack, [claim(1), claim(2), claim(1)])
        first, second, third = (read_response(each).json for each in queued)
        assert server.batches[1:] == [[first["usage"]["input_tokens"], second["usage"]["input_tokens"]]]
        assert first["probability"] == third["probability"] == server.answer("/v1/noul", claim(1))["probability"]


def test_a_request_that_breaks_the_model_fails_alone_and_only_the_log_has_the_cause(gated):
    with gated() as server, ExitStack() as stack:
        with server.held():
            queued = queue_up(server, stack, [claim(1), {"claim": "a", "state": POISON}, claim(2)])
        before, broken, after = map(read_response, queued)
        assert len(server.batches[1]) == 3 and before.status == after.status == 200
        assert assert_refused(broken, 500)["type"] == "internal"
        assert b"secret" not in broken.body and "/secret/path fell over" in server.log
        body = {"states": [POISON, "late"], "questions": {"q": {"type": "noul"}}}
        broken, answered = server.answer("/v1/systemone/batch", body)["results"]
        assert broken["error"]["status"] == 500 and "answers" in answered


def test_a_free_replica_answers_while_another_is_busy(gated):
    with gated("--data-parallel", 2) as server, server.held(), server.begin("/v1/noul", claim(1)):
        wait_until(lambda: len(server.batches) == 2)


def test_pipelined_requests_wait_their_turn_past_the_upload_timeout(gated):
    def check(seconds):
        with gated("--upload-timeout", seconds) as server, server.connect() as connection:
            with server.held():
                connection.sendall(http_request("/v1/noul", claim(1)) + http_request("/v1/noul", claim(2))[:-1])
                with server.connect() as silent:
                    assert silent.recv(1) == b""  # so the timeout has passed
            replies = b"".join(iter(lambda: connection.recv(65536), b""))
        assert replies.startswith(b"HTTP/1.1 200") and b"HTTP/1.1 408" in replies

    with_short_timeout(check)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_closes_the_port_and_finishes_accepted_work(gated, number):
    def port_is_closed():
        with socket.socket() as attempt:
            return attempt.connect_ex(("127.0.0.1", server.port)) != 0

    with gated() as server, ExitStack() as stack, server.held() as first:
        accepted = [first, *queue_up(server, stack, map(claim, range(3)))]
        server.process.send_signal(number)
        wait_until(port_is_closed)
        server.release()
        assert [read_response(each).status for each in accepted] == [200] * 4
        assert server.process.wait(300) == 0
        assert server.log.count("POST /v1/noul 200") == 4 and "Traceback" not in server.log
