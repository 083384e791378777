"""Qwen2, with biased projections; Qwen3, which normalises each query and key head; and Qwen3 with experts."""

from typing import Annotated, Any, Literal

import msgspec

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import linear
from adjudge.models.decoders.blocks import attention, gated_mlp
from adjudge.models.decoders.config import DecoderConfig, HeadSize
from adjudge.models.decoders.experts import experts
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value


class _Qwen(DecoderConfig, kw_only=True):
    intermediate_size: Size
    use_sliding_window: bool = False
    sliding_window: Annotated[int, msgspec.Meta(ge=0, le=2**24)] | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sliding_window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if "sliding_attention" in (self.layer_types or ()) and self.sliding_window is None:
            raise ValueError("layer_types has sliding_attention, and no sliding_window is in use")

    def window(self, layer: int) -> int | None:
        types = self.layer_types
        sliding = types[layer] == "sliding_attention" if types else layer >= self.max_window_layers
        return self.sliding_window if sliding else None

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        if settings.get("sliding_window"):
            raise ValueError("sliding_window is set, and the file does not say for which layers")

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        return gated_mlp(scope / "mlp", x, self.intermediate_size)


class Qwen2(_Qwen, kw_only=True):
    model_type = "qwen2"
    gguf_architecture = "qwen2"

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        return attention(scope / "self_attn", self, x, bias=True, window=self.window(layer))


class Qwen3(_Qwen, kw_only=True):
    model_type = "qwen3"
    gguf_architecture = "qwen3"

    head_dim: HeadSize | None = 128
    attention_bias: bool = False

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        bias, window = self.attention_bias, self.window(layer)
        return attention(scope / "self_attn", self, x, bias=bias, output_bias=bias, norm="head", window=window)


class Qwen3Moe(Qwen3, kw_only=True):
    model_type = "qwen3_moe"
    gguf_architecture = "qwen3moe"

    head_dim: HeadSize | None = None
    moe_intermediate_size: Size
    num_experts: Size = 128
    num_local_experts: Size | None = None  # how transformers 5 saves num_experts
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_experts = self.num_local_experts or self.num_experts

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        super().adapt_gguf(settings)
        settings.setdefault("norm_topk_prob", True)

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().mlp(scope, x, layer)
        logits = linear(scope / "mlp.gate", x, self.num_experts, bias=False)
        routes = scope.trace.route(logits, self.num_experts_per_tok, normalized=self.norm_topk_prob)
        return experts(scope / "mlp.experts", x, routes, self.num_experts, self.moe_intermediate_size)
