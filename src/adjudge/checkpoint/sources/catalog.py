"""What finding a model must know of the families. The loader fills it in from their table."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adjudge.checkpoint.weights.gguf import Gguf


@dataclass(frozen=True)
class Catalog:
    vet: Callable[[Path], object]  # sees a folder's configs before its weights are downloaded, and may raise
    vet_gguf: Callable[[Gguf], object]  # the same for the header of a GGUF
    family_files: tuple[str, ...]  # which some family has beside the usual configs, tokenizer and weights
    gguf_types: tuple[str, ...]  # the families that a GGUF of llama.cpp's may name
