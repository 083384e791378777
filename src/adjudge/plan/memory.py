"""Sharing one arena between a plan's buffers by lifetime."""

from collections.abc import Callable
from dataclasses import dataclass

from adjudge.plan.ops import Plan, RowKind, Value


@dataclass(frozen=True)
class Slot:
    """A buffer of n rows starts `offset * n` floats into the arena of its row kind, with rows `stride` floats apart."""

    offset: int
    stride: int


@dataclass(frozen=True)
class Arena:
    slots: dict[int, Slot]  # by buffer
    floats_per_row: dict[RowKind, int]


def lay_out(plan: Plan, stride_for: Callable[[Value], int]) -> Arena:
    """First fit. No output overlaps its operands. `stride_for` pads a buffer's width as the backend likes."""
    last_read = {value.buffer: step for step, op in enumerate(plan.ops) for value in op.operands}
    last_read |= {value.buffer: len(plan.ops) for value in plan.outputs}

    slots: dict[int, Slot] = {}
    live: dict[RowKind, list[int]] = {kind: [] for kind in RowKind}
    floats_per_row = dict.fromkeys(RowKind, 0)
    for step, op in enumerate(plan.ops):
        kind, stride = op.out.rows, stride_for(op.out)
        live[kind] = [buffer for buffer in live[kind] if last_read.get(buffer, -1) >= step]
        offset = 0
        for taken in sorted((slots[buffer] for buffer in live[kind]), key=lambda slot: slot.offset):
            if offset + stride <= taken.offset:
                break
            offset = taken.offset + taken.stride
        slots[op.out.buffer] = Slot(offset, stride)
        live[kind].append(op.out.buffer)
        floats_per_row[kind] = max(floats_per_row[kind], offset + stride)
    return Arena(slots, floats_per_row)
