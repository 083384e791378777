"""What an operator relies on: the key, CORS, ids, logs, metrics and clear failures at the start."""

import re
import subprocess
import sys

import pytest

from tests.server.bodies import OFFICIAL, ROUTES, TICKETS, assert_refused, on_every_route
from tests.server.process import Server, wait_until
from tests.support.commands import adjudge
from tests.support.decoders import random_decoder

KEY = {"Authorization": "Bearer s3cret"}
PAGE = "https://app.example.com"
CLAIM = {"claim": "a"}


@pytest.fixture(scope="module")
def guarded(small):
    flags = "--device", "cpu", "--cors-origin", PAGE, "--no-access-log"
    with Server(small, *flags, env={"ADJUDGE_API_KEY": "s3cret"}) as server:
        yield server


@pytest.mark.parametrize("header", [None, "Bearer s3cre", "Bearer s3crets", "Basic s3cret", "s3cret", "Bearer \xe9"])
def test_the_key_guards_all_but_the_probes(guarded, header):
    headers = {"Authorization": header} if header else {}
    for route in ROUTES:
        assert_refused(guarded.post(route, CLAIM, headers), 401, "API key")
    for route in "/v1/models", "/v1/models/small", "/metrics", "/openapi.json", "/absent":
        assert guarded.get(route, headers).headers["WWW-Authenticate"] == "Bearer"
    assert (
        set(guarded.get("/health", headers).json) == set(guarded.get("/ready", headers).json) == {"status", "version"}
    )


def test_the_right_key_opens_every_route_and_is_never_logged(guarded):
    assert {guarded.post(*pair, KEY).status for pair in on_every_route().items()} == {200}
    assert guarded.get("/health", {"Authorization": "bearer s3cret"}).json["loaded"] == ["small"]
    assert guarded.get("/openapi.json", KEY).json["paths"]["/v1/noul"]["post"]["security"] == [{"key": []}]
    assert len(guarded.log.splitlines()) == 1 and "s3cret" not in guarded.log


def test_the_key_of_a_laya_serve_deployment_is_kept(small):
    with Server(small, "--device", "cpu", env={"LAYA_API_KEY": "s3cret"}) as server:
        assert [server.post("/v1/noul", CLAIM, headers).status for headers in ({}, KEY)] == [401, 200]


def test_cors_is_off_until_an_origin_is_named(server, guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}

    def allowed(where, origin):
        responses = (
            where.request("OPTIONS", "/v1/noul", None, asking | {"Origin": origin}),
            where.post("/v1/noul", CLAIM, KEY | {"Origin": origin}),
            where.post("/v1/noul", {}, {"Origin": origin}),
        )
        return {response.headers["Access-Control-Allow-Origin"] for response in responses}

    assert allowed(guarded, PAGE) == {PAGE}
    assert allowed(guarded, "https://other.example.com") == allowed(server, PAGE) == {None}


def test_every_reply_has_its_own_id_unless_the_client_gave_a_safe_one(server):
    responses = [
        server.post("/v1/noul", CLAIM),
        server.post("/v1/noul", {}),
        server.get("/absent"),
        server.get("/health"),
    ]
    ids = [response.headers["x-request-id"] for response in responses]
    assert len(set(ids)) == 4 and ids == [response.headers["x-typesafe-request-id"] for response in responses]
    assert server.get("/health", {"X-Request-Id": "trace-7"}).headers["x-request-id"] == "trace-7"
    for unsafe in "a b", "<b>", "\xe9", "a" * 129:
        assert server.get("/health", {"X-Request-Id": unsafe}).headers["x-request-id"].startswith("req_")


def test_server_timing_splits_a_requests_time(server):
    headers = server.post("/v1/systemone", TICKETS[0]).headers
    times = {name: float(value) for name, value in re.findall(r"(\w+);dur=([\d.]+)", headers["Server-Timing"])}
    assert 0 < times["inference"] <= times["inference"] + times["queue"] <= times["total"] + 0.02
    assert float(headers["X-Inference-Time-Ms"]) == times["inference"]


def test_neither_log_nor_metrics_hold_a_users_text(server):
    secret = "hunter2"
    server.post(f"/v1/systemone?{secret}", {"state": secret, "model": secret, "questions": {secret: {"type": secret}}})
    server.get(f"/{secret}%0Aforged")
    server.get(f"/v1/models/{secret}")
    last = server.post("/v1/noul", {"claim": secret}, {"User-Agent": secret}).headers["x-request-id"]
    wait_until(lambda: last in server.log)
    assert re.search(
        rf"^\d{{4}}-\S+Z {last} 127.0.0.1 POST /v1/noul 200 [\d.]+ms model=tiny$", server.log, re.MULTILINE
    )
    assert secret not in server.log + server.get("/metrics").body.decode()


def test_metrics_count_what_was_served(server):
    watched = [
        ("requests_total", {"task": "choice"}, 2),
        ("requests_total", {"task": "score"}, 1),
        ("decision_latency_seconds_bucket", {"task": "noul", "le": "+Inf"}, 2),
        ("decision_latency_seconds_bucket", {"le": "300.0"}, 5),
        ("queue_seconds_count", {}, 1),
        ("http_requests_total", {"route": "/v1/systemone", "status": "200"}, 1),
        ("http_requests_total", {"route": "/v1/systemone", "status": "400"}, 1),
        ("computed_rows_total", {"model": "tiny"}, 5),
        ("computed_tokens_total", {}, OFFICIAL[0]["usage"]["input_tokens"]),
        ("in_flight", {}, 0),
    ]
    before = [server.metric(f"adjudge_{name}", **labels) for name, labels, _ in watched]
    server.post("/v1/systemone", TICKETS[0])
    server.post("/v1/systemone", {})
    for (name, labels, growth), start in zip(watched, before, strict=True):
        assert server.metric(f"adjudge_{name}", **labels) - start == growth, name


def test_generation_is_counted_under_adaptive_precision(tmp_path):
    flags = "--device", "cpu", "--threads", 1, "--precision", "adaptive"
    with Server(random_decoder(tmp_path / "writer"), *flags, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        before = server.metric("adjudge_computed_tokens_total")
        body = {"prompt": list(range(10, 50)), "max_tokens": 5, "ignore_eos": True, "seed": 1}
        server.answer("/v1/completions", body)
        assert server.metric("adjudge_computed_tokens_total") - before == 40 + 5 - 1  # the last token is not read
        assert server.metric("adjudge_generation_tokens_total", kind="completion") == 5
        server.answer("/v1/completions", body | {"max_tokens": 40, "logit_bias": {"70": 100}})  # a loop is drafted
        accepted = server.metric("adjudge_generation_tokens_total", kind="accepted")
        assert 20 < accepted == server.metric("adjudge_generation_tokens_total", kind="drafted")


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/systemone", "/v1/systemone?"),
        ("/decisions", "/v1/decisions?"),
        ("/chat/completions", "/v1/chat/completions?"),
        ("/v1/v1/systemone", "/v1/systemone?"),
        ("/v1/system_one/", "/v1/systemone?"),
        ("/v1/predict", "/predict?"),
        ("/nothing/alike", "/openapi.json lists"),
    ],
)
def test_a_wrong_path_is_404_and_suggests_the_right_one(server, path, hint):
    assert assert_refused(server.post(path, TICKETS[0]), 404, hint)["type"] == "not_found"


def test_every_route_takes_a_trailing_slash(server):
    for path, body in on_every_route().items():
        assert server.answer(f"{path}/", body).keys() == server.answer(path, body).keys()
    for path in "/v1/models", "/v1/models/tiny", "/health", "/ready", "/openapi.json":
        assert server.get(f"{path}/").json == server.get(path).json
    assert server.get("/metrics/").status == 200
    assert_refused(server.post("/v1/completions/", {}), 400)
    assert_refused(server.get("/v1/models/absent/"), 404, "not loaded")
    assert not server.metric("adjudge_http_requests_total", route="/v1/models/")


def test_a_wrong_method_is_405(server):
    assert_refused(response := server.get("/v1/systemone"), 405, "POST")
    assert response.headers["Allow"] == "POST"
    assert server.request("HEAD", "/health").status == 200


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (["serve", "--api-key", ""], "API key"),
        (["serve", "--queue-cap", "0"], "--queue-cap must be above 0"),
        (["serve", "--cors-origin", "example.com/"], "--cors-origin"),
        (["serve", "--served-model-name", "a", "--served-model-name", "b"], "once for each model"),
        (["decide", "--port", "8080"], "go with --server"),
    ],
    ids=str,
)
def test_wrong_usage_is_one_line(small, flags, fragment):
    done = adjudge(*flags, small)
    assert done.returncode == 2 and fragment in done.stderr and done.stderr.count("\n") == 1


def test_a_taken_port_is_reported_before_the_model_is_looked_for(server, tmp_path):
    done = adjudge("serve", tmp_path / "absent", "--port", server.port)
    assert done.returncode == 1 and f"port {server.port} (Address already in use)" in done.stderr


def test_other_commands_import_none_of_the_servers_libraries():
    script = "import sys, adjudge.cli; print(*sys.modules)"
    imported = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "adjudge.cli.serve" in imported
    assert not imported & {"starlette", "uvicorn", "uvloop", "httptools", "prometheus_client", "py3langid"}
