"""The application under other ASGI servers."""

import asyncio
import json
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from adjudge.server.exchange import Endpoint, Front, Reply
from adjudge.server.hosting import Hosted
from tests.server.bodies import QUESTIONS, STATE, assert_refused, on_every_route
from tests.server.gated import GatedServer
from tests.server.process import http_request, read_response, wait_until
from tests.support.decoders import random_decoder


@pytest.fixture(scope="module", params=[pytest.param("hypercorn", marks=pytest.mark.full), "uvicorn"])
def host(request):
    return request.param


def command_of(host):
    return sys.executable, "-m", "tests.server.hosted", host, "serve"


@pytest.fixture(scope="module")
def hosted(host, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    command = command_of(host)
    flags = "--device", "cpu", "--threads", 1, "--decimals", 17
    with GatedServer(folder / "gate", small, random_decoder(folder / "writer"), *flags, command=command) as server:
        server.prefix = "/judge" if host == "uvicorn" else ""
        yield server
        assert "Traceback" not in server.log and "ifespan" not in server.log


def test_every_route_answers(hosted, model):
    for path, body in on_every_route().items():
        hosted.answer(hosted.prefix + path, body)
    for path in "/", "/health", "/ready", "/metrics", "/v1/models", "/v1/models/", "/v1/models/small":
        assert hosted.get(hosted.prefix + path).status == 200
    answers = hosted.answer("/v1/systemone", {"state": STATE, "questions": QUESTIONS})["answers"]
    assert answers["too_late"]["noul"] == model.decide(STATE, QUESTIONS).answers["too_late"].noul
    assert_refused(hosted.get(f"{hosted.prefix}/absent"), 404)


def test_a_stream_has_the_text_of_a_whole_reply(hosted):
    body = {"prompt": "Hello", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    *events, last, _ = hosted.post("/v1/completions", body | {"stream": True}).body.split(b"\n\n")
    text = "".join(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events)
    assert (text, last) == (hosted.answer("/v1/completions", body)["choices"][0]["text"], b"data: [DONE]")


def test_the_work_of_a_client_that_left_is_dropped(hosted):
    with hosted.held():
        with hosted.begin("/v1/noul", {"claim": "a"}):
            hosted.wait_for_queue(1)
        hosted.wait_for_queue(0)
    wait_until(lambda: hosted.metric("adjudge_http_requests_total", status="499"))


def test_a_slow_upload_times_out(host, small, tmp_path):
    flags = "--device", "cpu", "--upload-timeout", 0.1
    with (
        GatedServer(tmp_path / "gate", small, *flags, command=command_of(host)) as server,
        server.connect() as connection,
    ):
        connection.sendall(http_request("/v1/noul", {"claim": "a"})[:-1])
        assert_refused(read_response(connection), 408, "--upload-timeout")


def test_a_host_whose_send_raises_for_a_client_that_left_ends_the_stream():
    """ASGI 2.4 allows that, and no host has to give a scope any state."""

    async def endless():
        try:
            while True:
                yield b"data"
                await asyncio.sleep(0)
        finally:
            stream.closed = True

    async def handler(_):
        return Reply(b"", rest=endless())

    async def send(_):
        raise BrokenPipeError

    stream, replies = SimpleNamespace(closed=False), Counter()
    app = Hosted(Endpoint(Front(None, replies, None), "/", "GET", handler), 10, None)
    asyncio.run(app({"type": "http", "method": "GET", "headers": []}, None, send))
    assert stream.closed and replies == {("/", 499): 1}
