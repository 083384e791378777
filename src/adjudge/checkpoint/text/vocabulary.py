"""A decoder's tokens: text to ids, ids to bytes, the tokens that end a reply, and the chat template."""

import ctypes
import logging
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from adjudge.checkpoint.config import damaged, read_config, read_file
from adjudge.checkpoint.sources import layout
from adjudge.checkpoint.sources.source import Location
from adjudge.checkpoint.text.chat_template import ChatTemplate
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
from adjudge.checkpoint.text.tokenizer import Ids, encode_text, read_tokenizer
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.errors import CheckpointError, RequestError

# Many checkpoints name only the end of a document, or only the end of a turn.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("</s>", "<｜end▁of▁sentence｜>"),
)
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells the bytes that do not print as the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_UNSPELL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    def __init__(
        self,
        path: Path,
        tokenizer: tokenizers.Tokenizer,
        roles: Mapping[str, str],
        ends: Iterable[int | None],
        templates: Mapping[str, str],
        unused: Iterable[int] = (),
        required_bos: int | None = None,
    ) -> None:
        """`roles` maps names such as `bos_token` to texts. `unused` are the ids that only pad the embedding table."""
        self.path = path
        self._required_bos = required_bos
        self.template = ChatTemplate(templates, roles)
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.decoder is not None and b"ByteLevel" in tokenizer.decoder.__getstate__()
        added = tokenizer.get_added_tokens_decoder()
        self.size: int = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self._verbatim = dict.fromkeys(unused, b"") | {index: token.content.encode() for index, token in added.items()}
        self._special = frozenset(index for index, token in added.items() if token.special)
        self.bos_id = self.token_id(roles.get("bos_token", ""))
        self.eos_id = self.token_id(roles.get("eos_token", ""))
        usual = self._special.intersection(map(self.token_id, END_TOKENS))
        self.end_ids = frozenset(token for token in (*ends, *usual, self.eos_id) if token is not None)

    def encode(self, text: str, add_special: bool = False) -> Ids:
        """The text of a special token becomes that token. `add_special` adds what the tokenizer adds, such as BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text has a lone surrogate at character {error.start}; send valid Unicode"
            ) from None
        return encode_text(self._tokenizer, self.path, text, add_special)

    def with_bos(self, ids: Ids) -> Ids:
        """A prompt's ids, with BOS first if the model requires one and its chat template wrote none.

        llama-server adds the BOS that a GGUF asks for, so exporters strip it from the template. In a folder the
        template alone decides, as in transformers.
        """
        if self._required_bos is None or ids[:1] == (self._required_bos,):
            return ids
        return (self._required_bos, *ids)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Nothing, for a row that only pads the model's table."""
        if (verbatim := self._verbatim.get(token)) is not None:
            return verbatim
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            try:
                return piece.translate(_UNSPELL).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        byte = BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()

    def is_special(self, token: int) -> bool:
        """Whether it is a control token. Markers that belong to a reply's text, such as `<think>`, usually are not."""
        return token in self._special

    def token_id(self, text: str) -> int | None:
        """The id of the token that the vocabulary spells so."""
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def to_json(self) -> str:
        """As a tokenizer.json."""
        return str(self._tokenizer.to_str())


def open_vocabulary(location: Location) -> Vocabulary:
    folder = location.folder
    vocabulary = _from_folder(folder) if location.file is None else _from_gguf(read_gguf(location.file), folder)
    # Building a large tokenizer frees more than it keeps, and glibc would hold on to all of it.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return vocabulary


def _from_gguf(gguf: Gguf, folder: Path) -> Vocabulary:
    trained = _trained_tokenizer(gguf, folder)
    tokenizer, tokens = trained or build_tokenizer(gguf), read_tokens(gguf)
    ids = {role: role_id(gguf, key) for role, key in ROLE_KEYS.items()}
    roles = {role: tokens[token] for role, token in ids.items() if token is not None}
    templates = {name: text for name, key in TEMPLATE_KEYS.items() if isinstance(text := gguf.metadata.get(key), str)}
    if trained:
        templates = _templates(folder, _optional(folder / layout.TOKENIZER_CONFIG, _TokenizerConfig)) or templates
    unused = np.flatnonzero(token_types(gguf, tokens) == TokenType.UNUSED).tolist()
    return Vocabulary(gguf.path, tokenizer, roles, end_ids(gguf), templates, unused, added_bos_id(gguf))


def _trained_tokenizer(gguf: Gguf, folder: Path) -> tokenizers.Tokenizer | None:
    """The tokenizer.json beside a decision model, which may split text otherwise than the name in its GGUF says."""
    path = folder / layout.TOKENIZER
    if not path.exists() or not (decision_type(gguf) or (folder / layout.DECIDER_CONFIG).exists()):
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


def _from_folder(folder: Path) -> Vocabulary:
    path = folder / layout.TOKENIZER
    if not path.exists() and (folder / "tokenizer.model").exists():
        raise CheckpointError(f"{folder} has no {path.name}; load and save its tokenizer with transformers to make one")
    tokenizer = _folder_tokenizer(folder)
    config = _optional(folder / layout.TOKENIZER_CONFIG, _TokenizerConfig)
    older = _optional(folder / layout.SPECIAL_TOKENS, _TokenizerConfig)
    entries = {role: getattr(config, role) or getattr(older, role) for role in ROLE_KEYS}
    roles = {role: getattr(entry, "content", entry) for role, entry in entries.items() if entry}
    ends = _optional(folder / layout.GENERATION_CONFIG, _Ends).ids()
    ends = ends or _optional(folder / layout.TRANSFORMERS_CONFIG, _Ends).ids()
    return Vocabulary(path, tokenizer, roles, [token for token in ends if token >= 0], _templates(folder, config))


def _folder_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Some checkpoints list their newest tokens only in the tokenizer's config."""
    tokenizer = read_tokenizer(folder / layout.TOKENIZER)
    config = _optional(folder / layout.TOKENIZER_CONFIG, _TokenizerConfig)
    listed = sorted((int(key), token) for key, token in config.added_tokens_decoder.items() if key.isdecimal())
    for index, token in listed:
        if tokenizer.id_to_token(index) is None and tokenizer.id_to_token(max(index - 1, 0)) is not None:
            tokenizer.add_tokens([tokenizers.AddedToken(**msgspec.structs.asdict(token))])
    return tokenizer


def _optional(path: Path, schema: type[Any]) -> Any:
    return read_config(path, schema) if path.exists() else schema()


def _templates(folder: Path, config: _TokenizerConfig) -> dict[str, str]:
    """Files win over the config, as in transformers."""
    paths = {name: folder / file for name, file in layout.TEMPLATE_FILES.items()}
    if found := {name: _read_text(path) for name, path in paths.items() if path.exists()}:
        return found
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return {named.name: named.template for named in config.chat_template or () if named.name in paths}


def _read_text(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error
