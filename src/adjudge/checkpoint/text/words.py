"""Tokenizing a state from remembered words, where that is exact. It is the largest cost of a request on a GPU server.

Laya's and BERT's tokenizers start a new piece at every space and never merge across pieces. So a text that is cut
before a lone space has the tokens of its parts, and most parts have been seen before.
"""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from operator import iadd
from pathlib import Path
from typing import Any

import msgspec

from adjudge.checkpoint.config import read_file
from adjudge.checkpoint.text.tokenizer import Ids

Encode = Callable[[str], Ids]

_LONE_SPACE = re.compile(r" (?<=[^\s▁] )(?=[^\s▁])")  # Metaspace tokenizers read ▁ as a space
_SPANS_A_CUT = re.compile(r"[^\s▁][ ▁]")

_LONGEST_TEXT = 16_000  # a longer one goes to the library whole, which then releases the GIL
_LONGEST_WORD = 32
_MOST_WORDS = 2**16  # about 15 MB


class _AddedToken(msgspec.Struct):
    content: str
    rstrip: bool = False


class _Model(msgspec.Struct):
    dropout: float | None = None


class _Pipeline(msgspec.Struct):
    model: _Model
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    added_tokens: list[_AddedToken] = []


class _Words(dict[str, Ids]):
    """The tokens of each word, after a prefix."""

    def __init__(self, encode: Encode, prefix: str) -> None:
        self._encode, self._prefix = encode, prefix

    def __missing__(self, word: str) -> Ids:
        ids = self._encode(self._prefix + word)
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()  # the common words are back within a few requests
            self[word] = ids
        return ids


def by_words(encode: Encode, tokenizer_file: Path) -> Encode:
    """A faster function with the same results as `encode`, or `encode` itself for a tokenizer of another kind."""
    return _remembering(encode) if _cuts_at_spaces(tokenizer_file) else encode


def by_words_between(encode: Encode, added_tokens: Iterable[str]) -> Encode:
    """`by_words`, for a tokenizer that is known to start a word at every space between its added tokens."""
    return encode if any(map(_SPANS_A_CUT.search, added_tokens)) else _remembering(encode)


def _remembering(encode: Encode) -> Encode:
    openers, followers = _Words(encode, ""), _Words(encode, " ")

    def encode_by_words(text: str) -> Ids:
        if len(text) > _LONGEST_TEXT:
            return encode(text)
        # Most texts have no other whitespace than lone spaces, and a plain split is four times as fast.
        plain = text.isprintable() and "  " not in f" {text} " and "▁" not in text
        first, *words = text.split(" ") if plain else _LONE_SPACE.split(text)
        return tuple(reduce(iadd, map(followers.__getitem__, words), list(openers[first])))

    return encode_by_words


def _cuts_at_spaces(tokenizer_file: Path) -> bool:
    try:
        pipeline = msgspec.json.decode(read_file(tokenizer_file), type=_Pipeline)
    except msgspec.DecodeError:
        return False
    if pipeline.model.dropout or any(
        token.rstrip or _SPANS_A_CUT.search(token.content) for token in pipeline.added_tokens
    ):
        return False
    match pipeline.normalizer, pipeline.pre_tokenizer:
        case {"type": "BertNormalizer"}, {"type": "BertPreTokenizer"}:  # which would turn a token's tab into a space
            return all(token.content.isprintable() for token in pipeline.added_tokens)
        case None | {"type": "NFC"}, {"type": "ByteLevel", "use_regex": True}:
            return True
        case (
            None | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        ):
            return True
    return False
