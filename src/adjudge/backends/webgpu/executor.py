"""Running batches: make room for one, send it to the worker, and cut the results out of the reply."""

import numpy as np

from adjudge.backends.executor import Executor
from adjudge.backends.webgpu import tuning
from adjudge.backends.webgpu.adapters import Adapter
from adjudge.backends.webgpu.connection import WorkerConnection
from adjudge.backends.webgpu.memory import WeightBuffers
from adjudge.backends.webgpu.program import OPS, STAGED, ShaderProgram
from adjudge.backends.webgpu.staging import FIRST_GROUP
from adjudge.backends.webgpu.submissions import cut
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, Outputs, TokenSequence, pack
from adjudge.plan.ops import Plan, RowKind

# Mesa's software driver ends a thread's loops in silence after 65,535 turns. Attention takes up to 1.4 for a key.
_LONGEST_SOFTWARE_SEQUENCE = 32768


class WebGpuExecutor(Executor):
    def __init__(self, plan: Plan, adapter: Adapter, precision: str, connection: WorkerConnection) -> None:
        """`connection` has opened the adapter. Returns warm, or raises MemoryError."""
        self.backend, self.device, self.precision = adapter.api, str(adapter), precision
        super().__init__(plan, OPS, PLAIN_FORMATS)
        self._adapter, self._connection = adapter, connection
        self._program = ShaderProgram(plan, adapter, precision, WeightBuffers(connection, adapter.binding_bytes))
        connection.call("load", self._program.steps)

        # Buffers that grow together, each with its bytes for one row, and how many rows they hold now.
        self._growing: dict[RowKind | str, dict[str, int]] = {STAGED: {STAGED: 1}}
        self._growing.update((kind, self._program.activations.row_bytes(kind)) for kind in RowKind)
        self._capacity = dict.fromkeys(self._growing, 0)
        self.batch_tokens = min(tuning.batch_tokens(adapter), self._most(RowKind.TOKENS))
        self._reserve(RowKind.TOKENS, self.batch_tokens)
        self._run(pack(plan, [TokenSequence([0], **{name: [0] for name in plan.inputs})]))

    def run(self, batch: Batch) -> Outputs:
        outputs = self._run(batch)
        if self.precision == "fp16" and not all(np.isfinite(matrix).all() for matrix in outputs):
            raise DeviceError("a value in the model is out of range for fp16; use --precision fp32")
        return outputs

    def lost(self) -> str | None:
        return self._connection.lost()

    def close(self) -> None:
        self._connection.close()

    def _run(self, batch: Batch) -> Outputs:
        staged, dispatches = self._program.staging.write(batch), self._program.dispatches(batch)
        if any(max(across, down) > self._adapter.grid_size for _, across, down, _ in dispatches):
            raise MemoryError
        if (
            self._adapter.kind == "software"
            and np.diff(batch.offsets[RowKind.TOKENS]).max() > _LONGEST_SOFTWARE_SEQUENCE
        ):
            raise MemoryError
        self._reserve(STAGED, len(staged))
        for kind in RowKind:
            self._reserve(kind, batch.rows(kind))

        places = [(value, self._program.activations[value]) for value in self.plan.outputs]
        results = [(matrix.buffer, 4 * batch.rows(value.rows) * matrix.layout.stride) for value, matrix in places]
        submissions = cut(dispatches, tuning.submission_flops(self._adapter))
        reply = self._connection.call("run", (STAGED, staged), 4 * FIRST_GROUP, submissions, results)
        floats = np.frombuffer(reply, np.float32)
        parts = np.split(floats, np.cumsum([size // 4 for _, size in results[:-1]], dtype=int))
        return tuple(
            part.reshape(-1, matrix.layout.stride)[:, value.column : value.column + value.width].copy()
            for part, (value, matrix) in zip(parts, places, strict=True)
        )

    def _most(self, group: RowKind | str) -> int:
        return self._adapter.binding_bytes // max(self._growing[group].values(), default=1)

    def _reserve(self, group: RowKind | str, rows: int) -> None:
        """Buffers grow by powers of two, so they and their bind groups are seldom made again."""
        if rows > self._most(group):
            raise MemoryError
        if rows > self._capacity[group]:
            rows = min(1 << (rows - 1).bit_length(), self._most(group))
            self._capacity[group] = 0  # if the new ones do not fit, the old ones are gone too
            self._connection.call("allocate", {name: rows * size for name, size in self._growing[group].items()})
            self._capacity[group] = rows
