"""Running plans on the native kernels."""

import weakref
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.backends.cpu import abi
from adjudge.backends.cpu.lowering import LoweredPlan
from adjudge.backends.cpu.machine import processor_name, usable_memory, wanted_isa
from adjudge.backends.cpu.memory import WeightPacker, untouched
from adjudge.backends.cpu.numa import Cpus, running_on
from adjudge.backends.executor import Executor
from adjudge.checkpoint.weights.tensor import STORAGE
from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, Outputs
from adjudge.plan.cache import CacheSize, page_values, slot_floats
from adjudge.plan.ops import GROUPS, POSITIONS, Plan, RowKind, multiplied_weights


class CpuExecutor(Executor):
    backend = "cpu"

    def __init__(
        self, plan: Plan, threads: int, isa: str | None = None, precision: str = "fp32", node: Cpus | None = None
    ) -> None:
        """In `int8`, quantized weights meet activations that are rounded to bytes, and pages hold F16.

        `bf16` and `compensated` change the products of plain weights, and need one of `abi.BF16_ISAS`.
        `node` has the processors that its threads keep to.
        """
        super().__init__(plan, abi.OP_CODES, abi.FORMATS)
        isa = isa or wanted_isa()
        assert precision in ("fp32", "int8") or isa in abi.BF16_ISAS
        self.threads, self.precision = threads, precision
        self._page_format = "F16" if precision == "int8" else "F32"
        self.device = f"{processor_name()} ({isa}, {threads} thread{'s' * (threads > 1)})"
        # Two threads are at full speed from about 500 tokens. More threads need more to share out.
        self.batch_tokens = min(4096, max(1024, 128 * threads))
        self._kernels = abi.library()
        self._node = node
        with running_on(node):
            self._session = self._kernels.adjudge_open(abi.supported_isas().index(isa), threads)
        if not self._session:
            raise DeviceError(f"the system would not start {threads} threads; lower --threads")
        self._release = weakref.finalize(self, self._kernels.adjudge_close, self._session)
        self._release.atexit = False  # a batch may still be running then
        with running_on(node):
            self._lowered = LoweredPlan(plan, precision, isa, WeightPacker(self._session, node))

    def run(self, batch: Batch, op_seconds: NDArray[np.float64] | None = None) -> Outputs:
        """`op_seconds`, with an entry for each op of the plan, collects a profile."""
        assert self._release.alive and (batch.block_tables is None or self._lowered.native.cache.pages)
        outputs = tuple(np.empty((batch.rows(value.rows), value.width), np.float32) for value in self.plan.outputs)
        targets = (c_void_p * len(outputs))(*map(_address, outputs))
        arguments = self._session, self._lowered.native, _native_batch(batch), targets, _address(op_seconds)
        if self._node is None:
            failed = self._kernels.adjudge_run(*arguments)
        else:
            with running_on(self._node):  # the calling thread works too
                failed = self._kernels.adjudge_run(*arguments)
        if failed:
            raise MemoryError
        return outputs

    def busy_shares(self, batch: Batch) -> NDArray[np.float64]:
        """Returns, for each op, the share of a GEMM for which the threads have work. It is counted, and 0 elsewhere."""
        shares = np.zeros(len(self.plan.ops))
        if self._kernels.adjudge_count_busy(
            self._session, self._lowered.native, _native_batch(batch), _address(shares)
        ):
            raise MemoryError
        return shares

    @property
    def page_bytes(self) -> int:
        return page_values(self.plan) * STORAGE[self._page_format].itemsize

    def free_memory(self) -> int | None:
        """Beside the weights that every token reads. Experts that do not fit are read from disk when chosen."""
        usable = usable_memory()
        if usable is None:
            return None
        return usable - sum(weight.data.nbytes for op in self.plan.ops for weight in multiplied_weights(op))

    def reserve_cache(self, size: CacheSize) -> None:
        self._pages = untouched(size.pages, self.page_bytes)
        self._slots = untouched(size.slots, 4 * slot_floats(self.plan))
        sizes = page_values(self.plan), slot_floats(self.plan)
        self._lowered.native.cache = abi.NativeCache(
            _address(self._pages), _address(self._slots), *sizes, abi.FORMATS.index(self._page_format)
        )

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]

    def read_speed(self, memory: NDArray[Any]) -> float:
        """The bytes a second at which this executor's threads read an array, once."""
        return float(self._kernels.adjudge_read_speed(self._session, _address(memory), memory.nbytes))

    def peak_flops(self, tiles: bool = False) -> float:
        """The most that this executor's threads can multiply and add in a second, measured now.

        It is in float32, or with `tiles`, which needs `amx`, in bf16.
        """
        return float(self._kernels.adjudge_peak_flops(self._session, tiles))

    def close(self) -> None:
        self._release()
        self._pages = self._slots = untouched(0, 0)


def _address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def _native_batch(batch: Batch) -> abi.NativeBatch:
    inputs = {name: values.ctypes.data for name, values in batch.inputs.items()}
    return abi.NativeBatch(
        (c_void_p * len(inputs))(*inputs.values()),
        inputs[POSITIONS],
        inputs.get(GROUPS),
        _address(batch.selected),
        tuple(_address(batch.offsets[kind]) for kind in RowKind),
        _address(batch.block_tables),
        _address(batch.slots),
        batch.sequences,
        0 if batch.block_tables is None else batch.block_tables.shape[1],
    )
