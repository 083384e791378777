"""What a GGUF calls transformers' tensors and settings."""

import re

MODEL_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}

# After `model.layers.N.` and `blk.N.`. A `.weight` or `.bias` carries over, where a name here does not state one.
LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_proj": "attn_k_b",  # the converter cuts kv_b_proj into these two
    "self_attn.v_b_proj": "attn_v_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",  # stacks, [experts, out, in]
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{shared}.{part}_proj": f"ffn_{part}_shexp"
        for shared in ("shared_expert", "shared_experts")
        for part in ("gate", "up", "down")
    },
}
_QWEN35_TENSORS = LAYER_TENSORS | {"post_attention_layernorm": "post_attention_norm"}

ROPE_DIVISORS = "rope_freqs.weight"  # one for each frequency: all that a GGUF keeps of Llama 3's scaling

# After `ARCHITECTURE.`, with the field of the config that each one gives. An architecture's `adapt_gguf` has the rest.
SETTINGS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",  # with the nextn layers
    "nextn_predict_layers": "num_nextn_predict_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "key_length_mla",
    "attention.value_length_mla": "value_length_mla",
    "attention.recurrent_layers": "recurrent_layers",
    "full_attention_interval": "full_attention_interval",
    "rope.dimension_count": "rotary_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_inner_size",  # value heads times their size
    "ssm.v_head_reordered": "v_head_reordered",  # Ollama's
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "norm_top_k_prob": "norm_topk_prob",  # Ollama's
    "expert_weights_scale": "routed_scaling_factor",
    "expert_gating_func": "scoring_func",  # a key of GATING_FUNCTIONS
}
ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_sections": "mrope_section",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",  # in the oldest files
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.finetuned": "finetuned",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",  # or attn_factor: converters write either one here
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",  # a tenth of it
}
FIELD_KEYS = {field: key for key, field in reversed([*SETTINGS.items(), *ROPE_SETTINGS.items()])}
GATING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}

_PARTS = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


def gguf_name(architecture: str, name: str) -> str:
    """`architecture` is the GGUF's. Raises KeyError for a tensor that no decoder has."""
    parts = _PARTS.fullmatch(name)
    assert parts
    layer, stem, suffix = parts.groups("")
    if not layer:
        return MODEL_TENSORS[stem] + suffix
    table = _QWEN35_TENSORS if architecture.startswith("qwen35") else LAYER_TENSORS
    return f"blk.{layer}.{table[stem]}{suffix}"
