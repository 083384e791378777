"""A device that is lost, or short of memory."""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from adjudge.backends import open_executors
from adjudge.backends.webgpu import connection
from adjudge.errors import DeviceError
from adjudge.plan.batch import pack
from tests.backends.webgpu.test_models import NARROW
from tests.server.bodies import assert_refused
from tests.server.process import Server, wait_until
from tests.support import op_cases
from tests.support.checkpoints import random_laya

# The real worker, with a method changed.
_WORKER = """
import runpy
script = runpy.run_path({path!r})
class Changed(script["Worker"]):
{method}
script["serve"](Changed())
"""
_LOSES_ITS_DEVICE = """
    def run(self, staged, *arguments):
        if staged[1][0] == 3:  # tokens
            self._device.destroy()
            self._device._poll(True)
        return super().run(staged, *arguments)
"""
_HAS_LITTLE_MEMORY = """
    def allocate(self, sizes):
        super().allocate({name: size if size <= 2**17 else 4 for name, size in sizes.items()})
        if any(size > 2**17 for size in sizes.values()):
            raise __import__("wgpu").GPUOutOfMemoryError("Not enough memory left.")
"""


def change_worker(monkeypatch, method):
    source = _WORKER.format(path=connection._COMMAND[-1], method=method)
    monkeypatch.setattr(connection, "_COMMAND", (sys.executable, "-c", source))


@pytest.fixture
def embedding():
    """A plan with 32 bytes in a row, and a function from a number of tokens to its batch."""
    case = op_cases.Case("failures")
    plan = case.trace.plan(case.input(8))
    return plan, lambda tokens: pack(plan, case.rows([tokens]))


def test_a_lost_device_fails_this_batch_and_every_later_one(adapter, embedding, monkeypatch):
    plan, batch = embedding
    change_worker(monkeypatch, _LOSES_ITS_DEVICE)
    with closing(open_executors(plan, adapter.flag, "auto", None, 1)[0]) as executor:
        assert executor.run(batch(2))[0].shape == (2, 8) and executor.lost() is None
        for tokens in 3, 2:
            with pytest.raises(DeviceError, match=r"was lost \(.+\); load the model again, or use --device cpu$"):
                executor.run(batch(tokens))
            assert "was lost" in executor.lost()


def test_a_batch_that_finds_no_memory_leaves_the_executor_usable(adapter, embedding, monkeypatch):
    plan, batch = embedding
    change_worker(monkeypatch, _HAS_LITTLE_MEMORY)
    with closing(open_executors(plan, adapter.flag, "auto", None, 1)[0]) as executor:
        with pytest.raises(MemoryError):
            executor.run(batch(5000))
        assert executor.lost() is None
        assert (executor.run(small := batch(50))[0] == plan.ops[0].table.data[small.inputs["ids"]]).all()


def test_the_cause_of_an_abort_is_taken_from_wgpus_last_words(monkeypatch):
    words = "Error in wgpuDevicePoll: Validation Error\n\nCaused by:\n  Parent device is lost\n\nnote: run with"
    change_worker(monkeypatch, f"    def run(self): script['os'].write(2, {words.encode()}); script['os']._exit(134)")
    with closing(connection.WorkerConnection("A GPU")) as worker, pytest.raises(DeviceError) as caught:
        worker.call("run")
    assert str(caught.value).startswith("A GPU was lost (Parent device is lost);")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_a_server_that_loses_an_idle_device_fails_its_probes_and_logs_the_cause(adapter, tmp_path):
    body = {"state": "Refund me.", "questions": {"refund": {"type": "noul", "instructions": "A refund?"}}}
    with Server(random_laya(tmp_path, encoder=NARROW), "--device", adapter.flag) as server:
        threads = Path(f"/proc/{server.process.pid}/task").glob("*/children")
        (worker,) = [int(child) for thread in threads for child in thread.read_text().split()]
        os.kill(worker, signal.SIGTERM)  # as a service manager does to all of a service, which then drains
        server.answer("/v1/systemone", body)
        assert server.get("/health").status == server.get("/ready").status == 200
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: server.get("/health").status != 200)
        for probe in "/health", "/ready":
            assert assert_refused(server.get(probe), 503, "restart")["code"] == "device_lost"
        assert [server.post("/v1/systemone", body).status for _ in range(2)] == [500, 500]
        assert server.log.count(f"{adapter} was lost (its process ended with status -9)") == 3  # once for the probes
        assert "Traceback" not in server.log
