"""A plan as fused ops: each is one kernel, after a GEMM if its op is linear.

A fused op writes its result in the forms in which it is read later, so nothing is converted in a pass of its own.
"""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from adjudge.plan import ops
from adjudge.plan.ops import Plan, Value


class Form(Enum):
    WIDE = auto()  # float32
    OPERAND = auto()  # as the precision's GEMMs take it


@dataclass(frozen=True, eq=False)
class FusedOp:
    op: ops.Op
    norm: ops.Norm | None  # of the op's whole result
    rope: ops.Rope | None  # of the first columns of a linear op's result, in place
    frees: tuple[int, ...]  # the buffers that no later one reads


@dataclass(frozen=True, eq=False)
class Schedule:
    fused_ops: tuple[FusedOp, ...]
    homes: dict[int, int]  # the buffer of a fused RoPE -> the buffer whose first columns it is
    forms: dict[int, set[Form]]  # by home buffer


_ROWWISE = (ops.Embed, ops.GatherRows, ops.Linear, ops.Add, ops.Mul, ops.Activation)
_MULTIPLYING = (ops.HeadLinear, ops.Attention, ops.CachedAttention)


def schedule(plan: Plan) -> Schedule:
    reads: dict[int, list[Value]] = defaultdict(list)
    for value in (*(value for op in plan.ops for value in op.operands), *plan.outputs):
        reads[value.buffer].append(value)

    groups: list[tuple[ops.Op, ops.Norm | None, ops.Rope | None]] = []
    homes: dict[int, int] = {}
    for previous, op in zip((None, *plan.ops), plan.ops, strict=False):
        if isinstance(op, ops.Norm) and isinstance(previous, _ROWWISE) and _norms_whole_rows(previous, op):
            groups[-1] = previous, op, None
        elif isinstance(op, ops.Rope) and isinstance(previous, ops.Linear) and _rotates_in_place(previous, op, reads):
            groups[-1] = previous, None, op
            homes[op.out.buffer] = previous.out.buffer
        else:
            groups.append((op, None, None))

    forms: dict[int, set[Form]] = {op.out.buffer: set() for op in plan.ops}
    last_use: dict[int, int] = {}
    for step, (op, norm, _) in enumerate(groups):
        last_use |= dict.fromkeys((each.out.buffer for each in (op, norm) if each), step)
        for value, form in _reads(op):
            home = homes.get(value.buffer, value.buffer)
            forms[home].add(form)
            last_use[home] = step
    for value in plan.outputs:
        home = homes.get(value.buffer, value.buffer)
        forms[home].add(Form.WIDE)
        last_use[home] = len(groups)

    frees: dict[int, list[int]] = defaultdict(list)
    for buffer, step in last_use.items():
        frees[step].append(buffer)
    return Schedule(tuple(FusedOp(*group, tuple(frees[step])) for step, group in enumerate(groups)), homes, forms)


def _reads(op: ops.Op) -> list[tuple[Value, Form]]:
    if isinstance(op, ops.Linear):
        return [(op.x, Form.OPERAND), *([(op.residual, Form.WIDE)] if op.residual else [])]
    if isinstance(op, ops.Experts):
        return [(op.x, Form.OPERAND), (op.routes, Form.WIDE)]
    return [(value, Form.OPERAND if isinstance(op, _MULTIPLYING) else Form.WIDE) for value in op.operands]


def _norms_whole_rows(op: ops.Op, norm: ops.Norm) -> bool:
    return norm.x == op.out and norm.weight.size == op.out.width


def _rotates_in_place(linear: ops.Linear, rope: ops.Rope, reads: dict[int, list[Value]]) -> bool:
    """Whether the RoPE is the only reader of the first columns of a plain linear op's result."""
    plain = linear.function is None and linear.gate is None and linear.residual is None
    whole_heads = linear.out.width % rope.head_size == 0
    readers = [value for value in reads[linear.out.buffer] if value.column < rope.x.width]
    return plain and whole_heads and rope.x.column == 0 and readers == [rope.x]
