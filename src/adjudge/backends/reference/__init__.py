"""The definition of every op, in NumPy and float64. Other backends are tested against it. It is slow."""

from copy import copy

import numpy as np

from adjudge.backends.executor import Executor
from adjudge.backends.reference.stateful import ReferenceCache, Stateful
from adjudge.backends.reference.stateless import FUNCTIONS as FUNCTIONS
from adjudge.backends.reference.stateless import Matrix, compute
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.plan.batch import Batch, Outputs
from adjudge.plan.cache import CacheSize
from adjudge.plan.ops import Op, Plan, Value


class ReferenceExecutor(Executor):
    backend = "reference"
    device = "NumPy"
    precision = "fp32"
    batch_tokens = 1024

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, Op.__subclasses__(), FORMATS)

    def run(self, batch: Batch) -> Outputs:
        buffers: dict[int, Matrix] = {}

        def read(value: Value) -> Matrix:
            return buffers[value.buffer][:, value.column : value.column + value.width]

        for op in self.plan.ops:
            out = self._cache.compute(op, batch, read) if isinstance(op, Stateful) else compute(op, batch, read)
            buffers[op.out.buffer] = out
        return tuple(read(value).astype(np.float32) for value in self.plan.outputs)

    def reserve_cache(self, size: CacheSize) -> None:
        self._cache = ReferenceCache()

    def copy_page(self, source: int, target: int) -> None:
        self._cache.pages[target] = {op: entries.copy() for op, entries in self._cache.pages[source].items()}

    def copy_slot(self, source: int, target: int) -> None:
        self._cache.slots[target] = copy(self._cache.slots[source])  # states are replaced, never changed
