"""BERT, which MiniLM, E5 and BGE are too."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import Scope, feed_forward
from adjudge.models.encoder import TYPES, typed_inputs
from adjudge.models.encoders.post_norm import PostNormConfig
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import POSITIONS, Value


class BertConfig(PostNormConfig, kw_only=True):
    prefix: ClassVar[str] = "bert"

    model_type: Literal["bert"]
    vocab_size: Size = 30522
    type_vocab_size: Size = 2

    def embeddings(self, scope: Scope) -> Value:
        x = self.plus_embedding(scope / "token_type_embeddings", self.words(scope), self.type_vocab_size, TYPES)
        x = self.plus_embedding(scope / "position_embeddings", x, self.max_position_embeddings, POSITIONS)
        return self.norm(scope / "LayerNorm", x)

    def head(self, scope: Scope, first_token: Value, labels: int) -> Value:
        pooler = self.body(scope) / "pooler.dense"
        return feed_forward(pooler, scope / "classifier", first_token, self.hidden_size, "tanh", labels)

    def sequence(self, ids: Sequence[int], types: Sequence[int] | None = None) -> TokenSequence:
        return TokenSequence([0], **typed_inputs(ids, types if self.type_vocab_size > 1 else None))
