"""ModernBERT and mmBERT: the encoder, and the sequence classifier on top of it."""

from typing import Annotated, Literal

import msgspec

from adjudge.checkpoint.config import Positive, Size
from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.models.blocks import ACTIVATIONS, IDS, ActivationName, Scope, layer_norm, linear, rope_table
from adjudge.models.encoder import EncoderConfig
from adjudge.plan.ops import Plan, Value
from adjudge.plan.trace import Trace

LayerType = Literal["full_attention", "sliding_attention"]


class RopeSettings(msgspec.Struct, forbid_unknown_fields=True):
    rope_theta: Positive | None = None
    rope_type: Literal["default"] = "default"


class ModernBertConfig(EncoderConfig, kw_only=True):
    model_type: Literal["modernbert"]
    vocab_size: Size = 50368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Size = 22
    num_attention_heads: Size = 12
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=1, le=2**17)] = 8192
    hidden_activation: ActivationName = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    sliding_window: int | None = None
    global_attn_every_n_layers: Size = 3
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, RopeSettings] | None = None
    rope_scaling: None = None
    global_rope_theta: Positive = 160000.0  # these two are how transformers 4 saves `rope_parameters`
    local_rope_theta: Positive | None = 10000.0
    is_causal: bool | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: ActivationName = "gelu"
    classifier_bias: bool = False

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size does not divide into num_attention_heads heads of even size")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if self.sliding_window not in (None, self.local_attention // 2):
            raise ValueError("sliding_window is not half of local_attention")
        if self.is_causal:
            raise ValueError("is_causal is true, and attention must be bidirectional")

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types is not None:
            return self.layer_types[layer]
        return "sliding_attention" if layer % self.global_attn_every_n_layers else "full_attention"

    def rope_theta(self, layer_type: LayerType) -> float:
        stated = (self.rope_parameters or {}).get(layer_type, RopeSettings()).rope_theta
        local = self.local_rope_theta if layer_type == "sliding_attention" else None
        return stated or local or self.global_rope_theta

    @property
    def width(self) -> int:
        return self.hidden_size

    def hidden_states(self, scope: Scope, selected_only: bool = False) -> Value:
        prefixed = f"{scope.prefix}model.final_norm.weight" in scope.weights
        x = encoder(scope / "model" if prefixed else scope, self)
        scope.weights.refuse_leftovers(unused=["head.*", "decoder.*"])  # those of its pretraining
        return scope.trace.gather_rows(x) if selected_only else x

    def classifier(self, weights: Weights, labels: int) -> Plan:
        trace = Trace()
        scope = Scope(trace, weights)
        x = encoder(scope / "model", self)
        x = trace.mean_rows(x) if self.classifier_pooling == "mean" else trace.gather_rows(x)
        x = linear(scope / "head.dense", x, x.width, self.classifier_bias)
        x = _norm(scope / "head.norm", self, trace.activation(x, ACTIVATIONS[self.classifier_activation]))
        logits = linear(scope / "classifier", x, labels)
        weights.refuse_leftovers()
        return trace.plan(logits)


def encoder(scope: Scope, config: ModernBertConfig, grouped: bool = False) -> Value:
    """[tokens, hidden_size], after the final norm. With `grouped`, attention keeps the batch's groups apart."""
    trace, width = scope.trace, config.hidden_size
    x = trace.embed(scope.take("embeddings.tok_embeddings.weight", config.vocab_size, width), IDS)
    x = _norm(scope / "embeddings.norm", config, x)
    tables: dict[float, Tensor] = {}
    for i in range(config.num_hidden_layers):
        layer, layer_type = scope / "layers" / i, config.layer_type(i)
        theta = config.rope_theta(layer_type)
        if theta not in tables:
            tables[theta] = rope_table(theta, width // config.num_attention_heads, config.max_position_embeddings)
        window = config.local_attention // 2 if layer_type == "sliding_attention" else None
        normed = _norm(layer / "attn_norm", config, x) if i else x
        x = trace.add(x, _attention(layer / "attn", config, normed, tables[theta], window, grouped))
        x = trace.add(x, _gated_mlp(layer / "mlp", config, _norm(layer / "mlp_norm", config, x)))
    return _norm(scope / "final_norm", config, x)


def _norm(scope: Scope, config: ModernBertConfig, x: Value) -> Value:
    return layer_norm(scope, x, config.norm_bias, config.norm_eps)


def _attention(
    scope: Scope, config: ModernBertConfig, x: Value, table: Tensor, window: int | None, grouped: bool
) -> Value:
    trace, width = scope.trace, x.width
    projected = linear(scope / "Wqkv", x, 3 * width, config.attention_bias)
    query, key = trace.rope(projected.columns(0, 2 * width), table).split(2)
    value = projected.columns(2 * width, width)
    mixed = trace.attention(query, key, value, config.num_attention_heads, window, grouped=grouped)
    return linear(scope / "Wo", mixed, width, config.attention_bias)


def _gated_mlp(scope: Scope, config: ModernBertConfig, x: Value) -> Value:
    trace, inner = scope.trace, config.intermediate_size
    weight = scope.take("Wi.weight", 2 * inner, x.width)
    bias = scope.take("Wi.bias", 2 * inner) if config.mlp_bias else None
    up, gate = (trace.linear(x, weight[half], bias and bias[half]) for half in (slice(inner), slice(inner, None)))
    gated = trace.mul(trace.activation(up, ACTIVATIONS[config.hidden_activation]), gate)
    return linear(scope / "Wo", gated, x.width, config.mlp_bias)
