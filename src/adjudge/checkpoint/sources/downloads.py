"""A repository's files, from the cache or from its hub."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from adjudge.checkpoint.config import read_config, read_file
from adjudge.checkpoint.sources.hubs import Hub, Listing
from adjudge.checkpoint.sources.layout import (
    DECIDER_CONFIG,
    LAYA_CONFIG,
    TRANSFORMERS_CONFIG,
    needed_files,
    only_gguf,
    pick_gguf,
)
from adjudge.checkpoint.weights.fp8 import tile_shape
from adjudge.checkpoint.weights.gguf import UnsupportedTypeError, read_part
from adjudge.checkpoint.weights.pickles import read_pickle
from adjudge.checkpoint.weights.safetensors import SHARD_INDEX, read_tensors, shard_names
from adjudge.errors import CheckpointError

Vet = Callable[[Path], object]


@dataclass(frozen=True)
class Wanted:
    """One model of a repository. Both ways to get it give its folder, or its GGUF's first part."""

    hub: Hub
    repo: str
    subfolders: list[str]  # where to look, in order
    gguf: str | None = None  # a file's or a quantization's name

    def cached(self) -> Path | None:
        for root in self.hub.cached_copies(self.repo):
            present = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
            with suppress(CheckpointError):  # the hub may have what this copy lacks
                model, needed = self._select(present)
                if present.issuperset(needed) and present.issuperset(_shards(root, needed)):
                    return root / model
        return None

    def download(self, vet: Vet) -> Path:
        listing = self.hub.list_files(self.repo)
        present = listing.files
        model, needed = self._select(present)
        self._require(present, needed)
        small = [name for name in needed if not name.lower().endswith((".safetensors", ".gguf"))]
        if any(PurePosixPath(name).name in (LAYA_CONFIG, TRANSFORMERS_CONFIG) for name in small):
            folder = self._fetch(listing, [name for name in small if name.endswith("config.json")]) / model
            vet(folder)
            tile_shape(folder / TRANSFORMERS_CONFIG)
        if small:  # weights come last: a copy that has them counts as whole, so it must have the optional files by then
            root = self._fetch(listing, small)
            needed += _shards(root, needed)
            self._require(present, needed)
        root = self._fetch(listing, needed)
        self.hub.mark_newest(listing)
        return root / model

    def _select(self, present: Collection[str]) -> tuple[str, list[str]]:
        if self.gguf is not None or ("" in self.subfolders and only_gguf(present)):
            parts = pick_gguf(self.repo, present, self.gguf)
            beside = PurePosixPath(parts[0]).with_name(DECIDER_CONFIG).as_posix()
            return parts[0], parts + [beside] * (beside in present)
        for subfolder in self.subfolders:
            if needed := needed_files(present, subfolder):
                return subfolder, needed
        raise no_model(self.repo, self.subfolders[-1])

    def _require(self, present: Collection[str], needed: list[str]) -> None:
        if missing := [name for name in needed if name not in present]:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise CheckpointError(f"{self.repo} lacks {', '.join(missing[:4])}{more}, which adjudge needs")

    def _fetch(self, listing: Listing, files: list[str]) -> Path:
        """A hub's library trusts whatever its cache holds, so a damaged file has to be asked for by name."""
        root = self.hub.download(listing, files)
        damaged = [name for name in files if not _parses(root / name)]
        return self.hub.download(listing, damaged, replace=True) if damaged else root


def no_model(where: str, subfolder: str) -> CheckpointError:
    if subfolder:
        return CheckpointError(f"{where} has no {subfolder} variant; leave out --variant to use the model at its root")
    return CheckpointError(f"{where} holds no model: it has no {LAYA_CONFIG}, {TRANSFORMERS_CONFIG} or GGUF file")


def _shards(root: Path, needed: list[str]) -> list[str]:
    indexes = (name for name in needed if name.endswith(SHARD_INDEX))
    return [index.removesuffix(SHARD_INDEX) + shard for index in indexes for shard in shard_names(root / index)]


def _parses(path: Path) -> bool:
    readers: dict[str, Callable[[Path], object]] = {
        ".json": lambda path: read_config(path, object),
        ".safetensors": read_tensors,
        ".gguf": read_part,
        ".pt": read_pickle,
    }
    try:
        readers.get(path.suffix.lower(), read_file)(path)
    except CheckpointError as error:
        return isinstance(error, UnsupportedTypeError)
    return True
