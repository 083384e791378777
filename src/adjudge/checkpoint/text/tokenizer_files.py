"""Opening a tokenizer from a folder's files or from a GGUF."""

import codecs
import ctypes
import logging
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from adjudge.checkpoint.config import damaged, read_config, read_file
from adjudge.checkpoint.location import (
    DECIDER_CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TRANSFORMERS_CONFIG,
    Location,
)
from adjudge.checkpoint.text.gguf_tokenizer import (
    ROLE_KEYS,
    SPACE,
    TEMPLATE_KEYS,
    TokenType,
    added_bos_id,
    build_tokenizer,
    decision_type,
    end_ids,
    read_tokens,
    role_id,
    token_types,
)
from adjudge.checkpoint.text.tokenizer import Tokenizer
from adjudge.checkpoint.text.vocabulary_files import from_vocabulary
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.errors import CheckpointError, first_line, quote


def open_tokenizer(location: Location) -> Tokenizer:
    """Return a decoder's tokenizer, with the tokens that end a reply and its chat template."""
    folder = location.folder
    tokenizer = _from_folder(folder) if location.file is None else _from_gguf(read_gguf(location.file), folder)
    # Building a large tokenizer frees more than it keeps, and glibc would hold on to all of it.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim:
        trim(0)
    return tokenizer


def open_encoder_tokenizer(
    folder: Path, vocabulary_size: int, literal: bool = False, lower_case: bool = False
) -> Tokenizer:
    """Return an encoder's tokenizer. With `literal`, it reads the text of a special token as any other text."""
    path, library = from_vocabulary(folder) or (folder / TOKENIZER, _read_tokenizer(folder / TOKENIZER))
    library.encode_special_tokens = literal
    if lower_case:
        own = [library.normalizer] if library.normalizer else []
        library.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])
    size = library.get_vocab_size()
    if size > vocabulary_size:
        problem = f"it has {size:,} tokens and the model {vocabulary_size:,}"
        raise CheckpointError(f"{path} does not match the model: {problem}")
    return Tokenizer(path, library)


def special_tokens(tokenizer: Tokenizer, *roles: str) -> list[tuple[str, int]]:
    """Return the text and id of each role, such as `cls_token`. A model's own config can name the wrong ids."""
    path = tokenizer.path.with_name(TOKENIZER_CONFIG)
    config = read_config(path, dict[str, Any])
    found = []
    for role in roles:
        entry = config.get(role)
        text = entry.get("content") if isinstance(entry, dict) else entry
        token = tokenizer.token_id(text) if isinstance(text, str) else None
        if token is None:
            raise CheckpointError(f"{path} does not match the tokenizer: {role} {quote(text)} is not a token")
        found.append((str(text), token))
    return found


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    content = read_file(path).removeprefix(codecs.BOM_UTF8)
    try:
        library = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises no narrower class
        raise damaged(path, first_line(error)) from error
    library.no_padding()
    library.no_truncation()
    return library


def _from_gguf(gguf: Gguf, folder: Path) -> Tokenizer:
    trained = _trained_tokenizer(gguf, folder)
    tokenizer, tokens = trained or build_tokenizer(gguf), read_tokens(gguf)
    ids = {role: role_id(gguf, key) for role, key in ROLE_KEYS.items()}
    roles = {role: tokens[token] for role, token in ids.items() if token is not None}
    templates = {name: text for name, key in TEMPLATE_KEYS.items() if isinstance(text := gguf.metadata.get(key), str)}
    if trained:
        templates = _templates(folder, _optional(folder / TOKENIZER_CONFIG, _TokenizerConfig)) or templates
    unused = np.flatnonzero(token_types(gguf, tokens) == TokenType.UNUSED).tolist()
    return Tokenizer(gguf.path, tokenizer, roles, end_ids(gguf), templates, unused, added_bos_id(gguf))


def _trained_tokenizer(gguf: Gguf, folder: Path) -> tokenizers.Tokenizer | None:
    """The tokenizer.json beside a decision model, which may split text otherwise than the name in its GGUF says."""
    path = folder / TOKENIZER
    if not path.exists() or not (decision_type(gguf) or (folder / DECIDER_CONFIG).exists()):
        return None
    tokenizer, tokens = _folder_tokenizer(folder), read_tokens(gguf)
    ids = tokenizer.get_vocab()
    # The converter writes plain spaces in added tokens.
    if all(index < len(tokens) and tokens[index] in (text, text.replace(SPACE, " ")) for text, index in ids.items()):
        return tokenizer
    logging.getLogger("adjudge").warning("%s is not used, since its tokens are not those of %s", path, gguf.path.name)
    return None


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[str, _Token] = {}


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_Ends | None" = None

    def ids(self) -> list[int]:
        own = self.eos_token_id
        return [own] if isinstance(own, int) else own or (self.text_config.ids() if self.text_config else [])


def _from_folder(folder: Path) -> Tokenizer:
    path = folder / TOKENIZER
    if not path.exists() and (folder / "tokenizer.model").exists():
        raise CheckpointError(f"{folder} has no {path.name}; load and save its tokenizer with transformers to make one")
    tokenizer = _folder_tokenizer(folder)
    config = _optional(folder / TOKENIZER_CONFIG, _TokenizerConfig)
    older = _optional(folder / SPECIAL_TOKENS, _TokenizerConfig)
    entries = {role: getattr(config, role) or getattr(older, role) for role in ROLE_KEYS}
    roles = {role: getattr(entry, "content", entry) for role, entry in entries.items() if entry}
    ends = _optional(folder / GENERATION_CONFIG, _Ends).ids()
    ends = ends or _optional(folder / TRANSFORMERS_CONFIG, _Ends).ids()
    return Tokenizer(path, tokenizer, roles, [token for token in ends if token >= 0], _templates(folder, config))


def _folder_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Some checkpoints list their newest tokens only in the tokenizer's config."""
    tokenizer = _read_tokenizer(folder / TOKENIZER)
    config = _optional(folder / TOKENIZER_CONFIG, _TokenizerConfig)
    listed = sorted((int(key), token) for key, token in config.added_tokens_decoder.items() if key.isdecimal())
    for index, token in listed:
        if tokenizer.id_to_token(index) is None and tokenizer.id_to_token(max(index - 1, 0)) is not None:
            tokenizer.add_tokens([tokenizers.AddedToken(**msgspec.structs.asdict(token))])
    return tokenizer


def _optional(path: Path, schema: type[Any]) -> Any:
    return read_config(path, schema) if path.exists() else schema()


def _templates(folder: Path, config: _TokenizerConfig) -> dict[str, str]:
    """Files win over the config, as in transformers."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    found = {name: _read_text(path) for name, path in paths.items() if path.exists()}
    if found:
        return found
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return {named.name: named.template for named in config.chat_template or () if named.name in paths}


def _read_text(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error
