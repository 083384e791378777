"""A Triton driver without a GPU. Launches go through Triton's own specialization, compiler and resource checks."""

import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from adjudge.backends.cuda.kernels import (
    attention,
    candidates,
    columns,
    delta,
    experts,
    gemm,
    gemv,
    heads,
    mean,
    paged,
    recurrent,
    rope,
    rowwise,
    stored,
    stored_gemm,
)

KERNELS = (
    *(attention._attention, mean._mean_rows, gemm._exact_gemm, rope._rope, rowwise._rowwise),
    *(columns._gather_columns, stored._look_up, stored_gemm._stored_gemm),
    *(paged._write_cache, paged._paged_attention, paged._merge_splits, recurrent._causal_conv),
    *(experts._route, experts._sort_pairs, experts._mix_experts),
    *(gemv._gemv, heads._prepare_heads, candidates._find_candidates, delta._gated_delta, delta._chunked_delta),
)
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one block may use


def install(monkeypatch, machine, capability):
    def launch(x, y, z, *arguments):
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16
        machine.launch(None, arguments)

    def load_binary(*_):
        machine.forbid_capture()
        return 1, 1, 0, 0, 1024

    driver = SimpleNamespace(
        get_current_device=lambda: machine.thread.device,
        get_current_stream=lambda _: machine.current_stream().cuda_stream,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda *_: launch,
        utils=SimpleNamespace(load_binary=load_binary),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda _: 1024 * SHARED_KIB[capability])
    triton.compiler.CompiledKernel.__del__ = lambda _: None  # nothing was loaded, and it outlives this driver
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))


def binaries():
    """All that have been compiled since `install`."""
    return [binary for kernel in KERNELS for cache, *_ in kernel.device_caches.values() for binary in cache.values()]


def resources(binary):
    """REG is registers a thread. STACK and LOCAL are the bytes of it that did not fit in them."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.metadata_group[f"{binary.name}.cubin"]]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


def instructions(binary):
    """The names of those in its PTX, with their modifiers."""
    return set(re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]+)\s", binary.asm["ptx"], re.MULTILINE))


def constants(binary):
    return {
        binary.src.fn.arg_names[path[0]]: value for path, value in binary.src.constants.items() if value is not None
    }


def describe(binary):
    return f"{binary.name} {constants(binary)}"
