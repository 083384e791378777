"""Which files of a repository or folder make up a model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from adjudge.checkpoint.location import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ADDED_TOKENS,
    BASE_LABS_READOUT,
    BASE_LABS_TEMPERATURES,
    BPE_FILES,
    GGUF_COMPANIONS,
    LAYA_CONFIG,
    MODULES,
    PICKLED_WEIGHTS,
    SENTENCE_CONFIG,
    TOKENIZER,
    TOKENIZER_EXTRAS,
    TRAINED_CONFIG,
    TRANSFORMERS_CONFIG,
    WORDPIECE_FILES,
)
from adjudge.checkpoint.weights.gguf import SPLIT_SUFFIX, part_names
from adjudge.checkpoint.weights.safetensors import SHARD_INDEX, SINGLE_FILE
from adjudge.errors import CheckpointError, quote

TRAINED_HEADS = re.compile(r"heads-[0-9a-f]{16}\.safetensors")

_LAYA_FILES = (LAYA_CONFIG, "encoder/config.json", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
_DEFAULT_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0", "F16", "BF16")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf|^\.", re.IGNORECASE)
# llama.cpp's names for the small models that draft tokens for a larger one. Only as a prefix is such a word certain:
# a whole model may be called NAME-MTP too.
_DRAFT_KINDS = ("mtp", "dflash", "eagle3", "dspark")
_DRAFT_PREFIXES = tuple(f"{kind}-" for kind in _DRAFT_KINDS)
_DRAFT_WORD = re.compile(rf"(?<![^\W_])({'|'.join(_DRAFT_KINDS)}|draft)(?![^\W_])", re.IGNORECASE)
_MODULE_FILE = re.compile(
    r"(0_\w+/)?sentence_[\w-]+_config\.json|[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
_LISTED = 12


def needed_files(present: Collection[str], subfolder: str, family_files: Collection[str]) -> list[str]:
    """The files that a model in `subfolder` needs, judged from the `present` ones. Empty when no model is there.

    Shards are left out: their index names them.
    """
    prefix = f"{subfolder}/" if subfolder else ""
    names = names_under(present, subfolder)
    weights = SHARD_INDEX if SHARD_INDEX in names and SINGLE_FILE not in names else SINGLE_FILE
    optional = [name for name in (*TOKENIZER_EXTRAS, *family_files) if name in names]
    if BASE_LABS_READOUT in optional:  # any other model's file of that name is a user's own
        optional += names & {BASE_LABS_TEMPERATURES}
    if TRAINED_CONFIG in names:
        needed = [TRAINED_CONFIG, *sorted(filter(TRAINED_HEADS.fullmatch, names))]
    elif LAYA_CONFIG in names:
        needed = [*_LAYA_FILES, weights]
    elif is_adapter(names):
        needed = [ADAPTER_CONFIG, *names & {TOKENIZER}, *optional, ADAPTER_WEIGHTS]
    elif MODULES in names and _nested_encoder(names):
        needed = [*needed_files(names, _nested_encoder(names), ()), *_module_files(names)]
    elif TRANSFORMERS_CONFIG in names:
        needed = [TRANSFORMERS_CONFIG, *_tokenizer_files(names), *optional, weights, *_module_files(names)]
    else:
        needed = []
    return [prefix + name for name in needed]


def _nested_encoder(names: set[str]) -> str:
    """Return the folder of a sentence-transformers model's encoder, if it is not the root."""
    return min((name.partition("/")[0] for name in names if re.fullmatch(r"0_\w+/config\.json", name)), default="")


def _module_files(names: set[str]) -> list[str]:
    """Return what sentence-transformers saves beside an encoder. It starts each module's folder with its number."""
    if MODULES not in names:
        return []
    own = sorted(filter(_MODULE_FILE.fullmatch, names))
    pickles_beside_weights = {name.replace(SINGLE_FILE, PICKLED_WEIGHTS) for name in own if SINGLE_FILE in name}
    return [MODULES, *names & {SENTENCE_CONFIG}, *(name for name in own if name not in pickles_beside_weights)]


def _tokenizer_files(names: set[str]) -> list[str]:
    for older in WORDPIECE_FILES, BPE_FILES:
        if TOKENIZER not in names and names.issuperset(older):
            return [*older, *names & {ADDED_TOKENS}]
    return [TOKENIZER]


def names_under(present: Collection[str], subfolder: str) -> set[str]:
    """The paths that lie in `subfolder`, relative to it."""
    prefix = f"{subfolder}/" if subfolder else ""
    return {name.removeprefix(prefix) for name in present if name.startswith(prefix)}


def is_adapter(present: Collection[str]) -> bool:
    """Whole weights beside an adapter are taken to have it merged in."""
    return ADAPTER_CONFIG in present and SINGLE_FILE not in present and SHARD_INDEX not in present


def only_gguf(present: Collection[str]) -> bool:
    """A repository of GGUFs often has the config of the model that they were made from, but not its weights."""
    return bool(_gguf_models(present)) and not any(
        name in present for name in (SINGLE_FILE, SHARD_INDEX, ADAPTER_WEIGHTS)
    )


def pick_gguf(where: str, present: Collection[str], wanted: str | None) -> list[str]:
    """The parts of the GGUF that a file name or a quantization's name selects, or of the usual choice."""
    files = _gguf_models(present)
    if not files:
        raise CheckpointError(f"{where} has no GGUF file; leave out {quote(f':{wanted}')}")
    models = [file for file in files if not PurePosixPath(file).name.startswith(_DRAFT_PREFIXES)]
    certain = [model for model in models if not _DRAFT_WORD.search(model)]
    if wanted is not None:
        found = _named(files, wanted) or _labelled(certain, wanted) or _labelled(models, wanted)
    else:
        usual = certain or models
        found = next(filter(None, (_labelled(usual, quant) for quant in _DEFAULT_QUANTS)), usual)
    found = _without_copies(found, present)
    if len(found) == 1:
        return part_names(found[0])
    if not models:
        raise CheckpointError(f"{where} has only GGUFs that draft for another model, such as {quote(files[0], 80)}")
    choices = found or _without_copies(models, present)
    listed = ", ".join(quote(gguf_name(name), 80) for name in choices[:_LISTED])
    more = f" and {len(choices) - _LISTED} more" if len(choices) > _LISTED else ""
    problem = "several GGUF files that fit" if found else f"no GGUF file for {quote(wanted)}"
    raise CheckpointError(f"{where} has {problem}; name one after a colon: {listed}{more}")


def gguf_files(first: str, present: Collection[str]) -> list[str]:
    """A GGUF's parts and the files of its family, such as a decider's config and the tokenizer it was trained with.

    Those lie beside it, or at the root if each quantization has a folder.
    """
    for folder in PurePosixPath(first).parent, PurePosixPath():
        for sign, companions in GGUF_COMPANIONS.items():
            if (folder / sign).as_posix() in present:
                beside = [(folder / name).as_posix() for name in (sign, *companions)]
                return part_names(first) + [name for name in beside if name in present]
    return part_names(first)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def may_be_draft(file: str, present: Collection[str]) -> bool:
    """Whether a GGUF is named like a draft while another one is not."""
    return bool(_DRAFT_WORD.search(file)) and not all(map(_DRAFT_WORD.search, _gguf_models(present)))


def gguf_name(file: str) -> str:
    return re.sub(r"(?i)\.gguf\Z", "", SPLIT_SUFFIX.sub("", PurePosixPath(file).name))


def _gguf_models(present: Collection[str]) -> list[str]:
    """The first part of each model, be that part present or not."""
    files = (name for name in present if is_gguf_name(name))
    return sorted({part_names(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def _named(models: list[str], wanted: str) -> list[str]:
    """The models that have `wanted` as their path, as their file name, or as that name without its ending."""
    first = part_names(wanted)[0]
    return (
        [model for model in models if model == first]
        or [model for model in models if PurePosixPath(model).name == first]
        or [model for model in models if gguf_name(model) == gguf_name(wanted)]
    )


def _labelled(models: list[str], wanted: str) -> list[str]:
    # Q4_K must not select Q4_K_M, nor F16 select BF16.
    label = re.compile(rf"(?<![^\W_]){re.escape(gguf_name(wanted))}(?!\w)", re.IGNORECASE)
    return [model for model in models if label.search(gguf_name(model))]


def _without_copies(models: list[str], present: Collection[str]) -> list[str]:
    """Of a model that is there both whole and split, keep the form that is complete and has the fewest parts."""

    def cost(model: str) -> tuple[bool, int]:
        parts = part_names(model)
        return any(part not in present for part in parts), len(parts)

    def same(one: str, other: str) -> bool:
        outer, inner = sorted(PurePosixPath(model).parent for model in (one, other))
        return gguf_name(one).lower() == gguf_name(other).lower() and inner.is_relative_to(outer)

    return [one for one in models if not any(same(one, other) and cost(other) < cost(one) for other in models)]
