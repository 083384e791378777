"""The tokenizers of older encoder folders, which hold a vocabulary and no tokenizer.json."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from adjudge.checkpoint.config import damaged, read_config, read_file
from adjudge.checkpoint.location import (
    ADDED_TOKENS,
    BPE_FILES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TRANSFORMERS_CONFIG,
    WORDPIECE_FILES,
)
from adjudge.errors import CheckpointError, first_line, quote

_BERT = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "unk": "[UNK]", "mask": "[MASK]"}
_ROBERTA = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}

# By transformers' class, in lower case and without "Tokenizer": the files, and the usual special tokens.
_KINDS = {
    "bert": (WORDPIECE_FILES, _BERT),
    "distilbert": (WORDPIECE_FILES, _BERT),
    "mpnet": (WORDPIECE_FILES, _ROBERTA | {"unk": "[UNK]"}),
    "roberta": (BPE_FILES, _ROBERTA),
    "bart": (BPE_FILES, _ROBERTA),
}


def from_vocabulary(folder: Path) -> tuple[Path, Tokenizer] | None:
    """Return the vocabulary's path and the tokenizer that transformers builds from it. None if there is no need."""
    vocabularies = (WORDPIECE_FILES[0], BPE_FILES[0], "spm.model", "sentencepiece.bpe.model")
    if (folder / TOKENIZER).exists() or not any((folder / name).exists() for name in vocabularies):
        return None
    settings = _settings(folder, TRANSFORMERS_CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG)
    named = str(settings.get("tokenizer_class") or settings.get("model_type"))
    kind = named.lower().removesuffix("fast").removesuffix("tokenizer")
    if kind not in _KINDS:
        problem = f"has no {TOKENIZER}, and adjudge cannot build a {quote(named)} tokenizer"
        raise CheckpointError(f"{folder} {problem}; load and save its tokenizer with transformers to make one")
    names, usual = _KINDS[kind]
    paths = [folder / name for name in names]
    for path in paths:
        read_file(path)  # which names a missing file or an LFS pointer
    roles = {role: _content(settings.get(f"{role}_token") or text) for role, text in usual.items()}
    try:
        tokenizer = _wordpiece(paths[0], settings, roles["unk"]) if len(paths) == 1 else _bpe(paths, settings)
    except Exception as error:  # the library raises no narrower class
        raise damaged(paths[0], first_line(error)) from error

    sep, cls = (_with_id(tokenizer, paths[0], roles[role]) for role in ("sep", "cls"))
    if usual is _BERT:
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
    else:
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=False)
    _add_tokens(tokenizer, folder, settings, roles)
    return paths[0], tokenizer


def _wordpiece(path: Path, settings: dict[str, Any], unknown: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece.from_file(str(path), unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _bpe(paths: list[Path], settings: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(*map(str, paths)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    return tokenizer


def _with_id(tokenizer: Tokenizer, path: Path, text: str) -> tuple[str, int]:
    token = tokenizer.token_to_id(text)
    if token is None:
        raise damaged(path, f"it lacks the token {quote(text)}")
    return text, token


def _add_tokens(tokenizer: Tokenizer, folder: Path, settings: dict[str, Any], roles: dict[str, str]) -> None:
    """Add the special tokens, and those that fine-tuning added, which take the next ids in their order."""
    specials = {*roles.values(), *map(_content, settings.get("additional_special_tokens") or ())}
    listed = {_content(entry): entry for entry in settings.get("added_tokens_decoder", {}).values()}
    ids = _settings(folder, ADDED_TOKENS)
    ids |= {_content(entry): int(index) for index, entry in settings.get("added_tokens_decoder", {}).items()}
    for text in [*sorted(ids, key=ids.__getitem__), *sorted(specials - ids.keys())]:
        usual = {"special": text in specials, "normalized": text not in specials, "lstrip": text == "<mask>"}
        stated = {key: value for key, value in listed.get(text, {}).items() if key in (*usual, "rstrip", "single_word")}
        tokenizer.add_tokens([AddedToken(text, **usual | stated)])
        if text in ids and tokenizer.token_to_id(text) != ids[text]:
            raise CheckpointError(f"{folder} does not match its vocabulary: {quote(text)} cannot have id {ids[text]}")


def _settings(folder: Path, *names: str) -> dict[str, Any]:
    """Merge the files that exist. A later one wins."""
    settings: dict[str, Any] = {}
    for name in names:
        if (folder / name).exists():
            settings |= read_config(folder / name, dict[str, Any])
    return settings


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
