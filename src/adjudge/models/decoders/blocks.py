"""Layers that decoders share. GEMMs that read one operand are traced together, so that a backend can join them."""

from dataclasses import replace
from typing import Literal

from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models.blocks import IDS, linear
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value

EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def hidden_states(scope: DecoderScope, config: DecoderConfig) -> Value:
    """[selected, hidden_size], after the final norm."""
    trace = scope.trace
    x = trace.embed(scope.take(EMBEDDINGS, config.vocab_size, config.hidden_size), IDS)
    for i in range(config.num_hidden_layers):
        layer = replace(scope / "model.layers" / i, last=i == config.num_hidden_layers - 1)
        residual = layer.needed_rows(x)
        x = trace.add(residual, config.mixer(layer, rms_norm(layer / "input_layernorm", config, x), i))
        x = trace.add(x, config.mlp(layer, rms_norm(layer / "post_attention_layernorm", config, x), i))
    return rms_norm(scope / "model.norm", config, x)


def output_weight(scope: DecoderScope, config: DecoderConfig) -> Tensor:
    """A file that has its own head uses it, as in transformers, even if the config calls it tied."""
    tied = config.tie_word_embeddings and _HEAD not in scope
    return scope.take(EMBEDDINGS if tied else _HEAD, config.vocab_size, config.hidden_size)


def rms_norm(scope: DecoderScope, config: DecoderConfig, x: Value, size: int | None = None) -> Value:
    """Normalize each row, or each head of `size`."""
    weight = scope.take("weight", size or x.width)
    if config.norms_add_one and not scope.gguf:
        weight = Tensor(weight.name, "F32", 1 + weight.to_float32())
    return scope.trace.norm(x, weight, None, config.rms_norm_eps, centered=False)


def gated_mlp(scope: DecoderScope, x: Value, inner: int, bias: bool = False) -> Value:
    return linear(scope / "down_proj", swiglu(scope, x, inner, bias), x.width, bias)


def swiglu(scope: DecoderScope, x: Value, inner: int, bias: bool = False) -> Value:
    gate = scope.trace.activation(linear(scope / "gate_proj", x, inner, bias), "silu")
    return scope.trace.mul(gate, linear(scope / "up_proj", x, inner, bias))


def attention(
    scope: DecoderScope,
    config: DecoderConfig,
    x: Value,
    *,
    bias: bool = False,
    output_bias: bool = False,
    norm: Literal["head", "row"] | None = None,
    window: int | None = None,
    interleaved: bool = False,
) -> Value:
    """Grouped-query attention. `norm` is what queries and keys are normalised over."""
    query, key, value = projections(scope, config, x, bias)
    if norm:
        size = config.head_size if norm == "head" else None
        query, key = rms_norm(scope / "q_norm", config, query, size), rms_norm(scope / "k_norm", config, key, size)
    mixed = attend(scope, config, query, key, value, window, interleaved)
    return linear(scope / "o_proj", mixed, x.width, output_bias)


def projections(
    scope: DecoderScope, config: DecoderConfig, x: Value, bias: bool, queries_per_head: int = 1
) -> list[Value]:
    heads = {"q": queries_per_head * config.num_attention_heads, "k": config.key_heads, "v": config.key_heads}
    return [linear(scope / f"{name}_proj", x, count * config.head_size, bias) for name, count in heads.items()]


def attend(
    scope: DecoderScope,
    config: DecoderConfig,
    query: Value,
    key: Value,
    value: Value,
    window: int | None = None,
    interleaved: bool = False,
) -> Value:
    """`window` counts a token itself, as transformers' `sliding_window` does."""
    trace, size = scope.trace, config.head_size
    query, key = (trace.rope(x, scope.rope, size, interleaved) for x in (query, key))
    behind = None if window is None else window - 1
    return trace.cached_attention(scope.needed_rows(query), key, value, size, size**-0.5, behind, scope.causal)
