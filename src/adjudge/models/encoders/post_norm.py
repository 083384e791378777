"""What BERT and its descendants share: embeddings, a stack of post-norm layers, and a head on the first token."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from adjudge.checkpoint.config import Positive, Size
from adjudge.checkpoint.weights.tensor import Weights
from adjudge.models.blocks import ACTIVATIONS, IDS, ActivationName, Scope, feed_forward, linear
from adjudge.models.encoder import EncoderConfig
from adjudge.plan.ops import Plan, Value
from adjudge.plan.trace import Trace

# What a checkpoint may hold beside the parts that are used: buffers, a pooler, and the heads of its pretraining.
_SPARE_TENSORS = (
    *("*position_ids", "*token_type_ids", "*pooler.*", "*embeddings.position_embeddings.weight"),
    *("cls.*", "lm_head.*", "vocab_*", "lm_predictions.*", "mask_predictions.*"),
)


@dataclass(frozen=True)
class LayerNames:
    """Where a checkpoint keeps its layers, and each layer its tensors."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    mixed: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"


class PostNormConfig(EncoderConfig, kw_only=True):
    prefix: ClassVar[str]  # of the encoder's tensors, in a checkpoint that has a head
    names: ClassVar[LayerNames] = LayerNames()

    max_position_embeddings: Size = 512
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the model's width does not divide into its attention heads")
        if self.is_decoder:
            raise ValueError("is_decoder is true, and attention must be bidirectional")

    @property
    def width(self) -> int:
        return self.hidden_size

    def hidden_states(self, scope: Scope, selected_only: bool = False) -> Value:
        x = self._encode(self.body(scope), selected_only)
        scope.weights.refuse_leftovers(_SPARE_TENSORS)
        return x

    def classifier(self, weights: Weights, labels: int) -> Plan:
        scope = Scope(Trace(), weights)
        logits = self.head(scope, self._encode(self.body(scope), selected_only=True), labels)
        weights.refuse_leftovers(_SPARE_TENSORS)
        return scope.trace.plan(logits)

    def body(self, scope: Scope) -> Scope:
        """Return the scope of the encoder's own tensors."""
        prefixed = f"{scope.prefix}{self.prefix}.embeddings.word_embeddings.weight" in scope.weights
        return scope / self.prefix if prefixed else scope

    def embeddings(self, scope: Scope) -> Value:
        """Return the first layer's input. `scope` is that of the embeddings."""
        raise NotImplementedError

    def head(self, scope: Scope, first_token: Value, labels: int) -> Value:
        """Return the classifier's logits."""
        raise NotImplementedError

    def attend(self, body: Scope, layer: Scope, query: Value, key: Value, value: Value) -> Value:
        return layer.trace.attention(query, key, value, self.num_attention_heads)

    def after_first_layer(self, body: Scope, x: Value) -> Value:
        return x

    def words(self, scope: Scope, source: str = IDS, width: int | None = None) -> Value:
        table = scope.take("word_embeddings.weight", self.vocab_size, width or self.hidden_size)
        return scope.trace.embed(table, source)

    def plus_embedding(self, scope: Scope, x: Value, rows: int, source: str) -> Value:
        """Return x plus the rows that an input picks from the scope's table."""
        return scope.trace.add(x, scope.trace.embed(scope.take("weight", rows, x.width), source))

    def norm(self, scope: Scope, x: Value) -> Value:
        """The oldest checkpoints have TensorFlow's names for a norm's tensors."""
        weight, bias = ("gamma", "beta") if f"{scope.prefix}gamma" in scope.weights else ("weight", "bias")
        return scope.trace.norm(x, scope.take(weight, x.width), scope.take(bias, x.width), self.layer_norm_eps)

    def _encode(self, body: Scope, selected_only: bool) -> Value:
        """The last layer computes queries and its feed-forward only for the rows that are read."""
        x = self.embeddings(body / "embeddings")
        for i in range(self.num_hidden_layers):
            prunes = selected_only and 0 < i == self.num_hidden_layers - 1
            x = self._layer(body, body / self.names.layers / i, body.trace.gather_rows(x) if prunes else x, x)
            x = x if i else self.after_first_layer(body, x)
        return body.trace.gather_rows(x) if selected_only and self.num_hidden_layers == 1 else x

    def _layer(self, body: Scope, layer: Scope, x: Value, context: Value) -> Value:
        trace, names, width = layer.trace, self.names, self.hidden_size
        query = linear(layer / names.query, x, width)
        key, value = linear(layer / names.key, context, width), linear(layer / names.value, context, width)
        mixed = linear(layer / names.mixed, self.attend(body, layer, query, key, value), width)
        x = self.norm(layer / names.attention_norm, trace.add(x, mixed))
        y = feed_forward(layer / names.up, layer / names.down, x, self.intermediate_size, ACTIVATIONS[self.hidden_act])
        return self.norm(layer / names.norm, trace.add(x, y))
