"""Memory that Python holds for the kernels: a decoder's cache, and an encoder's weights in AMX's tiles."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from adjudge.backends.cpu import abi
from adjudge.checkpoint.weights.tensor import Tensor

_LINE_BYTES = 64
_TILE_ROWS, _TILE_DEPTH = 16, 32

# Replicas run one plan, and so share its tensors and these copies of them.
_packed: WeakKeyDictionary[Tensor, NDArray[np.uint8]] = WeakKeyDictionary()


def untouched(count: int, size: int) -> NDArray[np.uint8]:
    """Returns [count, size] zeros that start on a cache line. The system backs only what is written."""
    memory = np.zeros(count * size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + count * size].reshape(count, size)


def packed_weight(tensor: Tensor, stored: abi.Weight, session: int) -> NDArray[np.uint8]:
    """Returns the matrix rounded to bf16 and laid out in tiles, as [rows, bytes] with whole tiles of both."""
    if tensor not in _packed:
        rows, depth = tensor.shape
        tiles = untouched(-(-rows // _TILE_ROWS) * _TILE_ROWS, -(-depth // _TILE_DEPTH) * _LINE_BYTES)
        abi.library().adjudge_pack(session, stored, rows, depth, tiles.ctypes.data)
        _packed[tensor] = tiles
    return _packed[tensor]
