"""RoPE's scalings for long contexts: linear, Llama 3's and YaRN."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.models.blocks import rope_periods

RopeType = Literal["default", "linear", "llama3", "yarn"]
Theta = Annotated[float, msgspec.Meta(gt=1, le=1e30)]
Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
_Weight = Annotated[float, msgspec.Meta(ge=0, le=100)]


class RopeConfig(msgspec.Struct, forbid_unknown_fields=True):
    """`rope_parameters` of transformers 5, or `rope_scaling` of transformers 4."""

    rope_type: RopeType | None = None
    type: RopeType = "default"  # the older name
    rope_theta: Theta | None = None
    partial_rotary_factor: _Fraction | None = None
    factor: Factor | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Factor = 1.0
    high_freq_factor: Factor = 4.0
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    truncate: bool = True
    extrapolation_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    attention_factor: Factor | None = None  # takes the place of YaRN's own gain
    attn_factor: Factor = 1.0  # multiplies the gain
    mscale: _Weight = 0.0
    mscale_all_dim: _Weight = 0.0
    # These describe how the model was trained, or which angles follow an image's axes. Text has one axis.
    finetuned: bool = False
    mrope_section: list[int] | None = None
    mrope_interleaved: bool = False

    def __post_init__(self) -> None:
        self.rope_type = self.rope_type or self.type
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"{self.rope_type} RoPE scaling needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor is not above low_freq_factor")

    def frequencies(self, size: int) -> Floats:
        """Radians per position, for each pair of `size` rotated components."""
        assert self.rope_theta and self.original_max_position_embeddings
        periods, factor = rope_periods(self.rope_theta, size), self.factor or 1.0
        plain: Floats = np.reciprocal(periods)
        match self.rope_type:
            case "linear":
                return np.asarray(plain / factor)
            case "llama3":
                turns = 1 / (1 / plain * math.tau) * self.original_max_position_embeddings  # rounds as torch does
                kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
                return np.asarray((1 - kept) * plain / factor + kept * plain)
            case "yarn":
                kept = np.subtract(1, self._yarn_ramp(size, self.rope_theta, self.original_max_position_embeddings))
                return np.asarray(1 / (factor * periods) * (1 - kept) + plain * kept)
        return plain

    @property
    def gain(self) -> float:
        """What cosines and sines are multiplied by."""
        if self.rope_type != "yarn":
            return self.attn_factor
        stated = self.mscale and self.mscale_all_dim
        own = self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim) if stated else self.yarn_gain(1)
        return self.attn_factor * (self.attention_factor or own)

    def yarn_gain(self, weight: float) -> float:
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * weight * math.log(max(self.factor or 1, 1))

    def _yarn_ramp(self, size: int, theta: float, positions: int) -> Floats:
        """0 for the pairs that turn `beta_fast` times in the original context, rising to 1 at `beta_slow` times."""
        low, high = (
            size * math.log(positions / (turns * math.tau)) / (2 * math.log(theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        return np.clip((np.arange(size // 2, dtype=np.float32) - float(low)) / float(high - low or 0.001), 0, 1)
