"""Backends run a whole plan in one call. This file picks one."""

import logging
import re

from adjudge.backends import cuda, webgpu
from adjudge.backends.cpu import open_cpu
from adjudge.backends.executor import Executor
from adjudge.backends.webgpu.adapters import APIS
from adjudge.errors import DeviceError, SettingError, quote
from adjudge.plan.ops import Plan

PRECISIONS = ("auto", "fp32", "compensated", "fp16", "bf16", "int8", "adaptive")

_DEVICE = re.compile(r"auto|cpu|(cuda|vulkan|metal)(:[0-9]{1,3})?|coreml")


def check_names(device: str, precision: str) -> None:
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise SettingError(f"unknown device {quote(device)}; use auto, cpu, cuda[:N], vulkan[:N], metal[:N] or coreml")
    if precision not in PRECISIONS:
        raise SettingError(f"unknown precision {quote(precision)}; use {', '.join(PRECISIONS)}")


def check_system(device: str) -> None:
    """Refuses a device that this operating system never has, before a model is downloaded for it."""
    if device == "coreml":
        from adjudge.backends.coreml.runtime import require_macos

        require_macos()


def open_executors(plan: Plan, device: str, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """Return a warm executor for each replica. The names must have passed `check_names`."""
    backend, _, number = device.partition(":")
    index = int(number) if number else None
    if backend == "cuda":
        return cuda.open_cuda(plan, index, precision, threads, replicas)
    if backend in APIS:
        return webgpu.open_webgpu(plan, backend, index, precision, threads, replicas)
    if backend == "coreml":
        from adjudge.backends.coreml import open_coreml

        return open_coreml(plan, precision, threads, replicas)
    executors = _open_checked_gpus(plan, precision, threads, replicas) if backend == "auto" else []
    return executors or open_cpu(plan, precision, threads, replicas)


def _open_checked_gpus(plan: Plan, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """CUDA's if they will do, or else those of Vulkan or Metal. A warning says why any were passed over."""
    executors: list[Executor] = []
    problems = []
    for open_checked in cuda.open_checked, webgpu.open_checked:
        try:
            executors = executors or open_checked(plan, precision, threads, replicas)
        except DeviceError as error:
            problems.append(str(error))
    for problem in problems:
        choice = f"{executors[0].device}, not CUDA" if executors else "the CPU, not the GPU"
        logging.getLogger("adjudge").warning("using %s: %s", choice, problem)
    return executors
