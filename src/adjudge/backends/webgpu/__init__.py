"""The Vulkan and Metal backend: WGSL kernels, run through wgpu. This file picks the adapters and the precision."""

import logging
from contextlib import ExitStack, closing
from itertools import cycle, islice

from adjudge.backends.executor import Executor, has_cache
from adjudge.backends.self_check import check_against_cpu, require_faster_than_cpu
from adjudge.backends.webgpu.adapters import KINDS, NATIVE_API, Adapter, adapters_of, connect, has_extra, may_have_gpu
from adjudge.backends.webgpu.connection import WorkerConnection
from adjudge.errors import DeviceError
from adjudge.plan.ops import Plan

_AS_FP32 = ("auto", "compensated", "bf16")  # fp16 has more bits than bf16, but too little range to stand in for it

_log = logging.getLogger("adjudge")


def open_webgpu(
    plan: Plan, api: str, index: int | None, precision: str, threads: int | None, replicas: int
) -> list[Executor]:
    """On the adapter with this index, or on the best that have the precision, once each has matched the CPU."""
    if has_cache(plan):
        raise DeviceError(f"the {api} backend runs encoders, and this model is a decoder; use --device cpu or cuda")
    mode = _mode(api, precision)
    with ExitStack() as undo:
        first = undo.enter_context(closing(connect(api)))
        places = _places(adapters_of(first, api), api, index, mode)
        executors = _open_replicas(undo, plan, first, places, mode, replicas)
        check_against_cpu(executors, threads, full_batch=places[0].kind != "software")  # which has one tile
        undo.pop_all()
    if index is None and places[0].kind == "software":
        _log.warning("%s is a software driver, and much slower than --device cpu", places[0])
    _say_if_changed(api, precision, mode)
    return executors


def open_checked(plan: Plan, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """For `--device auto`. Empty where there is no GPU for it; raises DeviceError where one will not do."""
    if has_cache(plan) or not has_extra() or not may_have_gpu():
        return []
    with ExitStack() as undo:
        first = undo.enter_context(closing(connect(NATIVE_API)))
        real = [each for each in adapters_of(first, NATIVE_API) if each.kind != "software"]
        if not real:
            return []
        mode = _mode(NATIVE_API, precision)
        places = _places(real, NATIVE_API, None, mode)
        executors = _open_replicas(undo, plan, first, places, mode, replicas)
        check_against_cpu(executors, threads)
        if places[0].kind != "discrete":  # it shares the CPU's memory and power, and many are the slower of the two
            require_faster_than_cpu(executors[0], threads)
        undo.pop_all()
    _say_if_changed(NATIVE_API, precision, mode)
    return executors


def _mode(api: str, precision: str) -> str:
    if precision not in (*_AS_FP32, "fp32", "fp16"):
        raise DeviceError(f"the {api} backend has no {precision} mode; use --precision fp32 or fp16")
    return "fp32" if precision in _AS_FP32 else precision


def _say_if_changed(api: str, precision: str, mode: str) -> None:
    if precision not in ("auto", mode):
        _log.warning("the %s backend has no %s mode, and runs %s, which is at least as precise", api, precision, mode)


def _places(adapters: list[Adapter], api: str, index: int | None, mode: str) -> list[Adapter]:
    """The adapters that replicas take in turn: those of the best kind that have the mode."""
    if not adapters:
        advice = "Metal needs macOS" if api == "metal" else "install the GPU's Vulkan driver"
        raise DeviceError(f"no {api.title()} adapter is visible; {advice}, or use --device cpu")
    if index is not None:
        if index >= len(adapters):
            raise DeviceError(f"there is no {api}:{index}; this machine has {', '.join(map(str, adapters))}")
        adapters = [adapters[index]]
    # A GPU that lacks the mode is a reason to refuse, not to take a software driver that has it.
    adapters = [each for each in adapters if each.kind != "software"] or adapters
    for kind in KINDS.values():
        able = [each for each in adapters if each.kind == kind and mode in each.precisions]
        if able:
            return able
    usable = [each for each in adapters if each.precisions]
    if usable:
        raise DeviceError(f"{usable[0]} has no 16-bit arithmetic; use --precision fp32")
    raise DeviceError(f"{adapters[0]} has too little workgroup memory or too few threads; use --device cpu")


def _open_replicas(
    undo: ExitStack, plan: Plan, first: WorkerConnection, places: list[Adapter], mode: str, replicas: int
) -> list[Executor]:
    """Each has a worker of its own. `first` has listed the adapters."""
    executors: list[Executor] = []
    for adapter in islice(cycle(places), replicas):
        connection = first
        if executors:
            connection = undo.enter_context(closing(connect(adapter.api)))
            if adapter not in adapters_of(connection, adapter.api):
                raise DeviceError(f"{adapter} is no longer visible")
        executors.append(_open(plan, adapter, mode, connection))
    return executors


def _open(plan: Plan, adapter: Adapter, mode: str, connection: WorkerConnection) -> Executor:
    from adjudge.backends.webgpu.executor import WebGpuExecutor

    connection.name = str(adapter)
    try:
        connection.call("open", adapter.index, ["shader-f16"] * (mode == "fp16"))
        return WebGpuExecutor(plan, adapter, mode, connection)
    except MemoryError:
        problem = f"{adapter} has too little free memory for this model"
        raise DeviceError(f"{problem}; free some, or use another --device") from None
