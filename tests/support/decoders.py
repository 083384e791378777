"""Decoder checkpoints with seeded weights, in transformers' format. They need neither torch nor a download.

Norms and biases are random, and sizes that could be confused differ, so that a loader's mistake moves the logits.
"""

import json
from functools import cache
from itertools import product
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from adjudge.checkpoint.weights.formats import dequantize
from tests.support.recorded import requests

TOKENS = 1024  # in the tokenizer. The model has a few rows more, as published ones do
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPECIAL_TOKENS += ["<|box_start|>", "<|box_end|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
PLAIN_ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FP8_TILE = 32
HINDI = "नमस्ते, मेरा पैसा वापस कीजिए"

_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_PATTERN = _QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_COMMON = {
    "vocab_size": TOKENS + 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    "num_hidden_layers": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
_GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
_GROUPED |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "norm_topk_prob": True}
_GROUPED |= {"routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}

# transformers' name for each architecture, with its class and its own settings.
ARCHITECTURES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"sliding_window": 24}),
    "qwen2": ("Qwen2", {"head_dim": 16}),
    "qwen3": ("Qwen3", {}),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("Qwen3_5", _HYBRID),
    "qwen3_5_moe": ("Qwen3_5Moe", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 96}),
    "deepseek_v3": ("DeepseekV3", _LATENT | _GROUPED | {"num_key_value_heads": 4, "head_dim": 16}),
    "minimax_m2": (
        "MiniMaxM2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 16, "scoring_func": "sigmoid"},
    ),
}


def random_decoder(
    folder, architecture="llama", *, config=None, dtype="F32", shards=1, template=CHAT_TEMPLATE, seed=0, **overrides
):
    """Write a checkpoint with a tokenizer, and return its folder. `config` and `overrides` replace keys of its config.

    `dtype` is F32, F16, BF16 or F8_E4M3, which leaves all but the layers' matrices in BF16. `template` may be None.
    """
    folder, rng = Path(folder), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    name, own = ARCHITECTURES[architecture]
    kind = f"{architecture}_text" if architecture.startswith("qwen3_5") else architecture
    settings = {"model_type": kind, "architectures": [f"{name}ForCausalLM"], "bos_token_id": 0, "eos_token_id": 2}
    settings |= _COMMON | own | (config or {}) | overrides
    if dtype == "F8_E4M3":
        settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [FP8_TILE, FP8_TILE]}
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    write_tokenizer(folder, template)
    tensors = {}
    for name, shape in tensor_shapes(architecture, settings):
        values = _random(rng, name, shape)
        if architecture.startswith("qwen3_5") and name.endswith("norm.weight") and "linear_attn" not in name:
            values -= 1  # the model adds it back
        tensors |= _stored(name, values, dtype)
    write_weights(folder, tensors, shards)
    return folder


def random_decider(folder, settings=None, architecture="qwen3_5", **options):
    """A checkpoint of the `decider` family. `settings` is its decider_config.json."""
    folder = random_decoder(folder, architecture, **options)
    write_tokenizer(folder, options.get("template", CHAT_TEMPLATE), labels=True)
    (folder / "decider_config.json").write_text(json.dumps(settings or {}))
    return folder


def write_tokenizer(folder, template=CHAT_TEMPLATE, labels=False):
    """With `labels`, enough pairs of capitals are one token for 255 options."""
    (folder / "tokenizer.json").write_text(_tokenizer(labels), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | ({"chat_template": template} if template else {}))
    )


def write_hindi_tokenizer(folder, split):
    """Its tokens join letters to their marks. `split` is qwen35, which reaches those tokens, or qwen2, which cannot."""
    content = json.loads(_tokenizer(True, hindi=True))
    if split == "qwen2":
        content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = _QWEN2_PATTERN
    (folder / "tokenizer.json").write_text(json.dumps(content))


def write_weights(folder, tensors, shards=1):
    """`tensors` maps names to (format, array). The safetensors library cannot write BF16 or FP8 from NumPy."""
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    placed = {name: files[i % shards] for i, name in enumerate(tensors)}
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": placed}))
    for file in files:
        own = sorted((name for name in tensors if placed[name] == file), key=lambda name: -tensors[name][1].itemsize)
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name in own:
            stored, data = tensors[name]
            header[name] = {"dtype": stored, "shape": data.shape, "data_offsets": [end, end := end + data.nbytes]}
        text = json.dumps(header).encode()
        text += b" " * (-(len(text) + 8) % 64)
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for name in own:
                tensors[name][1].tofile(out)


@cache
def _tokenizer(labels, hindi=False):
    """Byte-level BPE that splits text as Qwen2's does, or with `hindi` as Qwen3.5's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(_QWEN35_PATTERN if hindi else _QWEN2_PATTERN), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS - len(PLAIN_ADDED_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=SPECIAL_TOKENS,
        show_progress=False,
    )
    pairs = "\n".join([*map("".join, product(ascii_uppercase, repeat=2))][1:480:2])
    texts = [json.dumps(body) for body in requests("tickets-250")]
    tokenizer.train_from_iterator(texts + [pairs] * 100 * labels + [HINDI] * 500 * hindi, trainer)
    tokenizer.add_tokens(PLAIN_ADDED_TOKENS)
    assert tokenizer.get_vocab_size() == TOKENS
    return tokenizer.to_str()


def _random(rng, name, shape):
    values = rng.standard_normal(shape, dtype=np.float32)
    if len(shape) > 1:
        values *= np.float32(shape[-1] ** -0.5)
        return values
    if name.endswith(("A_log", "dt_bias")):
        return values - 1.5  # some heads forget within a few tokens, and others keep a hundred
    return 0.2 * values + name.endswith("norm.weight")


def _stored(name, values, dtype):
    if dtype == "F8_E4M3" and name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
        rows, columns = (np.arange(0, size, FP8_TILE) for size in values.shape)
        scales = np.maximum.reduceat(np.maximum.reduceat(abs(values), rows, 0), columns, 1) / 448
        scaled = values / scales[np.ix_(*(np.arange(size) // FP8_TILE for size in values.shape))]
        codes = np.searchsorted(dequantize(dtype, np.arange(126, dtype=np.uint8)), abs(scaled)) + 128 * (scaled < 0)
        return {name: (dtype, codes.astype(np.uint8)), f"{name}_scale_inv": ("F32", scales)}
    if dtype in ("BF16", "F8_E4M3"):
        return {name: ("BF16", np.ascontiguousarray(values.view(np.uint16)[..., 1::2]))}
    return {name: (dtype, values.astype({"F32": np.float32, "F16": np.float16}[dtype]))}


def tensor_shapes(architecture, config):
    width = config["hidden_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    for i in range(config["num_hidden_layers"]):
        shapes = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        shapes |= _mixer(architecture, config, i) | _mlp(architecture, config, i)
        yield from ((f"model.layers.{i}.{name}", shape) for name, shape in shapes.items())
    yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], width)


def _linear(name, rows, columns, bias=False):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def _mixer(architecture, config, layer):
    if architecture == "deepseek_v3":
        return _latent_attention(config)
    hybrid, types = architecture.startswith("qwen3_5"), config.get("layer_types")
    if hybrid and (
        types[layer] == "linear_attention" if types else (layer + 1) % config.get("full_attention_interval", 4)
    ):
        return _delta_net(config)
    width, bias = config["hidden_size"], config.get("attention_bias")
    size = config["head_dim"] or width // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = _linear("self_attn.o_proj", width, queries, bias)
    for name, rows in ("q", queries * (1 + hybrid)), ("k", keys), ("v", keys):
        shapes |= _linear(f"self_attn.{name}_proj", rows, width, bias or architecture == "qwen2")
    if architecture.startswith(("qwen3", "minimax")):
        for name, rows in ("q", queries), ("k", keys):
            shapes[f"self_attn.{name}_norm.weight"] = (rows if architecture == "minimax_m2" else size,)
    return shapes


def _latent_attention(config):
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    query_rank, rank, plain, rotated, size = (config[name] for name in _LATENT)
    shapes = _linear("self_attn.kv_a_proj_with_mqa", rank + rotated, width, bias)
    shapes |= {"self_attn.kv_a_layernorm.weight": (rank,)} | _linear(
        "self_attn.kv_b_proj", heads * (plain + size), rank
    )
    shapes |= _linear("self_attn.o_proj", width, heads * size, bias)
    if query_rank is None:
        return shapes | _linear("self_attn.q_proj", heads * (plain + rotated), width)
    shapes |= _linear("self_attn.q_a_proj", query_rank, width, bias) | {"self_attn.q_a_layernorm.weight": (query_rank,)}
    return shapes | _linear("self_attn.q_b_proj", heads * (plain + rotated), query_rank)


def _delta_net(config):
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    shapes = {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]), "norm.weight": (size,)}
    shapes |= {"A_log": (heads,), "dt_bias": (heads,)} | _linear("out_proj", width, heads * size)
    for name, rows in ("qkv", channels), ("z", heads * size), ("a", heads), ("b", heads):
        shapes |= _linear(f"in_proj_{name}", rows, width)
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _mlp(architecture, config, layer):
    width = config["hidden_size"]

    def gated(prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (f"{prefix}.{name}" for name in names)
        bias = config.get("mlp_bias")
        return _linear(gate, inner, width, bias) | _linear(up, inner, width, bias) | _linear(down, width, inner, bias)

    if architecture == "minimax_m2":
        count = config["num_local_experts"]
        shapes = {"block_sparse_moe.gate.weight": (count, width), "block_sparse_moe.e_score_correction_bias": (count,)}
        for e in range(count):
            shapes |= gated(f"block_sparse_moe.experts.{e}", config["intermediate_size"], ("w1", "w3", "w2"))
        return shapes
    count = config.get("num_experts") or config.get("n_routed_experts")
    dense = layer < config.get("first_k_dense_replace", 0) or layer in config.get("mlp_only_layers", ())
    if not count or dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        return gated("mlp", config["intermediate_size"])
    shapes = _linear("mlp.gate", count, width)
    for e in range(count):
        shapes |= gated(f"mlp.experts.{e}", config["moe_intermediate_size"])
    if architecture == "deepseek_v3":
        shapes |= gated("mlp.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"])
        shapes["mlp.gate.e_score_correction_bias"] = (count,)
    if architecture == "qwen3_5_moe":
        shapes |= gated("mlp.shared_expert", config["shared_expert_intermediate_size"])
        shapes |= _linear("mlp.shared_expert_gate", 1, width)
    return shapes
