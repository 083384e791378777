"""Laya as llama.cpp's converter stores it: a ModernBERT whose last blocks are the head's layers, with no act head."""

import re
from typing import Annotated, Any, Literal

import msgspec

from adjudge.checkpoint.config import Positive, Size
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.errors import CheckpointError, first_line, quote
from adjudge.models.blocks import ActivationName
from adjudge.models.modernbert import LayerType, ModernBertConfig

_ARCHITECTURE = "modern-bert"
# These repeat other settings, or serve another head.
_UNUSED_KEYS = (
    *("decision.", "classifier.", "pooling_type", "embedding_length_out", "vocab_size"),
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
)

# The checkpoint's names for what a GGUF calls so, up to `weight` or `bias`.
_OUTER_NAMES = {
    "token_embd": "encoder.embeddings.tok_embeddings.",
    "token_embd_norm": "encoder.embeddings.norm.",
    "output_norm": "encoder.final_norm.",
    "token_types": "type_emb.",
    "cls.norm": "scorer.0.",
    "cls": "scorer.1.",
    "cls.output": "scorer.3.",
}
_BLOCK_NAMES = {  # in the encoder, and in the head
    "attn_norm": ("attn_norm.", "norm1."),
    "attn_qkv": ("attn.Wqkv.", "self_attn.in_proj_"),
    "attn_output": ("attn.Wo.", "self_attn.out_proj."),
    "ffn_norm": ("mlp_norm.", "norm2."),
    "ffn_up": ("mlp.Wi.", "linear1."),
    "ffn_down": ("mlp.Wo.", "linear2."),
}
_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(\w+)")


def _key(name: str, default: Any = msgspec.NODEFAULT) -> Any:
    return msgspec.field(name=name, default=default)


class _LayaMetadata(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    block_count: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    head_layers: Annotated[int, msgspec.Meta(ge=0)] = _key("decision.block_count")
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size | Annotated[list[Size], msgspec.Meta(min_length=1)]
    hidden_activation: ActivationName = "gelu"
    heads: Size = _key("attention.head_count")
    epsilon: Positive = _key("attention.layer_norm_epsilon", 1e-5)
    # The converter puts `norm_eps`, the only one that transformers reads, under this key. The norms are LayerNorm.
    norm_eps: Positive | None = _key("attention.layer_norm_rms_epsilon", None)
    window: Size = _key("attention.sliding_window")
    window_pattern: Size | list[bool] = _key("attention.sliding_window_pattern", 3)  # a period, or true where local
    causal: bool = _key("attention.causal", False)
    global_theta: Positive = _key("rope.freq_base", 160000.0)
    local_theta: Positive = _key("rope.freq_base_swa", 10000.0)
    rope_scaling: Literal["none"] = _key("rope.scaling.type", "none")


def laya_config(gguf: Gguf) -> tuple[ModernBertConfig, int]:
    """Return the encoder's config, and the number of the head's layers."""
    architecture = gguf.metadata.get("general.architecture")
    if architecture != _ARCHITECTURE:
        problem = f"is a 'laya' model of the architecture {quote(architecture)}, which adjudge does not run"
        raise CheckpointError(f"{gguf.path} {problem}; use one of {_ARCHITECTURE}")
    prefix = f"{_ARCHITECTURE}."
    stated = {key.removeprefix(prefix): value for key, value in gguf.metadata.items() if key.startswith(prefix)}
    used = {
        key: value for key, value in stated.items() if key == "decision.block_count" or not key.startswith(_UNUSED_KEYS)
    }
    try:
        settings = msgspec.convert(used, _LayaMetadata)
        return msgspec.convert(_as_config(settings, gguf.weights), ModernBertConfig), settings.head_layers
    except msgspec.ValidationError as error:
        raise CheckpointError(
            f"{gguf.path} has a setting that adjudge cannot use: {first_line(error)[:200]}"
        ) from error


def laya_weights(gguf: Gguf, encoder_layers: int) -> Weights:
    """Return the tensors under the names that the safetensors checkpoint has for them."""
    tensors = {}
    for stored_name, tensor in gguf.weights.tensors.items():
        name = _checkpoint_name(stored_name, encoder_layers)
        if name.startswith("scorer.") and tensor.quantized:  # rounding its inputs would go straight to the answer
            tensor = Tensor(tensor.name, "F32", tensor.to_float32())
        tensors[name] = tensor
    return Weights(gguf.path, tensors)


def _as_config(settings: _LayaMetadata, weights: Weights) -> dict[str, Any]:
    layers = settings.block_count - settings.head_layers
    widths, pattern = settings.feed_forward_length, settings.window_pattern
    local = pattern[:layers] if isinstance(pattern, list) else [i % pattern > 0 for i in range(layers)]
    layer_types: list[LayerType] = ["sliding_attention" if each else "full_attention" for each in local]
    embeddings = weights.tensors.get("token_embd.weight")
    return {
        "model_type": "modernbert",
        "vocab_size": embeddings.shape[0] if embeddings else 1,  # tracing reports the missing tensor
        "hidden_size": settings.embedding_length,
        "intermediate_size": widths[0] if isinstance(widths, list) else widths,
        "num_hidden_layers": layers,
        "num_attention_heads": settings.heads,
        "max_position_embeddings": settings.context_length,
        "hidden_activation": settings.hidden_activation,
        "norm_eps": settings.norm_eps or settings.epsilon,
        "norm_bias": "output_norm.bias" in weights,
        "attention_bias": "blk.0.attn_qkv.bias" in weights,
        "mlp_bias": "blk.0.ffn_up.bias" in weights,
        "local_attention": settings.window,
        "layer_types": layer_types,
        "global_rope_theta": settings.global_theta,
        "local_rope_theta": settings.local_theta,
        "is_causal": settings.causal,
    }


def _checkpoint_name(name: str, encoder_layers: int) -> str:
    """An unknown tensor keeps its name, by which the model then refuses it."""
    stem, _, ending = name.rpartition(".")
    if stem in _OUTER_NAMES:
        return _OUTER_NAMES[stem] + ending
    block = _BLOCK.fullmatch(stem)
    if block is None or block[2] not in _BLOCK_NAMES:
        return name
    index, (in_encoder, in_head) = int(block[1]), _BLOCK_NAMES[block[2]]
    if index < encoder_layers:
        return f"encoder.layers.{index}.{in_encoder}{ending}"
    return f"head.layers.{index - encoder_layers}.{in_head}{ending}"
