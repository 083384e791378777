"""A digest that tells one model from another, wherever it is stored and whatever it is called."""

import hashlib

from adjudge.checkpoint.cache import file_digest
from adjudge.checkpoint.location import BASE_LABS_READOUT, GGUF_COMPANIONS, Location
from adjudge.checkpoint.sentence_modules import unnumbered_module_files
from adjudge.checkpoint.sources.layout import needed_files
from adjudge.checkpoint.weights.gguf import part_names
from adjudge.checkpoint.weights.safetensors import SHARD_INDEX


def model_digest(location: Location) -> str:
    """Covers every byte of the weights, the configs and the tokenizer."""
    folder = location.folder
    if location.file:
        names = [*part_names(location.file.name), *location.family_files]
        if BASE_LABS_READOUT in names and (folder / BASE_LABS_READOUT).exists():
            names += GGUF_COMPANIONS[BASE_LABS_READOUT]
    else:
        present = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        names = needed_files(present, "", location.family_files)
        for index in [name for name in names if name.endswith(SHARD_INDEX)]:
            shards = (folder / index).parent.glob("*.safetensors")
            names += sorted(path.relative_to(folder).as_posix() for path in shards)
        names += unnumbered_module_files(folder, present)
    digests = [file_digest(folder / name) for name in names if (folder / name).is_file()]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
