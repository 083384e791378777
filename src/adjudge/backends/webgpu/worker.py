"""The process that holds a GPU: a script that answers the calls of `connection.py`, and the only user of wgpu.

It is a process of its own for two reasons. wgpu aborts when its device is lost. And encoding a batch takes hundreds of
calls, after each of which a thread beside a busy server would wait milliseconds for the GIL.
It imports nothing of adjudge, so that it starts quickly.
"""

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

_READBACK = "readback"


class Worker:
    """Named buffers, and steps that each bind some of them to a kernel. A step writes its first buffer alone."""

    def __init__(self) -> None:
        self._adapters: list[Any] = []
        self._buffers: dict[str, Any] = {}
        self._steps: list[tuple[Any, Any, Sequence[str]]] = []  # a pipeline, its layout, and its buffers
        self._groups: dict[int, Any] = {}  # by step

    def list_adapters(self, backend: str) -> list[dict[str, Any]]:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        if not self._adapters:
            set_instance_extras(backends=[backend])  # which leaves OpenGL and the display alone
            self._adapters = wgpu.gpu.enumerate_adapters_sync()
        return [{**each.info, **each.limits, "features": set(each.features)} for each in self._adapters]

    def open(self, index: int, features: list[str]) -> None:
        """With all that the adapter allows, not WebGPU's lower defaults."""
        self._device = self._adapters[index].request_device_sync(required_features=features)
        self._compiled = cache(self._compile)

    def upload(self, name: str, data: bytes) -> None:
        self._buffers[name] = self._device.create_buffer_with_data(data=data, usage="STORAGE")
        self._device.queue.submit([])  # or wgpu would keep a staging copy of every weight until the first batch

    def load(self, steps: list[tuple[str, Sequence[str]]]) -> None:
        self._steps = [(*self._compiled(source, len(names)), names) for source, names in steps]
        self._groups.clear()

    def allocate(self, sizes: dict[str, int]) -> None:
        """Replace these buffers. The old ones go first, since both may not fit."""
        self._groups.clear()
        for name in sizes.keys() & self._buffers.keys():
            self._buffers.pop(name).destroy()
        for name, size in sizes.items():
            usage = "MAP_READ|COPY_DST" if name == _READBACK else "STORAGE|COPY_SRC|COPY_DST"
            self._buffers[name] = self._device.create_buffer(size=size, usage=usage)

    def run(
        self,
        staged: tuple[str, bytes],
        first_group_at: int,
        submissions: list[tuple[int, list[tuple[int, int, int]]]],
        results: list[tuple[str, int]],
    ) -> bytearray:
        """Write one buffer, run steps on their grids, and return the starts of other buffers, joined.

        Each submission's first workgroup goes into the written buffer, at the given byte.
        """
        size = sum(count for _, count in results)
        if _READBACK not in self._buffers or self._buffers[_READBACK].size < size:
            self.allocate({_READBACK: 2 * size})
        queue, batch, readback = self._device.queue, self._buffers[staged[0]], self._buffers[_READBACK]
        queue.write_buffer(batch, 0, staged[1])
        written = 0
        for number, (first_group, dispatches) in enumerate(submissions, 1):
            if first_group != written:
                queue.write_buffer(batch, first_group_at, first_group.to_bytes(4, "little"))
                written = first_group
            encoder = self._device.create_command_encoder()
            self._encode(encoder, dispatches)
            if number == len(submissions):
                offset = 0
                for name, count in results:
                    encoder.copy_buffer_to_buffer(self._buffers[name], 0, readback, offset, count)
                    offset += count
            queue.submit([encoder.finish()])
        readback.map_sync("READ", 0, size)
        data = bytearray(readback.read_mapped(copy=False))
        readback.unmap()
        return data

    def _encode(self, encoder: Any, dispatches: list[tuple[int, int, int]]) -> None:
        commands = encoder.begin_compute_pass()
        for step, across, down in dispatches:
            commands.set_pipeline(self._steps[step][0])
            commands.set_bind_group(0, self._groups.get(step) or self._bind(step))
            commands.dispatch_workgroups(across, down)
        commands.end()

    def _compile(self, source: str, buffers: int) -> tuple[Any, Any]:
        kinds = ["storage", *["read-only-storage"] * (buffers - 1)]
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(kinds)]
        layout = self._device.create_bind_group_layout(entries=entries)
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=source), "entry_point": "main"},
        )
        return pipeline, layout

    def _bind(self, step: int) -> Any:
        _, layout, names = self._steps[step]
        entries = [{"binding": i, "resource": {"buffer": self._buffers[name]}} for i, name in enumerate(names)]
        self._groups[step] = self._device.create_bind_group(layout=layout, entries=entries)
        return self._groups[step]


def serve(worker: Worker) -> None:
    """Until the parent closes the pipe. A reply is the name of an error's class and its text, or None and a result."""
    for number in signal.SIGINT, signal.SIGTERM:  # a server that is told to stop still has requests to finish
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply: tuple[str | None, object] = None, getattr(worker, method)(*arguments)
        except Exception as error:
            reply = type(error).__name__, str(error)
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    serve(Worker())
