"""Which device a model gets, and what users are told. GPUs here are a list, and their executors are the reference."""

import subprocess
import sys

import numpy as np
import pytest

from adjudge.backends import cuda, open_executors
from adjudge.backends.cuda.driver import Gpu
from adjudge.backends.reference import ReferenceExecutor
from adjudge.errors import DeviceError
from tests.backends.cuda.plans import encoder_layer

_, PLAN = encoder_layer()
T4, H100, V100 = ("T4", 75), ("H100", 90), ("V100", 70)


class StandIn(ReferenceExecutor):
    backend, closed = "cuda", False

    def __init__(self, plan, mode, gpu, distort):
        super().__init__(plan)
        self.device, self.precision, self._distort = str(gpu), mode.name, distort
        self.batch_tokens = 512

    def run(self, batch):
        return tuple(self._distort(self, matrix) for matrix in super().run(batch))

    def close(self):
        self.closed = True


@pytest.fixture
def machine(monkeypatch):
    """Returns the list of the executors that get opened."""

    def machine(*cards, distort=lambda _, matrix: matrix, full=None):
        def open_one(plan, mode, gpu):
            if gpu.index == full:
                raise DeviceError(f"{gpu} is full")
            opened.append(StandIn(plan, mode, gpu, distort))
            return opened[-1]

        opened = []
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(cuda, "list_gpus", lambda: [Gpu(i, *card, 40, 2**34) for i, card in enumerate(cards)])
        monkeypatch.setattr(cuda, "_open", open_one)
        return opened

    return machine


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [
        ("cuda", "auto", ["1 fp32", "2 compensated"]),
        ("cuda", "fp16", ["1 fp16", "2 fp16", "3 fp16", "1 fp16"]),
        ("auto", "fp32", ["1 fp32", "2 fp32"]),
        ("cuda", "bf16", ["2 bf16", "3 bf16", "2 bf16"]),
        ("cuda:3", "auto", ["3 compensated", "3 compensated"]),
    ],
)
def test_replicas_spread_over_the_gpus_that_have_the_precision(machine, device, precision, expected):
    machine(V100, T4, H100, H100)
    executors = open_executors(PLAN, device, precision, 1, len(expected))
    assert [f"{executor.device[-2]} {executor.precision}" for executor in executors] == expected
    assert not any(executor.closed for executor in executors)


@pytest.mark.parametrize(
    ("cards", "device", "precision", "message"),
    [
        ([], "cuda", "auto", "no NVIDIA GPU is visible"),
        ([T4], "cuda:1", "auto", r"there is no cuda:1; this machine has T4 \(cuda:0\)"),
        ([T4, H100], "cuda:0", "bf16", "T4 .* 7.5, and bf16 needs 8.0; use --precision fp32 or fp16$"),
        ([T4], "cuda", "compensated", "T4 .* 7.5, and compensated needs 8.0"),
        ([V100], "cuda", "auto", "V100 .* 7.0, and adjudge needs 7.5 or newer"),
        ([H100], "cuda", "int8", "no int8 mode"),
    ],
)
def test_what_a_gpu_lacks_is_refused_by_name(machine, cards, device, precision, message):
    machine(*cards)
    with pytest.raises(DeviceError, match=message):
        open_executors(PLAN, device, precision, 1, 1)


def test_replicas_are_closed_when_a_later_one_fails(machine):
    opened = machine(H100, H100, full=1)
    with pytest.raises(DeviceError, match="full"):
        open_executors(PLAN, "cuda", "auto", 1, 2)
    assert [executor.closed for executor in opened] == [True]


@pytest.mark.parametrize(
    ("cards", "options", "reason"),
    [
        ([V100], {}, "compute capability 7.0"),
        ([H100], {"full": 0}, "is full"),
        ([H100], {"distort": lambda _, matrix: matrix * 1.01}, "failed its self-check"),
        ([H100], {"distort": lambda _, matrix: matrix * np.nan}, "failed its self-check"),
        (
            [H100, T4],
            {"distort": lambda own, matrix: matrix + ("T4" in own.device)},
            "T4 (cuda:1) failed its self-check",
        ),
    ],
)
def test_auto_says_why_it_passes_a_gpu_over(machine, caplog, cards, options, reason):
    opened = machine(*cards, **options)
    assert [executor.backend for executor in open_executors(PLAN, "auto", "auto", 2, 2)] == ["cpu", "cpu"]
    assert [reason in record.getMessage() for record in caplog.records if record.name == "adjudge"] == [True]
    assert all(executor.closed for executor in opened)


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_gpu_that_was_asked_for_is_refused_if_the_end_of_a_full_batch_is_wrong(machine, device):
    def spoil(_, matrix):
        matrix[400:] *= 1.01
        return matrix

    opened = machine(H100, distort=spoil)
    with pytest.raises(DeviceError, match=r"H100 \(cuda:0\) failed its self-check"):
        open_executors(PLAN, device, "auto", 1, 1)
    assert opened[0].closed


def test_auto_does_not_take_the_interpreter_for_a_gpu(machine, monkeypatch, caplog):
    machine(H100)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert open_executors(PLAN, "auto", "auto", 1, 1)[0].backend == "cpu"
    assert "TRITON_INTERPRET" in caplog.text


def test_a_gpu_without_the_extra_names_it(monkeypatch):
    monkeypatch.setattr(cuda, "list_gpus", lambda: [Gpu(0, *H100, 132, 2**36)])
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "adjudge.backends.cuda.device", raising=False)
    with pytest.raises(DeviceError, match="extra `cuda`"):
        open_executors(PLAN, "cuda", "auto", 1, 1)


def test_without_a_gpu_auto_is_silent_and_does_not_import_torch(small, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import sys, adjudge; print(adjudge.load(sys.argv[1]).backend, {'torch', 'triton'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code, small], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("cpu set()\n", "")
