"""DeBERTa-v2 and v3, whose attention also scores each query and key against their distance."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.config import Positive, Size
from adjudge.checkpoint.weights.tensor import Floats, Tensor
from adjudge.models.blocks import ACTIVATIONS, IDS, ActivationName, Scope, feed_forward, linear
from adjudge.models.encoder import TYPES, typed_inputs
from adjudge.models.encoders.post_norm import LayerNames, PostNormConfig
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import POSITIONS, Value


class DebertaConfig(PostNormConfig, kw_only=True):
    prefix: ClassVar[str] = "deberta"
    names: ClassVar[LayerNames] = LayerNames(
        query="attention.self.query_proj", key="attention.self.key_proj", value="attention.self.value_proj"
    )

    model_type: Literal["deberta-v2"]
    vocab_size: Size = 128100
    hidden_size: Size = 1536
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 24
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=1, le=2**17)] = 512
    layer_norm_eps: Positive = 1e-7
    embedding_size: Size | None = None
    type_vocab_size: int = 0
    position_biased_input: bool = True
    relative_attention: bool = False
    max_relative_positions: Annotated[int, msgspec.Meta(le=2**17)] = -1
    position_buckets: int = -1
    pos_att_type: str | list[str] | None = None
    share_att_key: bool = False
    norm_rel_ebd: str = "none"
    conv_kernel_size: Literal[0, 1, 3, 5] = 0
    conv_groups: Literal[1] = 1
    conv_act: ActivationName = "tanh"
    pooler_hidden_act: ActivationName = "gelu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._terms and not self.relative_attention:
            raise ValueError("pos_att_type is set, and relative_attention is false")
        if self.position_buckets > 0 and not 1 <= self.position_buckets // 2 < self._reach - 1:
            raise ValueError("position_buckets does not fit max_relative_positions")
        if self.conv_kernel_size and (self.position_biased_input or self.type_vocab_size > 0):
            raise ValueError("conv_kernel_size is set together with absolute positions or token types")

    def embeddings(self, scope: Scope, source: str = IDS) -> Value:
        x = self.words(scope, source, self.embedding_size)
        if self.position_biased_input:
            x = self.plus_embedding(scope / "position_embeddings", x, self.max_position_embeddings, POSITIONS)
        if self.type_vocab_size > 0:
            x = self.plus_embedding(scope / "token_type_embeddings", x, self.type_vocab_size, TYPES)
        if x.width != self.hidden_size:
            x = linear(scope / "embed_proj", x, self.hidden_size, bias=False)
        return self.norm(scope / "LayerNorm", x)

    def attend(self, body: Scope, layer: Scope, query: Value, key: Value, value: Value) -> Value:
        """The distances' keys and queries do not depend on the text, so they are computed here, once."""
        heads = self.num_attention_heads
        if not self._terms:
            return layer.trace.attention(query, key, value, heads)
        table = self._distance_embeddings(body / "encoder")
        own = layer / "attention.self"
        stem = "" if self.share_att_key else "pos_"
        keys = _projected(own / f"{stem}key_proj", table) if "c2p" in self._terms else None
        queries = _projected(own / f"{stem}query_proj", table) if "p2c" in self._terms else None
        buckets = self._buckets()
        return layer.trace.attention(
            query, key, value, heads, buckets=buckets, position_keys=keys, position_queries=queries
        )

    def after_first_layer(self, body: Scope, x: Value) -> Value:
        """Add a convolution of the embeddings. A neighbour's embedding depends on its id alone, and is looked up."""
        if not self.conv_kernel_size:
            return x
        trace, scope, width = body.trace, body / "encoder.conv", self.hidden_size
        taps = scope.take("conv.weight", width, width, self.conv_kernel_size)
        presence = Tensor("presence", "F32", np.repeat(np.array([[0], [1]], np.float32), width, axis=1))
        total = None
        for tap in range(self.conv_kernel_size):
            neighbours = self.embeddings(body / "embeddings", f"ids_{tap}")
            neighbours = trace.mul(neighbours, trace.embed(presence, f"present_{tap}"))
            weight = Tensor(f"{taps.name}.{tap}", taps.format, np.ascontiguousarray(taps.data[..., tap]))
            term = trace.linear(neighbours, weight, None if tap else scope.take("conv.bias", width))
            total = trace.add(total, term) if total else term
        assert total
        return self.norm(scope / "LayerNorm", trace.add(x, trace.activation(total, ACTIVATIONS[self.conv_act])))

    def head(self, scope: Scope, first_token: Value, labels: int) -> Value:
        function = ACTIVATIONS[self.pooler_hidden_act]
        return feed_forward(scope / "pooler.dense", scope / "classifier", first_token, self.width, function, labels)

    def sequence(self, ids: Sequence[int], types: Sequence[int] | None = None) -> TokenSequence:
        inputs = typed_inputs(ids, types if self.type_vocab_size > 1 else None)
        for tap in range(self.conv_kernel_size):
            sources = np.arange(len(ids)) + tap - self.conv_kernel_size // 2
            inputs[f"ids_{tap}"] = inputs[IDS].take(sources, mode="clip")
            inputs[f"present_{tap}"] = ((sources >= 0) & (sources < len(ids))).astype(np.int32)
        return TokenSequence([0], **inputs)

    @property
    def _terms(self) -> set[str]:
        """`c2p` scores a query against the distance, and `p2c` a key."""
        named = self.pos_att_type or []
        terms = named.lower().split("|") if isinstance(named, str) else named
        return {term.strip() for term in terms} & {"c2p", "p2c"}

    @property
    def _reach(self) -> int:
        return self.max_relative_positions if self.max_relative_positions > 0 else self.max_position_embeddings

    @property
    def _span(self) -> int:
        """Half the rows of the distances' table."""
        return self.position_buckets if self.position_buckets > 0 else self._reach

    def _distance_embeddings(self, scope: Scope) -> Floats:
        table = scope.take("rel_embeddings.weight", 2 * self._span, self.width).to_float32()
        if "layer_norm" not in self.norm_rel_ebd.lower():
            return table
        weight, bias = (scope.take(f"LayerNorm.{name}", self.width).to_float32() for name in ("weight", "bias"))
        centered = table - table.mean(axis=1, keepdims=True)
        normed: Floats = centered / np.sqrt(centered.var(axis=1, keepdims=True) + self.layer_norm_eps) * weight + bias
        return normed

    def _buckets(self) -> NDArray[np.int32]:
        """Distances are exact up to half the buckets, and logarithmic beyond."""
        behind = np.arange(1 - self.max_tokens, self.max_tokens)
        if self.position_buckets > 0:
            exact = self.position_buckets // 2
            growth = np.log(np.maximum(np.abs(behind), exact) / exact) / math.log((self._reach - 1) / exact)
            far = np.ceil(growth * (exact - 1)) + exact
            behind = np.where(np.abs(behind) <= exact, behind, np.sign(behind) * far)
        return np.clip(behind + self._span, 0, 2 * self._span - 1).astype(np.int32)


def _projected(scope: Scope, table: Floats) -> Tensor:
    width = table.shape[1]
    weight, bias = scope.take("weight", width, width), scope.take("bias", width)
    return Tensor(f"{scope.prefix}distances", "F32", table @ weight.to_float32().T + bias.to_float32())
