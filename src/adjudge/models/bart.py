"""BART as a sequence classifier: the decoder rereads the input, shifted by a token; its last state is classified."""

import math
from collections.abc import Sequence
from typing import Literal

from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.tensor import Weights
from adjudge.models.blocks import ACTIVATIONS, IDS, ActivationName, Scope, feed_forward, layer_norm, linear
from adjudge.models.encoder import EncoderConfig
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import POSITIONS, Plan, Value
from adjudge.plan.trace import Trace

DECODER_IDS = "decoder_ids"

_POSITION_OFFSET = 2  # the table's first rows are never used
_TIED_EMBEDDINGS = ("model.shared.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")


class BartConfig(EncoderConfig, kw_only=True):
    model_type: Literal["bart"]
    vocab_size: Size = 50265
    d_model: Size = 1024
    max_position_embeddings: Size = 1024
    encoder_layers: Size = 12
    encoder_ffn_dim: Size = 4096
    encoder_attention_heads: Size = 16
    decoder_layers: Size = 12
    decoder_ffn_dim: Size = 4096
    decoder_attention_heads: Size = 16
    activation_function: ActivationName = "gelu"
    scale_embedding: bool = False
    decoder_start_token_id: int = 2
    tie_word_embeddings: bool = True
    is_causal: None = None  # transformers would apply either value to the encoder and the decoder alike

    def __post_init__(self) -> None:
        if not self.tie_word_embeddings:
            raise ValueError("tie_word_embeddings is false, and the encoder and decoder must share one table")
        if not 0 <= self.decoder_start_token_id < self.vocab_size:
            raise ValueError("decoder_start_token_id is outside the vocabulary")

    @property
    def width(self) -> int:
        return self.d_model

    def classifier(self, weights: Weights, labels: int) -> Plan:
        scope = Scope(Trace(), weights)
        x = _decoder(scope / "model.decoder", self, _encoder(scope / "model.encoder", self))
        head = scope / "classification_head"
        logits = feed_forward(head / "dense", head / "out_proj", x, self.d_model, "tanh", labels)
        weights.refuse_leftovers(unused=[*_TIED_EMBEDDINGS, "model.*.version"])
        return scope.trace.plan(logits)

    def sequence(self, ids: Sequence[int], types: Sequence[int] | None = None) -> TokenSequence:
        return TokenSequence([len(ids) - 1], **{IDS: ids, DECODER_IDS: (self.decoder_start_token_id, *ids[:-1])})


def _encoder(scope: Scope, config: BartConfig) -> Value:
    x = _embed(scope, config, IDS)
    for i in range(config.encoder_layers):
        layer = scope / "layers" / i
        x = _attention(layer, "self_attn", x, x, config.encoder_attention_heads)
        x = _mlp(layer, config, x, config.encoder_ffn_dim)
    return x


def _decoder(scope: Scope, config: BartConfig, encoded: Value) -> Value:
    x, heads = _embed(scope, config, DECODER_IDS), config.decoder_attention_heads
    for i in range(config.decoder_layers):
        layer = scope / "layers" / i
        queries = scope.trace.gather_rows(x) if i == config.decoder_layers - 1 else x
        x = _attention(layer, "self_attn", queries, x, heads, causal=True)
        x = _attention(layer, "encoder_attn", x, encoded, heads)
        x = _mlp(layer, config, x, config.decoder_ffn_dim)
    return x


def _embed(scope: Scope, config: BartConfig, source: str) -> Value:
    trace, width = scope.trace, config.d_model
    name = next((name for name in _TIED_EMBEDDINGS if name in scope.weights), _TIED_EMBEDDINGS[0])
    tokens = scope.weights.take(name, config.vocab_size, width)
    positions = scope.take("embed_positions.weight", config.max_position_embeddings + _POSITION_OFFSET, width)
    x = trace.embed(tokens, source, math.sqrt(width) if config.scale_embedding else 1.0)
    return layer_norm(scope / "layernorm_embedding", trace.add(x, trace.embed(positions[_POSITION_OFFSET:], POSITIONS)))


def _attention(layer: Scope, name: str, x: Value, context: Value, heads: int, causal: bool = False) -> Value:
    trace, scope = layer.trace, layer / name
    query = linear(scope / "q_proj", x, x.width)
    key, value = linear(scope / "k_proj", context, x.width), linear(scope / "v_proj", context, x.width)
    mixed = linear(scope / "out_proj", trace.attention(query, key, value, heads, causal=causal), x.width)
    return layer_norm(layer / f"{name}_layer_norm", trace.add(x, mixed))


def _mlp(layer: Scope, config: BartConfig, x: Value, inner: int) -> Value:
    y = feed_forward(layer / "fc1", layer / "fc2", x, inner, ACTIVATIONS[config.activation_function])
    return layer_norm(layer / "final_layer_norm", layer.trace.add(x, y))
