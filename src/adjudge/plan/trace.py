"""Recording a model's forward pass as a plan. The shape checks here are what keeps kernels in bounds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import CheckpointError
from adjudge.plan import ops
from adjudge.plan.fusion import fuse
from adjudge.plan.ops import GROUPS, POSITIONS, Function, Plan, RowKind, Value

_UNBOUNDED = 2**24  # integers below this are exact in float32, in which kernels may compare them
_MOST_TAPS = 8


class Trace:
    def __init__(self) -> None:
        self._ops: list[ops.Op] = []
        self._inputs = {POSITIONS: _UNBOUNDED}

    def plan(self, *outputs: Value, fused: bool = True) -> Plan:
        plan = Plan(tuple(self._ops), outputs, dict(self._inputs))
        return fuse(plan) if fused else plan

    def embed(self, table: Tensor, source: str, scale: float = 1.0) -> Value:
        self._bound(source, table.shape[0])
        return self._record(ops.Embed(self._new(RowKind.TOKENS, table.shape[1]), table, source, scale))

    def gather_rows(self, x: Value) -> Value:
        _require(x.rows is RowKind.TOKENS, "rows can be selected only once")
        return self._record(ops.GatherRows(self._new(RowKind.SELECTED, x.width), x))

    def mean_rows(self, x: Value) -> Value:
        _require(x.rows is RowKind.TOKENS, "a mean needs every token")
        return self._record(ops.MeanRows(self._new(RowKind.SELECTED, x.width), x))

    def linear(self, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
        _require(weight.shape[1:] == (x.width,), f"{weight.name} does not take {x.width} inputs")
        _require(bias is None or bias.shape == weight.shape[:1], f"the bias of {weight.name} has another size")
        return self._record(ops.Linear(self._new(x.rows, weight.shape[0]), x, weight, bias))

    def head_linear(self, x: Value, weight: Tensor, heads: int) -> Value:
        rows, columns = weight.shape
        _require(rows % heads == 0 and columns * heads == x.width, f"{weight.name} does not fit {heads} heads")
        return self._record(ops.HeadLinear(self._new(x.rows, rows), x, weight, heads))

    def gather_columns(self, index: ArrayLike, x: Value, y: Value | None = None) -> Value:
        columns = np.array(index, np.int32).reshape(-1)
        out = self._new(x.rows, len(columns))
        _require(y is None or y.rows is x.rows, "two operands differ in shape")
        _require(0 <= columns.min() <= columns.max() < x.width + (y.width if y else 0), "a column is out of range")
        return self._record(ops.GatherColumns(out, x, y, columns))

    def norm(self, x: Value, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool = True) -> Value:
        fits = len(weight.shape) == 1 and weight.size > 0 and x.width % weight.size == 0
        _require(fits, f"{weight.name} does not have {x.width} values")
        _require(bias is None or bias.shape == weight.shape, f"the bias of {weight.name} has another size")
        return self._record(ops.Norm(self._like(x), x, weight, bias, epsilon, centered))

    def add(self, x: Value, y: Value) -> Value:
        return self._record(ops.Add(self._like(x, y), x, y))

    def mul(self, x: Value, y: Value) -> Value:
        return self._record(ops.Mul(self._like(x, y), x, y))

    def activation(self, x: Value, function: Function) -> Value:
        return self._record(ops.Activation(self._like(x), x, function))

    def rope(self, x: Value, table: Tensor, head_size: int | None = None, interleaved: bool = False) -> Value:
        positions, rotated = table.shape
        head_size = head_size or rotated
        _require(x.rows is RowKind.TOKENS, "RoPE needs every token")
        fits = rotated % 2 == 0 and 0 < rotated <= head_size and x.width % head_size == 0
        _require(fits, f"RoPE cannot rotate heads of size {head_size}")
        self._bound(POSITIONS, positions)
        return self._record(ops.Rope(self._like(x), x, table, head_size, interleaved))

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        heads: int,
        window: int | None = None,
        causal: bool = False,
        grouped: bool = False,
        *,
        buckets: NDArray[np.int32] | None = None,
        bias: Tensor | None = None,
        position_keys: Tensor | None = None,
        position_queries: Tensor | None = None,
    ) -> Value:
        _require(query.width % heads == 0, f"a width of {query.width} does not divide into {heads} heads")
        _require(query.width == key.width == value.width, "queries, keys and values differ in width")
        _require(key.rows is value.rows is RowKind.TOKENS, "attention needs every token's key and value")
        if grouped:
            self._bound(GROUPS, _UNBOUNDED)
        for table, width in (bias, heads), (position_keys, query.width), (position_queries, query.width):
            if table is not None:
                assert buckets is not None and len(buckets) % 2 and (table is bias or table.format == "F32")
                fits = table.shape[1:] == (width,) and 0 <= buckets.min() <= buckets.max() < table.shape[0]
                _require(fits, f"{table.name} does not have a row for each distance")
        op = ops.Attention(self._like(query), query, key, value, query.width // heads, window, causal, grouped, buckets)
        return self._record(replace(op, bias=bias, position_keys=position_keys, position_queries=position_queries))

    def cached_attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        head_size: int,
        scale: float,
        window: int | None = None,
        causal: bool = True,
    ) -> Value:
        _require(key.rows is value.rows is RowKind.TOKENS, "attention needs every token's key and value")
        _require(key.width % head_size == 0 and query.width % key.width == 0, "query heads do not share keys evenly")
        _require(value.width % (key.width // head_size) == 0, "keys and values differ in their number of heads")
        _require(window is None or 0 <= window < _UNBOUNDED, "the attention window is out of range")
        _require(causal or window is None, "bidirectional attention cannot have a window")
        out = self._new(query.rows, query.width // key.width * value.width)
        return self._record(ops.CachedAttention(out, query, key, value, head_size, scale, window, causal))

    def causal_conv(self, x: Value, weight: Tensor) -> Value:
        _require(x.rows is RowKind.TOKENS, "a convolution needs every token")
        fits = len(weight.shape) == 2 and weight.shape[0] == x.width and 2 <= weight.shape[1] <= _MOST_TAPS
        _require(fits, f"{weight.name} is not 2 to {_MOST_TAPS} taps for {x.width} channels")
        return self._record(ops.CausalConv(self._like(x), x, weight))

    def gated_delta(
        self, x: Value, a: Value, b: Value, rate: Tensor, a_bias: Tensor, key_heads: int, key_size: int, tiled: bool
    ) -> Value:
        _require(x.rows is a.rows is b.rows is RowKind.TOKENS, "the delta rule needs every token")
        out, heads = self._new(x.rows, x.width - 2 * key_heads * key_size), a.width
        _require(rate.shape == a_bias.shape == (b.width,) == (heads,), "the delta rule's gates differ in size")
        _require(heads % key_heads == 0 and out.width % heads == 0, "value heads do not share keys evenly")
        return self._record(ops.GatedDelta(out, x, a, b, rate, a_bias, key_heads, key_size, tiled))

    def route(
        self,
        logits: Value,
        chosen: int,
        *,
        sigmoid: bool = False,
        bias: Tensor | None = None,
        groups: int = 1,
        kept_groups: int = 1,
        normalized: bool = True,
        scale: float = 1.0,
    ) -> Value:
        size, rest = divmod(logits.width, groups)
        _require(not rest and 1 <= kept_groups <= groups and (groups == 1 or size > 1), "experts do not form groups")
        _require(chosen <= size * kept_groups, f"there are too few experts to choose {chosen}")
        _require(bias is None or bias.shape == (logits.width,), "the router's bias has another size")
        out = self._new(logits.rows, 2 * chosen)
        return self._record(ops.Route(out, logits, sigmoid, bias, groups, kept_groups, normalized, scale))

    def experts(
        self, x: Value, routes: Value, gate: Sequence[Tensor], up: Sequence[Tensor], down: Sequence[Tensor]
    ) -> Value:
        router = self._ops[routes.buffer]
        assert isinstance(router, ops.Route) and router.out == routes and routes.rows is x.rows
        _require(router.x.width == len(gate) == len(up) == len(down), "the router has another number of experts")
        inner = gate[0].shape[0]
        for stack, shape in (gate, (inner, x.width)), (up, (inner, x.width)), (down, (x.width, inner)):
            for matrix in stack:
                _require((matrix.shape, matrix.format) == (shape, stack[0].format), f"{matrix.name} is unlike the rest")
        return self._record(ops.Experts(self._like(x), x, routes, tuple(gate), tuple(up), tuple(down)))

    def _new(self, rows: RowKind, width: int) -> Value:
        _require(width > 0, "a layer has no outputs")
        return Value(len(self._ops), rows, width)

    def _like(self, x: Value, *others: Value) -> Value:
        _require(all((y.rows, y.width) == (x.rows, x.width) for y in others), "two operands differ in shape")
        return self._new(x.rows, x.width)

    def _record(self, op: ops.Op) -> Value:
        self._ops.append(op)
        return op.out

    def _bound(self, source: str, limit: int) -> None:
        self._inputs[source] = min(limit, self._inputs.get(source, limit))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the checkpoint's shapes do not fit together: {problem}")
