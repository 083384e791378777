"""Building a tokenizer from a GGUF's metadata."""

import re
from enum import IntEnum
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from adjudge.checkpoint.config import damaged
from adjudge.checkpoint.text.splits import MODERN_BERT_SPLIT, SPLITS, Split
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.checkpoint.weights.gguf_header import Strings
from adjudge.errors import CheckpointError, first_line, quote

SPACE = "\u2581"  # as SentencePiece writes it
ROLE_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_LONGEST_PIECE = 256  # finding a piece's merges takes time in the square of its length
_PADDING = re.compile(r"\[PAD\d+\]")


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def role_id(gguf: Gguf, role: str) -> int | None:
    """The id that `tokenizer.ggml.ROLE_token_id` names. Writers mark an absent token with an id out of range."""
    default = _SENTENCEPIECE_IDS.get(role) if _text(gguf, "model") == "llama" else None
    token = gguf.metadata.get(f"tokenizer.ggml.{role}_token_id", default)
    return token if isinstance(token, int) and 0 <= token < len(_strings(gguf, "tokens")) else None


def end_ids(gguf: Gguf) -> list[int | None]:
    """The tokens that end a reply, beside `eos`. Ollama lists them in a key of its own."""
    listed = gguf.metadata.get("tokenizer.ggml.eos_token_ids")
    known = range(len(_strings(gguf, "tokens")))
    ends = [token for token in listed if type(token) is int and token in known] if isinstance(listed, list) else []
    return [role_id(gguf, "eot"), role_id(gguf, "eom"), *ends]


def added_bos_id(gguf: Gguf) -> int | None:
    """The BOS that the file asks for before every prompt."""
    usual = _text(gguf, "model") == "llama" or SPLITS.get(_text(gguf, "pre") or "", Split(())).adds_bos
    return role_id(gguf, "bos") if _switch(gguf, "add_bos_token", usual) else None


def token_types(gguf: Gguf, tokens: list[str]) -> Any:
    """Ollama marks the rows that only pad the embedding table as user-defined tokens. Here they are unused."""
    types = _numbers(gguf, "token_type", TokenType.NORMAL).copy()
    for index in np.flatnonzero(types == TokenType.USER_DEFINED):
        if _PADDING.fullmatch(tokens[index]):
            types[index] = TokenType.UNUSED
    return types


def read_tokens(gguf: Gguf) -> list[str]:
    return list(_strings(gguf, "tokens"))


def build_tokenizer(gguf: Gguf) -> Tokenizer:
    kind = _text(gguf, "model")
    if kind not in ("gpt2", "llama"):
        raise CheckpointError(
            f"{gguf.path} has a tokenizer of the kind {quote(kind)}; adjudge reads byte-level BPE and SentencePiece"
        )
    tokens = read_tokens(gguf)
    types = token_types(gguf, tokens)
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise damaged(
            gguf.path, f"it has the token {quote(next(t for i, t in enumerate(tokens) if ids[t] != i))} twice"
        )
    if kind == "llama":
        tokenizer = _sentencepiece(gguf, tokens, ids, types)
    elif _text(gguf, "pre") == "mmbert":
        tokenizer = _metaspace(gguf, tokens, ids)
    else:
        tokenizer = _byte_level(gguf, ids, _split(gguf))
    added = np.flatnonzero(np.isin(types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))).tolist()
    tokenizer.add_tokens(
        [AddedToken(tokens[i], special=bool(types[i] != TokenType.USER_DEFINED), normalized=False) for i in added]
    )
    marks = {"bos": added_bos_id(gguf), "eos": role_id(gguf, "eos") if _switch(gguf, "add_eos_token", False) else None}
    special = [{"id": role, "ids": [at], "tokens": [tokens[at]]} for role, at in marks.items() if at is not None]
    single = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or marks.get(piece) is not None]
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    return tokenizer


def decision_type(gguf: Gguf) -> str:
    """The family that llama.cpp's converter names in a decision model. Empty in any other."""
    return str(gguf.metadata.get(f"{gguf.metadata.get('general.architecture')}.decision.type", ""))


def starts_words_at_spaces(gguf: Gguf) -> bool:
    """Whether it is one of Laya's two tokenizers, which give a word the same tokens wherever it stands."""
    name, always = _text(gguf, "pre"), _prepend_scheme(gguf) == "always"
    return _text(gguf, "model") == "gpt2" and (name == "modern-bert" or (name == "mmbert" and always))


def word_cutter(split: Split) -> pre_tokenizers.PreTokenizer:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _split(gguf: Gguf) -> Split:
    name = _text(gguf, "pre")
    if name == "modern-bert":
        return MODERN_BERT_SPLIT
    if name not in SPLITS:
        named = "does not say how to split text" if name in (None, "default") else f"splits text as {quote(name)}"
        raise CheckpointError(
            f"{gguf.path} {named} (tokenizer.ggml.pre), so adjudge cannot build its tokenizer; "
            "use the model's safetensors checkpoint"
        )
    if name == "qwen35" and decision_type(gguf) == "kev":
        name = "qwen2"  # the converter takes the base's tokenizer, and Kev was trained on Qwen2's split of its tokens
    return SPLITS[name]


def _merges(gguf: Gguf, ids: dict[str, int]) -> list[tuple[str, str]]:
    tokens, merges = list(ids), []
    for merge in _strings(gguf, "merges") if "tokenizer.ggml.merges" in gguf.metadata else ():
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(gguf.path, f"its merge {quote(merge)} is not one of two tokens into a third")
        merges.append((tokens[ids[left]], tokens[ids[right]]))  # shares the strings, which halves the memory
    return merges


def _byte_level(gguf: Gguf, ids: dict[str, int], split: Split) -> Tokenizer:
    tokenizer = _bpe(gguf, ids, _merges(gguf, ids), ignore_merges=split.whole_words)
    if _switch(gguf, "normalizer.nfc", split.nfc):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = word_cutter(split)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _metaspace(gguf: Gguf, tokens: list[str], ids: dict[str, int]) -> Tokenizer:
    """Build mmBERT's, which a GGUF calls `gpt2` although its tokens are plain text, with bytes as the fallback."""
    scheme = _prepend_scheme(gguf)
    if scheme not in ("always", "first", "never"):
        raise damaged(gguf.path, f"tokenizer.ggml.metaspace.prepend_scheme is {quote(scheme)}")
    tokenizer = _bpe(gguf, ids, _merges(gguf, ids), **_fallback(gguf, tokens))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=True)
    # The converter stores these added tokens as normal ones. They match only where a text has the mark itself.
    runs = [token for token in tokens if token.startswith(2 * SPACE) and not token.strip(SPACE)]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def _prepend_scheme(gguf: Gguf) -> str:
    return _text(gguf, "metaspace.prepend_scheme") or "always"


def _fallback(gguf: Gguf, tokens: list[str]) -> dict[str, Any]:
    """Return the options by which a character that is no token becomes its bytes, or else the unknown token."""
    unknown = role_id(gguf, "unknown")
    return {"byte_fallback": True} | ({} if unknown is None else {"unk_token": tokens[unknown], "fuse_unk": True})


def _sentencepiece(gguf: Gguf, tokens: list[str], ids: dict[str, int], types: Any) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece, and the leftmost of equals.

    As ranked merges, that is every way to make each piece, by score. Equals are runs of spaces, where the leftmost pair
    is the one that has grown most.
    """
    scores = _numbers(gguf, "scores", 0).tolist()
    ranked = sorted(
        (-scores[index], -cut, -len(token), token[:cut], token[cut:])
        for index, token in enumerate(tokens)
        if types[index] == TokenType.NORMAL and len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    tokenizer = _bpe(gguf, ids, [merge[3:] for merge in ranked], **_fallback(gguf, tokens))
    prefixed = _switch(gguf, "add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * prefixed)
    return tokenizer


def _bpe(gguf: Gguf, ids: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises no narrower class
        raise damaged(gguf.path, f"its tokenizer is unusable ({first_line(error)})") from error


def _text(gguf: Gguf, key: str) -> str | None:
    value = gguf.metadata.get(f"tokenizer.ggml.{key}")
    return value if isinstance(value, str) else None


def _switch(gguf: Gguf, key: str, default: bool) -> bool:
    value = gguf.metadata.get(f"tokenizer.ggml.{key}")
    return bool(value) if isinstance(value, int) else default


def _strings(gguf: Gguf, key: str) -> Strings | list[str]:
    value = gguf.metadata.get(f"tokenizer.ggml.{key}")
    if isinstance(value, Strings) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return value
    raise damaged(gguf.path, f"tokenizer.ggml.{key} is not a list of strings")


def _numbers(gguf: Gguf, key: str, default: int) -> Any:
    count = len(_strings(gguf, "tokens"))
    value = gguf.metadata.get(f"tokenizer.ggml.{key}", np.full(count, default))
    numbers = np.asarray(value if isinstance(value, list | np.ndarray) else ())
    if numbers.shape != (count,) or numbers.dtype.kind not in "iuf":
        raise damaged(gguf.path, f"tokenizer.ggml.{key} does not have a number for each token")
    return numbers
