"""Language models that predict the next token, from a transformers folder or a GGUF."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.checkpoint.config import damaged, read_config
from adjudge.checkpoint.location import KEV_HEAD, TRANSFORMERS_CONFIG, Location
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.checkpoint.weights.tensor import Tensor, Weights
from adjudge.errors import CheckpointError
from adjudge.models.architectures import decoder_architectures
from adjudge.models.blocks import rotations
from adjudge.models.decoder_configs import from_gguf, from_json, model_type
from adjudge.models.decoders.blocks import hidden_states, output_weight
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.gguf_names import ROPE_DIVISORS, gguf_name
from adjudge.models.decoders.gguf_tensors import separate_tensors
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Plan, Value
from adjudge.plan.trace import Trace

# What stands for `model.` in a text model, a multimodal one, and the backbones of both, saved without a head.
_PREFIXES = ("model.", "model.language_model.", "", "language_model.")
# Vision, multi-token prediction, tables that older versions of transformers saved, and the scales of FP8 activations.
_UNUSED = ("model.visual.*", "visual.*", "v.*", "mm.*", "mtp.*", "*.rotary_emb.inv_freq", "*.input_scale")


@dataclass(frozen=True, eq=False)
class Decoder:
    config: DecoderConfig
    weights: Weights
    gguf: bool
    readout: tuple[str, ...] = ()  # globs of the tensors that a decision model applies to the hidden states
    causal: bool = True  # otherwise its softmax layers see whole blocks

    def __post_init__(self) -> None:
        """Tracing takes every tensor with the shape that the config implies."""
        self.plan(1, head=self._has_head)
        layer = "blk" if self.gguf else self.stored_name("model.layers")
        extra = range(self.layers, self.layers + self.config.num_nextn_predict_layers)
        self.weights.refuse_leftovers([*_UNUSED, *self.readout, *(f"{layer}.{i}.*" for i in extra)])

    @property
    def architecture(self) -> str:
        """transformers' name for it."""
        return self.config.model_type

    @property
    def vocabulary_size(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    @property
    def parameters(self) -> int:
        return self.weights.parameters

    @property
    def head(self) -> Tensor:
        """[vocabulary, hidden_size]"""
        if not self._has_head:
            raise CheckpointError(
                f"{self.weights.path} is a backbone without a head; if it is Kev's, its {KEV_HEAD} is missing, and "
                "otherwise use the checkpoint that has the language model's head"
            )
        return output_weight(self._scope(1), self.config)

    def plan(self, context: int, head: bool = True) -> Plan:
        """One output: [selected, vocabulary], or the hidden states after the final norm."""
        trace, x = self.backbone(context)
        return trace.plan(trace.linear(x, self.head) if head else x)

    def backbone(self, context: int) -> tuple[Trace, Value]:
        """Return a trace up to the final norm, and the selected tokens' hidden states in it."""
        scope = self._scope(context)
        return scope.trace, hidden_states(scope, self.config)

    def stored_name(self, name: str) -> str:
        """What the file calls the tensor that a text-only model in transformers calls `name`."""
        if self.gguf:
            return gguf_name(self.config.gguf_architecture, name)
        return self._prefix + name.removeprefix("model.") if name.startswith("model.") else name

    @property
    def _has_head(self) -> bool:
        return self._prefix.startswith("model.")

    @cached_property
    def _prefix(self) -> str:
        return next((prefix for prefix in _PREFIXES if f"{prefix}embed_tokens.weight" in self.weights), _PREFIXES[0])

    def _scope(self, context: int) -> DecoderScope:
        rope, size = self.config.rope, self.config.rotary_dim or 0
        frequencies = rope.frequencies(size)
        if self.gguf and ROPE_DIVISORS in self.weights:
            divisors = self.weights.take(ROPE_DIVISORS, size // 2).to_float32()
            if not np.all(divisors > 1e-6):
                raise damaged(self.weights.path, f"{ROPE_DIVISORS} is not all positive")
            frequencies /= divisors
        table = rotations(frequencies, context, rope.gain)
        return DecoderScope(
            Trace(), self.weights, stored_name=self.stored_name, gguf=self.gguf, rope=table, causal=self.causal
        )


def is_decoder(location: Location) -> bool:
    """Tell whether it is a language model, even of an unknown architecture, which `open_decoder` then names."""
    if location.file:
        return True
    try:
        settings = read_config(location.folder / TRANSFORMERS_CONFIG, dict[str, Any])
    except CheckpointError:
        return False
    classes = str(settings.get("architectures"))
    causal = "ForCausalLM" in classes or "LMHeadModel" in classes or "text_config" in settings
    return causal or model_type(settings) in decoder_architectures()


def check_decoder_config(folder: Path) -> None:
    from_json(folder / TRANSFORMERS_CONFIG)


def open_decoder(location: Location, causal: bool = True, readout: tuple[str, ...] = ()) -> Decoder:
    """`readout` has globs of the tensors that a GGUF may hold for a decision model's head."""
    if location.file:
        gguf = read_gguf(location.file)
        config = from_gguf(gguf, causal)
        return Decoder(config, separate_tensors(gguf.weights, config), True, readout, causal)
    config = from_json(location.folder / TRANSFORMERS_CONFIG)
    return Decoder(config, open_weights(location.folder), gguf=False, causal=causal)
