"""RoBERTa, and XLM-R and CamemBERT, which differ only in their tokenizers."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import Scope, feed_forward
from adjudge.models.encoder import TYPES, typed_inputs
from adjudge.models.encoders.post_norm import PostNormConfig
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import Value

POSITION_IDS = "position_ids"  # the rows of the position table, which start after the pad's


class RobertaConfig(PostNormConfig, kw_only=True):
    prefix: ClassVar[str] = "roberta"

    model_type: Literal["roberta", "xlm-roberta", "camembert"]
    vocab_size: Size = 50265
    type_vocab_size: Size = 2
    pad_token_id: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_token_id < 0 or self.max_tokens < 1:
            raise ValueError("pad_token_id leaves no positions for a text")

    @property
    def max_tokens(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def embeddings(self, scope: Scope) -> Value:
        x = self.plus_embedding(scope / "token_type_embeddings", self.words(scope), self.type_vocab_size, TYPES)
        x = self.plus_embedding(scope / "position_embeddings", x, self.max_position_embeddings, POSITION_IDS)
        return self.norm(scope / "LayerNorm", x)

    def head(self, scope: Scope, first_token: Value, labels: int) -> Value:
        head = scope / "classifier"
        return feed_forward(head / "dense", head / "out_proj", first_token, self.hidden_size, "tanh", labels)

    def sequence(self, ids: Sequence[int], types: Sequence[int] | None = None) -> TokenSequence:
        """Both texts of a pair have type 0. A pad token in a text takes the pad's position, and is not counted."""
        counted = np.not_equal(ids, self.pad_token_id)
        position_ids = (counted.cumsum() * counted + self.pad_token_id).astype(np.int32)
        return TokenSequence([0], **typed_inputs(ids), **{POSITION_IDS: position_ids})
