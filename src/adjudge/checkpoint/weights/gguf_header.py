"""The header of one GGUF file. No count or length in it is trusted before it is held against the file's size."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.checkpoint.config import damaged
from adjudge.checkpoint.weights.mapping import require_bytes
from adjudge.errors import CheckpointError, quote

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_LONGEST_LIST = 1024  # a longer array stays in the file
# Far above any real file's. They bound the time and memory that a damaged header of a large file can cost.
MAX_HEADER_BYTES = 2**26
_MAX_ENTRIES = 2**17
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class Strings:
    """An array of strings that is decoded as it is walked. Its bounds were checked when the header was read."""

    content: mmap.mmap | bytes
    start: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        content, end, length_at = self.content, self.start, _LENGTH.unpack_from
        for _ in range(self.count):
            start = end + 8
            end = start + length_at(content, end)[0]
            yield content[start:end].decode(errors="replace")


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: int
    offset: int  # from the start of the tensors' data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    size: int


def read_header(path: Path, content: mmap.mmap | bytes) -> Header:
    if content[:4] != MAGIC:
        if content[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            raise CheckpointError(f"{path} is in the GGML format that preceded GGUF; download a GGUF of the model")
        raise damaged(path, "it does not start as a GGUF file does")
    cursor = _Cursor(path, content, len(MAGIC))
    version = cursor.number("I")
    if version not in _VERSIONS:
        if int.from_bytes(content[4:8], "big") in _VERSIONS:
            raise CheckpointError(f"{path} is a big-endian GGUF; use the little-endian file of the model")
        raise CheckpointError(f"{path} is GGUF version {version}; adjudge reads versions 2 and 3")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise damaged(path, f"its header claims {tensor_count:,} tensors and {key_count:,} settings")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise damaged(path, f"it has the setting {quote(key)} twice")
        metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    return Header(metadata, tensors, cursor.position)


@dataclass
class _Cursor:
    path: Path
    content: mmap.mmap | bytes
    position: int

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            raise damaged(self.path, f"its header claims to have over {MAX_HEADER_BYTES:,} bytes")
        require_bytes(self.path, len(self.content), self.position)
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.content, self.skip(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        start = self.skip(self.number("Q"))
        return self.content[start : self.position].decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(self._code(key, kind))
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            strings = self._strings(count)
            return strings if count > _LONGEST_LIST else list(strings)
        dtype = np.dtype(f"<{self._code(key, kind)}")
        numbers = np.frombuffer(self.content, dtype, count, self.skip(count * dtype.itemsize))
        return numbers if count > _LONGEST_LIST else numbers.tolist()

    def tensor(self) -> TensorEntry:
        name, dimensions = self.string(), self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise damaged(self.path, f"{quote(name)} has {dimensions:,} dimensions")
        sizes = [self.number("Q") for _ in range(dimensions)]
        return TensorEntry(name, tuple(reversed(sizes)), self.number("I"), self.number("Q"))

    def _code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"the setting {quote(key)} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _strings(self, count: int) -> Strings:
        # A vocabulary has half a million strings, so this loop calls no method.
        content, end, length_at = self.content, self.position, _LENGTH.unpack_from
        last = min(len(content), MAX_HEADER_BYTES) - 8
        for _ in range(count):
            if end > last:
                end += 8
                break
            end += 8 + length_at(content, end)[0]
        return Strings(content, self.skip(end - self.position), count)
