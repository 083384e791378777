"""A repository's files, from its hub."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adjudge.checkpoint.config import read_config, read_file
from adjudge.checkpoint.location import GGUF_COMPANIONS, LAYA_CONFIG, MODULES, SENTENCE_CONFIG, TRANSFORMERS_CONFIG
from adjudge.checkpoint.sentence_modules import unnumbered_module_files
from adjudge.checkpoint.sources.catalog import Catalog
from adjudge.checkpoint.sources.headers import first_that_runs, remote_outline, require_formats
from adjudge.checkpoint.sources.hubs import Hub
from adjudge.checkpoint.sources.layout import gguf_files, is_gguf_name, names_under, needed_files, only_gguf, pick_gguf
from adjudge.checkpoint.sources.listings import Listing, write_if_possible
from adjudge.checkpoint.sources.unknown_families import (
    GGUF_START,
    gguf_start,
    refuse_by_config,
    refuse_by_files,
    refuse_in_listing,
)
from adjudge.checkpoint.weights.fp8 import tile_shape
from adjudge.checkpoint.weights.gguf import UnsupportedTypeError, part_names, read_part
from adjudge.checkpoint.weights.pickles import read_pickle
from adjudge.checkpoint.weights.safetensors import SHARD_INDEX, read_tensors, shard_names
from adjudge.errors import CheckpointError


@dataclass(frozen=True)
class Wanted:
    """One model of a repository. In the methods, `model` is the path in it of a folder or a GGUF's first part."""

    hub: Hub
    repo: str
    subfolders: list[str]  # where to look, in order
    gguf: str | None  # a file's or a quantization's name
    catalog: Catalog

    def download(self) -> Path:
        listing = self.hub.list_files(self.repo)
        if self.takes_usual_gguf(listing.files):
            path = first_that_runs(self.repo, listing.files, partial(self._fetch_gguf, listing))
        else:
            path = self.fetch_model(listing, *self.select(listing.files))
        self.hub.mark_newest(listing)
        return path

    def fetch_model(self, listing: Listing, model: str, needed: list[str]) -> Path:
        """Refuse what will not run as early as it can be told, and fetch the weights last."""
        start = self.hub.read_start(listing, model, GGUF_START) if is_gguf_name(model) else b""
        if start or not is_gguf_name(model):  # any other GGUF is judged after its download
            refuse_in_listing(listing, model, start, self.catalog)
        if start:
            self._require(listing, needed)
            self._vet_gguf(listing, model, start)
        if not model and MODULES in needed:
            needed = needed + unnumbered_module_files(self._fetch(listing, [MODULES]), listing.files)
        small = [name for name in needed if not name.lower().endswith((".safetensors", ".gguf"))]
        names = names_under(small, model)
        if LAYA_CONFIG in names:
            self._require(listing, needed)
        if names & {LAYA_CONFIG, TRANSFORMERS_CONFIG, MODULES}:
            telling = ("config.json", MODULES, SENTENCE_CONFIG, *self.catalog.family_files)
            configs = [name for name in small if name.endswith(telling)]
            folder = self._fetch(listing, configs) / model
            refuse_by_config(self.repo, folder, names, self.catalog)
            self.catalog.vet(folder)
            tile_shape(folder / TRANSFORMERS_CONFIG)
        self._require(listing, needed)
        if small:
            needed = needed + shards(self._fetch(listing, small), needed)
            self._require(listing, needed)
        weights = [name for name in needed if name not in small]
        path = placed(self._fetch(listing, weights), model, needed)
        refuse_in_listing(listing, model, gguf_start(path), self.catalog)
        return path

    def select(self, present: Collection[str]) -> tuple[str, list[str]]:
        """Judge from a repository's files which model is meant, and which files it needs besides its shards."""
        if self.gguf is not None or self.takes_usual_gguf(present):
            first = pick_gguf(self.repo, present, self.gguf)[0]
            return first, gguf_files(first, present)
        for subfolder in self.subfolders:
            needed = needed_files(present, subfolder, self.catalog.family_files)
            if needed:
                return subfolder, needed
        refuse_by_files(self.repo, present, self.catalog)
        raise no_model(self.repo, self.subfolders[-1])

    def takes_usual_gguf(self, present: Collection[str]) -> bool:
        """Whether the model is a GGUF, and the caller has not said which."""
        return self.gguf is None and "" in self.subfolders and only_gguf(present)

    def _fetch_gguf(self, listing: Listing, first: str) -> Path:
        return require_formats(self.fetch_model(listing, first, gguf_files(first, listing.files)))

    def _vet_gguf(self, listing: Listing, first: str, start: bytes) -> None:
        """A file that is here already is judged as it is loaded."""
        copies = self.hub.cached_copies(self.repo)
        if any(
            copy.name == listing.commit and all((copy / part).exists() for part in part_names(first)) for copy in copies
        ):
            return
        gguf = remote_outline(self.hub, listing, first, start)
        if gguf:
            self.catalog.vet_gguf(gguf)

    def _require(self, listing: Listing, needed: list[str]) -> None:
        missing = [name for name in needed if name not in listing.files]
        if missing:
            raise CheckpointError(f"{self.repo} lacks {some(missing)}, which adjudge needs")

    def _fetch(self, listing: Listing, files: list[str]) -> Path:
        """A hub's library trusts whatever its cache holds, so a damaged file has to be asked for by name."""
        root = self.hub.download(listing, files)
        self.hub.keep_listing(listing, root)
        damaged = [name for name in files if not _parses(root / name)]
        return self.hub.download(listing, damaged, replace=True) if damaged else root


def no_model(where: str, subfolder: str) -> CheckpointError:
    if subfolder:
        return CheckpointError(f"{where} has no {subfolder} variant; leave out --variant to use the model at its root")
    return CheckpointError(f"{where} holds no model: it has no {LAYA_CONFIG}, {TRANSFORMERS_CONFIG} or GGUF file")


def placed(root: Path, model: str, files: list[str]) -> Path:
    """Return a model's local path. A GGUF in a subfolder first gets copies of its files at the root beside it."""
    path = root / model
    if is_gguf_name(model) and path.parent != root:
        for name in files:
            if "/" not in name:
                write_if_possible(path.with_name(name), read_file(root / name))
        for sign in GGUF_COMPANIONS:
            if sign in files and not path.with_name(sign).exists():
                raise CheckpointError(f"{path} needs a copy of {sign} beside it; make that folder writable")
    return path


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def shards(root: Path, needed: list[str]) -> list[str]:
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
