"""MPNet: RoBERTa with no token types, and with one table of attention biases for all layers."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import Scope
from adjudge.models.encoders.post_norm import LayerNames
from adjudge.models.encoders.roberta import POSITION_IDS, RobertaConfig
from adjudge.plan.ops import Value

_BUCKETS = 32
_REACH = 128  # all distances from here on share a bucket


class MpnetConfig(RobertaConfig, kw_only=True):
    prefix: ClassVar[str] = "mpnet"
    names: ClassVar[LayerNames] = LayerNames(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        mixed="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    model_type: Literal["mpnet"]  # type: ignore[assignment]
    vocab_size: Size = 30527
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def embeddings(self, scope: Scope) -> Value:
        positions = scope / "position_embeddings"
        x = self.plus_embedding(positions, self.words(scope), self.max_position_embeddings, POSITION_IDS)
        return self.norm(scope / "LayerNorm", x)

    def attend(self, body: Scope, layer: Scope, query: Value, key: Value, value: Value) -> Value:
        heads = self.num_attention_heads
        bias = body.take("encoder.relative_attention_bias.weight", _BUCKETS, heads)
        return layer.trace.attention(query, key, value, heads, buckets=_buckets(), bias=bias)


def _buckets() -> NDArray[np.int32]:
    """T5's buckets: a half for each direction, of which 8 are exact, and 8 more grow by a factor of the root of 2."""
    behind = np.arange(-_REACH, _REACH + 1)
    distance = np.abs(behind)
    starts = [*range(9), 12, 16, 23, 32, 46, 64, 91]
    return (np.searchsorted(starts, distance, side="right") - 1 + (behind < 0) * _BUCKETS // 2).astype(np.int32)
