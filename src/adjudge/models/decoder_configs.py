"""A decoder's config, from transformers' config.json or from a GGUF's metadata."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adjudge.checkpoint.config import Size, read_config
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.errors import CheckpointError, first_line, quote
from adjudge.models.architectures import decoder_architectures, gguf_architectures
from adjudge.models.decoders.config import DecoderConfig, LayerCount, Layers
from adjudge.models.decoders.gguf_names import FIELD_KEYS, GATING_FUNCTIONS, ROPE_SETTINGS, SETTINGS

# Keys that say what to do with a model's output, and nothing about how to compute it.
_READOUT_KEYS = ("decision.", "pooling_type", "embedding_length_out")
# llama.cpp's name for a Qwen3.5 that has Clef's head, and a key of that head.
_CLEF, _CLEF_KEY = "clef", "clef.attention.layer_norm_epsilon"
# Ollama keeps the vision tower in the model's file, and puts the architecture's name before other tools' keys.
_OLLAMA_KEYS = ("vision.", "vision_", "image_token_id", "mrope_sections", "rope.mrope_", "split.", "quantize.")


def model_type(settings: Mapping[str, Any]) -> str:
    """The text model of a multimodal checkpoint has the same name with `_text` added."""
    return str(settings.get("model_type")).removesuffix("_text")


def from_json(path: Path) -> DecoderConfig:
    settings = read_config(path, dict[str, Any])
    architecture = _choose(path, model_type(settings), decoder_architectures())
    text = settings.get("text_config")
    if isinstance(text, dict):
        settings = text | {
            key: settings[key] for key in ("tie_word_embeddings", "quantization_config") if settings.get(key)
        }
    try:
        return msgspec.convert(settings, architecture)
    except msgspec.ValidationError as error:
        raise _unusable(path, first_line(error)) from error


def from_gguf(gguf: Gguf, causal: bool = True) -> DecoderConfig:
    """Unless `causal`, the file may say that its attention is not."""
    name = gguf.metadata.get("general.architecture")
    architecture = _choose(gguf.path, "qwen35" if name == _CLEF else name, gguf_architectures())
    prefix, fields = f"{name}.", architecture.__struct_fields__
    try:
        settings = _settings(gguf, prefix)
        if not causal:
            settings.pop("is_causal", None)
        if "v_head_dim" not in fields and settings.get("v_head_dim") == settings.get("head_dim"):
            settings.pop("v_head_dim", None)
        architecture.adapt_gguf(settings)
        # Converters write zeros for what a model lacks, such as its experts.
        foreign = [name for name, value in settings.items() if name not in fields and value]
        if foreign:
            raise ValueError(f"{architecture.gguf_architecture} models with {foreign[0]} are not supported")
        tensors = gguf.weights
        settings["tie_word_embeddings"] = "output.weight" not in tensors
        settings["attention_bias"] = any(name.endswith("attn_output.bias") for name in tensors.tensors)
        settings["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
        return msgspec.convert(settings, architecture)
    except (ValueError, msgspec.ValidationError) as error:
        in_keys = re.sub(
            r"(?:\$\.)?(?:rope_parameters\.)?(\w+_\w+|(?<=\.)factor)",
            lambda found: prefix + FIELD_KEYS[found[1]] if found[1] in FIELD_KEYS else found[0],
            first_line(error),
        )
        raise _unusable(gguf.path, in_keys) from error


def _settings(gguf: Gguf, prefix: str) -> dict[str, Any]:
    """The metadata in the shape of a config.json."""
    rope: dict[str, Any] = {}
    settings: dict[str, Any] = {"rope_parameters": rope, "head_dim": None}
    embeddings = gguf.weights.tensors.get("token_embd.weight")
    if embeddings and embeddings.shape:
        settings["vocab_size"] = embeddings.shape[0]
    for key in gguf.metadata:
        if key.startswith("prism.hadamard."):
            raise ValueError("its weights need a Hadamard rotation (prism.hadamard); use another file of the model")
        name = key.removeprefix(prefix)
        if key in (name, _CLEF_KEY) or name.startswith(_READOUT_KEYS + _OLLAMA_KEYS):
            continue
        if name in ROPE_SETTINGS:
            rope[ROPE_SETTINGS[name]] = _plain(key, gguf.metadata[key])
        elif name in SETTINGS:
            settings[SETTINGS[name]] = _plain(key, gguf.metadata[key])
        else:
            raise ValueError(f"{quote(key)} is unknown")
    counts = msgspec.convert(settings, _Counts)
    settings["num_nextn_predict_layers"] = counts.num_nextn_predict_layers
    settings["num_hidden_layers"] -= counts.num_nextn_predict_layers
    if counts.scoring_func is not None:
        settings["scoring_func"] = GATING_FUNCTIONS.get(counts.scoring_func, str(counts.scoring_func))
    if settings.get("sliding_window") == 0:
        del settings["sliding_window"]
    _adapt_rope(rope)
    return settings


def _adapt_rope(rope: dict[str, Any]) -> None:
    if rope.get("factor") == 0:
        del rope["factor"]
    rope.setdefault("rope_type", "linear" if "factor" in rope else "none")
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    if isinstance(rope.get("mscale_all_dim"), float):
        rope["mscale_all_dim"] *= 10
    # One key holds transformers' attention_factor, which is YaRN's gain, or attn_factor, which multiplies it. YaRN's
    # gain is at least 1, so a smaller value is the latter: DeepSeek-R1-0528-Qwen3's 0.878 is there to make it 1.
    stated = rope.get("attention_factor")
    if isinstance(stated, float) and stated < 1 and "attn_factor" not in rope:
        rope["attn_factor"] = rope.pop("attention_factor")


class _Counts(msgspec.Struct):
    """What is computed with before the config is checked."""

    vocab_size: Size
    num_hidden_layers: Layers
    num_nextn_predict_layers: LayerCount = 0
    scoring_func: int | None = None


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, str | int | float | list):
        return value
    if isinstance(value, np.ndarray) and len(value) <= 2048:
        return value.tolist()
    raise ValueError(f"{key} has {len(value):,} values")


def _choose(path: Path, name: object, known: Mapping[str, type[DecoderConfig]]) -> type[DecoderConfig]:
    if not isinstance(name, str) or name not in known:
        raise CheckpointError(
            f"{path} has the architecture {quote(name)}, which adjudge does not run; use one of {', '.join(known)}"
        )
    return known[name]


def _unusable(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(f"{path} has a setting that adjudge cannot use: {detail[:300]}")
