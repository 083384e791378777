"""Clef's head: options, and then whole fields, attend to every token of the sequence, and each option gets a logit.

What is computed for each token is part of the decoder's plan. The rest has a row for each option, and runs in NumPy.
Tensors go by llama.cpp's names, in which the routing layers come first and the fields' layers follow.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from adjudge.backends.reference.stateless import FUNCTIONS, softmax
from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.safetensors import read_tensors
from adjudge.checkpoint.weights.tensor import Floats, Tensor, Weights
from adjudge.models.decoders.config import LayerCount
from adjudge.plan.ops import Value
from adjudge.plan.trace import Trace

HEAD_TENSORS = ("decision.*", "dec.blk.*", "token_types.weight")

_EPSILON = 1e-5
_LARGEST_SCALE = 100.0
_PROJECTIONS = ("memory", "question", "option_question", "global", "option_context", "option_lexical")
_NORMS = ("option_summary_norm", "field_norm", "option_norm")
_SCALARS = ("prior_logit_scale", "joint_logit_scale", "residual_gate")

# From the publisher's names to llama.cpp's: outside the layers, and within either kind of layer.
_OUTER_NAMES = {
    **{f"{name}_projection": f"decision.proj_{name}" for name in _PROJECTIONS},
    **{name: f"decision.{name}" for name in ("hidden_norm", *_NORMS)},
    "residual_scorer.0": "decision.scorer",
    "residual_scorer.3": "decision.scorer_out",
    "type_embedding": "token_types",
}
_LAYER_NAMES = {
    "norm1": "attn_norm",
    "self_attn": "attn",
    "self_attn.out_proj": "attn_o",
    "memory_norm": "cross_attn_norm_kv",
    **dict.fromkeys(("query_norm", "norm2"), "cross_attn_norm"),
    **dict.fromkeys(("attention", "multihead_attn"), "cross_attn"),
    **dict.fromkeys(("attention.out_proj", "multihead_attn.out_proj"), "cross_attn_o"),
    **dict.fromkeys(("feedforward_norm", "norm3"), "ffn_norm"),
    **dict.fromkeys(("feedforward.0", "linear1"), "ffn_up"),
    **dict.fromkeys(("feedforward.3", "linear2"), "ffn_down"),
}
_PARTS = re.compile(r"(?:(evidence_layers|layers)\.(\d{1,4})\.)?(.+)\.(in_proj_)?(weight|bias)")


class ClefHeadConfig(msgspec.Struct, forbid_unknown_fields=True):
    hidden_size: Size
    width: Size
    routing_layers: LayerCount
    layers: LayerCount
    heads: Size
    feedforward: Size
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError("width is not a multiple of heads")

    @classmethod
    def from_gguf(cls, stated: Mapping[str, Any], weights: Weights) -> Self:
        """`stated` is llama.cpp's metadata of the head, which leaves the sizes to the tensors."""
        memory, up = (weights.tensors.get(f"{name}.weight") for name in ("decision.proj_memory", "dec.blk.0.ffn_up"))
        if memory is None or up is None:
            raise ValueError("its head is missing")
        sizes = {"width": memory.shape[0], "hidden_size": memory.shape[-1], "feedforward": up.shape[0]}
        keys = {"routing_layers": "routing_block_count", "layers": "block_count", "heads": "head_count"}
        return msgspec.convert(sizes | {field: stated.get(key) for field, key in keys.items()}, cls)


class SchemaField(NamedTuple):
    """One question, by the tokens of its instructions and of each option."""

    kind: int  # its row of the type embeddings
    instructions: slice
    options: list[slice]


class ClefHead:
    def __init__(self, config: ClefHeadConfig, weights: Weights) -> None:
        self.config = config
        self.tensors = {name: weights.take(name, *shape) for name, shape in _shapes(config).items()}
        weights.refuse_leftovers(unused=["blk.*", "token_embd.*", "output*"])  # a GGUF holds the decoder too

    def trace(self, trace: Trace, hidden: Value) -> Value:
        """Return each token's normalised hidden state, and beside it the memory that the head attends to."""
        weight, bias = (self.tensors[f"decision.hidden_norm.{part}"] for part in ("weight", "bias"))
        x = trace.norm(hidden, weight, bias, _EPSILON)
        memory = trace.linear(x, self.tensors["decision.proj_memory.weight"])
        return trace.gather_columns(np.arange(x.width + memory.width), x, memory)

    def logits(self, outputs: Floats, listed: int, fields: Sequence[SchemaField], lexical: Floats) -> Floats:
        """Return a logit for each option of each field in turn.

        The fields' spans lie in the last `listed` rows of `outputs`. `lexical` has, for each option, the mean of the
        language model's head over its tokens.
        """
        config = self.config
        x, memory = outputs[-listed:, : config.hidden_size], np.ascontiguousarray(outputs[:, config.hidden_size :])
        owners = np.repeat(np.arange(len(fields)), [len(field.options) for field in fields])
        questions = np.array([x[field.instructions].mean(axis=0) for field in fields])
        contexts = np.array([x[span].mean(axis=0) for field in fields for span in field.options])

        options = self._project("option_context", contexts) + self._project("option_lexical", lexical)
        options += self._project("option_question", questions)[owners]
        for layer in range(config.routing_layers):
            options = self._layer(layer, options, self._norm(f"dec.blk.{layer}.cross_attn_norm_kv", memory))

        asked = self._project("question", questions)
        owned = [options[owners == index] for index in range(len(fields))]
        scale = config.width**-0.5
        summaries = np.array([softmax(own @ query * scale) @ own for own, query in zip(owned, asked, strict=True)])
        states = asked + self._norm("decision.option_summary_norm", summaries) + self._project("global", x[-1])
        states += self._floats["token_types.weight"][[field.kind for field in fields]]
        for layer in range(config.routing_layers, config.routing_layers + config.layers):
            normed = self._norm(f"dec.blk.{layer}.attn_norm", states)
            states = self._layer(layer, states + self._attend(f"dec.blk.{layer}.attn", normed, normed), memory)

        field, option = self._norm("decision.field_norm", states)[owners], self._norm("decision.option_norm", options)
        features = np.concatenate([field, option, field * option, np.abs(field - option)], axis=1)
        residual = self._linear("decision.scorer_out", _gelu(self._linear("decision.scorer", features)))[:, 0]
        prior_scale, joint_scale, gate = self._floats["decision.scales"]
        prior = prior_scale * _cosines(lexical, (questions + x[-1])[owners])
        return np.asarray(prior + gate * (joint_scale * _cosines(field, option) + residual))

    @cached_property
    def _floats(self) -> dict[str, Floats]:
        return {name: tensor.to_float32() for name, tensor in self.tensors.items()}

    def _layer(self, layer: int, x: Floats, memory: Floats) -> Floats:
        """Cross-attention and an MLP, each after a norm."""
        name = f"dec.blk.{layer}"
        x = x + self._attend(f"{name}.cross_attn", self._norm(f"{name}.cross_attn_norm", x), memory)
        inner = _gelu(self._linear(f"{name}.ffn_up", self._norm(f"{name}.ffn_norm", x)))
        return x + self._linear(f"{name}.ffn_down", inner)

    def _attend(self, name: str, x: Floats, memory: Floats) -> Floats:
        """The matrices of keys and values meet the few queries and their results, and not the many tokens.

        The keys' bias adds the same to all of a query's scores, so it is left out.
        """
        heads, floats = self.config.heads, self._floats
        queries = self._linear(f"{name}_q", x) * (self.config.width // heads) ** -0.5
        keys, values = (np.split(floats[f"{name}_{part}.weight"], heads) for part in "kv")
        mixed = [
            softmax(query @ key @ memory.T) @ memory @ value.T
            for query, key, value in zip(np.split(queries, heads, axis=1), keys, values, strict=True)
        ]
        return self._linear(f"{name}_o", np.concatenate(mixed, axis=1, dtype=np.float32) + floats[f"{name}_v.bias"])

    def _project(self, name: str, x: Floats) -> Floats:
        return x @ self._floats[f"decision.proj_{name}.weight"].T

    def _linear(self, name: str, x: Floats) -> Floats:
        return x @ self._floats[f"{name}.weight"].T + self._floats[f"{name}.bias"]

    def _norm(self, name: str, x: Floats) -> Floats:
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + _EPSILON)
        return np.asarray(x * self._floats[f"{name}.weight"] + self._floats[f"{name}.bias"])


def read_head_tensors(path: Path, config: ClefHeadConfig) -> Weights:
    """Return the publisher's tensors under llama.cpp's names. Raise for one that has no such name."""
    stored = Weights(path, read_tensors(path))
    prior, joint, gate = (float(np.ravel(stored.take(name).to_float32())[0]) for name in _SCALARS)
    scales = [*np.exp(np.minimum([prior, joint], math.log(_LARGEST_SCALE))), (1 + math.tanh(gate / 2)) / 2]
    tensors = {"decision.scales": Tensor("decision.scales", "F32", np.array(scales, np.float32))}
    for name, tensor in stored.tensors.items():
        parts = _PARTS.fullmatch(name)
        if not parts or parts[3] not in (_LAYER_NAMES if parts[1] else _OUTER_NAMES):
            continue
        stored.take(name, *tensor.shape)
        kind, layer, stem, fused, suffix = parts.groups()
        if not kind:
            tensors[f"{_OUTER_NAMES[stem]}.{suffix}"] = tensor
            continue
        prefix = f"dec.blk.{int(layer) + config.routing_layers * (kind == 'layers')}.{_LAYER_NAMES[stem]}"
        if fused:
            stored.take(name, 3 * config.width, *[config.width] * (suffix == "weight"))
            for index, part in enumerate("qkv"):
                tensors[f"{prefix}_{part}.{suffix}"] = tensor[index * config.width : (index + 1) * config.width]
        else:
            tensors[f"{prefix}.{suffix}"] = tensor
    stored.refuse_leftovers()
    return Weights(path, tensors)


def _shapes(config: ClefHeadConfig) -> dict[str, tuple[int, ...]]:
    width, inner = config.width, config.feedforward
    biased: dict[str, tuple[int, ...]] = {f"decision.{name}": (width,) for name in _NORMS}
    biased |= {"decision.hidden_norm": (config.hidden_size,)}
    biased |= {"decision.scorer": (width, 4 * width), "decision.scorer_out": (1, width)}
    for layer in range(config.routing_layers + config.layers):
        routes = layer < config.routing_layers
        own: dict[str, tuple[int, ...]] = {"ffn_up": (inner, width), "ffn_down": (width, inner)}
        own |= dict.fromkeys(("cross_attn_norm", "ffn_norm", "cross_attn_norm_kv" if routes else "attn_norm"), (width,))
        for attention in ["cross_attn"] if routes else ["attn", "cross_attn"]:
            own |= {f"{attention}_{part}": (width, width) for part in "qkvo"}
        biased |= {f"dec.blk.{layer}.{name}": shape for name, shape in own.items()}
    shapes: dict[str, tuple[int, ...]] = {"decision.scales": (3,), "token_types.weight": (3, width)}
    shapes |= {f"decision.proj_{name}.weight": (width, config.hidden_size) for name in _PROJECTIONS}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _gelu(x: Floats) -> Floats:
    return FUNCTIONS["gelu"](x.astype(np.float64)).astype(np.float32)


def _cosines(left: Floats, right: Floats) -> Floats:
    lengths = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return np.asarray((left * right).sum(axis=1) / np.maximum(lengths, 1e-12))
