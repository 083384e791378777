"""What a sentence-transformers folder says beside its encoder's config: a chain of modules, prompts and a length."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from adjudge.checkpoint.config import Size, read_config
from adjudge.checkpoint.location import MODULES, PICKLED_WEIGHTS, SENTENCE_CONFIG, TRANSFORMERS_CONFIG
from adjudge.errors import CheckpointError, quote

# In the order in which the old spelling concatenates them.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)

_OLD_MODE_NAMES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "weightedmean_tokens": "weightedmean",
}
_EMBEDDING, _SCORES = "sentence_embedding", "scores"
_RUNNABLE = "a Transformer, a Pooling, and any Dense, LayerNorm, Dropout or Normalize after that"


class _ModuleEntry(msgspec.Struct):
    type: str
    path: str = ""


class _Transformer(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    module_output_name: str | None = None
    processing_kwargs: dict[str, Any] | None = None
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class Pooling(msgspec.Struct, frozen=True):
    modes: tuple[PoolingMode, ...] = ("mean",)
    include_prompt: bool = True


class VectorModule(msgspec.Struct, kw_only=True):
    """A module after the pooling. Its fields are the keys of its config."""

    module_input_name: str = _EMBEDDING
    module_output_name: str | None = None


class Dense(VectorModule, kw_only=True):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class LayerNorm(VectorModule, kw_only=True):
    dimension: Size


class Normalize(VectorModule):
    pass


class SentenceSettings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None  # of a reranker
    truncate_dim: Size | None = None


class Modules(msgspec.Struct, frozen=True):
    encoder: Path  # the folder with the transformer's config, weights and tokenizer
    pooling: Pooling | None  # None where the transformer's own head classifies
    chain: tuple[tuple[VectorModule, Path], ...]  # what follows the pooling, each with its folder
    writes_scores: bool  # whether the chain ends in a reranker's logits, and not in an embedding
    settings: SentenceSettings
    max_seq_length: int | None
    lower_case: bool


def read_modules(folder: Path) -> Modules | None:
    """Read and check a folder's modules.json and the configs that it leads to. Return None if it has none."""
    listing = folder / MODULES
    if not listing.exists():
        return None
    settings = _read_settings(folder / SENTENCE_CONFIG)
    named = [(_name(listing, entry), _place(listing, entry)) for entry in read_config(listing, list[_ModuleEntry])]
    named = [(name, place) for name, place in named if name != "Dropout"]  # which does nothing at inference
    names = [name for name, _ in named]
    if names[:1] != ["Transformer"] or "Transformer" in names[1:] or "Pooling" in names[2:]:
        raise _out_of_order(listing, names)
    encoder = named[0][1]
    transformer = _read_transformer(encoder)
    has_own_head = transformer.transformer_task == "sequence-classification"
    if names[1:2] != ([] if has_own_head else ["Pooling"]):
        raise _out_of_order(listing, names)
    pooling = None if has_own_head else _read_pooling(named[1][1] / TRANSFORMERS_CONFIG)
    chain = tuple((_read_module(name, place / TRANSFORMERS_CONFIG), place) for name, place in named[2:])
    writes_scores = _last_feature(chain) == _SCORES
    return Modules(
        encoder, pooling, chain, writes_scores, settings, transformer.max_seq_length, transformer.do_lower_case
    )


def unnumbered_module_files(folder: Path, names: Collection[str]) -> list[str]:
    """Return those of a folder's files `names` that belong to a module whose path only modules.json can tell."""
    listing = folder / MODULES
    if MODULES not in names:
        return []
    places = {_place(listing, entry) for entry in read_config(listing, list[_ModuleEntry])} - {folder}
    unnumbered = {place.name for place in places if not re.fullmatch(r"\d+_\w+", place.name)}
    own = (name for name in names if name.rpartition("/")[0] in unnumbered)
    return sorted(name for name in own if name.endswith((".json", ".txt", ".safetensors", PICKLED_WEIGHTS)))


def _name(listing: Path, entry: _ModuleEntry) -> str:
    """Return a module's class name. Its package has moved between versions, but another library's is another class."""
    name = entry.type.rpartition(".")[2]
    known = name in ("Transformer", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
    if not known or not entry.type.startswith("sentence_transformers."):
        raise CheckpointError(f"{listing} has the module {quote(entry.type, 120)}; adjudge runs {_RUNNABLE}")
    return name


def _place(listing: Path, entry: _ModuleEntry) -> Path:
    name = entry.path.removesuffix("/").removeprefix("./")
    if name == ".." or not re.fullmatch(r"[\w .-]{0,100}", name):
        raise CheckpointError(f"{listing} has the path {quote(entry.path)}; a module must be in a folder beside it")
    return listing.parent / name


def _out_of_order(listing: Path, names: list[str]) -> CheckpointError:
    return CheckpointError(f"{listing} has the modules {quote(', '.join(names), 120)}; adjudge runs {_RUNNABLE}")


def _read_settings(path: Path) -> SentenceSettings:
    settings = read_config(path, SentenceSettings) if path.exists() else SentenceSettings()
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise CheckpointError(
            f"{path} is that of a {quote(settings.model_type)}; adjudge runs a SentenceTransformer or a CrossEncoder"
        )
    if settings.default_prompt_name not in (None, "query", "document", *settings.prompts):
        raise CheckpointError(f"{path} lacks its default prompt {quote(settings.default_prompt_name)}; correct it")
    return settings


def _read_transformer(folder: Path) -> _Transformer:
    """Old versions named the file after the architecture."""
    paths = sorted(folder.glob("sentence_*_config.json"), key=lambda path: "_bert_" not in path.name)
    if not paths:
        return _Transformer()
    config = read_config(paths[0], _Transformer)
    if config.transformer_task not in ("feature-extraction", "sequence-classification"):
        unknown = f"the transformer_task {quote(config.transformer_task)}"
    elif config.module_output_name not in (None, "token_embeddings", _SCORES):
        unknown = f"the module_output_name {quote(config.module_output_name)}"
    elif config.processing_kwargs:
        unknown = "processing_kwargs"
    else:
        return config
    raise CheckpointError(f"{paths[0]} has {unknown}, which adjudge does not run; use another model")


def _read_pooling(path: Path) -> Pooling:
    config = read_config(path, dict[str, Any])
    stated = config.get("pooling_mode")
    if stated is None:
        switches = [
            key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
        ]
        stated = [_OLD_MODE_NAMES.get(name, name) for name in switches] or ["mean"]
        stated.sort(key=lambda mode: POOLING_MODES.index(mode) if mode in POOLING_MODES else -1)
    modes = stated if isinstance(stated, list) and stated else [stated]
    for mode in modes:
        if mode not in POOLING_MODES:
            raise CheckpointError(f"{path} has the pooling {quote(mode)}; adjudge runs {', '.join(POOLING_MODES)}")
    return Pooling(tuple(modes), bool(config.get("include_prompt", True)))


def _read_module(name: str, path: Path) -> VectorModule:
    if name == "Normalize":
        return read_config(path, Normalize) if path.exists() else Normalize()
    return read_config(path, Dense) if name == "Dense" else read_config(path, LayerNorm)


def _last_feature(chain: tuple[tuple[VectorModule, Path], ...]) -> str:
    """Return the name of what the chain ends in, after checking that each module reads the previous one's output."""
    feature = _EMBEDDING
    for module, place in chain:
        written = module.module_output_name or module.module_input_name
        if module.module_input_name != feature or written not in (_EMBEDDING, _SCORES):
            raise CheckpointError(
                f"{place} turns {quote(module.module_input_name)} into {quote(written)}; "
                f"adjudge runs only a chain from {_EMBEDDING} to itself or to {_SCORES}"
            )
        feature = written
    return feature
