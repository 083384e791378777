"""A decoder's tensors under the names, and in the layouts, that llama.cpp expects."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.adapter import Merged, bare_name
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.checkpoint.weights.writing import row_runs
from adjudge.models.blocks import rope_periods
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.deepseek_v3 import DeepseekV3
from adjudge.models.decoders.gguf_names import ROPE_DIVISORS, gguf_name
from adjudge.models.decoders.qwen3_5 import Qwen35, Qwen35Moe

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")

Order = NDArray[np.intp]


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    pieces: Iterable[Floats]  # whole rows, in order. Each is computed when it is reached, once
    quantized: bool = True  # whether it may be


def gguf_tensors(config: DecoderConfig, weights: Merged) -> Iterator[Output]:
    if config.rope.rope_type == "llama3":
        size, theta = config.rotary_dim or 0, config.rope.rope_theta or 0
        divisors = np.asarray(1 / rope_periods(theta, size) / config.rope.frequencies(size), np.float32)
        yield Output(ROPE_DIVISORS, divisors.shape, [divisors])
    stacks: dict[str, dict[int, str]] = {}
    for stored in sorted(weights.tensors, key=_by_numbers):
        name = ("model." * (not stored.startswith("lm_head.")) + bare_name(stored)).replace("block_sparse_moe", "mlp")
        layer = _LAYER.match(name)
        if layer and int(layer[1]) >= config.num_hidden_layers:
            continue
        expert = _EXPERT.fullmatch(name)
        if expert:
            stacks.setdefault(f"{expert[1]}.{_EXPERT_PARTS.get(expert[3], expert[3])}", {})[int(expert[2])] = stored
        elif _is_used(config, name):
            yield from _outputs(config, weights, name, stored)
    for name, experts in stacks.items():
        yield _stack(gguf_name(config.gguf_architecture, name), weights, [experts[i] for i in sorted(experts)])


def _by_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def _is_used(config: DecoderConfig, name: str) -> bool:
    """Opening the decoder has refused every stranger but those that it ignores, such as a vision tower."""
    try:
        return bool(gguf_name(config.gguf_architecture, name))
    except KeyError:
        return False


def _stack(name: str, weights: Merged, experts: list[str]) -> Output:
    shape = weights.tensors[experts[0]].shape
    return Output(
        name, (len(experts), *shape), (weights.rows(each, run) for each in experts for run in row_runs(shape))
    )


def _outputs(config: DecoderConfig, weights: Merged, name: str, stored: str) -> Iterator[Output]:
    shape = weights.tensors[stored].shape

    def output(name: str, shape: tuple[int, ...], change: Callable[[Floats], Any], rows: Order | None = None) -> Output:
        """`rows` has the source's rows for each index of the output's first axis. `change` gets a run of those."""
        runs = row_runs(shape)
        pieces = (change(weights.rows(stored, run if rows is None else rows[run].ravel())) for run in runs)
        return Output(gguf_name(config.gguf_architecture, name), shape, pieces)

    if name.endswith("experts.gate_up_proj"):
        half = (shape[0], shape[1] // 2, shape[2])
        yield output(name.replace("gate_up", "gate"), half, lambda both: both[:, : half[1]])
        yield output(name.replace("gate_up", "up"), half, lambda both: both[:, half[1] :])
    elif name.endswith("kv_b_proj.weight") and isinstance(config, DeepseekV3):
        heads, plain, rank = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank
        keys, values = np.split(np.arange(shape[0]).reshape(heads, -1), [plain], axis=1)
        yield output(name.replace("kv_b", "k_b"), (heads, rank, plain), lambda k: k.reshape(-1, plain, rank).mT, keys)
        yield output(name.replace("kv_b", "v_b"), (heads, config.v_head_dim, rank), np.asarray, values)
    elif ".linear_attn." in name and isinstance(config, Qwen35 | Qwen35Moe):
        if name.endswith("out_proj.weight"):
            yield output(name, shape, lambda values: values[:, _value_order(config, shape[1])])
        else:
            rows = None if name.endswith("norm.weight") else _value_order(config, shape[0])
            change = (lambda log: -np.exp(log)) if name.endswith("A_log") else np.asarray
            yield output(name, (shape[0], shape[-1]) if "conv1d" in name else shape, change, rows)
    elif name.endswith("norm.weight") and config.norms_add_one:
        yield output(name, shape, lambda weight: 1 + weight)
    elif config.gguf_architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
        # RoPE pairs a head's two halves in transformers, and neighbours here.
        yield output(name, shape, np.asarray, np.arange(shape[0]).reshape(-1, 2, config.head_size // 2).mT.ravel())
    else:
        yield output(name, shape, np.asarray)


def _value_order(config: Qwen35 | Qwen35Moe, size: int) -> Order:
    """For an axis that ends with the value heads: those that share a key head go from one run to one in each round."""
    heads = config.linear_num_value_heads
    width = 1 if size == heads else config.linear_value_head_dim
    order = np.arange(size)
    values = order[size - heads * width :]
    values[:] = values.reshape(config.linear_num_key_heads, -1, width).swapaxes(0, 1).flatten()
    return order
