"""What finding a model must know of the families. The loader fills it in from their table."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Catalog:
    vet: Callable[[Path], object]  # sees a folder's configs before its weights are downloaded, and may raise
    family_files: tuple[str, ...]  # which some family has beside the usual configs, tokenizer and weights
    gguf_types: tuple[str, ...]  # the families that a GGUF of llama.cpp's may name
