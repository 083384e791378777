"""A bounds-checked safetensors reader over mmap. The library's own NumPy loader copies, and fails on BF16."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from adjudge.checkpoint.config import damaged, read_config, unreadable
from adjudge.checkpoint.weights.formats import QUANTIZED_FORMATS
from adjudge.checkpoint.weights.fp8 import attach_scales
from adjudge.checkpoint.weights.mapping import map_file, refuse_surplus, require_bytes
from adjudge.checkpoint.weights.tensor import STORAGE, Tensor, Weights
from adjudge.errors import CheckpointError, first_line, quote

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,16}\Z")]
    shape: Annotated[list[_Count], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Count, _Count]


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, Annotated[str, msgspec.Meta(pattern=r"^[\w.-]+\Z")]]


def open_weights(folder: Path) -> Weights:
    """Map a folder's weights, whether they are one file or shards. FP8 weights come with their scales."""
    path, index = folder / SINGLE_FILE, folder / SHARD_INDEX
    if not path.exists():
        if index.exists():
            path = index
        elif any(folder.glob("model*-of-*.safetensors")):
            raise unreadable(index, FileNotFoundError())
        elif any(folder.glob("pytorch_model*.bin")):
            raise CheckpointError(f"{folder} has its weights only as a pickle; save them as {SINGLE_FILE}")
    tensors = _read_shards(index) if path == index else read_tensors(path)
    return Weights(path, attach_scales(folder / "config.json", tensors))


def shard_names(index: Path) -> list[str]:
    """Publishers number and pad these names in many ways, so only the index knows them."""
    return sorted(set(read_config(index, _ShardIndex).weight_map.values()))


def _read_shards(index: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shard_names(index):
        found = read_tensors(index.parent / shard)
        repeated = found.keys() & tensors.keys()
        if repeated:
            raise damaged(index, f"two of its shards hold {quote(min(repeated))}")
        tensors |= found
    return tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    content = map_file(path)
    header_bytes = int.from_bytes(content[:_LENGTH_BYTES], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise damaged(path, "it has no safetensors header")
    start = _LENGTH_BYTES + header_bytes
    require_bytes(path, len(content), start)
    try:
        header = msgspec.json.decode(content[_LENGTH_BYTES:start], type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, f"its header is unreadable ({first_line(error)})") from error

    # The tensors must tile the rest of the file.
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if not end == entry.data_offsets[0] <= entry.data_offsets[1]:
            raise damaged(path, f"the bytes of {quote(name)} do not follow the previous tensor's")
        end = entry.data_offsets[1]
    require_bytes(path, len(content), start + end)
    refuse_surplus(path, len(content), start + end)
    body = memoryview(content)[start:]
    return {name: _view(path, name, entry, body) for name, entry in entries.items()}


def _view(path: Path, name: str, entry: _Entry, body: memoryview) -> Tensor:
    stored = body[slice(*entry.data_offsets)]
    # A format that no kernel reads may sit in the file unused; `Weights.take` refuses it.
    dtype = None if entry.dtype in QUANTIZED_FORMATS else STORAGE.get(entry.dtype)
    try:
        if dtype is None:
            return Tensor(name, entry.dtype, np.broadcast_to(np.uint8(0), entry.shape))
        if math.prod(entry.shape) * dtype.itemsize == len(stored):
            return Tensor(name, entry.dtype, np.frombuffer(stored, dtype).reshape(entry.shape))
    except ValueError:  # a shape too large for NumPy
        pass
    raise damaged(path, f"{quote(name)} has {len(stored):,} bytes, which does not fit its shape {entry.shape}")
