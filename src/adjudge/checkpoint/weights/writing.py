"""What writers of model files share."""

import errno
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import STORAGE, Floats
from adjudge.errors import CheckpointError, quote

_RUN_VALUES = 2**18  # a megabyte in float32, so that a run's temporaries stay in the processor's cache


def row_runs(shape: tuple[int, ...]) -> Iterator[slice]:
    """A tensor's first axis in pieces, so that memory does not grow with the model."""
    step = max(1, _RUN_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def narrowed(name: str, values: Floats, stored: str) -> NDArray[Any]:
    """Return the values in their stored format, F32 or F16."""
    require_range(name, values, stored)
    return np.ascontiguousarray(values, STORAGE[stored])


def require_range(name: str, values: Floats, stored: str) -> None:
    """The block formats keep their scales in F16, so they get its range too."""
    largest = np.finfo(np.float32 if stored == "F32" else np.float16).max
    peak = np.abs(values).max()
    if not peak <= largest:
        raise CheckpointError(f"{quote(name)} has the value {peak:g}, which {stored} cannot hold; check the weights")


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OSError(errno.ENOSPC, f"it needs {size / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free")
