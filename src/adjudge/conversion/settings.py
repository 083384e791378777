"""A decoder's config as GGUF metadata."""

import math
from typing import Any

import msgspec

from adjudge.errors import CheckpointError
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.deepseek_v3 import DeepseekV3
from adjudge.models.decoders.gguf_names import FIELD_KEYS, GATING_FUNCTIONS
from adjudge.models.decoders.minimax_m2 import MiniMaxM2
from adjudge.models.decoders.qwen import Qwen2, Qwen3, Qwen3Moe
from adjudge.models.decoders.qwen3_5 import Qwen35, Qwen35Moe

_IMAGE_AXES = [11, 11, 10]  # Qwen3.5's share of the angles for each. llama.cpp insists on them, even for text


def gguf_settings(config: DecoderConfig) -> dict[str, Any]:
    lost = _inexpressible(config)
    if lost:
        raise CheckpointError(f"GGUF cannot describe this model's {lost}; run it from its safetensors checkpoint")
    fields = msgspec.structs.asdict(config) | {"num_nextn_predict_layers": None, "v_head_dim": config.head_size}
    fields |= _rope(config) | _own(config)
    scoring = fields.get("scoring_func")
    if scoring:
        fields["scoring_func"] = next(code for code, name in GATING_FUNCTIONS.items() if name == scoring)
    prefix = config.gguf_architecture
    return {f"{prefix}.{key}": fields[field] for field, key in FIELD_KEYS.items() if fields.get(field) is not None}


def _rope(config: DecoderConfig) -> dict[str, Any]:
    rope, gain = config.rope, _extra_gain(config)
    names = {"linear": ["rope_type", "factor"]}
    names["yarn"] = [*names["linear"], "original_max_position_embeddings", "beta_fast", "beta_slow"]
    fields = {"original_max_position_embeddings": None, "attn_factor": None if math.isclose(gain, 1) else gain}
    return fields | {name: getattr(rope, name) for name in ("rope_theta", *names.get(str(rope.rope_type), ()))}


def _extra_gain(config: DecoderConfig) -> float:
    """What is left of RoPE's gain after the part that a reader derives from the other settings."""
    rope = config.rope
    derives = rope.rope_type == "yarn" and not (isinstance(config, DeepseekV3) and rope.mscale_all_dim)
    return rope.gain / (rope.yarn_gain(1) if derives else 1)


def _own(config: DecoderConfig) -> dict[str, Any]:
    """The inverse of each architecture's `adapt_gguf`."""
    match config:
        case Qwen35() | Qwen35Moe():
            return {
                "linear_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
                "recurrent_layers": [config.is_recurrent(layer) for layer in range(config.num_hidden_layers)],
                "v_head_reordered": None,  # they are, and only Ollama says so
                "mrope_section": [*(config.rope.mrope_section or _IMAGE_AXES), 0, 0, 0][:4],
            }
        case DeepseekV3():
            return {
                "num_key_value_heads": 1,
                "head_dim": config.kv_lora_rank + config.qk_rope_head_dim,
                "v_head_dim": config.kv_lora_rank,
                "key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
                "value_length_mla": config.v_head_dim,
                "num_experts": config.n_routed_experts,
                "mscale_all_dim": 0.1 * config.rope.mscale_all_dim or None,
            }
        case MiniMaxM2():
            return {"num_experts": config.num_local_experts, "moe_intermediate_size": config.intermediate_size}
        case Qwen2() | Qwen3():
            return {"sliding_window": None}
    return {}


def _inexpressible(config: DecoderConfig) -> str | None:
    """A setting that llama.cpp would lose in silence."""
    rope, layers = config.rope, range(config.num_hidden_layers)
    if rope.rope_type == "yarn" and not rope.truncate:
        return "YaRN without truncation"
    if rope.rope_type == "llama3" and config.gguf_architecture != "llama":
        return "llama3 RoPE scaling"
    if isinstance(config, Qwen2 | Qwen3) and any(map(config.window, layers)):
        return "sliding window"
    if isinstance(config, Qwen3Moe) and (config.mlp_only_layers or config.decoder_sparse_step > 1):
        return "layers without experts"
    if isinstance(config, Qwen3Moe) and not config.norm_topk_prob:
        return "norm_topk_prob"
    if isinstance(config, DeepseekV3) and not (config.rope_interleave and math.isclose(_extra_gain(config), 1)):
        return "RoPE settings"
    return None
