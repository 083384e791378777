"""An adapter and its base as one ordinary checkpoint in adjudge's cache, which can be mapped like any other."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from adjudge.checkpoint.cache import cache_root, fingerprint
from adjudge.checkpoint.cache_entries import StampedFolder
from adjudge.checkpoint.cache_origins import note_origin
from adjudge.checkpoint.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_EXTRAS,
    TRANSFORMERS_CONFIG,
)
from adjudge.checkpoint.weights.adapter import Merged
from adjudge.checkpoint.weights.safetensors import SINGLE_FILE, open_weights
from adjudge.checkpoint.weights.tensor import STORAGE, Tensor
from adjudge.checkpoint.weights.writing import narrowed, require_space, row_runs
from adjudge.errors import CheckpointError

_VERSION = 1

_log = logging.getLogger(__name__)


def merged_folder(adapter: Path, base: Path, family_files: Sequence[str]) -> Path:
    """Built when it is absent, when a file of either input has changed, or when one of its own has."""
    adapter, base = adapter.resolve(), base.resolve()
    key = hashlib.sha256(bytes(adapter) + b"\0" + bytes(base)).hexdigest()[:16]
    folder, copies = cache_root() / "merged" / key, _small_files(adapter, base, family_files)
    inputs = fingerprint([*copies.values(), *adapter.glob(ADAPTER_WEIGHTS), adapter / ADAPTER_CONFIG])
    inputs += fingerprint(sorted(base.glob("model*.safetensors*")))
    entry = StampedFolder(folder, "merged.json", _VERSION, inputs)
    if entry.is_current():
        note_origin(folder, adapter)
        return folder
    Merged(open_weights(base), adapter)  # refuses a wrong base before anything is announced or removed

    def write(draft: Path) -> None:
        _log.warning("merging %s into its base; the result is kept in %s", adapter, folder)
        write_merged(draft, adapter, base, family_files)

    try:
        entry.build(write)
    except OSError as error:
        problem = f"{adapter} cannot be merged into {folder.parent}: {error.strerror or error}"
        raise CheckpointError(f"{problem}; set XDG_CACHE_HOME to another place") from error
    note_origin(folder, adapter)
    return folder


def write_merged(folder: Path, adapter: Path, base: Path, family_files: Sequence[str]) -> None:
    _write_weights(folder / SINGLE_FILE, Merged(open_weights(base), adapter))
    for name, source in _small_files(adapter, base, family_files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / name)


def _small_files(adapter: Path, base: Path, family_files: Sequence[str]) -> dict[str, Path]:
    """Where each file beside the weights comes from. A fine-tune's tokenizer may split text unlike its base's."""
    tokenizer = adapter if (adapter / TOKENIZER).exists() else base
    places = dict.fromkeys((TOKENIZER, *TOKENIZER_EXTRAS), tokenizer)
    places |= dict.fromkeys(family_files, adapter) | {TRANSFORMERS_CONFIG: base}
    places[GENERATION_CONFIG] = adapter if (adapter / GENERATION_CONFIG).exists() else base
    return {name: folder / name for name, folder in places.items() if (folder / name).exists()}


def _stored(weights: Merged) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor's name and format in the output.

    A merged matrix is F16 unless it was F32. BF16 would keep three bits fewer of the update, in the same space.
    """
    for name, tensor in weights.tensors.items():
        if name in weights.updates:
            yield name, "F32" if tensor.format == "F32" else "F16", tensor
        elif tensor.format in STORAGE:
            yield name, tensor.format, replace(tensor, scales=None)
            if tensor.scales:
                yield f"{name}_scale_inv", "F32", Tensor(name, "F32", tensor.scales.values)


def _write_weights(path: Path, weights: Merged) -> None:
    """The safetensors library would hold every tensor in memory at once."""
    entries = sorted(_stored(weights), key=lambda entry: -STORAGE[entry[1]].itemsize)  # keeps each one aligned
    header, end = {}, 0
    for name, stored, tensor in entries:
        start, end = end, end + tensor.size * STORAGE[stored].itemsize
        header[name] = {"dtype": stored, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    require_space(path.parent, end)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, stored, tensor in entries:
            if name in weights.updates:
                for rows in row_runs(tensor.shape):
                    file.write(narrowed(name, weights.rows(name, rows), stored).data)
            else:
                file.write(np.ascontiguousarray(tensor.data).data)
        file.flush()
        os.fsync(file.fileno())
