"""Running batches: stage one in pinned memory, replay its bucket's graph, and copy the results back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch

from adjudge.backends.cuda import staging
from adjudge.backends.cuda.buckets import Bucket, decoder_ladder, ladder, made_to_measure, smallest_that_holds
from adjudge.backends.cuda.cache import DeviceCache, page_bytes
from adjudge.backends.cuda.device import Device, Launch
from adjudge.backends.cuda.failures import guarded, largest_that_fits
from adjudge.backends.cuda.modes import Mode
from adjudge.backends.cuda.program import Program
from adjudge.backends.cuda.resident import LEAST_WIDTH, DeviceLogits
from adjudge.backends.cuda.staging import StagingLayout
from adjudge.backends.executor import Executor, has_cache
from adjudge.backends.self_check import CHECK_CACHE
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import DeviceError
from adjudge.plan import ops
from adjudge.plan.batch import Batch, Outputs
from adjudge.plan.cache import CacheSize, pages_for
from adjudge.plan.candidates import Draw
from adjudge.plan.ops import IDS, POSITIONS, Plan, RowKind

T = TypeVar("T")

_OPS = (
    *(ops.Embed, ops.GatherRows, ops.MeanRows, ops.Linear, ops.Norm),
    *(ops.Add, ops.Mul, ops.Activation, ops.Rope, ops.Attention),
    *(ops.HeadLinear, ops.GatherColumns, ops.CachedAttention, ops.CausalConv, ops.GatedDelta, ops.Route, ops.Experts),
)
_SPARE_BYTES = 2**29  # kept from the cache, for batches that fit no graph
_LONG_WAIT_TOKENS = 1024  # milliseconds of work, beside which waking a thread costs little


@dataclass(frozen=True, eq=False)
class _Route:
    """How the batches of one bucket run."""

    layout: StagingLayout
    staged: torch.Tensor  # on the device, where `launch` reads the batch
    launch: Launch


@dataclass(frozen=True, eq=False)
class _Tray:
    """Pinned memory for one batch's way there and back."""

    inputs: torch.Tensor
    outputs: list[torch.Tensor]


class CudaExecutor(Executor):
    backend = "cuda"
    concurrency = 2  # one batch runs while the next is packed and queued behind it

    def __init__(self, plan: Plan, mode: Mode, device: Device) -> None:
        """Returns warm: every kernel is compiled and every graph has run. Raises MemoryError if they do not fit.

        A decoder starts with a cache that is just enough for the self-check, so `free_memory` knows what graphs take.
        """
        super().__init__(plan, _OPS, FORMATS)
        self.device = device.name
        self.precision = mode.name
        self._device = device
        self._mode = mode
        self._lost: str | None = None
        self.batch_tokens = device.batch_tokens
        self.launches = has_cache(plan) and plan.outputs[0].width >= LEAST_WIDTH and not plan.prefill_only
        try:
            self._program = guarded(self.device, self._load)
            self._prepare(CHECK_CACHE if has_cache(plan) else None)
        except BaseException:
            self.close()
            raise

    def run(self, batch: Batch) -> Outputs:
        outputs = self._watched(partial(self._run, batch))
        for matrix in outputs:
            self._check_range(matrix)
        return outputs

    def launch(self, batch: Batch, draws: Sequence[Draw], chained: bool = False) -> DeviceLogits | None:
        bucket = smallest_that_holds(self._routes, batch)
        if bucket is None or not self._resident or not batch.rows(RowKind.SELECTED):
            return None
        last, logits = self._resident
        logits.wait()  # a step that was abandoned may still be reading this memory
        self._watched(partial(self._queue, batch, self._routes[bucket], draws, logits, last if chained else None))
        self._resident.reverse()
        return logits

    def lost(self) -> str | None:
        return self._lost

    @property
    def page_bytes(self) -> int:
        return page_bytes(self.plan, self._mode)

    def free_memory(self) -> int | None:
        free = guarded(self.device, self._device.free_memory)
        return None if free is None else max(0, free - _SPARE_BYTES)

    def reserve_cache(self, size: CacheSize) -> None:
        if self._cache is None or self._cache.size != size:
            self._prepare(size)

    def copy_page(self, source: int, target: int) -> None:
        assert self._cache is not None
        self._watched(partial(self._copy_row, self._cache.pages, source, target))

    def copy_slot(self, source: int, target: int) -> None:
        assert self._cache is not None
        self._watched(partial(self._copy_row, self._cache.slots, source, target))

    def close(self) -> None:
        if hasattr(self, "_device"):
            with suppress(DeviceError, MemoryError):  # a GPU that has failed frees nothing until the process ends
                guarded(self.device, self._release)

    def _watched(self, work: Callable[[], T]) -> T:
        """Some of CUDA's errors spoil the context until the process ends. A batch of padding then fails too."""
        try:
            return guarded(self.device, work)
        except DeviceError as error:
            try:
                with suppress(MemoryError):
                    guarded(self.device, self._run_padding)
            except DeviceError:
                self._lost = self._lost or str(error)
            raise

    def _check_range(self, matrix: Floats) -> None:
        if self._mode.operand == "float16" and not np.isfinite(matrix).all():
            raise DeviceError(f"a value in the model is out of range for {self.precision}; use --precision fp32")

    def _run_padding(self) -> None:
        route = next(iter(self._routes.values()))  # the smallest
        with self._device.turn():
            route.staged.zero_()
            route.launch()
            wait = self._device.mark(False)
        wait()

    def _load(self) -> Program:
        with self._device.alone():
            return Program(self.plan, self._mode, self._device)

    def _prepare(self, size: CacheSize | None) -> None:
        """Graphs hold the cache's address, so a new cache needs new graphs."""
        guarded(self.device, partial(self._replace_cache, size))
        largest_that_fits(self.device, self.batch_tokens, self._warm_up)
        self.batch_tokens = max(bucket.tokens for bucket in self._routes)

    def _replace_cache(self, size: CacheSize | None) -> None:
        with self._device.alone():
            self._routes: dict[Bucket, _Route] = {}
            self._trays: SimpleQueue[_Tray] = SimpleQueue()
            self._resident: list[DeviceLogits] = []  # the last one launched comes first
            self._cache: DeviceCache | None = None
        if size is not None:
            with self._device.alone():
                self._cache = DeviceCache(self.plan, self._mode, self._device, size)

    def _copy_row(self, matrix: torch.Tensor, source: int, target: int) -> None:
        with self._device.turn():
            matrix[target].copy_(matrix[source], non_blocking=True)

    def _warm_up(self, batch_tokens: int) -> None:
        buckets = ladder(batch_tokens) if self._cache is None else decoder_ladder(batch_tokens)
        with self._device.alone():
            layouts = [self._lay_out(bucket) for bucket in reversed(buckets)]
            trays = [self._new_tray(layouts[0]) for _ in range(self.concurrency)]
            staged = self._device.upload(trays[0].inputs.zero_())  # a batch that is all padding
            resident = [self._new_logits(layouts[0]) for _ in range(2 * self.launches)]
            launches = self._device.record([self._launch(layout, staged) for layout in layouts])
        for layout, launch in zip(reversed(layouts), reversed(launches), strict=True):
            self._routes[layout.bucket] = _Route(layout, staged[: layout.size], launch)
        for tray in trays:
            self._trays.put(tray)
        self._resident = resident

    def _run(self, batch: Batch) -> Outputs:
        bucket = smallest_that_holds(self._routes, batch)
        if bucket is None:
            return self._run_without_graph(batch)
        tray = self._trays.get()
        try:
            return self._send(batch, self._routes[bucket], tray)
        finally:
            self._trays.put(tray)

    def _run_without_graph(self, batch: Batch) -> Outputs:
        """Such a batch is long enough to hide the cost of launches. Its memory is taken now, and may run out."""
        layout = self._lay_out(made_to_measure(batch))
        with self._device.turn():
            staged = self._device.empty((layout.size,), torch.int32)
        route = _Route(layout, staged, self._launch(layout, staged))
        return self._send(batch, route, self._new_tray(layout))

    def _send(self, batch: Batch, route: _Route, tray: _Tray) -> Outputs:
        length = staging.write(batch, route.layout, tray.inputs.numpy())
        targets = [out[: batch.rows(value.rows)] for out, value in zip(tray.outputs, self.plan.outputs, strict=True)]
        # All three steps are queued in one turn, so the next batch overwrites neither the inputs nor the results.
        with self._device.turn():
            route.staged[:length].copy_(tray.inputs[:length], non_blocking=True)
            for target, result in zip(targets, route.launch(), strict=True):
                target.copy_(result[: len(target)], non_blocking=True)
            wait = self._device.mark(route.layout.bucket.tokens >= _LONG_WAIT_TOKENS)
        wait()
        return tuple(target.numpy().copy() for target in targets)

    def _queue(
        self, batch: Batch, route: _Route, draws: Sequence[Draw], logits: DeviceLogits, last: DeviceLogits | None
    ) -> None:
        length, tokens = staging.write(batch, route.layout, logits.inputs.numpy()), batch.rows(RowKind.TOKENS)
        with self._device.turn():
            route.staged[:length].copy_(logits.inputs[:length], non_blocking=True)
            if last:
                route.staged[route.layout.inputs[IDS]][:tokens].copy_(last.guesses[:tokens], non_blocking=True)
            logits.keep(route.launch()[0], draws, route.layout.bucket.tokens >= _LONG_WAIT_TOKENS)

    def _new_logits(self, layout: StagingLayout) -> DeviceLogits:
        shape = layout.bucket.selected, self.plan.outputs[0].width
        return DeviceLogits(self._device, layout.size, shape, self._watched, self._check_range)

    def _lay_out(self, bucket: Bucket) -> StagingLayout:
        pages = min(self._cache.size.pages, pages_for(self.plan.inputs[POSITIONS])) if self._cache else 0
        return staging.lay_out(self.plan, bucket, self._program.tuning.attention.queries, pages)

    def _launch(self, layout: StagingLayout, staged: torch.Tensor) -> Launch:
        return partial(self._program.launch, layout, staged, self._cache)

    def _new_tray(self, layout: StagingLayout) -> _Tray:
        shapes = [(layout.bucket.rows(value.rows), value.width) for value in self.plan.outputs]
        outputs = [self._device.pinned(shape, torch.float32) for shape in shapes]
        return _Tray(self._device.pinned((layout.size,), torch.int32), outputs)

    def _release(self) -> None:
        device = vars(self).pop("_device")
        with device.alone():
            device.release()
            for name in "_routes", "_trays", "_resident", "_cache", "_program":
                vars(self).pop(name, None)
