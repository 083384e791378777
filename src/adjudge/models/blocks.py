"""Layers that architectures share. Weights go by their checkpoint names."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from adjudge.checkpoint.weights.tensor import Floats, Tensor, Weights
from adjudge.plan.ops import IDS as IDS
from adjudge.plan.ops import Function, Value
from adjudge.plan.trace import Trace

# Activations as transformers' configs name them.
ActivationName = Literal["gelu", "gelu_python", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish", "tanh"]
ACTIVATIONS: dict[ActivationName, Function] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class Scope:
    """A trace, and the weights under one name prefix: `scope / "mlp"` goes down a level."""

    trace: Trace
    weights: Weights
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.prefix + name, *shape)


def linear(scope: Scope, x: Value, width: int, bias: bool = True) -> Value:
    return scope.trace.linear(x, scope.take("weight", width, x.width), scope.take("bias", width) if bias else None)


def layer_norm(scope: Scope, x: Value, bias: bool = True, epsilon: float = 1e-5) -> Value:
    return scope.trace.norm(x, scope.take("weight", x.width), scope.take("bias", x.width) if bias else None, epsilon)


def feed_forward(up: Scope, down: Scope, x: Value, inner: int, function: Function, width: int | None = None) -> Value:
    return linear(down, up.trace.activation(linear(up, x, inner), function), width or x.width)


def rope_table(theta: float, head_size: int, positions: int) -> Tensor:
    return rotations(np.reciprocal(rope_periods(theta, head_size)), positions)


def rope_periods(theta: float, size: int) -> Floats:
    """Positions per radian. These, the frequencies and the angles round to float32 where transformers' do."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.asarray(theta ** exponents.astype(np.float64), np.float32)


def rotations(frequencies: Floats, positions: int, gain: float = 1.0) -> Tensor:
    """[positions, cosines then sines], times `gain`."""
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    cosines, sines = np.split(table, 2, axis=1)
    angles = np.multiply(np.arange(positions, dtype=np.float32)[:, None], frequencies, out=sines)
    np.cos(angles, out=cosines)
    np.sin(angles, out=sines)
    table *= np.float32(gain)
    return Tensor("rope", "F32", table)
