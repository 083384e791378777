"""What is on disk: downloaded models, and what adjudge computed from models."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.cache_origins import SUFFIX, read_origin
from adjudge.checkpoint.sources.hubs import ModelScope, current_hub

HUGGING_FACE, MODELSCOPE = "huggingface", "modelscope"
COMPUTED = ("int8", "merged", "coreml")  # the caches with an entry for each model

_KEY = re.compile("[0-9a-f]{16}")


@dataclass(frozen=True)
class CachedItem:
    name: str  # as `adjudge remove` takes it
    kind: str  # a hub, or one of adjudge's caches
    paths: tuple[Path, ...]

    @property
    def is_download(self) -> bool:
        return self.kind in (HUGGING_FACE, MODELSCOPE)

    @property
    def copies(self) -> list[Path]:
        """A download's folder for each revision."""
        if self.kind == HUGGING_FACE:
            return sorted(path for path in self.paths[0].glob("snapshots/*") if path.is_dir())
        return list(self.paths) if self.is_download else []


def inventory() -> list[CachedItem]:
    """Return the downloads and then the caches, each by name. Touches no network."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = cache_root()
    folders = [(HUGGING_FACE, _repo_of(path), path) for path in Path(HF_HUB_CACHE).glob("models--*")]
    folders += [(MODELSCOPE, f"{path.parent.name}/{path.name}", path) for path in root.glob(f"{MODELSCOPE}/*/*")]
    usual = MODELSCOPE if isinstance(current_hub(), ModelScope) else HUGGING_FACE
    items = [
        CachedItem(repo if hub == usual else f"{hub}:{repo}", hub, (path,))
        for hub, repo, path in folders
        if path.is_dir()
    ]
    for path in root.glob("*"):
        if path.name in COMPUTED:
            items += _entries(path)
        elif path.is_dir() and path.name != MODELSCOPE:
            items.append(CachedItem(path.name, path.name, (path,)))
    return sorted(items, key=lambda item: (not item.is_download, item.name.lower()))


def files_under(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files and links in or at the paths."""
    for path in paths:
        found = path.rglob("*") if path.is_dir() else [path]
        yield from (each for each in found if not each.is_dir())


def size_of(paths: Iterable[Path]) -> int:
    """Return the bytes in or at the paths. A file counts once, however many links lead to it."""
    sizes = {}
    for file in files_under(paths):
        with suppress(OSError):  # a broken link, or a file that was just removed
            sizes[file.resolve()] = file.stat().st_size
    return sum(sizes.values())


def _entries(cache: Path) -> list[CachedItem]:
    """An entry's files share a key. Those of one model, such as for two of its revisions, are one item."""
    by_name = defaultdict(list)
    for path in sorted(cache.glob("*")):
        key = _KEY.match(path.name)
        if key:
            origin = read_origin(cache / key[0])
            by_name[_model_name(origin) if origin else key[0]].append(path)
    return [
        CachedItem(f"{cache.name}:{name}", cache.name, tuple(paths))
        for name, paths in by_name.items()
        if any(path.suffix not in (".lock", SUFFIX) for path in paths)
    ]


def _model_name(path: Path, follow: bool = True) -> str:
    """Return a model's path as its user knows it: a downloaded one by its repository, and a merge by its adapter."""
    root = cache_root().absolute()
    for copy in path, *path.parents:
        if copy.parent.name == "snapshots" and copy.parent.parent.name.startswith("models--"):
            return Path(_repo_of(copy.parent.parent), path.relative_to(copy)).as_posix()
    if path.is_relative_to(root / MODELSCOPE):
        return path.relative_to(root / MODELSCOPE).as_posix()
    adapter = read_origin(path) if follow and path.parent == root / "merged" else None
    return _model_name(adapter, follow=False) if adapter else str(path)


def _repo_of(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")
