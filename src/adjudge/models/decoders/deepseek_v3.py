"""DeepSeek V3 and V3.1: latent attention, and experts that are chosen by groups.

The cache holds each token's latent and one rotated key. A head's key matrix is applied to its query instead, and its
value matrix to the mixed latents, so that all heads read one key head.
"""

from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import Positive, Size
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models.blocks import linear
from adjudge.models.decoders.blocks import gated_mlp
from adjudge.models.decoders.config import DecoderConfig, HeadSize, LayerCount
from adjudge.models.decoders.experts import experts
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value

_LATENT_EPSILON = 1e-6  # whatever rms_norm_eps is


class DeepseekV3(DecoderConfig, kw_only=True):
    model_type = "deepseek_v3"
    gguf_architecture = "deepseek2"

    max_position_embeddings: Size = 4096
    num_nextn_predict_layers: LayerCount = 1
    attention_bias: bool = False
    q_lora_rank: Size | None = 1536
    kv_lora_rank: HeadSize = 512
    qk_rope_head_dim: HeadSize = 64
    qk_nope_head_dim: HeadSize = 128
    v_head_dim: HeadSize = 128
    rope_interleave: bool = True
    intermediate_size: Size
    first_k_dense_replace: LayerCount = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size
    n_routed_experts: Size = 256
    n_shared_experts: LayerCount = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def __post_init__(self) -> None:
        self.head_dim = self.qk_rope_head_dim
        super().__post_init__()

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        """Older files state the heads' sizes in the usual keys, where newer ones state the cache's."""
        whole = settings.pop("key_length_mla", settings.get("head_dim"))
        settings["v_head_dim"] = settings.pop("value_length_mla", settings.get("v_head_dim"))
        rotated = settings["qk_rope_head_dim"] = msgspec.convert(settings.get("rotary_dim"), HeadSize)
        settings["qk_nope_head_dim"] = msgspec.convert(whole, HeadSize) - rotated
        settings["n_routed_experts"] = settings.pop("num_experts", None)
        settings["rope_parameters"]["mscale"] = settings["rope_parameters"].get("mscale_all_dim", 0)
        absent = {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
        absent |= {"norm_topk_prob": False, "routed_scaling_factor": 1}
        settings.update(absent | {"scoring_func": "softmax"} | settings)

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        trace, scope, heads = scope.trace, scope / "self_attn", self.num_attention_heads
        rank, plain, rotated = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim
        compressed = linear(scope / "kv_a_proj_with_mqa", x, rank + rotated, self.attention_bias)
        query = self._query(scope, x)
        key_weight, value_weight = self._head_weights(scope)

        def rotate(value: Value) -> Value:
            return trace.rope(value, scope.rope, rotated, self.rope_interleave)

        latent = _norm(scope / "kv_a_layernorm", compressed.columns(0, rank))
        key = trace.gather_columns(np.arange(rank + rotated), latent, rotate(compressed.columns(rank, rotated)))
        columns = np.arange(query.width).reshape(heads, plain + rotated)
        turned = scope.needed_rows(rotate(trace.gather_columns(columns[:, plain:], query)))
        absorbed = trace.head_linear(
            trace.gather_columns(columns[:, :plain], scope.needed_rows(query)), key_weight, heads
        )
        parts = np.split(np.arange(absorbed.width + turned.width), [absorbed.width])
        query = trace.gather_columns(np.hstack([part.reshape(heads, -1) for part in parts]), absorbed, turned)
        scale = self.rope.yarn_gain(self.rope.mscale_all_dim) ** 2 * (plain + rotated) ** -0.5
        mixed = trace.cached_attention(query, key, key.columns(0, rank), rank + rotated, scale)
        return linear(scope / "o_proj", trace.head_linear(mixed, value_weight, heads), x.width, self.attention_bias)

    def _query(self, scope: DecoderScope, x: Value) -> Value:
        width = self.num_attention_heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank is None:
            return linear(scope / "q_proj", x, width, bias=False)
        latent = _norm(scope / "q_a_layernorm", linear(scope / "q_a_proj", x, self.q_lora_rank, self.attention_bias))
        return linear(scope / "q_b_proj", latent, width, bias=False)

    def _head_weights(self, scope: DecoderScope) -> tuple[Tensor, Tensor]:
        """[heads * rank, plain] and [heads * value size, rank]. Only newer GGUFs store them so; others need a copy."""
        heads, rank, plain, size = self.num_attention_heads, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim
        if "k_b_proj.weight" in scope:
            stacks = scope.take("k_b_proj.weight", heads, rank, plain), scope.take("v_b_proj.weight", heads, size, rank)
            keys, values = (replace(stack, data=stack.data.reshape(-1, stack.data.shape[2])) for stack in stacks)
            return keys, values
        both = scope.take("kv_b_proj.weight", heads * (plain + size), rank)
        rows = np.arange(heads * (plain + size), dtype=np.int32).reshape(heads, -1)
        keys = both[rows[:, :plain].ravel()]
        if keys.format not in PLAIN_FORMATS:  # blocks and scales run along the other axis
            keys = Tensor(keys.name, "F32", keys.to_float32())
        transposed = np.ascontiguousarray(keys.data.reshape(heads, plain, rank).swapaxes(1, 2)).reshape(-1, plain)
        return replace(keys, data=transposed), both[rows[:, plain:].ravel()]

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        trace, scope, count = scope.trace, scope / "mlp", self.n_routed_experts
        if layer < self.first_k_dense_replace:
            return gated_mlp(scope, x, self.intermediate_size)
        routes = trace.route(
            linear(scope / "gate", x, count, bias=False),
            self.num_experts_per_tok,
            sigmoid=True,
            bias=scope.take("gate.e_score_correction_bias", count),
            groups=self.n_group,
            kept_groups=self.topk_group,
            normalized=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        routed = experts(scope / "experts", x, routes, count, self.moe_intermediate_size)
        shared = self.n_shared_experts * self.moe_intermediate_size
        return trace.add(routed, gated_mlp(scope / "shared_experts", x, shared)) if shared else routed


def _norm(scope: DecoderScope, x: Value) -> Value:
    return scope.trace.norm(x, scope.take("weight", x.width), None, _LATENT_EPSILON, centered=False)
