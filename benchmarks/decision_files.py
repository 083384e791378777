"""GGUFs of decision models with published shapes and random blocks. Nothing is quantized, so one takes seconds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.text.gguf_tokenizer import TokenType
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.conversion.settings import gguf_settings
from adjudge.families.gguf_readout import readout_metadata
from adjudge.models.decoders.gguf_names import gguf_name
from adjudge.models.decoders.qwen3_5 import Qwen35
from tests.support import llama_cpp
from tests.support.decoder_cases import Case
from tests.support.decoders import SPECIAL_TOKENS, tensor_shapes

_QWEN35 = {"vocab_size": 248_320, "num_hidden_layers": 24, "tie_word_embeddings": True, "rope_theta": 1e7}
_QWEN35 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 262_144}
_QWEN35 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
_QWEN35 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES = {
    "2b": _QWEN35 | {"hidden_size": 2048, "intermediate_size": 6144},
    "0.8b": _QWEN35 | {"hidden_size": 1024, "intermediate_size": 3584},
    "tiny": _QWEN35 | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "linear_key_head_dim": 32},
}
SIZES["tiny"] |= {"linear_value_head_dim": 32}

_POINTER_SIZE = 256
_DISTINCT_ROWS = 64  # a matrix repeats them, which changes no time
_KEV_TEMPLATE = (
    "<|fim_prefix|>{{ state }}<|fim_middle|>{{ instructions }}{% for o in options %}<|box_start|>"
    "{% if type == 'score' %}{{ o.description }}{% else %}"
    "{% if type == 'choice' %}{{ o.key }}{% elif o.key == 'true' %}yes{% else %}no{% endif %}"
    "{% if o.description %}: {{ o.description }}{% endif %}{% endif %}<|box_end|>{% endfor %}<|fim_suffix|>"
)


def decision_file(family: str, size: str, preset: str) -> Path:
    """`family` is base-labs, or kev, whose file is in llama.cpp's format. `preset` is Q8_0 or Q4_K_M."""
    path = cache_root() / "benchmarks" / f"{family}-{size}-{preset}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path.with_suffix(".draft"), family, SIZES[size], preset)
        path.with_suffix(".draft").rename(path)
    return path


def _write(path: Path, family: str, sizes: dict[str, Any], preset: str) -> None:
    metadata = gguf_settings(msgspec.convert(sizes, Qwen35)) | _vocabulary(sizes["vocab_size"])
    shapes = dict(_shapes(sizes))
    if family == "kev":
        metadata |= {"qwen35.decision.type": "kev", "qwen35.embedding_length_out": 2 * _POINTER_SIZE}
        metadata |= {"tokenizer.chat_template.systemone": _KEV_TEMPLATE, "tokenizer.chat_templates": ["systemone"]}
        shapes["cls.output.weight"] = 2 * _POINTER_SIZE, sizes["hidden_size"]
        shapes["cls.output.bias"] = (2 * _POINTER_SIZE,)
    else:
        metadata |= readout_metadata(family, {"causal": False, "temperatures": {}})
    writer, case = gguf.GGUFWriter(path, "qwen35"), Case("decision files")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, shape in shapes.items():
        stored = _format(name, shape, preset, sizes["num_hidden_layers"])
        if stored == "F32":
            values = case.rng.uniform(0.5, 1, shape).astype(np.float32)
            writer.add_tensor(name, -values / 10 if name.endswith("ssm_a") else values)
        else:
            rows = case.matrix(_DISTINCT_ROWS, shape[1], stored).data.view(np.uint8)
            data = rows[np.arange(shape[0]) % _DISTINCT_ROWS]
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[stored])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _shapes(sizes: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, shape in tensor_shapes("qwen3_5", sizes):
        yield gguf_name("qwen35", name), (shape[0], shape[-1]) if "conv1d" in name else shape


def _format(name: str, shape: tuple[int, ...], preset: str, layers: int) -> str:
    """Q4_K_M is llama-quantize's mix: Q6_K for the embeddings, and for some matrices of half of the layers."""
    if len(shape) == 1 or shape[1] % FORMATS["Q4_K"].block_values:
        return "F32"
    if preset == "Q8_0":
        return preset
    if not name.startswith("blk."):
        return "Q6_K"
    layer, eighth = int(name.split(".")[1]), layers // 8
    has_more_bits = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
    return "Q6_K" if has_more_bits and name.split(".")[2] in ("ffn_down", "attn_v", "attn_qkv") else "Q4_K"


def _vocabulary(size: int) -> dict[str, Any]:
    """Return llama.cpp's test vocabulary for Qwen3.5, so that prompts have their real lengths, with all markers."""
    stored = read_gguf(llama_cpp.source() / "models/ggml-vocab-qwen35.gguf").metadata
    tokens, types = list(stored["tokenizer.ggml.tokens"]), list(map(int, stored["tokenizer.ggml.token_type"]))
    markers = [text for text in (*SPECIAL_TOKENS, "<think>", "</think>") if text not in tokens]
    tokens += markers
    types += [int(TokenType.CONTROL)] * len(markers)
    types += [int(TokenType.UNUSED)] * (size - len(tokens))
    tokens += [f"[PAD{index}]" for index in range(len(tokens), size)]
    own = {"model": "gpt2", "pre": "qwen35", "tokens": tokens, "token_type": types}
    own |= {"merges": list(stored["tokenizer.ggml.merges"]), "eos_token_id": tokens.index("<|im_end|>")}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}
