"""From what a user calls a model (a folder, a GGUF file, a repository id, a variant) to its local files."""

import os
import re
from dataclasses import replace
from pathlib import Path

from adjudge.checkpoint.location import (
    ADAPTER_CONFIG,
    LAYA_CONFIG,
    MODULES,
    TRAINED_CONFIG,
    TRANSFORMERS_CONFIG,
    Location,
)
from adjudge.checkpoint.sources.catalog import Catalog
from adjudge.checkpoint.sources.copies import cached_copy
from adjudge.checkpoint.sources.downloads import Wanted, no_model
from adjudge.checkpoint.sources.headers import usual_gguf
from adjudge.checkpoint.sources.hub_errors import http_status
from adjudge.checkpoint.sources.hubs import ModelScope, current_hub
from adjudge.checkpoint.sources.layout import gguf_name, is_adapter, only_gguf, pick_gguf
from adjudge.checkpoint.sources.unknown_families import (
    refuse_by_files,
    refuse_lost_readout,
    refuse_on_disk,
)
from adjudge.checkpoint.weights.adapter import read_adapter_config
from adjudge.checkpoint.weights.gguf import part_names
from adjudge.checkpoint.weights.gguf_header import MAGIC
from adjudge.checkpoint.weights.merged import merged_folder
from adjudge.errors import CheckpointError, DownloadError, SettingError, quote

DEFAULT_MODEL = "convaiinnovations/laya"
VARIANTS = ("english", "multilingual", "typed-decisions")

_WITHOUT_LAYA = (
    "To go on with another model, name it: `adjudge ask facebook/bart-large-mnli "
    '--state "I was charged twice." --question "Which team?" --option billing --option technical`'
)
_VARIANT_ALIASES = {
    **dict.fromkeys(("en", "laya", "default"), "english"),
    **dict.fromkeys(("multi", "ml", "laya-multilingual"), "multilingual"),
    **dict.fromkeys(("typed", "typed_decisions", "decisions", "laya-typed-decisions"), "typed-decisions"),
}
# Verdict's ONNX exports, by the variant of the official checkpoint that each was made from.
_VERDICT_EXPORTS = {
    f"{owner}/{name}": _VARIANT_ALIASES[name]
    for owner in ("verdict-models", "sgyaqing")
    for name in ("laya", "laya-multilingual")
}
_CONFIGS = (LAYA_CONFIG, TRANSFORMERS_CONFIG, ADAPTER_CONFIG, MODULES, TRAINED_CONFIG)  # a model has one of these
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,4}", re.ASCII)  # a commit, a tag, or refs/pr/1

Source = str | os.PathLike[str]


def locate(source: Source | None, variant: str | None, catalog: Catalog, refresh: bool = False) -> Location:
    """Find a model's files, downloading them when no cache holds them all, or when `refresh` asks for the newest.

    An adapter gives the folder in which it is merged with its base.
    """
    location = find(source, variant, catalog, refresh)
    base = find_base(location, catalog, refresh)
    if base is None:
        return location
    return replace(location, folder=merged_folder(location.folder, base, location.family_files))


def find_base(location: Location, catalog: Catalog, refresh: bool = False, chosen: Source | None = None) -> Path | None:
    """The folder of an adapter's base: the `chosen` one, or the one that it names. None for any other model."""
    if location.file or not is_adapter(_names(location.folder)):
        return None
    config = read_adapter_config(location.folder)
    source, revision = (config.base_model_name_or_path, config.revision) if chosen is None else (chosen, None)
    fix = "give it with `adjudge convert --base`"
    if not source or (revision and not _REVISION.fullmatch(revision)):
        raise CheckpointError(f"the adapter {location.folder} does not name its base properly; {fix}")
    try:
        base = find(source, None, catalog, refresh, revision)
    except (CheckpointError, DownloadError) as error:
        raise type(error)(f"the base of {location.name}: {error}" + f", or {fix}" * (chosen is None)) from error
    if base.file or is_adapter(_names(base.folder)):
        raise CheckpointError(f"{base.file or base.folder} cannot be an adapter's base; use a safetensors checkpoint")
    refuse_lost_readout(location.folder, base.folder)
    return base.folder


def find(
    source: Source | None, variant: str | None, catalog: Catalog, refresh: bool = False, revision: str | None = None
) -> Location:
    """`locate`, but an adapter is left as it is."""
    location = _find(source, variant, catalog, refresh, revision)
    refuse_on_disk(location.folder, location.file, catalog)
    return replace(location, family_files=catalog.family_files)


def _find(
    source: Source | None, variant: str | None, catalog: Catalog, refresh: bool, revision: str | None
) -> Location:
    text = DEFAULT_MODEL if source is None else os.fspath(source)
    variant = None if variant is None else canonical_variant(variant)
    path = _existing(text)
    if path:
        return _local(path, variant, None, catalog)
    is_gguf = text.lower().endswith(".gguf")
    if isinstance(source, os.PathLike) and not is_gguf:
        raise CheckpointError(f"the folder {quote(text, 200)} does not exist; give a repository id as a string")
    repo, _, gguf = text.rpartition(":") if ":" in text else (text, "", "")
    path = _existing(repo) if gguf else None
    if path and path.is_dir():
        return _local(path, variant, gguf, catalog)
    repo, gguf, pin = split_source(text)
    if is_gguf and not (gguf and _REPO_ID.fullmatch(repo)):
        raise CheckpointError(f"the file {quote(text, 200)} does not exist; for one on a hub, write owner/name:FILE")
    if not _REPO_ID.fullmatch(repo):
        raise CheckpointError(f"{quote(text, 200)} is neither a folder nor a repository id such as {DEFAULT_MODEL}")
    if pin is not None and not _REVISION.fullmatch(pin):
        raise CheckpointError(f"{quote(pin)} is not a revision; after the @, give a commit, a tag or a branch")
    if repo in _VERDICT_EXPORTS:
        repo, variant = DEFAULT_MODEL, variant or _VERDICT_EXPORTS[repo]
    name = repo.partition("/")[2]
    hub = current_hub(pin or revision or None)
    if pin and isinstance(hub, ModelScope):
        raise SettingError(f"{repo}@{pin} names a revision on Hugging Face; leave that out, or do not use ModelScope")
    wanted = Wanted(hub, repo, _subfolders(name, variant), gguf or None, catalog)
    try:
        path = (None if refresh else cached_copy(wanted)) or wanted.download()
    except DownloadError as error:
        if repo.startswith(DEFAULT_MODEL) and http_status(error):  # a hub that answers may deliver other models
            raise DownloadError(f"{error}. {_WITHOUT_LAYA}") from error
        raise
    location = Location(_name(name, variant), path) if path.is_dir() else _gguf(path, variant)
    commit = hub.commit_of(repo, path)
    return replace(location, pinned=repo + (f"@{commit}" if commit else "") + (f":{gguf}" if gguf else ""))


def split_source(text: str) -> tuple[str, str, str | None]:
    """Return the repository, the GGUF and the revision in `owner/name@REVISION:GGUF`, or with the last two swapped."""
    repo, _, gguf = text.rpartition(":") if ":" in text else (text, "", "")
    if "@" in repo:
        repo, _, revision = repo.partition("@")
    elif "@" in gguf and not gguf.lower().endswith(".gguf"):
        gguf, _, revision = gguf.rpartition("@")
    else:
        return repo, gguf, None
    return repo, gguf, revision


def canonical_variant(variant: str) -> str:
    name = _VARIANT_ALIASES.get(variant, variant)
    if name not in VARIANTS:
        raise SettingError(f"unknown variant {quote(variant)}; use {', '.join(VARIANTS)}")
    return name


def _subfolders(name: str, variant: str | None) -> list[str]:
    """Where to look, in order. A bundle has english at its root and a folder for each other variant.

    A standalone copy of a variant is named after it, but so may a bundle be.
    """
    if variant is None or variant == "english":
        return [""]
    return [variant, ""] if name.endswith(variant) else [variant]


def _name(name: str, variant: str | None) -> str:
    return name if "" in _subfolders(name, variant) else f"{name}-{variant}"


def _existing(text: str) -> Path | None:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    return path if text and os.path.exists(path) else None  # noqa: PTH110 - Path.exists raises on a long name


def _names(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*")]


def _gguf(file: Path, variant: str | None) -> Location:
    if variant not in (None, "english"):
        raise no_model(str(file), str(variant))
    return Location(gguf_name(file.name), file.parent, file.with_name(part_names(file.name)[0]))


def is_gguf_file(file: Path) -> bool:
    """Ollama stores its GGUFs without a suffix."""
    if not file.is_file():
        return False
    if file.suffix.lower() == ".gguf":
        return True
    with file.open("rb") as content:
        return content.read(len(MAGIC)) == MAGIC


def _local(path: Path, variant: str | None, gguf: str | None, catalog: Catalog) -> Location:
    if not path.is_dir():
        if is_gguf_file(path):
            return _gguf(path, variant)
        raise CheckpointError(f"{path} is a file; give the folder that holds the model, or a .gguf file")
    present = _names(path)
    if gguf is not None:
        return _gguf(path / pick_gguf(str(path), present, gguf)[0], variant)
    if only_gguf(present):
        return _gguf(usual_gguf(path, present), variant)
    name = path.resolve().name
    subfolders = _subfolders(name, variant)
    for folder in (path / subfolder for subfolder in subfolders):
        if any((folder / config).exists() for config in _CONFIGS):
            return Location(_name(name, variant), folder)
    if (path / "model.json").exists():
        raise CheckpointError(
            f"{path} is one of Verdict's ONNX exports; use the checkpoint that it was made from: "
            f"{DEFAULT_MODEL}, with --variant multilingual for laya-multilingual"
        )
    refuse_by_files(path, present, catalog)
    raise no_model(str(path), subfolders[-1])
