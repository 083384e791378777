"""The decoders of `benchmarks.gpu`. Streams sample with the default settings, and draft nothing.

"Bandwidth" is the bytes of weights that one stream reads in a second, as a share of what a copy on the GPU moves.
"""

import argparse
import json
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import adjudge
from adjudge.checkpoint.weights.gguf import read_gguf
from benchmarks import llm_files
from benchmarks.gpu_timing import compile_kernels, median_seconds, pair, row, table
from tests.support.decoder_cases import Case
from tests.support.decoders import random_decoder

_SMALL = dict(ChainMap(*llm_files.SHAPES["qwen3-0.6b"][1:]))
_LARGE = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
_TRIAL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
_TRIAL |= {"vocab_size": 1056, "head_dim": 32}
_SHAPES = {"Qwen3-8B": _SMALL | _LARGE | {"tie_word_embeddings": False}, "Qwen3-0.6B": _SMALL}
# Streams, the tokens of each one's prompt, and those that it generates.
_CALLS = {"1 stream": (1, 4, 128), "8 streams": (8, 4, 128), "64 streams": (64, 4, 128), "prompt of 512": (1, 512, 1)}
_DRAWN_ROWS = 256  # of a matrix. The others repeat them


def prepare(options: argparse.Namespace) -> None:
    random_decoder(options.scratch / "F16", "qwen3", config=_sized(options, _SMALL), dtype="F16")
    for name, shape in _SHAPES.items():
        write_q4_k_m(options.scratch / f"{name}.gguf", _sized(options, shape))
    compile_kernels([(source, _settings(options, precision)) for source, precision in _runs(options)])


def measure(options: argparse.Namespace) -> None:
    for source, precision in _runs(options):
        with adjudge.load(source, **_settings(options, precision)) as model, ThreadPoolExecutor(64) as pool:
            is_quantized = source.suffix == ".gguf"
            peers = [] if is_quantized else [_open_transformers(source, options.device, precision)]
            title = (
                f"{source.stem}'s shapes, Q4_K_M"
                if is_quantized
                else "Qwen3-0.6B's shapes, F16: adjudge / transformers"
            )
            table(f"{title}, {precision}", "Call", "Tokens/s", "Bandwidth" if is_quantized else "Ratio")

            def generate(prompts: list[list[int]], count: int) -> None:
                list(pool.map(partial(model.generate, max_tokens=count, ignore_eos=True, seed=0), prompts))

            for name, (streams, length, count) in _CALLS.items():
                count = count if options.size == "large" and not peers else min(count, 16)
                prompts = [list(range(100 + stream, 100 + stream + length)) for stream in range(streams)]
                calls = [partial(each, prompts, count) for each in (generate, *peers)]
                rates = [streams * max(length, count) / each for each in median_seconds(calls, options.rounds)]
                note = pair(f"{rates[0] / rate:.2f}" for rate in rates[1:])
                if is_quantized and name == "1 stream" and options.device == "cuda":
                    note = f"{rates[0] * _bytes_read(source) / _copy_rate():.0%} of {_copy_rate() / 1e9:,.0f} GB/s"
                row(name, pair(f"{rate:,.0f}" for rate in rates), note)


def write_q4_k_m(path: Path, shape: dict[str, Any]) -> None:
    """Write random blocks in that preset's mix: Q6_K for the head, and for half the value and down projections."""
    import gguf

    writer, case = gguf.GGUFWriter(path, "qwen3"), Case("q4_k_m")
    width, inner, layers = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    size, heads, key_heads = shape["head_dim"], shape["num_attention_heads"], shape["num_key_value_heads"]
    counts = {"context_length": 4096, "embedding_length": width, "block_count": layers, "feed_forward_length": inner}
    counts |= {"attention.head_count": heads, "attention.head_count_kv": key_heads, "attention.key_length": size}
    for key, count in counts.items():
        writer.add_uint32(f"qwen3.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    _add_tokenizer(writer, path.parent / "F16", shape["vocab_size"])

    @cache
    def blocks(rows: int, columns: int, format: str) -> np.ndarray:
        drawn = case.matrix(_DRAWN_ROWS, columns, format).data.view(np.uint8)
        return drawn[np.arange(rows) % _DRAWN_ROWS]

    def add(name: str, rows: int, columns: int, format: str = "Q4_K") -> None:
        data = blocks(rows, columns, format)
        if rows == shape["vocab_size"]:  # equal rows would tie in every step
            data = case.matrix(rows, 256, format).data.view(np.uint8)
            data = np.hstack([data, blocks(rows, columns, format)[:, data.shape[1] :]])
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[format])

    def add_norm(name: str, count: int) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(count, np.float32))

    tied = shape["tie_word_embeddings"]
    add("token_embd", shape["vocab_size"], width, "Q6_K" if tied else "Q4_K")
    for layer in range(layers):
        finer = "Q6_K" if layer % 2 else "Q4_K"
        for name, count in ("attn_norm", width), ("ffn_norm", width), ("attn_q_norm", size), ("attn_k_norm", size):
            add_norm(f"blk.{layer}.{name}", count)
        add(f"blk.{layer}.attn_q", heads * size, width)
        add(f"blk.{layer}.attn_k", key_heads * size, width)
        add(f"blk.{layer}.attn_v", key_heads * size, width, finer)
        add(f"blk.{layer}.attn_output", width, heads * size)
        add(f"blk.{layer}.ffn_gate", inner, width)
        add(f"blk.{layer}.ffn_up", inner, width)
        add(f"blk.{layer}.ffn_down", width, inner, finer)
    add_norm("output_norm", width)
    if not tied:
        add("output", shape["vocab_size"], width, "Q6_K")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, folder: Path, size: int) -> None:
    known = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*sorted(known, key=known.get), *(f"word{i}" for i in range(len(known), size))])
    writer.add_eos_token_id(2)


def _sized(options: argparse.Namespace, shape: dict[str, Any]) -> dict[str, Any]:
    return shape if options.size == "large" else shape | _TRIAL


def _runs(options: argparse.Namespace) -> list[tuple[Path, str]]:
    large, small = (options.scratch / f"{name}.gguf" for name in _SHAPES)
    exact, fast = options.precisions[0], options.precisions[-1]
    return list(dict.fromkeys([(large, exact), (small, exact), (large, fast), (options.scratch / "F16", fast)]))


def _settings(options: argparse.Namespace, precision: str) -> dict[str, Any]:
    sizes = {"context": 1024, "cache_tokens": 64 * 160, "prefix_cache": False, "speculate": 0}
    return {"device": options.device, "precision": precision, **sizes}


def _bytes_read(path: Path) -> int:
    """For one token. Of embeddings that are not the head too, it reads one row."""
    tensors = read_gguf(path).weights.tensors
    unread = "token_embd.weight" if "output.weight" in tensors else None
    return sum(tensor.data.nbytes for name, tensor in tensors.items() if name != unread)


@cache
def _copy_rate() -> float:
    """Bytes read and written in a second."""
    import torch

    source, target = torch.zeros((2, 2**29), dtype=torch.uint8, device="cuda")

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)
        torch.cuda.synchronize()

    return 20 * 2 * source.nbytes / median_seconds([copy], 3)[0]


def _open_transformers(folder: Path, device: str, precision: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "pad_token_id": 0}

    def generate(prompts: list[list[int]], count: int) -> None:
        ids, lengths = torch.tensor(prompts, device=device), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **lengths).tolist()

    return generate
