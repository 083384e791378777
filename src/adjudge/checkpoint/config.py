"""Reading a checkpoint's JSON files into typed settings."""

import json
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from adjudge.errors import CheckpointError, first_line

Schema = TypeVar("Schema")

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_LFS_POINTER = b"version https://git-lfs"


def read_config(path: Path, schema: type[Schema]) -> Schema:
    content = read_file(path)
    try:
        # The standard parser, because Python programs write these files and may put NaN in them.
        return msgspec.convert(json.loads(content), schema)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} has a setting that adjudge cannot use: {first_line(error)}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({first_line(error)})") from error


def read_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    refuse_lfs_pointer(path, content)
    return content


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def damaged(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {detail}; download it again")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is missing, so the checkpoint is incomplete; download it again")
    return CheckpointError(f"{path} cannot be read: {error.strerror or error}")
