"""DistilBERT: BERT under other names, with no token types, and ReLU in its head."""

from typing import ClassVar, Literal

import msgspec

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import ActivationName, Scope, feed_forward
from adjudge.models.encoders.post_norm import LayerNames, PostNormConfig
from adjudge.plan.ops import POSITIONS, Value


class DistilBertConfig(PostNormConfig, kw_only=True):
    prefix: ClassVar[str] = "distilbert"
    names: ClassVar[LayerNames] = LayerNames(
        layers="transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        mixed="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        norm="output_layer_norm",
    )

    model_type: Literal["distilbert"]
    vocab_size: Size = 30522
    hidden_size: Size = msgspec.field(default=768, name="dim")
    intermediate_size: Size = msgspec.field(default=3072, name="hidden_dim")
    num_hidden_layers: Size = msgspec.field(default=6, name="n_layers")
    num_attention_heads: Size = msgspec.field(default=12, name="n_heads")
    hidden_act: ActivationName = msgspec.field(default="gelu", name="activation")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer_norm_eps = 1e-12  # transformers reads no other

    def embeddings(self, scope: Scope) -> Value:
        x = self.plus_embedding(
            scope / "position_embeddings", self.words(scope), self.max_position_embeddings, POSITIONS
        )
        return self.norm(scope / "LayerNorm", x)

    def head(self, scope: Scope, first_token: Value, labels: int) -> Value:
        return feed_forward(
            scope / "pre_classifier", scope / "classifier", first_token, self.hidden_size, "relu", labels
        )
