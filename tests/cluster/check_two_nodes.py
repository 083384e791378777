"""`serve --ray` and `batch --ray` on two nodes, beside one process. test_isolated.py runs this in a namespace."""

import gzip
import http.client
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from tests.cluster.nodes import ADDRESS, HEAD, WORKER, titled
from tests.server.bodies import QUESTIONS, assert_refused, on_encoder_routes, on_every_route
from tests.server.process import Server, http_request, read_response, wait_until
from tests.support.commands import COMMAND, adjudge
from tests.support.decoders import random_decoder
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import TEXTS, pooling, sentence_folder
from tests.tables import helpers
from tests.training.helpers import labelled, write_csv

KEY = {"Authorization": "Bearer secret"}
FLAGS = "--threads", 1, "--decimals", 17, "--api-key", "secret", "--max-body-bytes", 50_000
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True, "seed": 1}
ENDLESS = HELLO | {"stream": True, "n": 64}
REPLICA, POOL = "ray::ServeReplica", "ray::MapWorker(MapBatches(_Replica)).submit"
PATIENCE = 300  # seconds, for a process of Ray's to start on a busy machine


class Keyed(Server):
    def request(self, method, path, body=None, headers=None):
        return super().request(method, path, body, KEY if headers is None else headers)


def timeless(content):
    if isinstance(content, dict):
        varying = ("id", "created", "created_at", "latency_ms", "elapsed_ms", "cached_tokens")
        return {key: timeless(value) for key, value in content.items() if key not in varying}
    return [timeless(each) for each in content] if isinstance(content, list) else content


def events(body):
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]


def open_stream(server):
    """A stream that is under way, and far from its end."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", CHAT, json.dumps(ENDLESS), KEY)
    response = connection.getresponse()
    assert response.readline().startswith(b"data: {")
    return connection, response


class TestServing:
    """The last test ends the server that they share."""

    @pytest.fixture(scope="class")
    @staticmethod
    def models(small, tmp_path_factory):
        root = tmp_path_factory.mktemp("served")
        encoders = sentence_folder(root / "embedder", pooling()), random_encoder(root / "reranker", labels=["LABEL_0"])
        return small, random_decoder(root / "writer", max_position_embeddings=4096), *encoders

    @pytest.fixture(scope="class")
    @staticmethod
    def alone(models):
        with Keyed(*models, *FLAGS, "--device", "cpu") as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def spread(models, nodes):
        with Keyed(*models, *FLAGS, "--ray", ADDRESS, "--replicas", 2) as server:
            yield server

    def test_both_nodes_give_the_answers_of_one_process(self, alone, spread):
        calls = [call for number in range(8) for call in on_every_route(f"Order {number} is late.").items()]
        calls += [(CHAT, HELLO | {"max_tokens": 8}), ("/v1/completions", {"prompt": "Hello", "seed": 2})]
        calls += [("/v1/responses", {"input": "Hello", "seed": 3, "max_output_tokens": 8})]
        calls += on_encoder_routes(TEXTS).items()
        with ThreadPoolExecutor(8) as clients:
            answers = list(clients.map(lambda call: spread.answer(*call), calls))
        assert timeless(answers) == timeless([alone.answer(*call) for call in calls])
        counts = [spread.metric("adjudge_requests_total", node=node) for node in (HEAD, WORKER)]
        assert min(counts) > 0 and sum(counts) == alone.metric("adjudge_requests_total")
        assert spread.metric("adjudge_http_requests_total", route="/v1/noul", status="200") == 8

    def test_other_routes_and_refusals_are_those_of_one_process(self, alone, spread):
        packed = gzip.compress(json.dumps({"claim": "It is late."}).encode())
        for status, *request in [
            *((200, "GET", path) for path in ("/health", "/ready", "/v1/models", "/v1/models/writer", "/openapi.json")),
            (200, "GET", "/health", None, {}),
            (200, "GET", "/info?model=reranker"),
            (200, "POST", "/tokenize", {"inputs": "Hello"}),
            (400, "POST", "/predict", {"inputs": ""}),
            (200, "POST", "/v1/noul", packed, KEY | {"Content-Encoding": "gzip"}),
            (400, "POST", "/v1/noul", b"{"),
            (400, "POST", "/v1/noul", {"claim": "It is late.", "state": "word " * 3000}),
            (400, "POST", CHAT, HELLO | {"stream": True, "temperature": -1}),
            (401, "POST", "/v1/noul", {"claim": "It is late."}, {}),
            (401, "GET", "/metrics", None, {}),
            (404, "GET", "/v1/models/absent"),
            (404, "GET", "/absent"),
            (405, "GET", "/v1/noul"),
            (413, "POST", "/v1/noul", b" " * 50_001),
            (415, "POST", "/v1/noul", b"{}", KEY | {"Content-Encoding": "br"}),
            (424, "POST", "/embed", {"inputs": "Hello", "model": "small"}),
        ]:
            ours, theirs = spread.request(*request), alone.request(*request)
            assert (ours.status, timeless(ours.json)) == (status, timeless(theirs.json))
            assert ours.headers.keys() == theirs.headers.keys()
        assert spread.get("/", {}).body == alone.get("/", {}).body

    def test_a_stream_has_the_same_text_and_ends_when_its_client_leaves(self, alone, spread):
        body = spread.post(CHAT, HELLO | {"max_tokens": 20, "stream": True}).body
        text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events(body))
        assert text == alone.answer(CHAT, HELLO | {"max_tokens": 20})["choices"][0]["message"]["content"]
        assert body.endswith(b"data: [DONE]\n\n")
        for part in open_stream(spread):
            part.close()
        wait_until(lambda: not spread.metric("adjudge_running_sequences") + spread.metric("adjudge_in_flight"))
        assert spread.metric("adjudge_generation_tokens_total", kind="completion") < 64 * 2000

    def test_a_replica_that_is_killed_costs_only_retryable_errors(self, alone, spread, nodes):
        bodies = [{"state": f"Order {number} is late. " * 9, "questions": QUESTIONS} for number in range(16)]
        right = [alone.answer("/v1/systemone", body) for body in bodies]
        numbers, statuses, began, done = count(), [], {}, threading.Event()

        def client():
            while not done.wait(0.05):  # which leaves the replacement some of the cores
                began[threading.get_ident()] = time.monotonic()
                response = spread.post("/v1/systemone", bodies[index := next(numbers) % len(bodies)])
                if response.status == 200:
                    assert response.json == right[index]
                else:
                    assert_refused(response, 503, "replica")
                    assert response.headers["retry-after"] == "1"
                statuses.append(response.status)

        replicas = {node: titled(process, REPLICA) for node, process in nodes.items()}  # while they are idle
        assert all(replicas.values()), [each.cmdline() for node in nodes.values() for each in titled(node, "ray::")]
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(client) for _ in range(4)]
            try:
                wait_until(lambda: len(statuses) > 20)
                connection, stream = open_stream(spread)
                node = max(nodes, key=lambda node: spread.metric("adjudge_running_sequences", node=node))
                [victim] = replicas[node]
                victim.suspend()  # so that requests are on their way to it when it dies
                wait_until(lambda: time.monotonic() - min(began.values()) > 1)
                victim.kill()
                assert events(stream.read())[-1]["error"]["status"] == 503
                connection.close()
                assert spread.get("/ready").status == 200
                wait_until(lambda: done.wait(0.5) or spread.metric("adjudge_requests_total", node=node), PATIENCE)
            finally:
                done.set()
            for each in clients:
                each.result()
        # Ray resends what the victim had not yet accepted, so only the stream is certain to fail.
        assert statuses[-1] == 200 and not victim.is_running()

    def test_sigterm_finishes_what_was_accepted_and_leaves_nothing_on_the_cluster(self, spread, nodes):
        body = json.dumps(HELLO | {"max_tokens": 500}).encode()
        with spread.connect() as connection:
            connection.sendall(http_request(CHAT, body, "Authorization: Bearer secret\r\n"))
            assert spread.get("/health").status == 200
            spread.process.terminate()
            assert read_response(connection).json["usage"]["completion_tokens"] == 500
        assert spread.process.wait(PATIENCE) == 0
        wait_until(lambda: not any(titled(node, "ray::Serve") for node in nodes.values()))
        greeting, *_, last = spread.log.splitlines()
        assert "2 replicas of 1 CPU" in greeting and " req_" in last and "Traceback" not in spread.log


def test_a_table_survives_an_interruption_and_a_killed_worker(small, nodes, private, monkeypatch):
    """The worker node can read neither the table nor the calibration."""
    monkeypatch.chdir(private)
    texts = helpers.example_texts()
    rows = [{"id": i, "text": f"{i} {texts[i % len(texts)]}"} if i % 100 else {"id": i} for i in range(1500)]
    helpers.write("in.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    flags = [small, "in.jsonl", "--questions", helpers.EXAMPLES / "questions.json", "--threads", "1"]
    adjudge("calibrate", small, helpers.EXAMPLES / "labelled.csv", *flags[2:], "--output", "fit.json")
    flags += ["--calibration", "fit.json", "--output"]
    assert "15 rows could not be answered" in adjudge("batch", *flags, "whole.csv").stderr

    with subprocess.Popen([*COMMAND, "batch", *flags, "out.csv"]) as first:
        wait_until(lambda: (state := Path("out.csv.resume")).exists() and state.stat().st_size > 2000)
        first.kill()
    command = [*COMMAND, "batch", *flags, "out.csv", "--resume", "--json", "--ray", ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as second:
        held = {}

        def hold_both():
            """In mid-chunk, or the first to start could finish the table alone."""
            assert second.poll() is None, second.stderr.read()
            for node in nodes.keys() - held.keys():
                for process in titled(nodes[node], POOL):
                    process.suspend()
                    held[node] = process
            return len(held) == len(nodes)

        wait_until(hold_both, PATIENCE)
        held[WORKER].kill()
        held[HEAD].resume()
        out, log = second.communicate(timeout=PATIENCE)
    print(log)
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert 0 < json.loads(out)["resumed"] < 750
    assert "Traceback" not in log and " INFO " not in log and "15 rows could not be answered" in log


def test_a_trained_model_decides_a_table_as_in_one_process(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = Path(__file__).parents[1] / "data/stored/trained-1/on-embedder"
    flags = [trained, write_csv("in.csv", labelled(30, seed=1), ("text", "truth")), "--threads", "1", "--output"]
    for done in adjudge("batch", *flags, "one.csv"), adjudge("batch", *flags, "ray.csv", "--ray", ADDRESS):
        assert done.returncode == 0, done.stderr
    assert "label_review" in Path("ray.csv").read_text()
    assert Path("ray.csv").read_bytes() == Path("one.csv").read_bytes()
