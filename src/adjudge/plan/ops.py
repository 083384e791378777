"""The ops of a plan. `backends/reference/` defines what each one computes."""

import math
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Tensor

Function = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh", "sigmoid"]

POSITIONS = "positions"  # the one input that every plan has
IDS = "ids"
GROUPS = "groups"


class RowKind(IntEnum):
    """What a buffer has one row for."""

    TOKENS = 0
    SELECTED = 1  # the tokens whose results are read


@dataclass(frozen=True)
class Value:
    """A float32 matrix [rows of its kind, width]: a run of columns of a buffer. One op writes each buffer, whole."""

    buffer: int
    rows: RowKind
    width: int
    column: int = 0

    def split(self, parts: int) -> list["Value"]:
        """Equal runs of columns, as views."""
        width = self.width // parts
        return [self.columns(i * width, width) for i in range(parts)]

    def columns(self, start: int, width: int) -> "Value":
        assert 0 <= start <= start + width <= self.width
        return Value(self.buffer, self.rows, width, self.column + start)


@dataclass(frozen=True, eq=False)
class Op:
    out: Value

    @property
    def operands(self) -> list[Value]:
        return [item for item in self._arguments() if isinstance(item, Value)]

    @property
    def tensors(self) -> list[Tensor]:
        groups = (item if isinstance(item, tuple) else (item,) for item in self._arguments())
        return [item for group in groups for item in group if isinstance(item, Tensor)]

    def _arguments(self) -> list[object]:
        return [getattr(self, field.name) for field in fields(self)[1:]]


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """scale * table[the batch's input named `source`]"""

    table: Tensor
    source: str
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class GatherRows(Op):
    """The selected rows of x."""

    x: Value


@dataclass(frozen=True, eq=False)
class MeanRows(Op):
    """For each selected row, the mean of x over its sequence."""

    x: Value


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """function(x weight' + bias) * (x gate' + gate_bias) + residual, where all but x and weight are optional."""

    x: Value
    weight: Tensor
    bias: Tensor | None = None
    function: Function | None = None
    gate: Tensor | None = None
    gate_bias: Tensor | None = None
    residual: Value | None = None


@dataclass(frozen=True, eq=False)
class HeadLinear(Op):
    """x and the rows of `weight` are each cut into `heads` equal runs, and each run of x meets its own rows."""

    x: Value
    weight: Tensor
    heads: int


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """LayerNorm, or RMSNorm unless `centered`, over each run of columns as long as `weight`: a row, or a head."""

    x: Value
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool = True


@dataclass(frozen=True, eq=False)
class GatherColumns(Op):
    """Column j is column index[j] of x and y side by side."""

    x: Value
    y: Value | None
    index: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Add(Op):
    x: Value
    y: Value


@dataclass(frozen=True, eq=False)
class Mul(Op):
    x: Value
    y: Value


@dataclass(frozen=True, eq=False)
class Activation(Op):
    x: Value
    function: Function


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotate the first n components of each head, where `table` is [position, n / 2 cosines then n / 2 sines].

    Angle j turns components j and j + n / 2, or, if `interleaved`, 2j and 2j + 1. The other components are copied.
    """

    x: Value
    table: Tensor
    head_size: int
    interleaved: bool = False


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Softmax attention within each sequence, scaled by `scale`. Queries may be the selected rows alone.

    A query sees the keys whose position is at most `window` away and, if `causal`, not after its own.
    If `grouped`, tokens of two different non-zero groups do not see each other.

    With `buckets`, scores depend on the distance d, the query's position less the key's, clamped to +-reach. With
    b = buckets[reach + d], a head's score is (q k + q position_keys[b] + k position_queries[b]) * scale + bias[b], and
    each of the three tensors is optional.
    """

    query: Value
    key: Value
    value: Value
    head_size: int
    window: int | None = None
    causal: bool = False
    grouped: bool = False
    buckets: NDArray[np.int32] | None = None  # [2 * reach + 1]
    bias: Tensor | None = None  # [buckets, heads]
    position_keys: Tensor | None = None  # [buckets, width], in F32 like the next
    position_queries: Tensor | None = None

    @property
    def scale(self) -> float:
        """One over the root of the number of products that are summed in a score."""
        terms = 1 + (self.position_keys is not None) + (self.position_queries is not None)
        return 1 / math.sqrt(terms * self.head_size)


@dataclass(frozen=True, eq=False)
class CachedAttention(Op):
    """Write the keys and values to each sequence's pages, then attend to all that those pages hold.

    Queries may be the selected rows alone. A run of consecutive query heads shares each key head. A value head may be
    another size than a key head. A query sees the keys that are at most `window` positions behind it.
    Unless `causal`, it also sees the rest of its chunk, so a chunk is a block of a block-bidirectional mask.
    """

    query: Value
    key: Value
    value: Value
    head_size: int
    scale: float
    window: int | None = None  # only if causal
    causal: bool = True

    @property
    def key_heads(self) -> int:
        return self.key.width // self.head_size

    @property
    def value_size(self) -> int:
        return self.value.width // self.key_heads


@dataclass(frozen=True, eq=False)
class CausalConv(Op):
    """silu(the sum over t of weight[:, t] * x[position - (taps - 1) + t]), where `weight` is [channels, taps].

    A sequence's slot holds its last taps - 1 rows of x. Before position 0 they are zero.
    """

    x: Value
    weight: Tensor

    @property
    def state_floats(self) -> int:
        return (self.weight.shape[1] - 1) * self.x.width


@dataclass(frozen=True, eq=False)
class GatedDelta(Op):
    """The gated delta rule. x is queries, keys and values side by side; a and b have a column for each value head.

    With q and k of unit length (1e-6 under the root), and a state S [key_size, value_size] for each value head:
    S *= exp(rate * softplus(a + a_bias)); S += k (sigmoid(b) (v - S'k))'; out = S'q / sqrt(key_size).
    A sequence's slot holds S, which is zero at position 0. Value head j reads key head j mod key_heads if `tiled`,
    and otherwise runs of consecutive value heads share one.
    """

    x: Value
    a: Value
    b: Value
    rate: Tensor  # [value heads], negative
    a_bias: Tensor
    key_heads: int
    key_size: int
    tiled: bool = False

    @property
    def value_size(self) -> int:
        return self.out.width // self.a.width

    @property
    def state_floats(self) -> int:
        return self.key_size * self.out.width


@dataclass(frozen=True, eq=False)
class Route(Op):
    """From each row's logits to [the indices of its experts, best first, then their weights].

    Scores are a softmax, or sigmoids. Experts are ranked by score + bias, and the lower index wins a tie. They form
    `groups` equal runs, of which only the `kept_groups` with the largest sum of their two best ranks take part.
    A weight is the score without the bias, over the chosen scores' sum (plus 1e-20) if `normalized`, times `scale`.
    """

    x: Value
    sigmoid: bool = False
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    normalized: bool = True
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """The sum, over the experts e in a row of `routes`, of its weight times (silu(x gate[e]') * (x up[e]')) down[e]'.

    The matrices of one tuple share a shape and a format.
    """

    x: Value
    routes: Value
    gate: tuple[Tensor, ...]
    up: tuple[Tensor, ...]
    down: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    inputs: dict[str, int]  # per-token integer input -> the bound that its values stay below
    prefill_only: bool = False  # a decoder that never takes a token at a step, and so can use GEMMs made for many

    def flops(self, tokens: int, selected: int) -> int:
        """The floating-point operations in the GEMMs of a batch. Attention is left out."""
        rows = {RowKind.TOKENS: tokens, RowKind.SELECTED: selected}
        return sum(2 * rows[op.out.rows] * weight.size for op in self.ops for weight in multiplied_weights(op))


def multiplied_weights(op: Op) -> list[Tensor]:
    """The matrices that one row is multiplied by. The first experts stand for the chosen ones."""
    match op:
        case Linear():
            return [op.weight] if op.gate is None else [op.weight, op.gate]
        case HeadLinear():
            return [op.weight]
        case Experts():
            return [matrix for stack in (op.gate, op.up, op.down) for matrix in stack[: op.routes.width // 2]]
    return []
