"""Memory that Python holds for the kernels: a decoder's cache, and an encoder's weights in AMX's tiles."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from adjudge.backends.cpu import abi
from adjudge.backends.cpu.numa import Cpus
from adjudge.checkpoint.weights.tensor import Tensor

_LINE_BYTES = 64
_TILE_ROWS, _TILE_DEPTH = 16, 32

# Replicas run one plan, and so have the same tensors. Those on one NUMA node share these copies of them.
_packed: WeakKeyDictionary[Tensor, dict[Cpus | None, NDArray[np.uint8]]] = WeakKeyDictionary()


def untouched(count: int, size: int) -> NDArray[np.uint8]:
    """Returns [count, size] zeros that start on a cache line. The system backs only what is written."""
    memory = np.zeros(count * size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + count * size].reshape(count, size)


@dataclass(frozen=True)
class WeightPacker:
    """Rounds matrices to bf16 and lays them out in tiles, on a session's threads."""

    session: int
    node: Cpus | None

    def pack(self, tensor: Tensor, stored: abi.NativeWeight) -> NDArray[np.uint8]:
        """Returns [rows, bytes], with whole tiles of both."""
        copies = _packed.setdefault(tensor, {})
        if self.node not in copies:
            rows, depth = tensor.shape
            tiles = untouched(-(-rows // _TILE_ROWS) * _TILE_ROWS, -(-depth // _TILE_DEPTH) * _LINE_BYTES)
            abi.library().adjudge_pack(self.session, stored, rows, depth, tiles.ctypes.data)
            copies[self.node] = tiles
        return copies[self.node]
