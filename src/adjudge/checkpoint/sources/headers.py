"""Judging a GGUF by its header, before the rest of it is downloaded."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from adjudge.checkpoint.sources.hubs import Hub
from adjudge.checkpoint.sources.layout import pick_gguf
from adjudge.checkpoint.sources.listings import Listing
from adjudge.checkpoint.sources.unknown_families import GGUF_START
from adjudge.checkpoint.weights.gguf import Gguf, UnsupportedTypeError, outline, part_names, read_gguf
from adjudge.checkpoint.weights.gguf_header import MAGIC, MAX_HEADER_BYTES, Header, read_header
from adjudge.checkpoint.weights.mapping import IncompleteFileError
from adjudge.errors import CheckpointError

Opened = TypeVar("Opened")

# Nothing says how long a header is. Its vocabulary takes 2 MB in Laya, and 11 MB in Qwen3.5.
_LONGER_STARTS = (2**21, 2**24, MAX_HEADER_BYTES)


def remote_outline(hub: Hub, listing: Listing, first: str, start: bytes) -> Gguf | None:
    """Return a GGUF without its weights' values, or None if the hub does not give each part's header alone.

    `start` has the first part's first GGUF_START bytes. Raises UnsupportedTypeError as `read_gguf` does.
    """
    headers = {}
    for part in part_names(first):
        path = Path(f"{listing.repo}:{part}")
        own_start = start if part == first else hub.read_start(listing, part, GGUF_START)
        header = _remote_header(path, own_start, lambda size: hub.read_start(listing, part, size))  # noqa: B023
        if header is None:
            return None
        headers[path] = header
    return outline(headers)


def first_that_runs(where: str, present: Collection[str], use: Callable[[str], Opened]) -> Opened:
    """Call `use` with the first part of each of the usual GGUFs in turn, until one has only formats that run."""
    left, first = set(present), pick_gguf(where, present, None)[0]
    while True:
        try:
            return use(first)
        except UnsupportedTypeError as refusal:
            left -= set(part_names(first))
            try:
                first = pick_gguf(where, left, None)[0]
            except CheckpointError:
                raise refusal from None
            logging.getLogger("adjudge").warning("using %s, since %s", first, str(refusal).rpartition(";")[0])


def usual_gguf(folder: Path, present: Collection[str]) -> Path:
    """`first_that_runs`, among the files of a local folder."""
    return first_that_runs(str(folder), present, lambda first: require_formats(folder / first))


def require_formats(file: Path) -> Path:
    """Return the file, or raise UnsupportedTypeError. Any other fault is left for the loader to report."""
    try:
        read_gguf(file)
    except UnsupportedTypeError:
        raise
    except CheckpointError:
        pass
    return file


def _remote_header(path: Path, start: bytes, read_start: Callable[[int], bytes]) -> Header | None:
    """What is no GGUF at all, or is cut short, may be a proxy's doing, and is judged after its download."""
    asked = GGUF_START
    for longer in (*_LONGER_STARTS, None):
        try:
            return read_header(path, start) if start.startswith(MAGIC) else None
        except IncompleteFileError:
            if longer is None or len(start) < asked:
                break
            asked, start = longer, read_start(longer)
    return None
