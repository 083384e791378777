"""GGUF files, whole or split, as metadata and memory-mapped weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.checkpoint.config import damaged
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.gguf_header import Header, TensorEntry, read_header
from adjudge.checkpoint.weights.mapping import map_file, refuse_surplus, require_bytes
from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.errors import CheckpointError, quote

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf\Z")

_MOST_BLOCKS = 2**48  # of a tensor, which NumPy must be able to describe

# 37 and 38 are swllm.cpp's: one byte for each weight, and no scale. ggml has retired those ids.
_TYPES = {
    0: "F32",
    1: "F16",
    30: "BF16",
    37: "F8_E4M3",
    38: "F8_E5M2",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    20: "IQ4_NL",
    23: "IQ4_XS",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    39: "MXFP4",
    21: "IQ3_S",
    18: "IQ3_XXS",
    22: "IQ2_S",
    17: "IQ2_XS",
    16: "IQ2_XXS",
    19: "IQ1_S",
    29: "IQ1_M",
    # These are known only to name them in a refusal.
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
}


class UnsupportedTypeError(CheckpointError):
    """The file is sound, so downloading it again would not help."""


@dataclass(frozen=True)
class Gguf:
    """In `metadata` a short array is a list. A long one stays in the file, as a NumPy view or as `Strings`."""

    path: Path
    metadata: Mapping[str, Any]
    weights: Weights


def read_gguf(path: Path) -> Gguf:
    """`path` is a whole file, or any part of a split one."""
    first, *others = (path.with_name(name) for name in part_names(path.name))
    for part in first, *others:
        if others and not part.exists():
            raise CheckpointError(f"{part} is missing; put all {len(others) + 1} parts of the model in one folder")
    metadata, tensors = read_part(first)
    count = _whole_number(first, metadata, "split.count", 1) or 1
    if count != len(others) + 1:
        raise CheckpointError(
            f"{first} is one of {count} parts, which its name must say; restore the names NAME-00001-of-{count:05}.gguf"
        )
    for number, part in enumerate(others, 1):
        own, found = read_part(part)
        if _whole_number(part, own, "split.no", 0) != number or found.keys() & tensors.keys():
            raise CheckpointError(f"{part} is not part {number + 1} of {first.name}; download all parts again")
        tensors |= found
    expected = _whole_number(first, metadata, "split.tensors.count", len(tensors))
    if expected != len(tensors) and others:
        raise damaged(first, f"its parts hold {len(tensors):,} tensors, not {expected:,}")
    return Gguf(first, metadata, Weights(first, tensors))


def outline(headers: Mapping[Path, Header]) -> Gguf:
    """Return the model that its parts' headers describe, with tensors that are all zeros and take no memory."""
    tensors = {}
    for path, header in headers.items():
        for entry in header.tensors:
            stored, blocks = _blocks(path, entry)
            if math.prod(blocks) > _MOST_BLOCKS:
                raise damaged(path, f"{quote(entry.name)} cannot have the shape {list(entry.shape)}")
            tensors[entry.name] = Tensor(
                entry.name, stored, np.broadcast_to(np.zeros((), FORMATS[stored].dtype), blocks)
            )
    first = next(iter(headers))
    return Gguf(first, headers[first].metadata, Weights(first, tensors))


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that has a part called `name`."""
    split = SPLIT_SUFFIX.search(name)
    if split is None or not int(split[2]):
        return [name]
    return [f"{name[: split.start()]}-{number + 1:05}-of-{split[2]}.gguf" for number in range(int(split[2]))]


def read_part(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    content = map_file(path)
    header = read_header(path, content)
    alignment = _whole_number(path, header.metadata, "general.alignment", 32)
    if alignment.bit_count() != 1:
        raise damaged(path, f"its alignment {alignment} is not a power of two")
    start = end = header.size + -header.size % alignment
    places: dict[str, tuple[str, tuple[int, ...], int]] = {}
    for entry in sorted(header.tensors, key=lambda entry: entry.offset):
        stored, blocks = _blocks(path, entry)
        if entry.name in places:
            raise damaged(path, f"it has the tensor {quote(entry.name)} twice")
        if start + entry.offset != end + -end % alignment:
            raise damaged(path, f"the bytes of {quote(entry.name)} do not follow the previous tensor's")
        places[entry.name] = stored, blocks, start + entry.offset
        end = start + entry.offset + math.prod(blocks) * FORMATS[stored].dtype.itemsize
    if places:
        require_bytes(path, len(content), end)
    refuse_surplus(path, len(content), end + -end % alignment)
    return header.metadata, {
        name: Tensor(name, stored, np.frombuffer(content, FORMATS[stored].dtype, math.prod(blocks), at).reshape(blocks))
        for name, (stored, blocks, at) in places.items()
    }


def _blocks(path: Path, entry: TensorEntry) -> tuple[str, tuple[int, ...]]:
    """A tensor's format, and its shape counted in that format's blocks."""
    stored = _TYPES.get(entry.type, f"the unknown tensor type {entry.type}")
    if stored not in FORMATS:
        raise UnsupportedTypeError(
            f"{path} stores {quote(entry.name)} as {stored}, which adjudge does not run; "
            "use another file of the model, such as Q4_K_M, Q8_0 or F16"
        )
    *rows, width = entry.shape or (1,)
    blocks, rest = divmod(width, FORMATS[stored].block_values)
    if rest or 0 in entry.shape:
        raise damaged(path, f"{quote(entry.name)} cannot be {stored} with the shape {list(entry.shape)}")
    return stored, (*rows, blocks)


def _whole_number(path: Path, metadata: Mapping[str, Any], key: str, default: int) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise damaged(path, f"{key} is not a whole number")
    return value
