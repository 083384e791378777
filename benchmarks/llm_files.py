"""The GGUF files that generation is measured on. llama.cpp's own tools make them, once."""

import tempfile
from pathlib import Path

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.sources.source import locate
from adjudge.loading.families import catalog
from tests.support import llama_cpp
from tests.support.decoders import random_decoder

PRESETS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
# llama-quantize's own preset for MXFP4 would give it only to experts.
_QUANTIZE_AS = {"MXFP4": ("MXFP4_MOE", "--pure")}

_QWEN3 = {"hidden_size": 1024, "vocab_size": 151_936, "head_dim": 128, "tie_word_embeddings": True}
# Random weights, by their architecture and sizes.
SHAPES = {
    "qwen3-0.6b": (
        "qwen3",
        _QWEN3 | {"num_hidden_layers": 28, "intermediate_size": 3072},
        {"num_attention_heads": 16, "num_key_value_heads": 8},
    ),
    "qwen3.5-0.8b": (
        "qwen3_5",
        _QWEN3 | {"num_hidden_layers": 24, "intermediate_size": 3584, "vocab_size": 248_320, "head_dim": 256},
        {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
        {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    # Qwen3-30B-A3B at half its width, with a quarter of its layers and experts: 0.7 billion weights, 0.16 active.
    "small-moe": (
        "qwen3_moe",
        _QWEN3 | {"num_hidden_layers": 12, "vocab_size": 32_000, "num_attention_heads": 16, "num_key_value_heads": 2},
        {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512},
    ),
}
MODELS = ("smollm2", *SHAPES)
# Six layers of qwen3-0.6b, for the formats that llama-quantize is slow to write. It is measured only when named.
SHAPES["qwen3-small"] = (*SHAPES["qwen3-0.6b"], {"num_hidden_layers": 6, "vocab_size": 32_000})


def gguf_file(model: str, preset: str) -> Path:
    path = cache_root() / "benchmarks" / f"{model}-{preset}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            made = Path(scratch, path.name)
            if preset == "F16":
                flags = ["--no-mtp"] * model.startswith("qwen3.5")
                llama_cpp.convert(_folder(model, Path(scratch, model)), made, "f16", *flags, split="qwen2")
            else:
                llama_cpp.quantize(gguf_file(model, "F16"), made, *_QUANTIZE_AS.get(preset, (preset,)))
            made.rename(path)
    return path


def _folder(model: str, scratch: Path) -> Path:
    if model == "smollm2":
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, catalog()).folder
    architecture, *parts = SHAPES[model]
    config = {key: value for part in parts for key, value in part.items()}
    return Path(random_decoder(scratch, architecture, config=config, dtype="BF16"))
