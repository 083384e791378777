"""Weights in the format in which they are stored."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.formats import FORMATS, PLAIN_FORMATS, QUANTIZED_FORMATS, dequantize
from adjudge.checkpoint.weights.formats import Floats as Floats
from adjudge.errors import CheckpointError, quote

STORAGE = {name: stored.dtype for name, stored in FORMATS.items()}


@dataclass(frozen=True, eq=False)
class TileScales:
    """The factors of an FP8 matrix: weight [i, j] is times values[(first_row + i) // rows, j // columns]."""

    values: Floats
    rows: int
    columns: int  # a multiple of 32, or at least the matrix's width
    first_row: int = 0

    def of_rows(self, rows: NDArray[np.integer[Any]]) -> Floats:
        return self.values.take((self.first_row + rows) // self.rows, axis=0)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A read-only view, usually of a mapped file. Matrices are [out, in]. Slicing copies nothing.

    `data` has an element for each block of the format, so its last axis is shorter than `shape`'s if it is quantized.
    """

    name: str
    format: str
    data: NDArray[Any]
    scales: TileScales | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.data.shape
        return (*shape[:-1], shape[-1] * FORMATS[self.format].block_values) if self.quantized else shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def quantized(self) -> bool:
        return self.format in QUANTIZED_FORMATS

    def __getitem__(self, index: int | slice | tuple[slice, slice] | NDArray[np.int32]) -> Self:
        """Along the first axis. Only the plain formats can be cut along the last."""
        assert self.format in PLAIN_FORMATS or not isinstance(index, tuple)
        scales = self.scales
        if scales and isinstance(index, slice) and index.step is None:
            scales = replace(scales, first_row=scales.first_row + index.indices(len(self.data))[0])
        elif scales:
            scales = TileScales(scales.of_rows(np.arange(len(self.data))[index]), 1, scales.columns)
        return type(self)(self.name, self.format, self.data[index], scales)

    def to_float32(self) -> Floats:
        values = dequantize(self.format, self.data)
        scales = self.scales
        if scales:
            rows, columns = values.shape
            values *= scales.of_rows(np.arange(rows))[:, np.arange(columns) // scales.columns]
        return values


class Weights:
    """A checkpoint's tensors. Each is taken with the shape that the config implies, so a mismatch fails at load."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.path = path
        self.tensors = tensors
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def parameters(self) -> int:
        return sum(self.tensors[name].size for name in self._taken)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise self._mismatch(f"it lacks the tensor {name}")
        if len(shape) == 2 and (1, *tensor.shape) == shape:  # llama-quantize writes a matrix of one row as a vector
            tensor = replace(tensor, data=tensor.data[None])
        if tensor.shape != shape:
            raise self._mismatch(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.format not in STORAGE:
            raise CheckpointError(f"{self.path}: {name} is stored as {tensor.format}; use {', '.join(STORAGE)} weights")
        self._taken.add(name)
        return tensor

    def refuse_leftovers(self, unused: Iterable[str] = ()) -> None:
        """Fail on a tensor that the model did not take, unless a glob in `unused` matches it."""
        for name in sorted(self.tensors.keys() - self._taken):
            if not any(fnmatchcase(name, pattern) for pattern in unused):
                raise self._mismatch(f"the model has no place for the tensor {quote(name)}")

    def _mismatch(self, detail: str) -> CheckpointError:
        return CheckpointError(f"{self.path} does not match its config: {detail}")
