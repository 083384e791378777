"""A Laya folder as a GGUF with the keys and names of llama.cpp's converter, which itself needs torch."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

OPTION = (
    "{% set text = o.description or {'true': 'yes, the statement holds', 'false': 'no, the statement does not hold'}"
    ".get(o.key if type == 'noul' else '') %}{{ 'level ' * (type == 'score') }}{{ o.key }}{{ ': ' ~ text if text }}"
)
TEMPLATE = (
    "[CLS]{{ type }} question: {{ instructions }}[SEP]{% for o in options %}[MASK] "
    + OPTION
    + "{% endfor %}[SEP]{{ state }}[SEP]"
)
_NAMES = {
    r"encoder\.embeddings\.tok_embeddings": "token_embd",
    r"encoder\.embeddings\.norm": "token_embd_norm",
    r"encoder\.final_norm": "output_norm",
    r"(encoder|head)\.layers": "blk",
    r"attn\.Wqkv\.|self_attn\.in_proj_": "attn_qkv.",
    r"attn\.Wo|self_attn\.out_proj": "attn_output",
    r"norm1": "attn_norm",
    r"mlp_norm|norm2": "ffn_norm",
    r"mlp\.Wi|linear1": "ffn_up",
    r"mlp\.Wo|linear2": "ffn_down",
    r"type_emb": "token_types",
    r"scorer\.0": "cls.norm",
    r"scorer\.1": "cls",
    r"scorer\.3": "cls.output",
}


def laya_gguf(folder, path, kind="F32", changes=(), widened=False, **options):
    """`folder` is from `random_laya`. `kind` is the matrices' type, and `options` are those of `GGUFWriter`.

    `changes` replace keys, or remove them with None. With `widened`, the rounded matrices are stored in F32.
    """
    encoder, agent, tokenizer = (
        json.loads((folder / name).read_text(encoding="utf-8"))
        for name in ("encoder/config.json", "rl_agent_config.json", "tokenizer/tokenizer.json")
    )
    layers, vocabulary = encoder["num_hidden_layers"], tokenizer["model"]["vocab"]
    temperatures = dict(zip(("choice", "score", "noul"), agent["temperature"], strict=True))
    temperatures |= {"choice.2": 1.9, "choice.3_5": 1.75, "choice.11": 0.1}
    settings = {
        "block_count": layers + agent["head_layers"],
        "context_length": 8192,
        "embedding_length": encoder["hidden_size"],
        "feed_forward_length": [encoder["intermediate_size"]] * layers
        + [4 * encoder["hidden_size"]] * agent["head_layers"],
        "attention.head_count": encoder["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-5,
        "attention.causal": False,
        "attention.sliding_window": 128,
        "rope.freq_base": 160000.0,
        "rope.freq_base_swa": 10000.0,
        "decision.type": "laya",
        "decision.block_count": agent["head_layers"],
        "decision.max_head_tokens": agent["head_max_len"],
        **{f"decision.temperature.{name}": value for name, value in temperatures.items()},
    }
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    text = {
        "ggml.model": "gpt2",
        "ggml.pre": "modern-bert",
        "ggml.tokens": tokens,
        "ggml.token_type": [3 if token in special else 1 for token in tokens],
        "ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "ggml.bos_token_id": vocabulary["[CLS]"],
        "ggml.seperator_token_id": vocabulary["[SEP]"],
        "ggml.mask_token_id": vocabulary["[MASK]"],
        "chat_template.systemone": TEMPLATE,
    }
    writer = gguf.GGUFWriter(path, "modern-bert", **options)
    metadata = {f"modern-bert.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.{key}": value for key, value in text.items()} | dict(changes)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in load_file(folder / "model.safetensors").items():
        if name.startswith(("act_head", "temperature")):
            continue
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 and name != "type_emb.weight" else "F32"]
        rounded = gguf.quantize(values.astype(np.float32), stored)
        if widened:
            rounded, stored = gguf.dequantize(rounded, stored), None
        writer.add_tensor(_name(name, layers), rounded, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _name(name, encoder_layers):
    name = re.sub(r"(?<=head\.layers\.)\d+", lambda index: str(encoder_layers + int(index[0])), name)
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
