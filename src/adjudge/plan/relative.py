"""Attention's relative-position terms as tables to look up, which is how GPU kernels take them."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan.ops import Attention, HeadLinear, Op, Plan, Value


@dataclass(frozen=True, eq=False)
class RelativeAttention(Attention):
    """A score is (q k + the query's term + the key's term) * scale + bias, with each term at the distance's bucket."""

    distances: Tensor | None = None  # a row for each, from -reach on: its bucket, and then any bias of each head
    query_terms: Value | None = None  # [queries, heads * buckets]
    key_terms: Value | None = None
    factor: float = 1.0

    @property
    def scale(self) -> float:
        return self.factor


def with_relative_tables(plan: Plan) -> Plan:
    """Return the plan with queries and keys multiplied by every bucket's position before each attention needs them."""
    buffers = count(1 + max((op.out.buffer for op in plan.ops), default=0))
    ops: list[Op] = []

    def terms(x: Value, positions: Tensor | None, heads: int) -> Value | None:
        if positions is None:
            return None
        by_head = positions.to_float32().reshape(positions.shape[0], heads, -1).swapaxes(0, 1)
        weight = Tensor(positions.name, "F32", np.ascontiguousarray(by_head).reshape(-1, x.width // heads))
        ops.append(HeadLinear(Value(next(buffers), x.rows, weight.shape[0]), x, weight, heads))
        return ops[-1].out

    for op in plan.ops:
        if isinstance(op, Attention) and op.buckets is not None:
            heads = op.out.width // op.head_size
            op = RelativeAttention(
                *(op.out, op.query, op.key, op.value, op.head_size, op.window, op.causal, op.grouped),
                distances=_distances(op.buckets, op.bias, heads),
                query_terms=terms(op.query, op.position_keys, heads),
                key_terms=terms(op.key, op.position_queries, heads),
                factor=op.scale,
            )
        ops.append(op)
    return replace(plan, ops=tuple(ops))


def _distances(buckets: NDArray[np.int32], bias: Tensor | None, heads: int) -> Tensor:
    table = np.zeros((len(buckets), 1 + (heads if bias else 0)), np.float32)
    table[:, 0] = buckets
    if bias:
        table[:, 1:] = bias.to_float32()[buckets]
    return Tensor("distances", "F32", table)
