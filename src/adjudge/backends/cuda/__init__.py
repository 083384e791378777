"""The CUDA backend: Triton kernels and cuBLAS GEMMs, replayed as CUDA graphs.

This file picks the GPUs. torch and Triton are imported only once there is one to run on.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice

from adjudge.backends.cuda.driver import Gpu, list_gpus
from adjudge.backends.cuda.failures import guarded
from adjudge.backends.cuda.modes import Mode, candidates, modes_of, refusal
from adjudge.backends.executor import Executor
from adjudge.backends.self_check import check_against_cpu, require_room
from adjudge.errors import DeviceError, first_line
from adjudge.plan.ops import Plan


def open_cuda(plan: Plan, index: int | None, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """On the GPU with this index, or on all that have the precision, once each has matched the CPU."""
    executors = open_unchecked(plan, index, precision, replicas)
    if not _interpreting():  # the check is for the compiler and the hardware
        with _closed_on_failure(executors):
            check_against_cpu(executors, threads)
    return executors


def open_unchecked(plan: Plan, index: int | None, precision: str, replicas: int) -> list[Executor]:
    modes = candidates(precision)
    places = [(None, modes[0])] if _interpreting() else _places(list_gpus(), index, modes)
    with ExitStack() as undo:
        executors = []
        for gpu, mode in islice(cycle(places), replicas):
            executors.append(_open(plan, mode, gpu))
            undo.callback(executors[-1].close)
        undo.pop_all()
    return executors


def open_checked(plan: Plan, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """For `--device auto`. Empty where there is no GPU; raises DeviceError where there is one that will not do."""
    if not list_gpus():
        return []
    if _interpreting():
        raise DeviceError("TRITON_INTERPRET is set, which would run its kernels slowly on the CPU; unset it")
    executors = open_unchecked(plan, None, precision, replicas)
    with _closed_on_failure(executors):
        for executor in executors:
            require_room(executor)
        check_against_cpu(executors, threads)
    return executors


@contextmanager
def _closed_on_failure(executors: list[Executor]) -> Iterator[None]:
    with ExitStack() as undo:
        for executor in executors:
            undo.callback(executor.close)
        yield
        undo.pop_all()


def _places(gpus: list[Gpu], index: int | None, modes: list[Mode]) -> list[tuple[Gpu, Mode]]:
    """The GPUs that replicas take in turn, each with the first of the modes that it has."""
    if not gpus:
        raise DeviceError("no NVIDIA GPU is visible; check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu")
    if index is not None:
        if index >= len(gpus):
            raise DeviceError(f"there is no cuda:{index}; this machine has {', '.join(map(str, gpus))}")
        gpus = [gpus[index]]
    able = {gpu: [mode for mode in modes if mode.name in modes_of(gpu)] for gpu in gpus}
    if not any(able.values()):
        raise refusal(max(gpus, key=lambda gpu: gpu.capability), modes[-1])
    return [(gpu, own[0]) for gpu, own in able.items() if own]


def _open(plan: Plan, mode: Mode, gpu: Gpu | None) -> Executor:
    """Without a GPU, on the interpreter."""
    try:
        from adjudge.backends.cuda.device import CudaDevice, Interpreter
        from adjudge.backends.cuda.executor import CudaExecutor
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"a GPU needs adjudge's extra `cuda`; install it with that extra ({first_line(error)})"
        ) from error
    try:
        device = Interpreter() if gpu is None else guarded(str(gpu), partial(CudaDevice, gpu, mode))
        return CudaExecutor(plan, mode, device)
    except MemoryError:
        problem = f"{gpu or Interpreter.name} has too little free memory for this model"
        raise DeviceError(f"{problem}; free some, or use another --device") from None


def _interpreting() -> bool:
    """As Triton reads the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
