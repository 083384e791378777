"""Q8_0 copies of a checkpoint's matrices, kept in adjudge's cache so that they are made once and can be mapped.

A file is a line of JSON that says what it was made from, padded to a page; the matrices, end to end; and a CRC-32 of
all that. Whatever does not match is made again, so a new version needs no migration.
"""

import hashlib
import json
import logging
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from adjudge.checkpoint.cache import cache_root, fingerprint
from adjudge.checkpoint.cache_entries import drafted, locked
from adjudge.checkpoint.cache_origins import note_origin
from adjudge.checkpoint.location import MODULES, Location
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.mapping import map_file
from adjudge.checkpoint.weights.tensor import Floats, Tensor
from adjudge.checkpoint.weights.writing import require_range, require_space, row_runs
from adjudge.errors import CheckpointError

FORMAT = "Q8_0"
BLOCK_VALUES = FORMATS[FORMAT].block_values

_VERSION = 1
_BLOCK = FORMATS[FORMAT].dtype
_PAGE_BYTES = 4096
_CHECK_BYTES = 4

_log = logging.getLogger("adjudge")


def cache_path(location: Location, suffix: str) -> Path:
    key = hashlib.sha256(bytes((location.file or location.folder).resolve())).hexdigest()[:16]
    return cache_root() / "int8" / f"{key}{suffix}"


def stamp(location: Location) -> str:
    """It changes with any file that weights or their settings come from."""
    if location.file:  # and the other parts of a split one
        files = [location.file, *location.folder.glob("*-0*-of-0*.gguf")]
    else:
        patterns = ["*.safetensors", "*config.json"]
        if (location.folder / MODULES).exists():  # the encoder may be in a module's folder
            patterns.append("*/*.safetensors")
        files = [path for pattern in patterns for path in location.folder.glob(pattern)]
    return json.dumps({"version": _VERSION, "files": fingerprint(sorted(files))})


def quantized_copies(location: Location, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Their widths are multiples of BLOCK_VALUES."""
    header = f"{stamp(location)} {json.dumps([(matrix.name, matrix.shape) for matrix in matrices])}\n".encode()
    header += bytes(-len(header) % _PAGE_BYTES)
    sizes = (matrix.size // BLOCK_VALUES * _BLOCK.itemsize for matrix in matrices)
    *starts, end = accumulate(sizes, initial=len(header))
    path = cache_path(location, ".weights")
    content = _intact(path, header, end) or _built(location.name, path, header, end, matrices)
    note_origin(path, location.file or location.folder)
    return [
        Tensor(
            matrix.name, FORMAT, np.ndarray((len(matrix.data), matrix.shape[1] // BLOCK_VALUES), _BLOCK, content, start)
        )
        for matrix, start in zip(matrices, starts, strict=True)
    ]


def _intact(path: Path, header: bytes, end: int) -> mmap.mmap | None:
    try:
        content = map_file(path)
    except CheckpointError:
        return None
    current = len(content) == end + _CHECK_BYTES and content[: len(header)] == header
    return content if current and content[end:] == _check([memoryview(content)[:end]]) else None


def _built(name: str, path: Path, header: bytes, end: int, matrices: Sequence[Tensor]) -> mmap.mmap | bytes:
    try:
        with locked(path):
            content = _intact(path, header, end)
            if content:  # another process was at it
                return content
            _log.warning("rounding %s to int8; the result is kept in %s", name, path)
            with drafted(path) as draft, draft.open("wb") as file:
                require_space(path.parent, end)
                file.write(_check(part for part in _parts(header, matrices) if file.write(part)))
                file.flush()
                os.fsync(file.fileno())
            return map_file(path)
    except OSError as error:
        _log.warning("int8 weights stay in memory, since %s cannot be written: %s", path, error.strerror or error)
        return b"".join(_parts(header, matrices))


def _check(parts: Iterable[bytes | memoryview]) -> bytes:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value.to_bytes(_CHECK_BYTES, "little")


def _parts(header: bytes, matrices: Sequence[Tensor]) -> Iterator[bytes]:
    yield header
    for matrix in matrices:
        for rows in row_runs(matrix.shape):
            values = matrix[rows].to_float32()
            require_range(matrix.name, values, FORMAT)
            yield _rounded(values)


def _rounded(values: Floats) -> bytes:
    """Unlike the `gguf` package, this divides by each scale as it is stored, which is closer."""
    groups = values.reshape(-1, BLOCK_VALUES)
    blocks = np.empty(len(groups), _BLOCK)
    blocks["d"] = np.abs(groups).max(axis=1) / 127
    scales = np.maximum(blocks["d"].astype(np.float32), 2.0**-24)[:, None]
    blocks["low"] = np.rint(groups / scales).clip(-127, 127).astype(np.int8).view(np.uint8)
    return blocks.tobytes()
