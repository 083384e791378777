"""How byte-level BPE tokenizers cut text into words. A GGUF records only the name of its way."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # applied in turn; each match becomes a piece of its own
    nfc: bool = False  # where the file does not say
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # where the file does not say


def _by_letters(digits: str, marks: str = "") -> str:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
)
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_CODER_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat mellum": Split((GPT2_PATTERN,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Split((_DIGIT, GPT2_PATTERN)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": Split((_by_letters(_DIGITS),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Split((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez": Split((_by_letters(_DIGIT),), nfc=True),
    "stablelm2": Split((_by_letters(_DIGIT),)),
    "qwen35": Split((_by_letters(_DIGIT, r"\p{M}"),), nfc=True),
    "tekken": Split((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Split((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    "minimax-m2": Split((_by_case(_DIGITS, f"{_CONTRACTION}?"),), nfc=True),
    "deepseek-v3": Split((_DIGITS, _CJK, _DEEPSEEK_WORDS + _SPACES)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CODER_CJK, _DIGIT)),
}
MODERN_BERT_SPLIT = Split((GPT2_PATTERN,), nfc=True)  # no decoder is written with its name
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
