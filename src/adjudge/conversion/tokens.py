"""A vocabulary as GGUF metadata."""

import json
import logging
from typing import Any

import tokenizers

from adjudge.checkpoint.text.gguf_tokenizer import ROLE_KEYS, TEMPLATE_KEYS, TokenType, word_cutter
from adjudge.checkpoint.text.splits import SPLITS
from adjudge.checkpoint.text.tokenizer import BYTE_TOKEN, END_TOKENS, Tokenizer
from adjudge.errors import CheckpointError, RequestError

# Every way of splitting that adjudge knows cuts this text in its own places.
SPLIT_PROBE = "It's HelloWorld'S 1234567   89.5% done!\n\n  ok/\n/x ;\r\n\t"
SPLIT_PROBE += "नमस्ते, e\u0301a 你好abcかな 한글 (a+b)=c$ \u00bd 🦙  \n "


def gguf_vocabulary(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    """`rows` is the size of the model's table, which a GGUF must have a token for each row of."""
    if tokenizer.size > rows:
        raise CheckpointError(f"{tokenizer.path} has {tokenizer.size:,} tokens, and the model only {rows:,}")
    content = json.loads(tokenizer.to_json())
    model = content["model"]
    if model["type"] != "BPE":
        raise _unusable(tokenizer, f"is of the kind {model['type']}")
    tokens, types = [f"[PAD{i}]" for i in range(rows)], [TokenType.UNUSED] * rows
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and BYTE_TOKEN.fullmatch(text)
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in content["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.UNKNOWN if added["content"] == model["unk_token"] else kind
    own = _sentencepiece(tokenizer, model, tokens) if model["byte_fallback"] else _byte_level(tokenizer, content)
    own |= {"tokens": tokens, "token_type": list(map(int, types))} | _roles(tokenizer, tokens)
    if own["add_bos_token"] and _template_omits(tokenizer, own["bos_token_id"]):
        logging.getLogger("adjudge").warning(
            "the chat template writes no BOS and the tokenizer adds one, so chats and decisions start with one in the "
            "GGUF, as in llama-server, and with none in its source"
        )
    templates = {TEMPLATE_KEYS[name]: source for name, source in tokenizer.template.sources.items()}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | templates


def _byte_level(tokenizer: Tokenizer, content: dict[str, Any]) -> dict[str, Any]:
    """The split is recognised by what it does, since one pattern has many spellings."""
    model = content["model"]
    bare = tokenizers.Tokenizer.from_str(
        json.dumps(content | {"model": model | {"vocab": {}, "merges": []}, "added_tokens": []})
    )
    words = bare.pre_tokenizer.pre_tokenize_str(SPLIT_PROBE) if bare.pre_tokenizer else None
    composes = bare.normalizer is not None and bare.normalizer.normalize_str("e\u0301") == "\u00e9"
    fitting = [name for name, split in SPLITS.items() if word_cutter(split).pre_tokenize_str(SPLIT_PROBE) == words]
    if not fitting:
        raise _unusable(tokenizer, "splits text in a way that adjudge has no GGUF name for")
    name = min(fitting, key=lambda n: (SPLITS[n].nfc != composes, SPLITS[n].whole_words != model["ignore_merges"]))
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": composes}


def _sentencepiece(tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """A piece that is merged earlier gets a better score."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    prefixed = tokenizer.prefixes_space
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _roles(tokenizer: Tokenizer, tokens: list[str]) -> dict[str, Any]:
    ids = {key: tokenizer.token_id(tokenizer.template.tokens.get(role, "")) for role, key in ROLE_KEYS.items()}
    plain, framed = tokenizer.encode("a"), tokenizer.encode("a", add_special=True)
    adds = {"add_bos_token": framed[:1] != plain[:1], "add_eos_token": framed[-1:] != plain[-1:]}
    if adds["add_bos_token"]:
        ids["bos"] = framed[0]
    ends = sorted(token for token in tokenizer.end_ids if token < len(tokens))
    if ids["eos"] is None and ends:
        ids["eos"] = ends[0]
    # Readers know the usual end tokens by their text.
    ids |= zip(("eot", "eom"), (e for e in ends if e != ids["eos"] and tokens[e] not in END_TOKENS), strict=False)
    return {f"{role}_token_id": token for role, token in ids.items() if token is not None} | adds


def _template_omits(tokenizer: Tokenizer, bos: int) -> bool:
    try:
        prompt = tokenizer.template.render([{"role": "user", "content": "Hello"}])
    except RequestError:
        return False
    return tokenizer.encode(prompt)[:1] != (bos,)


def _unusable(tokenizer: Tokenizer, problem: str) -> CheckpointError:
    return CheckpointError(f"{tokenizer.path} {problem}; run the model from its safetensors checkpoint")
