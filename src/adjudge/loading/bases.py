"""Naming the base of a trained model, and finding it again."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from adjudge.checkpoint.location import TRAINED_CONFIG, Location
from adjudge.checkpoint.sources.catalog import Catalog
from adjudge.checkpoint.sources.hubs import HuggingFace, current_hub
from adjudge.checkpoint.sources.source import locate, split_source
from adjudge.decisions.trained import StoredBase, is_trained
from adjudge.errors import CheckpointError, DownloadError, SettingError
from adjudge.families.family import Family

# In cross-validation on banking77, only an embedder with eight times its arithmetic did better.
DEFAULT_BASE = "sentence-transformers/all-MiniLM-L6-v2"


def describe_base(base: Family, source: str, variant: str | None, folder: Path) -> StoredBase:
    """Return what finds `base` again from the trained `folder`. `source` and `variant` are what it was loaded by."""
    if base.location.pinned:
        (repo, gguf, _), revision = split_source(source), split_source(base.location.pinned)[2]
        return StoredBase(source=repo + f":{gguf}" * bool(gguf), revision=revision, variant=variant, digest=base.digest)
    path, relative = (base.location.file or Path(source).expanduser()).absolute(), None
    with suppress(ValueError):  # on another drive
        relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return StoredBase(source=os.path.normpath(path), relative=relative, variant=variant, digest=base.digest)


def base_sources(stored: StoredBase, folder: Path) -> list[str]:
    """Return where the trained `folder`'s base may be: each of its paths that exists, or else its repository."""
    paths = [stored.source, os.path.normpath(folder.resolve() / stored.relative) if stored.relative else ""]
    existing = list(filter(os.path.exists, dict.fromkeys(paths)))
    if existing or not stored.revision or not isinstance(current_hub(), HuggingFace):  # elsewhere the digest must do
        return existing or [stored.source]
    repo, gguf, _ = split_source(stored.source)
    return [f"{repo}@{stored.revision}" + f":{gguf}" * bool(gguf)]


def open_base(stored: StoredBase, trained: Location, catalog: Catalog, opener: Callable[[Location], Family]) -> Family:
    """Return the base that has the stored digest, after downloading it if need be."""
    for source in base_sources(stored, trained.folder):
        try:
            location = locate(source, stored.variant, catalog)
            base = None if location.file is None and is_trained(location.folder) else opener(location)
        except (CheckpointError, DownloadError, SettingError) as error:
            problem = f"the base of {trained.name} is missing or cannot be loaded: {error}"
            kind = DownloadError if isinstance(error, DownloadError) else CheckpointError
            raise kind(f'{problem}. If you have a copy, give its path as "source" in {TRAINED_CONFIG}') from error
        if base and base.digest == stored.digest:
            return base
    problem = f"the base of {trained.name}, {source}, has changed since the training"
    raise CheckpointError(f"{problem}: its digest differs; put the old files back, or run `adjudge train` again")
