"""What can be shown of many cores without having them: how work is shared out, and where replicas go."""

import os
from pathlib import Path

import numpy as np
import pytest

from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.numa import place_replicas
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan.batch import TokenSequence, pack
from tests.support import op_cases

MODES = [
    (isa, precision)
    for isa in supported_isas()[1:]
    for precision in ("fp32", "int8", *("bf16", "compensated") * (isa in BF16_ISAS))
]


@pytest.mark.parametrize(("isa", "precision"), MODES)
@pytest.mark.parametrize(("width", "inner"), [(1024, 2624), (768, 1152)], ids=["large", "base"])
def test_one_question_keeps_64_threads_busy_in_every_gemm(isa, precision, width, inner):
    case, format = op_cases.Case("busy"), FORMATS["Q8_0" if precision == "int8" else "F16"]
    trace = case.trace

    def linear(x, rows):
        zeros = np.zeros((rows, x.width // format.block_values), format.dtype)
        return trace.linear(x, Tensor("zeros", "Q8_0" if precision == "int8" else "F16", zeros))

    x = linear(linear(case.input(width), 3 * width).columns(0, width), width)
    x = linear(trace.mul(trace.activation(linear(x, inner), "gelu"), linear(x, inner)), width)
    plan = trace.plan(linear(x, 4 * width))
    shares = CpuExecutor(plan, 64, isa, precision).busy_shares(pack(plan, [TokenSequence([0], ids=[0] * 110)]))
    assert shares[0] == 0 and len(shares) == 6
    assert shares[1:].min() >= 0.8


@pytest.mark.parametrize(
    ("allowed", "threads", "expected"),
    [
        (range(8), [4, 4], [0, 1]),
        (range(8), [2, 2, 2, 2], [0, 1, 0, 1]),
        (range(8), [8], [None]),
        (range(8), [4], [None]),
        (range(8), [3, 3, 2], [None] * 3),
        (range(8), [5, 5], [None] * 2),
        (range(4), [2, 2], [None] * 2),
        (range(2, 6), [2, 2], [0, 1]),
    ],
)
def test_replicas_that_spread_evenly_and_fit_get_a_node_each(tmp_path, monkeypatch, allowed, threads, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/node/node{cpu // 4}/cpu{cpu}").mkdir(parents=True)
    (tmp_path / "sys/devices/system/node/node2").mkdir()  # memory alone
    (tmp_path / "sys/devices/system/node/node0/cpulist").touch()
    nodes = {index: set(range(4 * index, 4 * index + 4)) & set(allowed) for index in (0, 1)}
    assert place_replicas(threads, tmp_path) == [nodes.get(index) for index in expected]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux lists nodes")
def test_a_placed_replica_keeps_its_threads_there_and_lets_its_caller_go():
    def threads():
        return {int(path.name) for path in Path("/proc/self/task").iterdir()}

    allowed, before = os.sched_getaffinity(0), threads()
    plan, sequences = op_cases.build(next(iter(op_cases.CASES)))
    executor = CpuExecutor(plan, 3, node=frozenset([max(allowed)]))
    executor.run(pack(plan, sequences))
    assert [os.sched_getaffinity(thread) for thread in threads() - before] == [{max(allowed)}] * 2
    assert os.sched_getaffinity(0) == allowed


def test_a_system_without_affinity_places_no_replica(tmp_path, monkeypatch):
    for node in range(2):
        (tmp_path / f"sys/devices/system/node/node{node}/cpu{node}").mkdir(parents=True)
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    assert place_replicas([1, 1], tmp_path) == [None, None]
