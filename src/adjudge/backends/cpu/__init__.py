"""The CPU backend: a thin wrapper around the kernels in `native/`."""

from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.cpu.machine import default_threads
from adjudge.backends.cpu.numa import place_replicas
from adjudge.backends.cpu.precision import chosen_precision
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.backends.executor import Executor
from adjudge.plan.ops import Plan


def open_cpu(plan: Plan, precision: str, threads: int | None, replicas: int) -> list[Executor]:
    """Replicas split the threads, and read the same mapped weights."""
    isa = chosen_isa()
    mode = chosen_precision(plan, precision, isa)
    share, extra = divmod(threads or default_threads(), replicas)
    counts = [max(1, share + (replica < extra)) for replica in range(replicas)]
    return [
        CpuExecutor(plan, count, isa, mode, node) for count, node in zip(counts, place_replicas(counts), strict=True)
    ]
