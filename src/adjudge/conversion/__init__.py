"""Converting a decoder, or an adapter with its base, into one GGUF. `coreml` exports an encoder."""

from dataclasses import replace
from pathlib import Path

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.source import Source, find, find_base
from adjudge.checkpoint.weights.adapter import Merged
from adjudge.checkpoint.weights.gguf import SPLIT_SUFFIX
from adjudge.checkpoint.weights.merged import write_merged
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.conversion.comparison import Comparison, compare
from adjudge.conversion.output import require_place, scratch_beside
from adjudge.conversion.settings import gguf_settings
from adjudge.conversion.tensors import Output, gguf_tensors
from adjudge.conversion.tokens import gguf_vocabulary
from adjudge.conversion.writer import WriteProgress, write_gguf
from adjudge.errors import CheckpointError, SettingError, quote
from adjudge.families.causal import CausalFamily
from adjudge.loading.families import catalog, open_family
from adjudge.models.decoder import check_decoder_config, is_decoder
from adjudge.writing import move_into_place

TYPES = ("F16", "Q8_0", "Q4_0")


def convert(
    source: Source,
    output: Path,
    kind: str,
    base: Source | None = None,
    overwrite: bool = False,
    check: bool = True,
    progress: WriteProgress = lambda written, total: None,
) -> Comparison | None:
    """`output` appears only when it is whole and has passed the check."""
    if kind.upper() not in TYPES:
        raise SettingError(f"--type is {quote(kind)}; use {', '.join(TYPES)}")
    kind = kind.upper()
    _require_place(output, overwrite)
    decoders = replace(catalog(), vet=_vet)
    location = find(source, None, decoders)
    if location.file:
        raise CheckpointError(f"{location.file} is a GGUF already; convert the model's safetensors checkpoint")
    base_folder = find_base(location, decoders, chosen=base)
    if base is not None and base_folder is None:
        raise SettingError(f"--base is for adapters, and {location.name} is a whole model; leave it out")
    _vet(base_folder or location.folder)
    weights = Merged(open_weights(base_folder or location.folder), base_folder and location.folder)
    with scratch_beside(output) as scratch:
        if base_folder:  # the source as it runs. The GGUF is made from `weights`, so that it is rounded only once
            write_merged(scratch, location.folder, base_folder, location.family_files)
            location = Location(location.name, scratch)
        file = scratch / "converted.gguf"
        converted = Location(location.name, scratch, file)
        _write(file, location, weights, kind, progress)
        comparison = compare(location, converted, kind) if check else None
        _require_place(output, overwrite)
        move_into_place(file, output)
    return comparison


def _write(file: Path, source: Location, weights: Merged, kind: str, progress: WriteProgress) -> None:
    family = open_family(source)
    assert isinstance(family, CausalFamily)
    config = family.decoder.config
    metadata = {"general.name": source.name.encode(errors="replace").decode()} | gguf_settings(config)
    metadata |= family.gguf_metadata() | gguf_vocabulary(family.tokenizer, config.vocab_size)
    head = [
        Output(name, each.shape, [each.to_float32()], quantized=False) for name, each in family.gguf_tensors().items()
    ]
    write_gguf(file, config.gguf_architecture, metadata, [*gguf_tensors(config, weights), *head], kind, progress)


def _vet(folder: Path) -> None:
    if not is_decoder(Location("", folder)):
        raise CheckpointError(
            f"{folder} is not a language model; encoders such as Laya run as they are, or take --to coreml"
        )
    check_decoder_config(folder)


def _require_place(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".gguf" or SPLIT_SUFFIX.search(output.name) or output.is_dir():
        raise SettingError(f"--output is {quote(str(output), 200)}; name a file such as model.gguf")
    require_place(output, overwrite)
