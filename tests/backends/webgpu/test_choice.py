"""Which adapter a model gets, and what users are told. Adapters here are a list, and their executors the reference."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from adjudge.backends import cuda, open_executors, self_check, webgpu
from adjudge.backends.cuda.driver import Gpu
from adjudge.backends.webgpu import adapters
from adjudge.backends.webgpu.adapters import NATIVE_API
from adjudge.cli.info import info
from adjudge.errors import DeviceError
from tests.backends.cuda.plans import decoder_layer, encoder_layer
from tests.backends.cuda.test_choice import StandIn

_, PLAN = encoder_layer()


def facts(name, adapter_type, features=("shader-f16",), workgroup_memory=32768):
    """As wgpu reports an adapter."""
    limits = {"max-compute-workgroup-storage-size": workgroup_memory, "max-storage-buffers-per-shader-stage": 8}
    limits |= {"max-compute-invocations-per-workgroup": 1024, "max-compute-workgroup-size-x": 1024}
    limits |= {"max-storage-buffer-binding-size": 2**31, "max-buffer-size": 2**40}
    limits |= {"max-compute-workgroups-per-dimension": 65535}
    return {"device": name, "adapter_type": adapter_type, "description": "a driver", "features": features, **limits}


RADEON, IRIS = facts("Radeon", "DiscreteGPU"), facts("Iris", "IntegratedGPU")
OLD, PHONE = facts("Old", "DiscreteGPU", features=()), facts("Phone", "IntegratedGPU", workgroup_memory=16384)
SOFTWARE, DISGUISED = facts("Lavapipe", "CPU"), facts("Virtio-GPU Venus (llvmpipe)", "Unknown")


@pytest.fixture
def machine(monkeypatch):
    """Returns the list of the workers that get started."""

    def machine(*cards, distort=lambda _, matrix: matrix):
        def start(name):
            worker = SimpleNamespace(closed=False, call=lambda *_: cards)
            worker.close = lambda: setattr(worker, "closed", True)
            workers.append(worker)
            return worker

        def open_one(plan, adapter, mode, _):
            return StandIn(plan, SimpleNamespace(name=mode), adapter.name, distort)

        workers = []
        monkeypatch.setattr(cuda, "list_gpus", list)
        monkeypatch.setattr(adapters, "find_spec", lambda _: True)
        monkeypatch.setattr(adapters, "WorkerConnection", start)
        monkeypatch.setattr(webgpu, "may_have_gpu", lambda: True)
        monkeypatch.setattr(webgpu, "_open", open_one)
        return workers

    return machine


def places(device, precision="auto", replicas=1, plan=PLAN):
    executors = open_executors(plan, device, precision, replicas, replicas)
    return ["CPU" if each.backend == "cpu" else f"{each.device} {each.precision}" for each in executors]


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [
        ("vulkan", "auto", ["Old fp32", "Radeon fp32", "Old fp32"]),
        ("metal", "fp16", ["Radeon fp16", "Radeon fp16"]),
        ("auto", "auto", ["Old fp32", "Radeon fp32"]),
        ("auto", "fp16", ["Radeon fp16"]),
        ("vulkan:1", "fp32", ["Iris fp32", "Iris fp32"]),
        ("vulkan:0", "auto", ["Lavapipe fp32"]),
    ],
)
def test_replicas_spread_over_the_best_adapters_that_have_the_precision(machine, caplog, device, precision, expected):
    workers = machine(SOFTWARE, IRIS, OLD, RADEON)
    assert places(device, precision, len(expected)) == expected
    assert [worker.closed for worker in workers] == [False] * len(expected)
    assert not caplog.text


@pytest.mark.parametrize("device", ["vulkan", "auto"])
@pytest.mark.parametrize("precision", ["bf16", "compensated"])
def test_a_mode_that_only_cuda_has_runs_as_fp32_and_says_so(machine, caplog, device, precision):
    machine(RADEON)
    assert places(device, precision) == ["Radeon fp32"]
    assert f"no {precision} mode, and runs fp32" in caplog.text


@pytest.mark.parametrize(
    ("cards", "device", "precision", "message"),
    [
        ([], "vulkan", "auto", "no Vulkan adapter is visible; install the GPU's Vulkan driver"),
        ([], "metal", "auto", "Metal needs macOS"),
        ([IRIS], "vulkan:1", "auto", r"there is no vulkan:1; this machine has Iris \(vulkan:0\)"),
        ([SOFTWARE, OLD], "vulkan", "fp16", r"Old \(vulkan:1\) has no 16-bit arithmetic"),
        ([PHONE], "vulkan", "auto", "Phone .* too little workgroup memory"),
        ([RADEON], "vulkan", "int8", "no int8 mode"),
    ],
)
def test_what_an_adapter_lacks_is_refused_by_name(machine, cards, device, precision, message):
    workers = machine(*cards)
    with pytest.raises(DeviceError, match=message):
        places(device, precision)
    assert all(worker.closed for worker in workers)


def test_a_software_adapter_is_never_automatic_and_is_named_when_it_is_the_only_one(machine, caplog):
    workers = machine(SOFTWARE, DISGUISED)
    assert (places("auto"), caplog.text, workers[0].closed) == (["CPU"], "", True)
    assert places("vulkan") == ["Lavapipe fp32"]
    assert "is a software driver" in caplog.text


def test_auto_passes_over_an_adapter_that_fails_the_self_check(machine, caplog):
    workers = machine(RADEON, distort=lambda _, matrix: matrix * 1.01)
    assert places("auto", replicas=2) == ["CPU", "CPU"]
    assert "using the CPU, not the GPU: Radeon failed its self-check" in caplog.text
    assert [worker.closed for worker in workers] == [True, True]


def test_an_adapter_that_was_asked_for_is_refused_if_it_fails_the_self_check(machine):
    workers = machine(RADEON, distort=lambda _, matrix: matrix * 1.01)
    with pytest.raises(DeviceError, match="Radeon failed its self-check"):
        places("vulkan")
    assert workers[0].closed


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "Iris fp32"), (2, "CPU")])
def test_auto_takes_an_integrated_gpu_only_if_it_is_faster(machine, monkeypatch, caplog, seconds, expected):
    workers = machine(IRIS)
    monkeypatch.setattr(self_check, "_seconds", lambda executor, _: 1 if executor.backend == "cpu" else seconds)
    assert places("auto") == [expected]
    assert ("Iris is slower (2,000 ms against 1,000)" in caplog.text) == workers[0].closed == (expected == "CPU")


def test_auto_takes_an_adapter_where_cuda_will_not_do(machine, monkeypatch, caplog):
    machine(OLD)
    monkeypatch.setattr(cuda, "list_gpus", lambda: [Gpu(0, "Old", 61, 20, 2**33)])
    assert places("auto") == ["Old fp32"]
    assert "using Old, not CUDA: Old (cuda:0) has compute capability 6.1" in caplog.text


def test_a_decoder_is_refused_and_auto_gives_it_the_cpu(machine, caplog):
    workers, (_, plan) = machine(RADEON), decoder_layer()
    with pytest.raises(DeviceError, match="this model is a decoder; use --device cpu or cuda"):
        places("vulkan", plan=plan)
    assert (places("auto", plan=plan), workers, caplog.text) == (["CPU"], [], "")


def test_without_the_extra_auto_starts_nothing_and_vulkan_names_it(machine, monkeypatch, caplog):
    workers = machine(RADEON)
    monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    with pytest.raises(DeviceError, match="extra `vulkan`"):
        places("vulkan")
    assert (places("auto"), adapters.list_adapters(), workers, caplog.text) == (["CPU"], [], [], "")


def test_info_lists_the_adapters(machine, capfd):
    machine(OLD, SOFTWARE)
    info(json=True)
    gpus = json.loads(capfd.readouterr().out)["gpus"]
    assert gpus[f"{NATIVE_API}:0"] == {"name": "Old", "kind": "discrete", "driver": "a driver", "precisions": ["fp32"]}
    assert gpus[f"{NATIVE_API}:1"]["kind"] == "software"


def test_choosing_a_device_imports_neither_wgpu_nor_the_kernels():
    code = "import sys, adjudge.backends; print({'wgpu', 'adjudge.backends.webgpu.program'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
