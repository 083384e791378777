"""GPUs that are not there: enough of `torch.cuda` for the backend's real device code to run on the CPU.

They are as late and as strict as CUDA may be. Work runs only once somebody waits for it, fresh memory holds NaN, and
what CUDA forbids (during a capture, across devices, from pageable memory) fails an assertion. torch's own `device` and
`stream` context managers run unchanged.
"""

import inspect
import threading
import weakref
from collections import defaultdict, deque
from itertools import count
from math import prod
from types import SimpleNamespace

import numpy as np
import torch

from adjudge.backends import cuda
from adjudge.backends.cuda import device
from adjudge.backends.cuda.driver import Gpu

PINNED = "pinned"
_REAL = SimpleNamespace(**vars(torch.cuda), empty=torch.empty, mm=torch.mm, copy=torch.Tensor.copy_)


def gpus(*capabilities):
    return [Gpu(index, f"Fake {each}", each, 132, 80 * 2**30) for index, each in enumerate(capabilities)]


class Stream:
    def __init__(self, index, handle):
        self.device, self.cuda_stream = torch.device("cuda", index), handle
        self.queue, self.done, self.capture = deque(), 0, None
        self.pool = None  # of the capture


class Thread(threading.local):
    def __init__(self):
        self.device, self.streams, self.capture = 0, {}, None


class Machine:
    """With `compute=False`, queued work is dropped."""

    def __init__(self, monkeypatch, *capabilities, compute=True):
        self.compute = compute
        self.largest_allocation = float("inf")  # in bytes
        self.free_bytes = 2**36
        self.contexts = set()  # the GPUs that have been touched
        self.places = {}  # the address of each live allocation -> its GPU, or PINNED
        self.graphs, self.replays, self.launches = weakref.WeakSet(), 0, 0
        self.bytes_to_host = 0
        self.workspaces = {}  # cuBLAS's, by stream: the memory and its pool. torch 2.11 keeps them until told not to
        self.before_wait = lambda: None
        self.thread, self.lock = Thread(), threading.RLock()
        self.streams = {}
        self._turns = defaultdict(count)
        self._pools = count(1)

        monkeypatch.setattr(cuda, "list_gpus", lambda: gpus(*capabilities))
        monkeypatch.setattr(cuda, "_interpreting", lambda: False)
        monkeypatch.setattr(device.CudaDevice, "_by_stream", weakref.WeakValueDictionary())
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "empty", self.empty)
        monkeypatch.setattr(torch, "mm", self.mm)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *arguments, **options: self.copy(*arguments, **options))
        for name, fake in {
            "init": lambda: None,
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "current_device": lambda: self.thread.device,
            "_exchange_device": self.select,
            "_maybe_exchange_device": lambda index: self.select(index, opens_context=False),
            "current_stream": lambda _=None: self.current_stream(),
            "set_stream": self.set_stream,
            "synchronize": self.synchronize,
            "empty_cache": self.forbid_capture,
            "mem_get_info": lambda _: (self.free_bytes, 2**37),
            "graph_pool_handle": lambda: (0, next(self._pools)),
            "Stream": self.pooled_stream,
            "Event": lambda **options: Event(self, **options),
            "CUDAGraph": lambda: Graph(self),
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    def select(self, index, opens_context=True):
        self.contexts |= {index} if opens_context else set()
        previous, self.thread.device = self.thread.device, index
        return previous

    def stream(self, index, number):
        return self.streams.setdefault((index, number), Stream(index, number and 1000 * index + number))

    def pooled_stream(self, where, priority):
        inspect.signature(_REAL.Stream.__new__).bind(None, where, priority=priority)
        return self.stream(where.index, 1 + next(self._turns[where.index]) % 32)

    def current_stream(self):
        return self.thread.streams.get(self.thread.device) or self.stream(self.thread.device, 0)

    def set_stream(self, stream):
        self.select(stream.device.index)
        self.thread.streams[stream.device.index] = stream

    def forbid_capture(self):
        assert all(stream.capture is None for stream in self.streams.values()), "not allowed during a capture"

    def synchronize(self):
        self.forbid_capture()
        for stream in list(self.streams.values()):
            if stream.device.index == self.thread.device:
                self.drain(stream)

    def drain(self, stream, until=float("inf")):
        with self.lock, np.errstate(all="ignore"):
            while stream.queue and stream.done < until:
                stream.queue.popleft()()
                stream.done += 1

    def enqueue(self, work, *tensors):
        assert {self.place(tensor) for tensor in tensors} <= {self.thread.device}, "memory of another device"
        stream = self.current_stream()
        assert stream.capture is self.thread.capture, "work escapes its capture, or enters another thread's"
        with self.lock:
            self.contexts.add(self.thread.device)
            (stream.queue if stream.capture is None else stream.capture).append(work if self.compute else lambda: None)

    def launch(self, work, arguments):
        """A Triton kernel."""
        self.launches += 1
        self.enqueue(work, *(each for each in arguments if isinstance(each, torch.Tensor)))

    def place(self, tensor):
        return self.places.get(tensor.untyped_storage().data_ptr())

    def empty(self, *shape, device=None, pin_memory=False, **options):
        if not pin_memory and torch.device(device or "cpu").type != "cuda":
            return _REAL.empty(*shape, device=device, **options)
        if not pin_memory and prod(*shape) * options["dtype"].itemsize > self.largest_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate too much.")
        assert not (pin_memory and self.thread.capture is not None), "pinning during a capture"
        self.contexts.add(self.thread.device if pin_memory else device.index)
        tensor = _REAL.empty(*shape, device="cpu", **options)
        if self.compute:
            tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2)
        if address := tensor.data_ptr():  # an empty tensor has none
            self.places[address] = PINNED if pin_memory else device.index
            weakref.finalize(tensor.untyped_storage(), self.places.pop, address)
        return tensor

    def copy(self, target, source, non_blocking=False):
        on_gpu = [tensor for tensor in (target, source) if self.place(tensor) not in (None, PINNED)]
        if not on_gpu:
            return _REAL.copy(target, source)
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        assert target.is_contiguous() and source.is_contiguous(), "torch would copy through a temporary"
        self.enqueue(lambda: _REAL.copy(target, source), *on_gpu)
        self.bytes_to_host += target.nbytes * (self.place(target) in (None, PINNED))
        if non_blocking:
            assert None not in (self.place(target), self.place(source)), "a copy of pageable memory blocks"
        else:
            self.forbid_capture()
            self.drain(self.current_stream())
        return target

    def mm(self, x, weight, *, out, **options):
        _REAL.mm(*(each.to("meta") for each in (x, weight)), out=out.to("meta"), **options)  # torch checks the call
        assert x.dtype == weight.dtype != torch.float32, "a float32 product follows the process's TF32 switch"
        assert out.shape == (len(x), weight.shape[1]) and out.dtype == options["out_dtype"]
        assert out.dtype == torch.float32, "cuBLAS may add partial sums in the result's type"
        stream = self.current_stream()
        if stream not in self.workspaces:
            self.workspaces[stream] = self.empty((1,), dtype=torch.uint8, device=stream.device), stream.pool
        assert self.workspaces[stream][1] == stream.pool, "a workspace may be freed while this work needs it"
        assert out.is_contiguous() and x.stride(1) == 1 and weight.stride(0) == 1, "torch would copy an operand"
        self.enqueue(lambda: _REAL.copy(out, _REAL.mm(x.float(), weight.float())), x, weight, out)


class Event:
    def __init__(self, machine, **options):
        inspect.signature(_REAL.Event.__new__).bind(None, **options)
        self.machine = machine

    def record(self, stream):
        with self.machine.lock:
            self.stream, self.position = stream, stream.done + len(stream.queue)

    def synchronize(self):
        self.machine.before_wait()
        self.machine.drain(self.stream, self.position)


class Graph:
    def __init__(self, machine):
        self.machine, self.work = machine, []

    def capture_begin(self, **options):
        inspect.signature(_REAL.CUDAGraph.capture_begin).bind(None, **options)
        self.machine.forbid_capture()
        self.stream, self.pool = self.machine.current_stream(), options["pool"]
        assert self.stream.cuda_stream, "the default stream cannot be captured"
        self.stream.capture = self.machine.thread.capture = self.work
        self.stream.pool = self.pool

    def capture_end(self):
        assert self.machine.current_stream() is self.stream
        self.stream.capture = self.stream.pool = self.machine.thread.capture = None
        self.machine.graphs.add(self)

    def replay(self):
        assert self.machine.current_stream() is self.stream, "graphs that share a pool must take turns"
        self.machine.replays += 1
        for work in self.work:
            self.machine.enqueue(work)
