"""MiniMax-M2 and M2.5: queries and keys normalised over all heads at once, and experts chosen by sigmoids."""

from typing import Any, Literal

from adjudge.checkpoint.config import Size
from adjudge.models.blocks import linear
from adjudge.models.decoders.blocks import attention
from adjudge.models.decoders.config import DecoderConfig, HeadSize
from adjudge.models.decoders.experts import experts
from adjudge.models.decoders.rope import Theta
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value


class MiniMaxM2(DecoderConfig, kw_only=True):
    model_type = "minimax_m2"
    gguf_architecture = "minimax-m2"
    partial_rope = True

    head_dim: HeadSize | None = 128
    max_position_embeddings: Size = 196608
    rope_theta: Theta = 5e6
    sliding_window: None = None
    attn_type_list: list[Literal[1]] | None = None
    qk_norm_type: Literal["per_layer"] = "per_layer"
    intermediate_size: Size
    shared_intermediate_size: Literal[0] = 0
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        settings["num_local_experts"] = settings.pop("num_experts", None)
        settings["intermediate_size"] = settings.pop("moe_intermediate_size", settings.get("intermediate_size"))

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        return attention(scope / "self_attn", self, x, norm="row")

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        # transformers calls this block `mlp`, and gives it the published name only when it saves one tensor an expert.
        scope, count = scope / ("mlp" if "mlp.gate.weight" in scope else "block_sparse_moe"), self.num_local_experts
        logits, bias = linear(scope / "gate", x, count, bias=False), scope.take("e_score_correction_bias", count)
        routes = scope.trace.route(logits, self.num_experts_per_tok, sigmoid=True, bias=bias)
        return experts(scope / "experts", x, routes, count, self.intermediate_size, ("w1", "w3", "w2"))
