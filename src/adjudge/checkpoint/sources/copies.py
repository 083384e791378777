"""Choosing a cached copy of a model.

Hugging Face's cache is shared with tools that fetch only what they need. A copy that lacks one small file may still
load, as another model: a decider without its config is a chat model. So each is held against the hub's listing.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from adjudge.checkpoint.location import (
    DECIDER_CONFIG,
    GENERATION_CONFIG,
    GGUF_TOKENIZER_FILES,
    KEV_HEAD,
    LAYA_CONFIG,
    SPECIAL_TOKENS,
)
from adjudge.checkpoint.sources.downloads import Wanted, placed, shards, some
from adjudge.checkpoint.sources.headers import usual_gguf
from adjudge.checkpoint.sources.layout import gguf_files, is_gguf_name, may_be_draft, names_under
from adjudge.checkpoint.sources.unknown_families import gguf_decides, gguf_start, refuse_in_listing
from adjudge.errors import CheckpointError, DownloadError

_NAMED_FOR_A_FAMILY = re.compile(r"(?<![a-z])(decider|kev)(?![a-z])", re.IGNORECASE)

_log = logging.getLogger(__name__)


def cached_copy(wanted: Wanted) -> Path | None:
    """Return the model in the newest copy that has its weights, after fetching what else that copy lacks."""
    failure = None
    for root in wanted.hub.cached_copies(wanted.repo):
        present = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
        try:
            path = _completed(wanted, root, present)
        except DownloadError as error:
            failure = failure or error
            continue
        if path is not None:
            return path
    if failure:
        raise failure
    return None


def _loadable(wanted: Wanted, root: Path, present: set[str]) -> tuple[str, list[str]] | None:
    """The model that would load from a copy as it is, and its files."""
    with suppress(CheckpointError):  # the hub may have what this copy lacks
        model, needed = wanted.select(present)
        if wanted.takes_usual_gguf(present):
            model = usual_gguf(root, present).relative_to(root).as_posix()
            needed = gguf_files(model, present)
        if present.issuperset(needed) and present.issuperset(shards(root, needed)):
            return model, needed
    return None


def _completed(wanted: Wanted, root: Path, present: set[str]) -> Path | None:
    hub, repo = wanted.hub, wanted.repo
    loadable = _loadable(wanted, root, present)
    if loadable is None:
        return None
    model, needed = loadable
    if LAYA_CONFIG in names_under(present, model):  # Laya has no optional files
        return root / model
    kept = hub.kept_listing(repo, root)
    try:
        listing = kept or hub.list_files(repo, root)
    except DownloadError as error:
        _allow_unconfirmed(wanted, root / model, needed, error)
        return placed(root, model, needed)
    if is_gguf_name(model) and not may_be_draft(model, listing.files):
        needed = gguf_files(model, listing.files)
    else:
        model, needed = wanted.select(listing.files)
    missing = [name for name in needed if name not in present]
    if missing and listing.commit not in (None, root.name):  # the hub no longer has this copy's commit
        return None
    if kept is None:
        hub.keep_listing(listing, root)
    if missing:
        try:
            return wanted.fetch_model(listing, model, needed)
        except DownloadError as error:
            _allow_partial(repo, model, missing, error)
    refuse_in_listing(listing, model, gguf_start(root / model), wanted.catalog)
    return placed(root, model, [name for name in needed if name in present])


def _allow_unconfirmed(wanted: Wanted, path: Path, files: list[str], error: DownloadError) -> None:
    """Warn of a copy that nothing shows to be whole, or raise if it is named for a family whose file it lacks."""
    repo, catalog = wanted.repo, wanted.catalog
    has_own_file = any(PurePosixPath(name).name in catalog.family_files for name in files)
    decides = has_own_file or gguf_decides(path, gguf_start(path), catalog)
    if not decides and _NAMED_FOR_A_FAMILY.search(repo.partition("/")[2]):
        lacking = f"the cached copy of {repo} has no {DECIDER_CONFIG} or {KEV_HEAD}"
        raise DownloadError(f"{lacking}, so it may not be whole, and {error}") from error
    _log.warning("the cached copy of %s may not be whole, and is used as it is: %s", repo, error)


def _allow_partial(repo: str, model: str, missing: list[str], error: DownloadError) -> None:
    """Warn of missing files that only add to what a model's other files say, and raise for any other."""
    dispensable = GGUF_TOKENIZER_FILES if is_gguf_name(model) else (GENERATION_CONFIG, SPECIAL_TOKENS)
    lacking = f"the cached copy of {repo} lacks {some(missing)}"
    if any(PurePosixPath(name).name not in dispensable for name in missing):
        raise DownloadError(f"{lacking}, and {error}") from error
    _log.warning("%s, and is used as it is: %s", lacking, error)
