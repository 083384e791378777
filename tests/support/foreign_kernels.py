"""A pytest plugin that runs `CpuExecutor`'s plans in another process, such as one under qemu or Wine.

ADJUDGE_RUNNER is the command line of native/testing/runner.cpp. Before each run, the lowered plan, the batch and all
that they point to are copied into a file that both processes map, with their pointers moved to the runner's addresses.
"""

import ctypes
import mmap
import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from ctypes import c_void_p, cast

import pytest

from adjudge.backends.cpu import abi
from adjudge.backends.cpu.executor import CpuExecutor

_FILE_BYTES = 1 << 28


class Image:
    """One run's memory. `sizes` has the bytes of the array that starts at each address."""

    def __init__(self, memory, base, sizes, input_count):
        self.memory, self.base, self.sizes, self.input_count = memory, base, sizes, input_count
        self.places, self.end = {}, 0

    def add(self, data):
        start = self.end + -self.end % 64
        self.end = start + len(data)
        self.memory[start : self.end] = data
        return self.base + start

    def array(self, address):
        if address and address not in self.places:
            self.places[address] = self.add(ctypes.string_at(address, self.sizes[address]))
        return address and self.places[address]

    def table(self, addresses):
        return self.add(bytes((c_void_p * len(addresses))(*map(self.array, addresses))))

    def structures(self, items):
        return self.add(b"".join(bytes(self.moved(item)) for item in items))

    def moved(self, item):
        copy = type(item).from_buffer_copy(item)
        for name, kind in item._fields_:
            value = getattr(item, name)
            if kind is c_void_p:
                setattr(copy, name, self.array(value))
            elif name == "offsets":
                copy.offsets = tuple(map(self.array, value))
            elif isinstance(value, abi.NativeWeight | abi.NativeCache):
                setattr(copy, name, self.moved(value))
            elif name == "inputs":
                copy.inputs = cast(self.table(value[: self.input_count]), kind)
            elif name in _COUNTS and value:
                setattr(copy, name, cast(self.structures(value[: _COUNTS[name](item)]), kind))
        return copy

    def copy_back(self, address):
        if address:
            start = self.places[address] - self.base
            ctypes.memmove(address, self.memory[start : start + self.sizes[address]], self.sizes[address])


_COUNTS = {
    "ops": lambda plan: plan.op_count,
    "outputs": lambda plan: plan.output_count,
    "experts": lambda op: 3 * op.count,
}


def _sizes(executor, batch, targets):
    arrays = [tensor.data for op in executor.plan.ops for tensor in op.tensors] + executor._lowered._held
    arrays += [*batch.inputs.values(), *batch.offsets.values(), batch.selected, batch.block_tables, batch.slots]
    arrays += [getattr(executor, name, None) for name in ("_pages", "_slots")]
    spans = [(each.ctypes.data, _span(each)) for each in arrays if each is not None]
    outputs = zip(targets, executor.plan.outputs, strict=True)
    spans += [(address, 4 * batch.rows(value.rows) * value.width) for address, value in outputs]
    return dict(sorted(spans))  # the longest of those that start together


def _span(array):
    last = sum((count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True))
    return last + array.itemsize if array.size else 0


class Library:
    """Stands in for `abi.library()`."""

    def __init__(self, stack):
        file = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 - the stack closes it
        file.truncate(_FILE_BYTES)
        self.memory = mmap.mmap(file.fileno(), 0)
        command = [*shlex.split(os.environ["ADJUDGE_RUNNER"]), file.name]
        self.runner = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        base, *self.names = self.runner.stdout.readline().split()
        self.base = int(base)
        self.running = None  # the executor and its batch

    def adjudge_isa_name(self, index):
        return self.names[index] if index < len(self.names) else None

    def adjudge_open(self, isa, threads):
        return isa, threads

    def adjudge_close(self, session):
        """The runner keeps one session for each set and number of threads."""

    def adjudge_run(self, session, plan, batch, targets, op_seconds):
        image = Image(self.memory, self.base, _sizes(*self.running, targets), len(self.running[1].inputs))
        request = *session, image.structures([plan]), image.structures([batch]), image.table(targets)
        self.runner.stdin.write(" ".join(map(str, request)).encode() + b"\n")
        self.runner.stdin.flush()
        if not (status := self.runner.stdout.readline()):
            pytest.exit(f"the runner ended with status {self.runner.wait()}", 1)
        for address in (*targets, plan.cache.pages, plan.cache.slots):
            image.copy_back(address)
        return int(status)


def pytest_configure(config):
    config.add_cleanup((stack := ExitStack()).close)
    library, run = Library(stack), CpuExecutor.run

    def announced_run(executor, batch):
        library.running = executor, batch
        return run(executor, batch)

    abi.library, CpuExecutor.run = lambda: library, announced_run
