"""Bodies as clients really send them, and bodies past each limit."""

import gzip
import json
from contextlib import ExitStack

import pytest

from adjudge.server.body import zstd
from tests.server.bodies import QUESTIONS, ROUTES, STATE, TICKETS, assert_refused, on_every_route
from tests.server.process import Server, http_request, read_response, with_short_timeout

ROUTE = "/v1/systemone"
TEXT = json.dumps(TICKETS[0], ensure_ascii=False)
PLAIN = TEXT.encode()
MEBIBYTE = 2**20


def padded(size):
    return PLAIN + b" " * (size - len(PLAIN))


def nested(depth):
    """A body of that depth."""
    return b'{"questions": {}, "state": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.fixture(scope="module")
def strict(small):
    limits = "--max-body-bytes 4000 --max-depth 6 --max-questions 2 --max-options 3 --max-states 4"
    limits += " --max-input-tokens 100 --max-call-tokens 500"
    with Server(small, "--device", "cpu", "--allow-truncation", *limits.split()) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(b"\xef\xbb\xbf" + PLAIN, {}, id="BOM"),
        pytest.param(TEXT.encode("utf-16"), {}, id="UTF-16"),
        pytest.param(PLAIN, {"Content-Type": "text/plain"}, id="text"),
        pytest.param(PLAIN, {"Content-Type": "application/x-www-form-urlencoded"}, id="curl"),
        pytest.param(zstd.compress(PLAIN), {"Content-Encoding": "zstd"}, id="zstd"),
        pytest.param(zstd.compress(PLAIN[:9]) + zstd.compress(PLAIN[9:]), {"Content-Encoding": "zstd"}, id="frames"),
        pytest.param(gzip.compress(PLAIN), {"Content-Encoding": "GZIP"}, id="gzip"),
        pytest.param(PLAIN, {"Content-Encoding": "identity"}, id="identity"),
        pytest.param((PLAIN[:9], PLAIN[9:]), {}, id="chunked"),
        pytest.param(PLAIN, {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}, id="Java's offer of HTTP/2"),
        pytest.param(padded(MEBIBYTE), {}, id="at the limit"),
        pytest.param(zstd.compress(padded(MEBIBYTE)), {"Content-Encoding": "zstd"}, id="zstd at the limit"),
    ],
)
def test_each_spelling_of_a_body_has_the_same_answer(server, body, headers):
    assert server.answer(ROUTE, body, headers) == server.answer(ROUTE, PLAIN, {"Content-Type": "application/json"})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("body", "headers", "status", "fragment"),
    [
        pytest.param(b"", {}, 400, "empty", id="empty"),
        pytest.param(PLAIN[:-1], {}, 400, "invalid JSON", id="unfinished"),
        pytest.param(TEXT.encode("cp1252"), {}, 400, "UTF-8", id="cp1252"),
        pytest.param(b"3", {}, 400, "object", id="a number"),
        pytest.param(b'{"state": 1, "state": 2}', {}, 400, "'state' appears twice", id="a key twice"),
        pytest.param(b"[" + b"9" * 5000 + b"]", {}, 400, "invalid JSON", id="a huge number"),
        pytest.param(nested(65), {}, 400, "64 levels", id="deep"),
        pytest.param(b"[" * MEBIBYTE, {}, 400, "64 levels", id="bottomless"),
        pytest.param(padded(MEBIBYTE + 1), {}, 413, "1,048,576 bytes", id="large"),
        pytest.param((padded(MEBIBYTE), b" "), {}, 413, "1,048,576 bytes", id="large and chunked"),
        pytest.param(zstd.compress(padded(MEBIBYTE + 1)), {"Content-Encoding": "zstd"}, 413, "decompressed", id="zstd"),
        pytest.param(PLAIN, {"Content-Encoding": "zstd"}, 400, "not valid zstd", id="not zstd"),
        pytest.param(gzip.compress(PLAIN)[:-9], {"Content-Encoding": "gzip"}, 400, "not valid gzip", id="cut gzip"),
        pytest.param(PLAIN, {"Content-Encoding": "br"}, 415, "'br'", id="brotli"),
        pytest.param(PLAIN, {"Content-Type": "multipart/form-data; boundary=x"}, 415, "text only", id="multipart"),
    ],
)
def test_a_bad_body_is_refused_alike_on_every_route(server, route, body, headers, status, fragment):
    assert_refused(server.post(route, body, headers), status, fragment)


def test_nan_is_refused_and_the_deepest_body_is_not(server):
    assert_refused(server.post(ROUTE, b'{"state": NaN, "questions": {}}'), 400, '"state" holds NaN')
    assert server.post(ROUTE, nested(64)).status == 200


def test_huge_bodies_are_refused_in_bounded_memory(small):
    block = b" " * 2**24
    with Server(small, "--device", "cpu") as server:
        server.answer(ROUTE, PLAIN)
        before = server.memory("VmHWM")
        for name, compress in ("zstd", zstd.compress), ("gzip", gzip.compress):  # a gibibyte each
            assert_refused(server.post(ROUTE, compress(block) * 63, {"Content-Encoding": name}), 413, "decompressed")
        assert_refused(server.post(ROUTE, (block,) * 8), 413)
        assert_refused(server.post(ROUTE, b"[" * MEBIBYTE), 400)
        assert_refused(server.post("/v1/noul", {"claim": "a", "state": "a1" * 500_000}), 400, "--max-input-tokens")
        assert server.memory("VmHWM") - before < 60


def test_refused_and_abandoned_bodies_are_freed_at_once(gated):
    large = {"unused": ["a" * 1000] * 1000}
    with gated("--max-input-tokens", 60) as server, server.held():
        before = server.memory()
        for _ in range(40):
            assert server.post("/v1/noul", large | {"claim": "a", "state": "late " * 100}).status == 400
            with server.begin("/v1/noul", large | {"claim": "a"}):
                server.wait_for_queue(1)
            server.wait_for_queue(0)
        assert server.memory() - before < 30  # either kind, if it were kept, would add 80


def test_a_declared_size_is_refused_before_the_body_is_sent(server):
    with server.connect() as connection:
        connection.sendall(b"POST /v1/noul HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 999999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_headers_and_broken_http_are_refused(server):
    cookie = b"Cookie: " + b"a" * 66_000
    for ending in b"", b"\r\n\r\n":
        with server.connect() as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\n" + cookie + ending)
            assert_refused(read_response(connection), 431, "65,536 bytes")
    with server.connect() as connection:
        connection.sendall(b"POST /v1/noul HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(b"0\r\n" + cookie)  # a trailer
        assert_refused(read_response(connection), 431)
    for broken in b"\x16\x03\x01 a TLS greeting", b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n":
        with server.connect() as connection:
            connection.sendall(broken)
            assert_refused(read_response(connection), 400, "HTTP/1.1")


def test_the_default_limits_on_questions_and_options(server):
    def choice(count):
        return {"q": {"type": "choice", "criteria": list(map(str, range(count)))}}

    body = {"state": "", "max_len": 2048, "head_max_len": 2000}
    assert len(server.answer(ROUTE, body | {"questions": choice(255)})["answers"]["q"]["probabilities"]) == 255
    assert_refused(server.post(ROUTE, body | {"questions": choice(256)}), 400, "256 options", "--max-options is 255")
    questions = {str(i): {"type": "noul", "instructions": "a"} for i in range(401)}
    assert_refused(server.post(ROUTE, body | {"questions": questions}), 400, "401 questions", "--max-questions is 400")
    del questions["0"]
    assert len(server.answer(ROUTE, body | {"questions": questions})["answers"]) == 400


@pytest.mark.parametrize(
    ("route", "change", "status", "flag"),
    [
        (ROUTE, {"unused": " " * 4000}, 413, "--max-body-bytes"),
        (ROUTE, {"unused": [[[[[[]]]]]]}, 400, "--max-depth"),
        (ROUTE, {"questions": QUESTIONS | {"third": {"type": "noul"}}}, 400, "--max-questions"),
        ("/v1/decisions", {"questions": [{}] * 3}, 400, "--max-questions"),
        ("/v1/score", {"levels": list("abcd")}, 400, "--max-options"),
        ("/v1/systemone/batch", {"states": [STATE] * 5}, 400, "--max-states"),
        ("/v1/systemone/batch", {"states": [STATE] * 4}, 400, "--max-call-tokens"),
        ("/v1/noul", {"state": "a1" * 40, "max_len": 60}, 400, "--max-input-tokens"),
        ("/v1/noul", {"state": "a1" * 1000}, 400, "--max-input-tokens"),
    ],
)
def test_each_limit_is_a_flag(strict, route, change, status, flag):
    assert strict.post(route, on_every_route()[route]).status == 200
    assert_refused(strict.post(route, on_every_route()[route] | change), status, flag)


def test_a_slow_upload_times_out_and_an_idle_connection_does_not(small):
    request = http_request("/v1/noul", {"claim": "a"})

    def check(seconds):
        with Server(small, "--device", "cpu", "--upload-timeout", seconds) as server, ExitStack() as stack:
            kept, body, head, silent = (stack.enter_context(server.connect()) for _ in range(4))
            kept.sendall(request)
            body.sendall(request[:-1])
            head.sendall(request[:20])
            assert read_response(kept).status == 200
            assert_refused(read_response(body), 408, "--upload-timeout")
            assert body.recv(1) == head.recv(1) == silent.recv(1) == b""
            kept.sendall(request)
            assert read_response(kept).status == 200

    with_short_timeout(check)
