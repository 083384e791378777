"""Reading Laya's settings, weights and tokenizer from the official folder or from llama.cpp's GGUF."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from adjudge.checkpoint.config import Size, damaged, read_config
from adjudge.checkpoint.location import LAYA_CONFIG, Location
from adjudge.checkpoint.text.chat_template import ChatTemplate
from adjudge.checkpoint.text.gguf_tokenizer import build_tokenizer, read_tokens, role_id, starts_words_at_spaces
from adjudge.checkpoint.text.tokenizer import Tokenizer
from adjudge.checkpoint.text.tokenizer_files import open_encoder_tokenizer, special_tokens
from adjudge.checkpoint.text.words import Encode, by_words, by_words_between
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.checkpoint.weights.tensor import Weights
from adjudge.decisions.questions import BUCKETS, QUESTION_TYPES
from adjudge.errors import CheckpointError, RequestError
from adjudge.families.gguf_readout import llama_cpp_prefix, metadata_under, reading_readout
from adjudge.models.laya_gguf import laya_config, laya_weights
from adjudge.models.modernbert import ModernBertConfig

NOUL_DESCRIPTIONS = ("no, the statement does not hold", "yes, the statement holds")

_TEMPLATE_KEY = "tokenizer.chat_template.systemone"
_GGUF_ROLES = ("bos", "seperator", "mask")  # CLS, SEP and MASK, as GGUF spells them
# For each type of question: the keys and descriptions of some options, and Laya's text for each.
_PROBES: dict[str, list[tuple[str, str | None, str]]] = {
    "choice": [("a", None, "a"), ("b", "B", "b: B")],
    "score": [("0", "A", "level 0: A"), ("1", "B", "level 1: B")],
    "noul": [("false", None, f"false: {NOUL_DESCRIPTIONS[0]}"), ("true", None, f"true: {NOUL_DESCRIPTIONS[1]}")],
}


class LayaConfig(msgspec.Struct):
    head_layers: Annotated[int, msgspec.Meta(ge=0)]
    max_len: Size = 512
    head_max_len: Size = 192
    temperature: tuple[Any, Any, Any] = (1.0, 1.0, 1.0)  # by question type
    temperature_by_options: dict[str, Any] | None = None  # by bucket
    act_costs: dict[str, Any] = {}
    option_layout: Literal["sequential", "parallel"] = "sequential"


@dataclass(frozen=True)
class LayaFiles:
    config: LayaConfig
    encoder: ModernBertConfig
    weights: Weights
    actions: int  # the act head's outputs. 0 without one
    tokenizer: Tokenizer
    encode_words: Encode  # the tokenizer's `encode`, faster for states
    specials: list[tuple[str, int]]  # the text and id of CLS, SEP and MASK


class _GgufBudget(msgspec.Struct):
    max_head_tokens: Size = 192
    max_tokens: Size | None = None  # llama.cpp's own converter leaves it out


def open_laya_files(location: Location, literal_text: bool) -> LayaFiles:
    if location.file:
        return _from_gguf(read_gguf(location.file), literal_text)
    folder = location.folder
    config, encoder = folder_configs(folder)
    weights = open_weights(folder)
    tokenizer = open_encoder_tokenizer(folder / "tokenizer", encoder.vocab_size, literal_text)
    encode_words = by_words(tokenizer.encode, folder / "tokenizer/tokenizer.json")
    specials = special_tokens(tokenizer, "cls_token", "sep_token", "mask_token")
    return LayaFiles(config, encoder, weights, 1 + len(config.act_costs), tokenizer, encode_words, specials)


def folder_configs(folder: Path) -> tuple[LayaConfig, ModernBertConfig]:
    return read_config(folder / LAYA_CONFIG, LayaConfig), read_config(folder / "encoder/config.json", ModernBertConfig)


def gguf_configs(gguf: Gguf) -> tuple[LayaConfig, ModernBertConfig]:
    """Return the settings of a GGUF that has Laya's prompt. It needs no weights."""
    encoder, head_layers = laya_config(gguf)
    _require_layas_prompt(gguf)
    stated = metadata_under(gguf, llama_cpp_prefix(gguf))
    with reading_readout(gguf.path):
        budget = msgspec.convert(stated, _GgufBudget)
    head_max_len = budget.max_head_tokens
    # The published checkpoints pair 192 with 512, and 256 with 1,024.
    max_len = budget.max_tokens or (512 if head_max_len <= 192 else 4 * head_max_len)
    choice, score, noul = (stated.get(f"temperature.{kind}", 1.0) for kind in QUESTION_TYPES)
    keys = {bucket: "temperature." + bucket.replace(":", ".").replace("-", "_").rstrip("+") for bucket in BUCKETS}
    by_options = {bucket: stated[key] for bucket, key in keys.items() if key in stated}
    return LayaConfig(head_layers, max_len, head_max_len, (choice, score, noul), by_options), encoder


def _from_gguf(gguf: Gguf, literal_text: bool) -> LayaFiles:
    config, encoder = gguf_configs(gguf)
    library = build_tokenizer(gguf)
    library.encode_special_tokens = literal_text
    tokenizer = Tokenizer(gguf.path, library)
    if tokenizer.size > encoder.vocab_size and "token_embd.weight" in gguf.weights:
        raise damaged(gguf.path, f"it has {tokenizer.size:,} tokens, and embeddings for {encoder.vocab_size:,}")
    encode_words: Encode = tokenizer.encode
    if starts_words_at_spaces(gguf):
        added = [token.content for token in library.get_added_tokens_decoder().values()]
        encode_words = by_words_between(tokenizer.encode, added)
    weights = laya_weights(gguf, encoder.num_hidden_layers)
    return LayaFiles(config, encoder, weights, 0, tokenizer, encode_words, _gguf_specials(gguf))


def _gguf_specials(gguf: Gguf) -> list[tuple[str, int]]:
    tokens, specials = read_tokens(gguf), []
    for role in _GGUF_ROLES:
        token = role_id(gguf, role)
        if token is None:
            raise damaged(gguf.path, f"tokenizer.ggml.{role}_token_id names no token")
        specials.append((tokens[token], token))
    return specials


def _require_layas_prompt(gguf: Gguf) -> None:
    """Julia-1 has Laya's type and tensors. Only its template tells it apart, so that is tried on some questions."""
    source = gguf.metadata.get(_TEMPLATE_KEY)
    fix = "use a GGUF of Laya from llama.cpp's converter, or Laya's safetensors checkpoint"
    if not isinstance(source, str):
        raise CheckpointError(f"{gguf.path} does not say which prompt it takes ({_TEMPLATE_KEY}); {fix}")
    (cls, _), (sep, _), (mask, _) = _gguf_specials(gguf)
    template = ChatTemplate({"default": source}, {})

    def spells(kind: str, texts: list[str]) -> bool:
        """Tell whether the template writes Laya's sequence, with these texts for the options of that probe."""
        options = [{"key": key, "description": description} for key, description, _ in _PROBES[kind]]
        try:
            prompt = template.render([], id="q", type=kind, instructions="I", state="S", options=options, images=[])
        except RequestError:
            return False
        spans = "".join(f"{mask} {text}" for text in texts)
        return prompt == f"{cls}{kind} question: I{sep}{spans}{sep}S{sep}"

    if not all(spells(kind, [text for _, _, text in options]) for kind, options in _PROBES.items()):
        prompt = "the prompt of Julia-1" if spells("score", ["A", "B"]) else f"a prompt ({_TEMPLATE_KEY}) of its own"
        raise CheckpointError(f"{gguf.path} has the type 'laya' but {prompt}, which adjudge does not run; {fix}")
