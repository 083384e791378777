"""The OpenAPI document against the server that serves it."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.bodies import ROUTES, on_every_route
from tests.server.mutation import mutated
from tests.server.process import Server
from tests.support.encoders import random_encoder
from tests.support.properties import examples

STATUS_ROUTES = "/v1/models", "/v1/models/{model}", "/health", "/ready", "/metrics", "/openapi.json"
ENCODER_ROUTES = "/v1/embeddings", "/v1/rerank", "/v2/rerank", "/embed", "/rerank", "/tokenize", "/info", "/"
FUZZED_FLAGS = "--device", "cpu", "--threads", 1, "--allow-truncation"


@examples(300)
@given(st.sampled_from(ROUTES), st.data())
def test_a_nearly_valid_body_is_answered_or_refused_and_never_a_server_error(server, route, data):
    assert server.post(route, json.dumps(mutated(on_every_route()[route], data))).status in (200, 400)


def test_the_document_lists_every_route(server):
    described = set(server.get("/openapi.json").json["paths"])
    assert described == {*ROUTES, "/v1/completions", "/v1/responses", *ENCODER_ROUTES, *STATUS_ROUTES}


@pytest.mark.full
def test_the_examples_and_their_replies_fit_the_document(server):
    import jsonschema

    document = server.get("/openapi.json").json
    for route, body in on_every_route().items():
        operation = document["paths"][route]["post"]
        for value, part in (
            (body, operation["requestBody"]),
            (server.answer(route, body), operation["responses"]["200"]),
        ):
            jsonschema.validate(
                value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
            )


def run_schemathesis(server, paths, folder):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
    command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "60", "--seed", "0"]
    command += ["--generation-database", "none", "--suppress-health-check", "all"]
    command += [word for path in paths for word in ("--include-path", path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a request failed" not in server.log


@pytest.mark.full
def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(small, tmp_path):
    with Server(small, *FUZZED_FLAGS) as server:
        run_schemathesis(server, [*ROUTES, "/v1/completions", *STATUS_ROUTES], tmp_path)
        for route in ROUTES:  # it got past validation, and also did not
            for status in "200", "400":
                assert server.metric("adjudge_http_requests_total", route=route, status=status), (route, status)


@pytest.mark.verify
def test_schemathesis_finds_none_on_the_other_routes(tmp_path):
    embedder, reranker = (
        random_encoder(tmp_path / "embedder"),
        random_encoder(tmp_path / "reranker", labels=["LABEL_0"]),
    )
    with Server(embedder, reranker, *FUZZED_FLAGS) as server:
        run_schemathesis(server, [*ENCODER_ROUTES, "/predict", "/v1/responses"], tmp_path)
        for route in ENCODER_ROUTES:
            assert server.metric("adjudge_http_requests_total", route=route), route
