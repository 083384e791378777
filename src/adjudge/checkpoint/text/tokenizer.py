"""A model's tokens: text to ids, ids to bytes, the tokens that end a reply, and the chat template."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path

import tokenizers

from adjudge.checkpoint.text.chat_template import ChatTemplate
from adjudge.checkpoint.text.gguf_tokenizer import SPACE, word_cutter
from adjudge.checkpoint.text.splits import SPLITS
from adjudge.errors import CheckpointError, RequestError, first_line, quote

Ids = tuple[int, ...]

# Many checkpoints name only the end of a document, or only the end of a turn.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("</s>", "<｜end▁of▁sentence｜>"),
)
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells the bytes that do not print as the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_UNSPELL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
# Only the batch call releases the GIL. It costs a hop to another thread, which a text of this length repays.
_LONG_TEXT = 2_000
_REMEMBERED_TEXTS = 4_096
_CHARACTERS_PER_TOKEN = 8  # twice that of prose, so this many for each allowed token is nearly always too many
_SEAM_TOKENS = 64  # more than the tokens that cutting a text can add at the cut


class Tokenizer:
    """Wraps the library's tokenizer, which is set never to pad or truncate."""

    def __init__(
        self,
        path: Path,
        library: tokenizers.Tokenizer,
        roles: Mapping[str, str] | None = None,
        ends: Iterable[int | None] = (),
        templates: Mapping[str, str] | None = None,
        unused: Iterable[int] = (),
        required_bos: int | None = None,
    ) -> None:
        """`roles` maps names such as `bos_token` to texts. `unused` are the ids that only pad the embedding table."""
        roles = roles or {}
        self.path = path
        self.template = ChatTemplate(templates or {}, roles)
        self._library, self._required_bos = library, required_bos
        self._byte_level = library.decoder is not None and b"ByteLevel" in library.decoder.__getstate__()
        added = library.get_added_tokens_decoder()
        self.size: int = max(library.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self._verbatim = dict.fromkeys(unused, b"") | {index: token.content.encode() for index, token in added.items()}
        self._special = frozenset(index for index, token in added.items() if token.special)
        self.bos_id = self.token_id(roles.get("bos_token", ""))
        self.eos_id = self.token_id(roles.get("eos_token", ""))
        usual = self._special.intersection(map(self.token_id, END_TOKENS))
        self.end_ids = frozenset(token for token in (*ends, *usual, self.eos_id) if token is not None)
        # A cached method would make a cycle, and keep the tokenizer until the collector runs.
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(partial(_encode, library, path))

    def encode(self, text: str, add_special: bool = False) -> Ids:
        """Return a text's ids. `add_special` adds what the tokenizer adds, such as BOS."""
        return _encode(self._library, self.path, text, add_special)

    def encode_many(self, texts: Sequence[str]) -> list[Ids]:
        """`encode` for each text. Many go to the library in one call, which releases the GIL."""
        if sum(map(len, texts)) >= _LONG_TEXT:
            with suppress(Exception):  # `encode` then names the text at fault
                encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
                return [tuple(encoding.ids) for encoding in encodings]
        return list(map(self.encode, texts))

    def encode_with_offsets(self, text: str, add_special: bool) -> list[tuple[int, tuple[int, int] | None]]:
        """Return each token's id and its characters in the text, or None for a token that the tokenizer added."""
        [encoding] = self._library.encode_batch([text], add_special_tokens=add_special)
        tokens = zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
        return [(token, None if is_added else offsets) for token, offsets, is_added in tokens]

    def encode_recurring(self, text: str) -> Ids:
        """`encode`, for text that request after request repeats, such as a question or an option."""
        return self._remembered(text) if len(text) < _LONG_TEXT else self.encode(text)

    def encode_literal(self, text: str) -> Ids:
        """`encode`, but the text of a special token is read as any other text."""
        ids = self.encode(text)
        return ids if self._special.isdisjoint(ids) else _encode(self._literal_library, self.path, text)

    def replace_split(self, old: str, new: str) -> None:
        """If it cuts text into words in the way that is named `old`, cut in the way `new`. Call it before encoding."""
        cutter, probe = self._library.pre_tokenizer, "It's नमस्ते 1234!\n\n"
        if cutter and cutter.pre_tokenize_str(probe) == word_cutter(SPLITS[old]).pre_tokenize_str(probe):
            self._library.pre_tokenizer = word_cutter(SPLITS[new])

    def with_bos(self, ids: Ids) -> Ids:
        """Return a prompt's ids, with BOS first if the model requires one and its chat template wrote none.

        llama-server adds the BOS that a GGUF asks for, so exporters strip it from the template. In a folder the
        template alone decides, as in transformers.
        """
        if self._required_bos is None or ids[:1] == (self._required_bos,):
            return ids
        return (self._required_bos, *ids)

    def single_frame(self) -> tuple[Ids, Ids]:
        """Return the special tokens that go before and after a lone text."""
        sample = self._library.encode("a")
        own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
        if not own or len(own) == len(sample.ids):
            raise CheckpointError(f"{self.path} has no template for a pair of texts or for one, which an encoder needs")
        return tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])

    def pair(self, first: Ids, second: Ids) -> tuple[Ids, Ids]:
        """Return the ids and the token types of two texts, with the special tokens that frame them."""
        (before, between, after), types = self._pair_template
        ids = before + first + between + second + after
        return ids, types[0] + types[1][:1] * len(first) + types[2] + types[3][:1] * len(second) + types[4]

    def pair_frame(self) -> tuple[Ids, Ids, Ids]:
        """Return the special tokens that go before, between and after a pair of texts."""
        return self._pair_template[0]

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text, which is nothing for an id that only pads the model's table."""
        verbatim = self._verbatim.get(token)
        if verbatim is not None:
            return verbatim
        piece: str = self._library.id_to_token(token) or ""
        if self._byte_level:
            try:
                return piece.translate(_UNSPELL).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        byte = BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()

    def is_special(self, token: int) -> bool:
        """Tell whether it is a control token. Markers that belong to a reply, such as `<think>`, usually are not."""
        return token in self._special

    def token_id(self, text: str) -> int | None:
        """Return the id of the token that the vocabulary spells so."""
        token: int | None = self._library.token_to_id(text)
        return token

    def to_json(self) -> str:
        """Return the content of a tokenizer.json."""
        return str(self._library.to_str())

    @cached_property
    def prefixes_space(self) -> bool:
        """Whether it puts a space before a text's first word, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self.encode("a"))) == b" a"

    @cached_property
    def _pair_template(self) -> tuple[tuple[Ids, Ids, Ids], list[Ids]]:
        """The frame of a sample pair, and the token types of its five runs: the frame's three, and the texts."""
        pair = self._library.encode("a", "b")
        places = range(len(pair.ids))
        runs = [list(run) for _, run in groupby(places, key=lambda place: pair.special_tokens_mask[place])]
        if len(runs) != 5:
            raise CheckpointError(f"{self.path} has no template for a pair of texts, which a classifier needs")
        before, between, after = (tuple(pair.ids[place] for place in run) for run in runs[::2])
        return (before, between, after), [tuple(pair.type_ids[place] for place in run) for run in runs]

    @cached_property
    def _literal_library(self) -> tokenizers.Tokenizer:
        """A copy, since the setting belongs to a tokenizer, and ours must go on reading a prompt's markers."""
        library = tokenizers.Tokenizer.from_str(self.to_json())
        library.encode_special_tokens = True
        return library


def overlong_start(encode: Callable[[str], Ids], text: str, limit: int) -> tuple[int, int] | None:
    """Find a start of the text that alone has over `limit` tokens, and return its characters and tokens.

    So a text that is far too long is refused without tokenizing all of it.
    """
    characters = _CHARACTERS_PER_TOKEN * (limit + _SEAM_TOKENS)
    while characters < len(text):
        tokens = len(encode(text[:characters]))
        if tokens > limit + _SEAM_TOKENS:
            return characters, tokens
        characters *= 4
    return None


def _encode(library: tokenizers.Tokenizer, path: Path, text: str, add_special: bool = False) -> Ids:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text has a lone surrogate at character {error.start}; send valid Unicode") from None
    try:
        if len(text) < _LONG_TEXT:
            return tuple(library.encode(text, add_special_tokens=add_special).ids)
        return tuple(library.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)
    except Exception as error:  # such as an unknown-token that the vocabulary lacks
        raise CheckpointError(f"{path} cannot encode {quote(text)}: {first_line(error)}") from error
