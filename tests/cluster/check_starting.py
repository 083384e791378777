"""A local Ray, and starts that fail. test_isolated.py runs this in a namespace."""

import json
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from adjudge.backends.webgpu.adapters import list_adapters
from adjudge.errors import AdjudgeError
from tests.backends.webgpu.test_models import NARROW
from tests.cluster.namespace import inside
from tests.cluster.nodes import ADDRESS, WORKER, titled
from tests.server.bodies import QUESTIONS, STATE
from tests.server.process import Server, wait_until
from tests.server.test_mcp import HEADERS, call
from tests.support.checkpoints import random_laya
from tests.support.commands import adjudge
from tests.support.reviewing import median_calibration
from tests.tables.helpers import EXAMPLES, example_texts, smallest_laya

TABLE = EXAMPLES / "labelled.csv", "--questions", EXAMPLES / "questions.json"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    assert inside(), "Ray must start in a namespace that has only loopback"
    monkeypatch.chdir(tmp_path)


def failure(*arguments):
    done = adjudge(*arguments)
    print(done.stderr)
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]  # warnings may come first


def test_a_local_ray_serves_on_loopback_and_ends_with_ctrl_c(small, model):
    with Server(small, "--decimals", 17, "--device", "cpu", "--mcp", "--ray") as server:
        answer = server.answer("/v1/systemone", {"state": STATE, "questions": QUESTIONS})["answers"]["too_late"]
        assert answer["noul"] == model.decide(STATE, QUESTIONS).answers["too_late"].noul
        called = server.answer("/mcp", call({"state": STATE, "questions": QUESTIONS}), HEADERS)["result"]
        assert called["structuredContent"]["answers"]["too_late"] == answer
        assert '"state" is missing' in str(server.answer("/mcp", call({"questions": QUESTIONS}), HEADERS))
        started = psutil.Process(server.process.pid).children(recursive=True)
        hosts = {each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(300) == 0 and len(server.log.splitlines()) == 4, server.log
        assert server.log.count("model=small") == 2
    wait_until(lambda: not any(process.is_running() for process in started))
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_replica_that_loses_its_device_fails_the_probes_and_is_replaced(tmp_path):
    adapter = next(each for each in list_adapters() if each.kind == "software")
    with Server(random_laya(tmp_path / "narrow", encoder=NARROW), "--device", adapter.flag, "--ray") as server:
        expected = server.answer("/v1/noul", {"claim": "a"})["probability"]
        [worker] = titled(psutil.Process(server.process.pid), "webgpu/worker.py")
        worker.kill()
        wait_until(lambda: server.get("/health").status == 503)
        assert server.get("/ready").status == 503
        wait_until(lambda: time.sleep(0.5) or server.get("/health").status == server.get("/ready").status == 200, 300)
        assert server.answer("/v1/noul", {"claim": "a"})["probability"] == expected


def test_a_ray_that_lacks_the_private_part_is_refused(monkeypatch):
    from adjudge.cluster.replica import _keep_serve_on_loopback

    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(AdjudgeError, match="would open a replica's port"):
        _keep_serve_on_loopback()


def test_a_local_ray_runs_a_table(small):
    adjudge("batch", small, *TABLE, "--device", "cpu", "--output", "one.csv")
    assert adjudge("batch", small, *TABLE, "--device", "cpu", "--output", "ray.csv", "--ray").returncode == 0
    assert Path("ray.csv").read_bytes() == Path("one.csv").read_bytes()


def test_a_local_ray_has_stored_questions_a_fallback_and_rows_to_review(small):
    questions = json.loads((EXAMPLES / "questions.json").read_text())
    calibration = median_calibration(Path("fit.json"), small, questions, example_texts()[:8])
    flags = [small, EXAMPLES / "new.csv", "--device", "cpu", "--calibration", calibration]
    flags += ["--fallback", smallest_laya(Path("second"))]
    for name, more in ("one", []), ("ray", ["--ray"]):
        done = adjudge("batch", *flags, "--output", f"{name}.csv", "--review", f"{name}-review.csv", *more)
        assert done.returncode == 0, done.stderr
    assert b",second," in Path("ray.csv").read_bytes() == Path("one.csv").read_bytes()
    assert Path("ray-review.csv").read_bytes() == Path("one-review.csv").read_bytes()


def test_an_address_where_nothing_listens(small):
    assert "cannot join Ray at 127.0.0.1:9 (Connection refused)" in failure("serve", small, "--ray", "127.0.0.1:9")


def test_too_many_replicas(small, nodes):
    assert "room for 2 of 3 replicas" in failure("serve", small, "--ray", ADDRESS, "--replicas", 3)


def test_a_model_that_one_node_lacks(small, nodes, private):
    folder = shutil.copytree(small, private / "small")
    line = failure("serve", folder, "--ray", ADDRESS)
    assert f"on the node {WORKER}: " in line and "neither a folder" in line
    wait_until(lambda: not any(titled(node, "ray::Serve") for node in nodes.values()))


def test_a_table_with_a_model_that_no_node_has(nodes):
    assert "on the node 127.0.0." in failure("batch", "absent", *TABLE, "--output", "out.csv", "--ray", ADDRESS)
