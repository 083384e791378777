"""A checkpoint's tokenizer, set to encode bare text: no special tokens added, no padding, no truncation."""

import codecs
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from adjudge.checkpoint.config import damaged, read_config, read_file
from adjudge.errors import CheckpointError, first_line, quote

Ids = tuple[int, ...]

# Only the batch call releases the GIL. It costs a hop to another thread, which a text of this length repays.
_LONG_TEXT = 2_000
_REMEMBERED_TEXTS = 4_096


def read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    content = read_file(path).removeprefix(codecs.BOM_UTF8)
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises no narrower class
        raise damaged(path, first_line(error)) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode_text(tokenizer: tokenizers.Tokenizer, path: Path, text: str, add_special: bool = False) -> Ids:
    try:
        if len(text) < _LONG_TEXT:
            return tuple(tokenizer.encode(text, add_special_tokens=add_special).ids)
        return tuple(tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)
    except Exception as error:  # such as an unknown-token that the vocabulary lacks
        raise CheckpointError(f"{path} cannot encode {quote(text)}: {first_line(error)}") from error


class Tokenizer:
    def __init__(self, folder: Path, vocabulary_size: int, literal: bool = False) -> None:
        """With `literal`, the text of a special token is tokenized as any other text."""
        self.literal = literal
        self._folder = folder
        self._path = folder / "tokenizer.json"
        self._tokenizer = read_tokenizer(self._path)
        self._tokenizer.encode_special_tokens = literal
        if (size := self._tokenizer.get_vocab_size()) > vocabulary_size:
            raise CheckpointError(
                f"{self._path} does not match the model: it has {size:,} tokens and the model {vocabulary_size:,}"
            )
        # A cached method would make a cycle, and keep the tokenizer until the collector runs.
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(partial(encode_text, self._tokenizer, self._path))

    def encode(self, text: str) -> Ids:
        return encode_text(self._tokenizer, self._path, text)

    def encode_recurring(self, text: str) -> Ids:
        """`encode`, for text that request after request repeats, such as a question or an option."""
        return self._remembered(text) if len(text) < _LONG_TEXT else self.encode(text)

    def special(self, *roles: str) -> list[tuple[str, int]]:
        """The text and id of each role, such as `cls_token`. A model's own config can name the wrong ids."""
        path = self._folder / "tokenizer_config.json"
        config = read_config(path, dict[str, Any])
        found = []
        for role in roles:
            entry = config.get(role)
            text = entry.get("content") if isinstance(entry, dict) else entry
            token = self._tokenizer.token_to_id(text) if isinstance(text, str) else None
            if token is None:
                raise CheckpointError(f"{path} does not match the tokenizer: {role} {quote(text)} is not a token")
            found.append((str(text), token))
        return found

    def pair_frame(self) -> tuple[Ids, Ids, Ids]:
        """The special tokens that go before, between and after a pair of texts."""
        pair = self._tokenizer.encode("a", "b")
        frame: list[Ids] = [(), (), ()]
        place = 0
        for added, run in groupby(zip(pair.ids, pair.special_tokens_mask, strict=True), key=lambda item: item[1]):
            if added:
                frame[place] = tuple(token for token, _ in run)
            else:
                place += 1
        if not all(frame):
            raise CheckpointError(f"{self._path} has no template for a pair of texts, which a classifier needs")
        return frame[0], frame[1], frame[2]
