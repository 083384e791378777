"""Deleting what `adjudge list` shows, or one revision or GGUF of it. Other tools share Hugging Face's cache."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from adjudge.checkpoint.sources.hubs import HuggingFace, pin_mark
from adjudge.checkpoint.sources.inventory import COMPUTED, HUGGING_FACE, CachedItem, files_under, size_of
from adjudge.checkpoint.sources.layout import pick_gguf
from adjudge.checkpoint.sources.source import split_source
from adjudge.errors import CheckpointError, FileError, quote


@dataclass(frozen=True)
class Removal:
    name: str
    paths: tuple[Path, ...]
    repository: Path | None = None  # the folder in Hugging Face's cache that is, or holds, those paths

    def run(self) -> int:
        """Delete the paths, and return how many bytes that took away."""
        within = [self.repository] if self.repository else self.paths
        before = size_of(within)
        try:
            if self.repository:
                _delete_from_hub_cache(self.repository, self.paths)
            for path in self.paths:
                _delete(path)
            if self.repository and self.repository.exists() and not any(self.repository.glob("snapshots/*")):
                _delete_from_hub_cache(self.repository, [self.repository])  # that was its last revision
        except OSError as error:
            raise FileError(f"{self.name} was not wholly removed: {error.filename}: {error.strerror}") from error
        return before - size_of(within)


def plan_removal(name: str, items: Sequence[CachedItem]) -> Removal:
    """Return what a name stands for. It only ever selects among `items`, and is never read as a path."""
    by_name = {item.name: item for item in items}
    kind = [path for item in items if item.kind == name and name in COMPUTED for path in item.paths]
    if kind:
        return Removal(name, tuple(kind))
    if name in by_name:
        return _removal(name, by_name[name], by_name[name].paths)
    repo, gguf, revision = split_source(name)
    item = by_name.get(repo)
    if item is None or not item.is_download or not (gguf or revision) or revision == "" or name.endswith(":"):
        near = get_close_matches(name[:200], by_name, n=1)
        hint = f"did you mean {quote(near[0], 200)}?" if near else "`adjudge list` shows what is"
        raise FileError(f"{quote(name, 200)} is not in the cache; {hint}")
    copies = _revision(item, revision) if revision else item.copies
    if gguf:
        return _removal(name, item, _gguf_parts(item, copies, gguf))
    folder, [copy] = item.paths[0], copies
    references = [path for path in files_under([folder / "refs"]) if _names(path, copy)]
    return _removal(name, item, [*references, copy, pin_mark(copy)])


def _removal(name: str, item: CachedItem, paths: Sequence[Path]) -> Removal:
    return Removal(name, tuple(paths), item.paths[0] if item.kind == HUGGING_FACE else None)


def _revision(item: CachedItem, revision: str) -> list[Path]:
    cached = HuggingFace(revision).cached_copies(item.name) if item.kind == HUGGING_FACE else []
    copies = [copy for copy in item.copies if copy in cached]
    if not copies:
        raise FileError(f"the revision {quote(revision)} of {item.name} is not in the cache; see `adjudge list`")
    return copies


def _names(reference: Path, copy: Path) -> bool:
    return reference.is_file() and reference.read_bytes().strip() == os.fsencode(copy.name)


def _gguf_parts(item: CachedItem, copies: Sequence[Path], wanted: str) -> list[Path]:
    present = {file.relative_to(copy).as_posix() for copy in copies for file in files_under([copy])}
    if not any(name.lower().endswith(".gguf") for name in present):
        raise FileError(f"no GGUF file of {item.name} is in the cache; see `adjudge list`")
    try:
        parts = pick_gguf(f"the cached copy of {item.name}", present, wanted)
    except CheckpointError as error:
        raise FileError(str(error)) from None
    return [copy / part for copy in copies for part in parts]


def _delete_from_hub_cache(repository: Path, paths: Sequence[Path]) -> None:
    """Delete links, and the blobs that no other link leads to.

    The library does it, since newer versions share blobs between repositories. Its own plans would not do: they skip
    a damaged repository, and take a commit's id from whichever fork has it first.
    """
    from huggingface_hub import DeleteCacheStrategy

    whole = repository in paths
    going = set(files_under(paths))
    staying = set(files_under([repository / "snapshots"])) - going
    blobs = set() if whole else _blobs(repository, going) - _blobs(repository, staying)
    if not whole:
        for path in paths:  # first, so that no link ever leads nowhere
            _delete(path)
    plan: dict[str, Any] = {"expected_freed_size": 0, "refs": frozenset(), "snapshots": frozenset()}
    plan |= {"blobs": frozenset(blobs), "repos": frozenset([repository] if whole else [])}
    if "cache_dir" in {field.name for field in dataclasses.fields(DeleteCacheStrategy)}:
        plan["cache_dir"] = repository.parent
    if repository.exists() and not (whole and repository.is_symlink()):
        DeleteCacheStrategy(**plan).execute()


def _blobs(repository: Path, links: set[Path]) -> set[Path]:
    """Return the repository's own blobs that the links lead to. What a link leads to elsewhere is not the cache's."""
    targets = {Path(os.path.normpath(link.parent / link.readlink())) for link in links if link.is_symlink()}
    return {target for target in targets if target.parent == repository / "blobs" and os.path.lexists(target)}


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
