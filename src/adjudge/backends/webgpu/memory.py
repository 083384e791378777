"""Where weights and activations lie on the device. Every row starts at a multiple of four values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from adjudge.backends.webgpu.connection import WorkerConnection
from adjudge.backends.webgpu.tuning import ceil_div
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.plan.ops import Plan, RowKind, Value

_PIECE_BYTES = 2**27  # of a table. It is the least that a binding may hold, and bounds the copies made on the way


@dataclass(frozen=True)
class MatrixLayout:
    """A matrix as a kernel sees it: each row is runs of `run` values, such as heads, from `column` on."""

    format: str
    stride: int
    column: int
    run: int
    runs: int = 1

    @property
    def aligned(self) -> bool:
        """Whether every run starts at a multiple of four values."""
        return self.column % 4 == 0 and (self.run % 4 == 0 or self.runs == 1)


@dataclass(frozen=True)
class DeviceMatrix:
    buffer: str
    layout: MatrixLayout

    def in_runs(self, run: int) -> Self:
        return replace(self, layout=replace(self.layout, run=run, runs=self.layout.run // run))


class Activations:
    """Shares buffers between a plan's values by lifetime.

    There is no arena, since a kernel cannot read one buffer and write to it too, and a binding may be only 128 MiB.
    """

    def __init__(self, plan: Plan) -> None:
        last_read = {value.buffer: step for step, op in enumerate(plan.ops) for value in op.operands}
        last_read |= {value.buffer: len(plan.ops) for value in plan.outputs}
        self._places: dict[int, tuple[str, int]] = {}  # by the plan's buffer: a name and a stride
        self._shapes: dict[str, tuple[RowKind, int]] = {}
        busy_until: dict[str, int] = {}
        for step, op in enumerate(plan.ops):
            shape = op.out.rows, _padded(op.out.width)
            free = (name for name, own in self._shapes.items() if own == shape and busy_until[name] < step)
            name = next(free, f"activations {len(self._shapes)}")
            self._shapes[name], busy_until[name] = shape, last_read.get(op.out.buffer, step)
            self._places[op.out.buffer] = name, shape[1]

    def __getitem__(self, value: Value) -> DeviceMatrix:
        name, stride = self._places[value.buffer]
        return DeviceMatrix(name, MatrixLayout("F32", stride, value.column, value.width))

    def row_bytes(self, kind: RowKind) -> dict[str, int]:
        """By buffer."""
        return {name: 4 * stride for name, (own, stride) in self._shapes.items() if own is kind}


class WeightBuffers:
    """Uploads each tensor once, in its stored format."""

    def __init__(self, connection: WorkerConnection, binding_bytes: int) -> None:
        self._connection, self._binding_bytes = connection, binding_bytes
        self._uploaded: dict[tuple[Tensor, range], DeviceMatrix] = {}

    def whole(self, tensor: Tensor) -> DeviceMatrix:
        rows = len(np.atleast_2d(tensor.data))
        if rows * _row_bytes(tensor) > self._binding_bytes:
            problem = f"{tensor.name} is larger than the {self._binding_bytes // 2**20:,} MiB that a kernel can read"
            raise DeviceError(f"{problem} on {self._connection.name}; use another --device")
        return self._upload(tensor, range(rows))

    def pieces(self, table: Tensor) -> dict[range, DeviceMatrix]:
        """By their rows."""
        rows, step = table.shape[0], min(self._binding_bytes, _PIECE_BYTES) // _row_bytes(table)
        spans = (range(start, min(start + step, rows)) for start in range(0, rows, step))
        return {span: self._upload(table, span) for span in spans}

    def _upload(self, tensor: Tensor, rows: range) -> DeviceMatrix:
        if (tensor, rows) not in self._uploaded:
            data, name = np.atleast_2d(tensor.data)[rows.start : rows.stop], f"weights {len(self._uploaded)}"
            stride = _padded(data.shape[1])
            if stride != data.shape[1]:
                data = np.pad(data, ((0, 0), (0, stride - data.shape[1])))
            self._connection.call("upload", name, data.tobytes())
            self._uploaded[tensor, rows] = DeviceMatrix(name, MatrixLayout(tensor.format, stride, 0, tensor.shape[-1]))
        return self._uploaded[tensor, rows]


def _padded(width: int) -> int:
    return 4 * ceil_div(width, 4)


def _row_bytes(tensor: Tensor) -> int:
    return _padded(tensor.shape[-1]) * tensor.data.itemsize
