"""Everything that the backend asks of torch: memory, cuBLAS, a stream, events and graphs.

Triton's interpreter stands in for a GPU behind the same methods.
"""

import errno
import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

import numpy as np
import torch
import triton

from adjudge.backends.cuda.buckets import batch_tokens_for
from adjudge.backends.cuda.driver import Gpu
from adjudge.backends.cuda.modes import Mode
from adjudge.backends.cuda.tuning import Tuning, tune, tune_for_interpreter
from adjudge.errors import DeviceError, first_line

Launch = Callable[[], list[torch.Tensor]]  # queues work, and returns the tensors that will hold its results

_POOLED_STREAMS = 32  # of each priority, which torch hands out in turn
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR)
# One load or close at a time: torch allows a process one capture, and waiting for the whole GPU would spoil it.
# The interpreter takes this too, since it patches Triton's globals while it runs.
_ALONE = threading.RLock()
_WORKSPACES = threading.Lock()  # cuBLAS's are not dropped while another model's product is being launched


class Device(ABC):
    """One executor's hold on a device."""

    name: str
    batch_tokens: int
    memory: torch.device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.memory)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return self.empty(values.shape, values.dtype).copy_(values)

    def free_memory(self) -> int | None:
        """In bytes, where that is known."""
        return None

    @abstractmethod
    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device copies to and from while the host goes on."""

    @abstractmethod
    def tune(self, mode: Mode, head_size: int) -> Tuning: ...

    @abstractmethod
    def multiply(self, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
        """16-bit operands, summed in float32, which `out` is too."""

    def release(self) -> None:  # noqa: B027 - a device may hold nothing
        """While alone: give back what torch keeps for this device's sake."""

    @abstractmethod
    def alone(self) -> AbstractContextManager[None]:
        """For loading and closing. On the way out, work has ended and memory that is unused has been given back."""

    @abstractmethod
    def turn(self) -> AbstractContextManager[None]:
        """For queueing work. One thread has the turn at a time, and the device works in that order."""

    @abstractmethod
    def mark(self, long_wait: bool) -> Callable[[], None]:
        """During a turn: a function that waits for what has been queued so far."""

    @abstractmethod
    def record(self, launches: Sequence[Launch]) -> list[Launch]:
        """While alone: the same launches, warm, and as cheap to repeat as they can be. Give the largest first.

        They share their memory, so each one's results last only until the next runs.
        """


class CudaDevice(Device):
    _by_stream: ClassVar[weakref.WeakValueDictionary[int, "CudaDevice"]] = weakref.WeakValueDictionary()

    def __init__(self, gpu: Gpu, mode: Mode) -> None:
        _check_torch(mode)
        self.name = str(gpu)
        self.batch_tokens = batch_tokens_for(gpu.multiprocessors)
        self.memory = torch.device("cuda", gpu.index)
        self._gpu, self._uses_cublas = gpu, not mode.exact
        self._turn = threading.Lock()
        with self.alone():
            _check_triton()
            self._stream = self._unshared_stream()

    def free_memory(self) -> int:
        with self.alone():
            return int(torch.cuda.mem_get_info(self.memory)[0])

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self.memory):  # or pinning would open a context on GPU 0
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def tune(self, mode: Mode, head_size: int) -> Tuning:
        return tune(mode, self._gpu.capability, self._gpu.multiprocessors, head_size)

    def multiply(self, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
        with _WORKSPACES:  # with `out`, a caller's autocast does not apply
            torch.mm(x, weight, out_dtype=out.dtype, out=out)

    def release(self) -> None:
        """Drop cuBLAS's workspaces. torch 2.11 keeps one for each stream for good, even if it lies in a dead pool."""
        if self._uses_cublas:
            with _WORKSPACES:
                torch._C._cuda_clearCublasWorkspaces()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with _alone(), torch.cuda.device(self.memory):
            yield
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @contextmanager
    def turn(self) -> Iterator[None]:
        # The device comes first, or leaving the stream would select GPU 0 and open a context there.
        with self._turn, torch.cuda.device(self.memory), torch.cuda.stream(self._stream):
            yield

    def mark(self, long_wait: bool) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=long_wait)  # sleeping frees a core; spinning wakes sooner
        event.record(self._stream)
        wait: Callable[[], None] = event.synchronize
        return wait

    def record(self, launches: Sequence[Launch]) -> list[Launch]:
        # Compiling and loading kernels cannot be captured, so each launch runs first.
        for launch in launches:
            launch()
        torch.cuda.synchronize()
        gc.collect()  # a graph that the collector destroyed during a capture would spoil it
        torch.cuda.empty_cache()  # a capture cannot do this when it runs short
        pool = torch.cuda.graph_pool_handle()
        with self.turn():
            # cuBLAS must take a new workspace, from the graphs' pool. That one stays theirs once torch has dropped it.
            self.release()
            try:
                replays = [_capture(launch, pool) for launch in launches]
            finally:
                self.release()
            for replay in replays:  # the first one sends a graph to the GPU
                replay()
        return replays

    def _unshared_stream(self) -> torch.cuda.Stream:
        """A capture would swallow whatever else is queued on its stream. Few programs use those of high priority."""
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream(self.memory, priority=-1)
            if self._by_stream.setdefault(stream.cuda_stream, self) is self:
                return stream
        raise DeviceError(
            f"{self.name} runs {_POOLED_STREAMS} replicas already; close a model or lower --data-parallel"
        )


class Interpreter(Device):
    """With TRITON_INTERPRET=1, the same kernels run on NumPy. It is for tests, and very slow."""

    name = "Triton's interpreter"
    batch_tokens = 1024
    memory = torch.device("cpu")

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.empty(shape, dtype)

    def tune(self, mode: Mode, head_size: int) -> Tuning:
        return tune_for_interpreter(mode, head_size)

    def multiply(self, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
        out.copy_(torch.mm(x.float(), weight.float()))

    @contextmanager
    def alone(self) -> Iterator[None]:
        with _alone(), np.errstate(all="ignore"):  # padding rows may hold anything
            yield

    turn = alone

    def mark(self, long_wait: bool) -> Callable[[], None]:
        return lambda: None

    def record(self, launches: Sequence[Launch]) -> list[Launch]:
        return list(launches)


@contextmanager
def _alone() -> Iterator[None]:
    # A caller's inference mode would make tensors that the engine's threads cannot write to, and its autocast would
    # get at the weights while they are prepared.
    with _ALONE, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def _capture(launch: Launch, pool: object) -> Launch:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may go on using the GPU
    try:
        results = launch()
    finally:
        graph.capture_end()

    def replay() -> list[torch.Tensor]:
        graph.replay()
        return results

    return replay


def _check_torch(mode: Mode) -> None:
    if torch.version.cuda is None:
        raise DeviceError(f"torch {torch.__version__} is built without CUDA; install a CUDA build of it")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise DeviceError(f"torch cannot use the GPU: {first_line(error)}") from error
    if mode.name == "fp16" and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise DeviceError(
            "fp16 sums in float32, and this process has set torch.backends.cuda.matmul.allow_fp16_accumulation;"
            " unset it, or use another --precision"
        )


def _check_triton() -> None:
    """Triton builds a small C module the first time that it meets the driver."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        cannot_write = isinstance(error, OSError) and error.errno in _UNWRITABLE
        fix = "set TRITON_CACHE_DIR to a writable folder" if cannot_write else "install gcc and Python's headers"
        raise DeviceError(f"Triton could not build its launcher; {fix} ({first_line(error)})") from error
