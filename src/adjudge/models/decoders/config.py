"""The settings that all decoders have, under transformers' names. An architecture is a subclass."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from adjudge.checkpoint.config import Positive, Size
from adjudge.models.decoders.rope import RopeConfig, Theta, _Fraction
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value

# Sizes that work is done for before any tensor's shape confirms them. Each is far above any published model's.
Layers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
LayerCount = Annotated[int, msgspec.Meta(ge=0, le=1024)]
HeadSize = Annotated[int, msgspec.Meta(ge=1, le=4096)]

_MOST_POSITIONS = 2**24


class _Quantization(msgspec.Struct):
    quant_method: str = "fp8"

    def __post_init__(self) -> None:
        if self.quant_method not in ("fp8", "fbgemm_fp8", "compressed-tensors"):
            raise ValueError(f"{self.quant_method[:20]!r} weights are not supported; use FP8, or a GGUF of the model")


class DecoderConfig(msgspec.Struct, kw_only=True):
    """A field with one possible value is a setting that other programs act on, and that this architecture refuses."""

    model_type: ClassVar[str]
    gguf_architecture: ClassVar[str]
    partial_rope: ClassVar[bool] = False  # whether a part of each head may stay unrotated
    norms_add_one: ClassVar[bool] = False  # whether transformers scales by 1 + weight. A GGUF stores the sum

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    max_position_embeddings: Size = 32768
    num_nextn_predict_layers: LayerCount = 0  # after the others, for speculative decoding only
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig | None = None
    rope_scaling: RopeConfig | None = None
    rope_theta: Theta = 10000.0
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: _Fraction | None = None
    rotary_dim: HeadSize | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: bool | None = None
    quantization_config: _Quantization | None = None

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        rope = self.rope_parameters = self.rope_scaling or self.rope_parameters or RopeConfig()
        rope.rope_theta = rope.rope_theta or self.rope_theta
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings
        rope.original_max_position_embeddings = original or self.max_position_embeddings
        share = rope.partial_rotary_factor or self.partial_rotary_factor
        self.rotary_dim = int(self.head_dim * share) if share else self.rotary_dim or self.head_dim
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        whole = self.partial_rope or self.rotary_dim == self.head_dim
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= min(self.head_dim, 4096) or not whole:
            raise ValueError(f"RoPE cannot rotate {self.rotary_dim} of a head's {self.head_dim} values in this model")
        if self.is_causal is False:
            raise ValueError("is_causal is false, and attention must be causal")

    @property
    def key_heads(self) -> int:
        assert self.num_key_value_heads
        return self.num_key_value_heads

    @property
    def head_size(self) -> int:
        assert self.head_dim
        return self.head_dim

    @property
    def rope(self) -> RopeConfig:
        assert self.rope_parameters
        return self.rope_parameters

    @property
    def max_positions(self) -> int:
        """Publishers tell users to add YaRN to a config, and to leave max_position_embeddings as it is."""
        rope = self.rope
        stretched = (rope.factor or 0) * (rope.original_max_position_embeddings or 0) if rope.rope_type == "yarn" else 0
        return min(max(self.max_position_embeddings, int(stretched)), _MOST_POSITIONS)

    @classmethod
    def adapt_gguf(cls, settings: dict[str, Any]) -> None:
        """Rewrite what GGUF metadata states in other terms than transformers' config."""

    def fused_in_gguf(self, layer: int) -> dict[str, dict[str, int]]:
        """The tensors that a GGUF may hold in place of several, each with its parts and their numbers of rows."""
        keys = self.key_heads * self.head_size
        return {"attn_qkv": {"attn_q": self.num_attention_heads * self.head_size, "attn_k": keys, "attn_v": keys}}

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        """The half of a layer in which tokens meet. It returns `scope.needed_rows`."""
        raise NotImplementedError

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        raise NotImplementedError
