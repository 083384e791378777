"""Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth, and either an MLP or experts."""

from typing import Any, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models.blocks import linear
from adjudge.models.decoders.blocks import attend, gated_mlp, projections, rms_norm, swiglu
from adjudge.models.decoders.config import DecoderConfig, HeadSize, Layers
from adjudge.models.decoders.experts import experts
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value


class _Hybrid(DecoderConfig, kw_only=True):
    partial_rope = True
    norms_add_one = True

    head_dim: HeadSize | None = 256
    attention_bias: bool = False
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Layers = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    v_head_reordered: bool = True  # of a GGUF: whether key heads repeat in turn, and not each in a run

    def __post_init__(self) -> None:
        if not self.rotary_dim:
            self.partial_rotary_factor = self.partial_rotary_factor or 0.25
        super().__post_init__()
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate is false, and this architecture's attention is gated")

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        inner, heads = (msgspec.convert(settings.get(k), Size) for k in ("linear_inner_size", "linear_num_value_heads"))
        settings["linear_value_head_dim"] = inner / heads if inner % heads else inner // heads
        del settings["linear_inner_size"]
        if "recurrent_layers" in settings:
            flags = msgspec.convert(settings.pop("recurrent_layers"), list[bool])[: settings["num_hidden_layers"]]
            settings["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in flags]
        if isinstance(settings.get("num_key_value_heads"), list):  # Ollama's: each layer's, and 0 in a recurrent one
            counts = msgspec.convert(settings["num_key_value_heads"], list[int])[: settings["num_hidden_layers"]]
            if len(set(counts) - {0}) != 1:
                raise ValueError("num_key_value_heads is not the same in all attention layers")
            settings["num_key_value_heads"] = max(counts)
            if 0 in counts:
                settings["layer_types"] = ["full_attention" if count else "linear_attention" for count in counts]

    def fused_in_gguf(self, layer: int) -> dict[str, dict[str, int]]:
        if not self.is_recurrent(layer):
            fused = super().fused_in_gguf(layer)
            fused["attn_qkv"]["attn_q"] *= 2  # with the gates
            return fused
        heads = self.linear_num_value_heads
        keys, values = self.linear_num_key_heads * self.linear_key_head_dim, heads * self.linear_value_head_dim
        return {
            "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        if self.is_recurrent(layer):
            return self._delta_net(scope / "linear_attn", x)
        return self._gated_attention(scope / "self_attn", x)

    def _gated_attention(self, scope: DecoderScope, x: Value) -> Value:
        trace, size = scope.trace, self.head_size
        both, key, value = projections(scope, self, x, self.attention_bias, queries_per_head=2)
        columns = np.arange(both.width).reshape(-1, 2, size)  # each head is its query, then its gate
        query = rms_norm(scope / "q_norm", self, trace.gather_columns(columns[:, 0], both), size)
        mixed = attend(scope, self, query, rms_norm(scope / "k_norm", self, key, size), value)
        gate = trace.activation(trace.gather_columns(columns[:, 1], scope.needed_rows(both)), "sigmoid")
        return linear(scope / "o_proj", trace.mul(mixed, gate), x.width, self.attention_bias)

    def _delta_net(self, scope: DecoderScope, x: Value) -> Value:
        trace, heads = scope.trace, self.linear_num_value_heads
        key_heads, key_size, inner = (
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            heads * self.linear_value_head_dim,
        )
        joined = linear(scope / "in_proj_qkv", x, 2 * key_heads * key_size + inner, bias=False)
        gate = trace.activation(linear(scope / "in_proj_z", x, inner, bias=False), "silu")
        a, b = (linear(scope / name, x, heads, bias=False) for name in ("in_proj_a", "in_proj_b"))
        joined = trace.causal_conv(
            joined, scope.take_squeezed("conv1d.weight", joined.width, self.linear_conv_kernel_dim)
        )
        rate = scope.take("A_log", heads)
        if not scope.gguf:
            rate = Tensor(rate.name, "F32", -np.exp(np.minimum(rate.to_float32(), 80)))  # finite in float32
        tiled = scope.gguf and self.v_head_reordered
        mixed = trace.gated_delta(joined, a, b, rate, scope.take("dt_bias", heads), key_heads, key_size, tiled)
        weight = scope.take("norm.weight", self.linear_value_head_dim)  # the one norm that adds no 1
        normed = trace.norm(scope.needed_rows(mixed), weight, None, self.rms_norm_eps, centered=False)
        return linear(scope / "out_proj", trace.mul(normed, scope.needed_rows(gate)), x.width, bias=False)


class Qwen35(_Hybrid, kw_only=True):
    model_type = "qwen3_5"
    gguf_architecture = "qwen35"

    intermediate_size: Size

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        return gated_mlp(scope / "mlp", x, self.intermediate_size)


class Qwen35Moe(_Hybrid, kw_only=True):
    model_type = "qwen3_5_moe"
    gguf_architecture = "qwen35moe"

    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        super().adapt_gguf(settings)
        settings.pop("intermediate_size", None)  # no layer is dense
        settings.pop("norm_topk_prob", None)  # transformers normalises whatever a config says

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        trace, scope = scope.trace, scope / "mlp"
        logits = linear(scope / "gate", x, self.num_experts, bias=False)
        share = trace.activation(
            trace.linear(x, scope.take_squeezed("shared_expert_gate.weight", 1, x.width)), "sigmoid"
        )
        inner = swiglu(scope / "shared_expert", x, self.shared_expert_intermediate_size)
        inner = trace.mul(inner, trace.gather_columns(np.zeros(inner.width), share))
        routes = trace.route(logits, self.num_experts_per_tok)
        routed = experts(scope / "experts", x, routes, self.num_experts, self.moe_intermediate_size)
        return trace.add(routed, linear(scope / "shared_expert.down_proj", inner, x.width, bias=False))
