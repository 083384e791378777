"""Refusing the decision models of families that adjudge does not run.

Most are an ordinary language model with one more file, so they would load as a chat model and answer wrongly.
"""

import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.location import BASE_LABS_READOUT, DECIDER_CONFIG, KEV_HEAD, LAYA_CONFIG, TRANSFORMERS_CONFIG
from adjudge.checkpoint.sources.catalog import Catalog
from adjudge.checkpoint.sources.layout import is_gguf_name, names_under
from adjudge.checkpoint.sources.listings import Listing
from adjudge.errors import CheckpointError, quote

# Converters write these settings before the vocabulary, which is the only long part of a header.
GGUF_START = 2**18

# The families, by a file or a key of config.json that only they have.
_FILES = {
    "schema_config.json": "Nimble",
    "lev_release.json": "Lev",
    "helper/shim.py": "OpenJev",
    "h2o_lightning_shim.py": "H2O-Lightning",
    "julia_config.json": "Julia",
}
_CONFIG_KEYS = {"decision_format": "vLLM Decision 2"}
_FIX = "use Laya, Kev, decider, Base Labs, pplx-decider, d3, Clef, an NLI classifier or a chat model"
# The families that run, but whose readout is lost in a GGUF that names no family, and in an adapter without the file.
_OWN_READOUTS = {
    "joint_config.json": "pplx-decider",
    "decision_config.json": "pplx-decider or d3",
    "joint_head_config.json": "Clef",
}
_CONVERT = "run its safetensors checkpoint, or make a GGUF of that with `adjudge convert`"


def refuse_on_disk(folder: Path, file: Path | None, catalog: Catalog) -> None:
    """Judge a local model: a folder, or the GGUF `file` in it."""
    if file is None or not gguf_decides(file, gguf_start(file), catalog):
        names = [
            name for name in (*_FILES, *_OWN_READOUTS, LAYA_CONFIG, *catalog.family_files) if (folder / name).exists()
        ]
        if file:
            _refuse_plain_gguf(file, [*names, *[TRANSFORMERS_CONFIG] * (folder / TRANSFORMERS_CONFIG).exists()])
        refuse_by_files(file or folder, names, catalog)
        refuse_by_config(file or folder, folder, names, catalog)


def refuse_in_listing(listing: Listing, model: str, start: bytes, catalog: Catalog) -> None:
    """Judge the folder or GGUF `model` of a repository. `start` is a GGUF's beginning."""
    if not is_gguf_name(model):
        refuse_by_files(listing.repo, names_under(listing.files, model), catalog)
    elif not gguf_decides(f"{listing.repo}:{model}", start, catalog):
        names = names_under(listing.files, model.rpartition("/")[0]) | listing.files
        _refuse_plain_gguf(f"{listing.repo}:{model}", names)
        refuse_by_files(listing.repo, names, catalog)


def refuse_lost_readout(adapter: Path, base: Path) -> None:
    """Raise for an adapter that lacks its base's readout, since their merger would pass for a chat model."""
    for name, family in _OWN_READOUTS.items():
        if (base / name).exists() and not any((adapter / own).exists() for own in (name, DECIDER_CONFIG, KEV_HEAD)):
            problem = f"has a {family} model as its base, and lacks {name}"
            raise CheckpointError(f"the adapter {adapter} {problem}; put that file and the head's weights beside it")


def _refuse_plain_gguf(where: object, names: Collection[str]) -> None:
    """Judge a GGUF that names no family by the files beside it."""
    if DECIDER_CONFIG in names:
        return
    for name, family in _OWN_READOUTS.items():
        if name in names:
            raise CheckpointError(f"{where} lacks the readout of its family, {family} (it has {name}); {_CONVERT}")
    if BASE_LABS_READOUT in names and TRANSFORMERS_CONFIG not in names:
        problem = f"is a Base Labs model (it has {BASE_LABS_READOUT}) without its {TRANSFORMERS_CONFIG}"
        raise CheckpointError(f"{where} {problem}; put that file beside it, or {_CONVERT}")


def refuse_by_files(where: object, names: Collection[str], catalog: Catalog) -> None:
    """`names` are relative to the model's folder. A family that runs is told by its own file, whatever lies beside."""
    if any(name in names for name in (LAYA_CONFIG, *catalog.family_files)):
        return
    for name, family in _FILES.items():
        if name in names:
            raise _unknown(where, family, f"it has {name}")


def refuse_by_config(where: object, folder: Path, names: Collection[str], catalog: Catalog) -> None:
    """Judge a folder by the keys of its config, unless one of its files `names` is of a family that has been added."""
    if any(name in names and name in _FILES for name in catalog.family_files):
        return
    try:
        settings = read_config(folder / TRANSFORMERS_CONFIG, dict[str, Any])
    except CheckpointError:  # a model that needs this file reports it
        return
    if settings.get("modeling_overrides") and BASE_LABS_READOUT not in names:
        problem = f"its {TRANSFORMERS_CONFIG} has modeling_overrides, and it lacks {BASE_LABS_READOUT}"
        raise CheckpointError(f"{where} is not a whole Base Labs model: {problem}; download it again")
    for key, family in _CONFIG_KEYS.items():
        if settings.get(key):
            raise _unknown(where, family, f"its {TRANSFORMERS_CONFIG} has {key}")


def gguf_decides(where: object, start: bytes, catalog: Catalog) -> bool:
    """Whether the GGUF that begins with `start` names its own decision family. Raises if adjudge does not run that."""
    if _gguf_string(start, "adjudge.decision.family") is not None:
        return True
    family = _gguf_string(start, f"{_gguf_string(start, 'general.architecture')}.decision.type")
    if family is None or family in catalog.gguf_types:
        return family is not None
    if family == "pplx-decider":  # llama.cpp's converter writes that prompt and causal attention for every version
        problem = "is a GGUF of the family 'pplx-decider' with the prompt from before v1.2, which adjudge does not run"
        raise CheckpointError(f"{where} {problem}; for v1.2 or v1.3, {_CONVERT}")
    raise CheckpointError(
        f"{where} is not a decision model that adjudge can read: its family is {quote(family)}; "
        "use a Laya, Kev, decider or chat model"
    )


def gguf_start(file: Path) -> bytes:
    """Empty for a file that cannot be read, which the reader of the whole file then reports."""
    try:
        with file.open("rb") as content:
            return content.read(GGUF_START)
    except OSError:
        return b""


def _gguf_string(start: bytes, key: str) -> str | None:
    """Find a setting in a header that may be cut short: the key's length, the key, type 8, a length and the text."""
    name = key.encode()
    _, found, rest = start.partition(struct.pack("<Q", len(name)) + name + struct.pack("<I", 8))
    end = 8 + int.from_bytes(rest[:8], "little")
    return rest[8:end].decode(errors="replace") if found and end <= len(rest) else None


def _unknown(where: object, family: str, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a decision model of the family {family} ({sign}), which adjudge does not run; {_FIX}"
    )
