"""A plan as a MIL program, the form that Core ML compiles.

The program has one input, int32 [channels, length], because Core ML before macOS 15 lets only one input have several
shapes. No op depends on the length, so one function and one copy of the weights serve every bucket. Which rows are
selected is not an input: every token gets a row of each output, and the caller picks.

In `fp16`, matrix products and attention are float16. The residual stream and the norms stay float32, since ModernBERT
has values there whose squares float16 cannot hold.
"""

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types

from adjudge.backends.coreml.interface import INPUT, SEQUENCES, Description, output_name
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.checkpoint.weights.writing import narrowed
from adjudge.plan import ops
from adjudge.plan.batch import Ints
from adjudge.plan.ops import GROUPS, POSITIONS, Function, Plan, Value

Var = Any  # MIL's value. A matrix is [1, length, width]

_NUMBERS = {"fp32": np.float32, "fp16": np.float16}
_FORMATS = {"fp32": "F32", "fp16": "F16"}
# ModernBERT-base adds up to 39,000 to its residual stream, and float16 ends at 65,504. Such products are computed this
# many times smaller. Its other values stay below 6,000.
_HEADROOM = 8
# Finite, since it is multiplied by zero, and half of float16's range, so that a score can be added to it.
_HIDDEN = -(2.0**15)


def lower(plan: Plan, description: Description) -> Any:
    """`require_encoder` has passed. The ops are those of macOS 12."""
    channels, buckets = description.channels, description.buckets

    def main(tokens: Var) -> list[Var]:
        assert tokens.name == INPUT
        inputs = mb.split(x=tokens, num_splits=len(channels), axis=0)
        lowering = _Lowering(dict(zip(channels, inputs, strict=True)), description.precision)
        for op in plan.ops:
            lowering.add(op)
        results = (lowering.read(value, "fp32") for value in plan.outputs)
        return [mb.identity(x=result, name=output_name(index)) for index, result in enumerate(results)]

    length = get_new_symbol() if len(buckets) > 1 else buckets[0]
    return mb.program([mb.TensorSpec((len(channels), length), types.int32)])(main)


class _Lowering:
    def __init__(self, inputs: dict[str, Var], precision: str) -> None:
        self._inputs = inputs  # [1, length] each
        self._precision = precision
        self._buffers: dict[int, Var] = {}
        # What several ops share is built once.
        self._views: dict[tuple[Value, str], Var] = {}
        self._tables: dict[Tensor, Var] = {}
        self._angles: dict[Tensor, list[Var]] = {}
        self._masks: dict[tuple[int | None, bool, bool], Var] = {}

    def add(self, op: ops.Op) -> None:
        self._buffers[op.out.buffer] = self._compute(op)

    def read(self, value: Value, precision: str) -> Var:
        if (value, precision) not in self._views:
            x = self._buffers[value.buffer]
            if value.width != x.shape[2]:
                begin, end, whole = [0, 0, value.column], [0, 0, value.column + value.width], [True, True, False]
                x = mb.slice_by_index(x=x, begin=begin, end=end, begin_mask=whole, end_mask=whole)
            self._views[value, precision] = _cast(x, precision)
        return self._views[value, precision]

    def _compute(self, op: ops.Op) -> Var:
        match op:
            case ops.Embed():
                x = _cast(mb.gather(x=self._table(op.table), indices=self._inputs[op.source], axis=0), "fp32")
                return x if op.scale == 1 else mb.mul(x=x, y=np.float32(op.scale))
            case ops.GatherRows():
                return self.read(op.x, types.builtin_to_string(self._buffers[op.x.buffer].dtype))
            case ops.MeanRows():
                own = mb.cast(x=mb.equal(**self._pairs(SEQUENCES)), dtype="fp32")
                shares = mb.real_div(x=own, y=mb.reduce_sum(x=own, axes=[2], keep_dims=True))
                return mb.matmul(x=shares, y=self.read(op.x, "fp32"))
            case ops.Linear():
                return self._linear(op)
            case ops.Norm():
                gamma, beta = (tensor and _values(tensor, "fp32") for tensor in (op.weight, op.bias))
                x, epsilon = self.read(op.x, "fp32"), np.float32(op.epsilon)
                return mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=epsilon)
            case ops.Add():
                return mb.add(x=self.read(op.x, "fp32"), y=self.read(op.y, "fp32"))
            case ops.Mul():
                return mb.mul(x=self.read(op.x, "fp32"), y=self.read(op.y, "fp32"))
            case ops.Activation():
                return _activation(self.read(op.x, "fp32"), op.function)
            case ops.Rope():
                return self._rope(op)
            case ops.Attention():
                return self._attention(op)
        raise NotImplementedError(type(op).__name__)

    def _table(self, table: Tensor) -> Var:
        """An F16 table loses nothing by staying so, and can be most of a model."""
        if table not in self._tables:
            self._tables[table] = mb.const(val=_values(table, "fp16" if table.format == "F16" else self._precision))
        return self._tables[table]

    def _linear(self, op: ops.Linear) -> Var:
        def affine(weight: Tensor, bias: Tensor | None, shrink: int = 1) -> Var:
            x = self.read(op.x, self._precision)
            x = x if shrink == 1 else mb.mul(x=x, y=np.float16(1 / shrink))
            offsets = bias and _values(bias, self._precision) / shrink
            return mb.linear(x=x, weight=_values(weight, self._precision), bias=offsets)

        if self._precision == "fp16" and op.residual and not (op.function or op.gate):
            y = mb.mul(x=_cast(affine(op.weight, op.bias, _HEADROOM), "fp32"), y=np.float32(_HEADROOM))
        else:
            y = affine(op.weight, op.bias)
            y = y if op.function is None else _activation(y, op.function)
            y = y if op.gate is None else mb.mul(x=y, y=affine(op.gate, op.gate_bias))
        return y if op.residual is None else mb.add(x=_cast(y, "fp32"), y=self.read(op.residual, "fp32"))

    def _rope(self, op: ops.Rope) -> Var:
        if op.table not in self._angles:
            rows = mb.gather(x=_values(op.table, self._precision), indices=self._inputs[POSITIONS], axis=0)
            self._angles[op.table] = mb.split(x=mb.expand_dims(x=rows, axes=[2]), num_splits=2, axis=3)
        cos, sin = self._angles[op.table]  # [1, length, 1, head_size / 2]
        u, v = mb.split(x=self._heads(op.x, op.head_size), num_splits=2, axis=3)
        first = mb.sub(x=mb.mul(x=u, y=cos), y=mb.mul(x=v, y=sin))
        second = mb.add(x=mb.mul(x=v, y=cos), y=mb.mul(x=u, y=sin))
        return mb.reshape(x=mb.concat(values=[first, second], axis=3), shape=[1, -1, op.out.width])

    def _attention(self, op: ops.Attention) -> Var:
        query, key, value = (mb.transpose(x=self._heads(x, op.head_size), perm=[0, 2, 1, 3]) for x in op.operands)
        query = mb.mul(x=query, y=_NUMBERS[self._precision](op.scale))  # first, to keep the sums in range
        scores = mb.add(x=mb.matmul(x=query, y=key, transpose_y=True), y=self._mask(op))  # [1, heads, length, length]
        if op.buckets is not None:
            scores = self._add_relative_terms(op, op.buckets, scores, query, key)
        mixed = mb.matmul(x=mb.softmax(x=scores, axis=-1), y=value)
        return mb.reshape(x=mb.transpose(x=mixed, perm=[0, 2, 1, 3]), shape=[1, -1, op.out.width])

    def _add_relative_terms(self, op: ops.Attention, buckets: Ints, scores: Var, scaled_query: Var, key: Var) -> Var:
        heads, reach, number = op.out.width // op.head_size, len(buckets) // 2, _NUMBERS[self._precision]
        distance = mb.minimum(x=mb.maximum(x=mb.sub(**self._pairs(POSITIONS)), y=-reach), y=reach)
        bucket = mb.gather(x=buckets, indices=mb.add(x=distance, y=reach), axis=0)  # [1, queries, keys]
        by_head = mb.tile(x=mb.expand_dims(x=bucket, axes=[1]), reps=[1, heads, 1, 1])

        def positions(table: Tensor) -> Any:  # [1, heads, buckets, head_size]
            return _values(table, self._precision).reshape(1, -1, heads, op.head_size).swapaxes(1, 2).copy()

        if op.position_keys:
            terms = mb.matmul(x=scaled_query, y=positions(op.position_keys), transpose_y=True)
            scores = mb.add(x=scores, y=mb.gather_along_axis(x=terms, indices=by_head, axis=3))
        if op.position_queries:
            terms = mb.matmul(x=positions(op.position_queries) * number(op.scale), y=key, transpose_y=True)
            scores = mb.add(x=scores, y=mb.gather_along_axis(x=terms, indices=by_head, axis=2))
        if op.bias:
            biases = mb.gather(x=_values(op.bias, self._precision), indices=bucket, axis=0)
            scores = mb.add(x=scores, y=mb.transpose(x=biases, perm=[0, 3, 1, 2]))
        return scores

    def _heads(self, x: Value, size: int) -> Var:
        return mb.reshape(x=self.read(x, self._precision), shape=[1, -1, x.width // size, size])

    def _mask(self, op: ops.Attention) -> Var:
        """What is added to the scores. Every token sees itself, so no row is all hidden.

        Positions are compared as integers: float16 cannot count past 2,048.
        """
        kind = (op.window, op.causal, op.grouped)
        if kind in self._masks:
            return self._masks[kind]
        hidden = mb.not_equal(**self._pairs(SEQUENCES))
        if op.window is not None:
            hidden = mb.logical_or(x=hidden, y=mb.greater(x=mb.abs(x=mb.sub(**self._pairs(POSITIONS))), y=op.window))
        if op.causal:
            hidden = mb.logical_or(x=hidden, y=mb.less(**self._pairs(POSITIONS)))
        if op.grouped:
            groups = self._pairs(GROUPS)
            apart = mb.logical_and(x=mb.not_equal(**groups), y=mb.greater(x=mb.minimum(**groups), y=0))
            hidden = mb.logical_or(x=hidden, y=apart)
        mask = mb.mul(x=mb.cast(x=hidden, dtype=self._precision), y=_NUMBERS[self._precision](_HIDDEN))
        self._masks[kind] = mb.expand_dims(x=mask, axes=[1])
        return self._masks[kind]

    def _pairs(self, channel: str) -> dict[str, Var]:
        """Operands that broadcast to [1, queries, keys]: x is the query's number, and y the key's."""
        numbers = self._inputs[channel]
        return {"x": mb.expand_dims(x=numbers, axes=[2]), "y": mb.expand_dims(x=numbers, axes=[1])}


def _values(tensor: Tensor, precision: str) -> Any:
    return narrowed(tensor.name, tensor.to_float32(), _FORMATS[precision])


def _cast(x: Var, precision: str) -> Var:
    return x if types.builtin_to_string(x.dtype) == precision else mb.cast(x=x, dtype=precision)


def _activation(x: Var, function: Function) -> Var:
    if function in ("gelu", "gelu_tanh"):
        return mb.gelu(x=x, mode="EXACT" if function == "gelu" else "TANH_APPROXIMATION")
    return getattr(mb, function)(x=x)  # the others have the same names in MIL
