"""The table of families, and telling a model's family from its files."""

from pathlib import Path

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.catalog import Catalog
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.decisions.trained import is_trained, read_trained_config
from adjudge.errors import CheckpointError, quote
from adjudge.families.base_labs import BaseLabs
from adjudge.families.chat import ChatModel
from adjudge.families.classifier import Classifier
from adjudge.families.clef import Clef
from adjudge.families.code_readout import D3, PplxDecider12, PplxDecider13
from adjudge.families.decider import DeciderFamily
from adjudge.families.embedder import Embedder
from adjudge.families.family import EncoderFamily, Family
from adjudge.families.gguf_readout import stated_family
from adjudge.families.kev import Kev
from adjudge.families.laya import Laya
from adjudge.families.nli import Nli
from adjudge.families.reranker import Reranker
from adjudge.families.trained import Trained
from adjudge.loading.bases import open_base

# The first that recognises a model has it. `ChatModel` takes any language model, and the last four share what is left.
FAMILIES: list[type[Family]] = [
    Kev,
    DeciderFamily,
    BaseLabs,
    D3,
    PplxDecider12,
    PplxDecider13,
    Clef,
    ChatModel,
    Laya,
    Embedder,
    Reranker,
    Classifier,
    Nli,
]


def family_of(location: Location) -> type[Family]:
    """Return the family that a GGUF names, or else the first that recognises the files."""
    stated = _stated(read_gguf(location.file)) if location.file else None
    return stated or next(family for family in FAMILIES if family.recognises(location))


def _stated(gguf: Gguf) -> type[Family] | None:
    stated = stated_family(gguf)
    if stated is None:
        return None
    for family in FAMILIES:
        if stated in family.gguf_names:
            return family
    problem = f"is not a decision model that adjudge can read: its family is {quote(stated[1])}"
    raise CheckpointError(f"{gguf.path} {problem}; use a Laya, Kev, decider or chat model")


def open_family(location: Location, literal_text: bool = False) -> Family:
    """Read and check all of a model's files. Nothing runs yet. A trained model's base may be downloaded."""
    if location.file or not is_trained(location.folder):
        return family_of(location)(location, literal_text)
    config = read_trained_config(location.folder)
    base = open_base(config.base, location, catalog(), lambda found: open_family(found, literal_text))
    return Trained(location, config, base)


def open_encoder(folder: Path, literal_text: bool = False) -> EncoderFamily:
    """`open_family`, for a folder that is known to hold an encoder."""
    family = open_family(Location(folder.name, folder), literal_text)
    assert isinstance(family, EncoderFamily)
    return family


def check_configs(folder: Path) -> None:
    """Raise unless the folder's configs describe a model that adjudge runs. It needs no weights."""
    family_of(Location("", folder)).check_configs(folder)


def check_gguf(gguf: Gguf) -> None:
    """Raise unless a GGUF's header describes a model that adjudge runs. One that names no family is a decoder."""
    (_stated(gguf) or ChatModel).check_gguf(gguf)


def catalog() -> Catalog:
    """Return what finding and downloading a model must know of the families."""
    files = sorted({name for family in FAMILIES for name in family.files})  # digests depend on this order
    types = [name for family in FAMILIES for converter, name in family.gguf_names if converter == "llama.cpp"]
    return Catalog(check_configs, check_gguf, tuple(files), tuple(types))
