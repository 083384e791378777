"""Folding activations, gates and residual sums into the linear op that feeds them."""

from collections import Counter
from dataclasses import replace

from adjudge.plan.ops import Activation, Add, Linear, Mul, Op, Plan, Value


def fuse(plan: Plan) -> Plan:
    readers = Counter(value.buffer for op in plan.ops for value in op.operands)
    readers.update(value.buffer for value in plan.outputs)
    # By the buffer they write, in order. A fused op takes the place of its last part, where all its operands exist.
    kept: dict[int, Op] = {}

    def open_linear(value: Value) -> Linear | None:
        """The linear op behind `value`, if nothing else reads it and its epilogue is not finished."""
        op = kept.get(value.buffer)
        if isinstance(op, Linear) and op.out == value and readers[value.buffer] == 1 and op.residual is None:
            return op
        return None

    def folded(op: Op) -> Op:
        if isinstance(op, Activation):
            linear = open_linear(op.x)
            if linear and linear.function is None and linear.gate is None:
                del kept[op.x.buffer]
                return replace(linear, out=op.out, function=op.function)
        elif isinstance(op, Mul):
            for x, y in (op.x, op.y), (op.y, op.x):
                linear, gate = open_linear(x), open_linear(y)
                if linear and gate and _can_gate(linear, gate):
                    del kept[x.buffer], kept[y.buffer]
                    return replace(linear, out=op.out, gate=gate.weight, gate_bias=gate.bias)
        elif isinstance(op, Add):
            for x, y in (op.y, op.x), (op.x, op.y):
                linear = open_linear(x)
                if linear:
                    del kept[x.buffer]
                    return replace(linear, out=op.out, residual=y)
        return op

    for op in plan.ops:
        kept[op.out.buffer] = folded(op)
    return replace(plan, ops=tuple(kept.values()))


def _can_gate(linear: Linear, gate: Linear) -> bool:
    plain = linear.gate is None and gate.gate is None and gate.function is None
    return plain and linear.x == gate.x and linear.weight.format == gate.weight.format
