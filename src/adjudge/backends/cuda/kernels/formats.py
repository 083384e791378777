"""How kernels write matrices.

A plain matrix has one part. A split one holds a float32 value x in two float16 parts, to 22 bits:

    high = float16(x / RANGE)        low = float16((x / RANGE - high) * LOW_SCALE)

float16 weights need no low part of their own, so most products take two passes of the tensor cores.

A float32 product may have up to MOST_PARTS parts too. They are partial sums, which `load_sum` adds in a fixed order.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.tuning import MOST_PARTS

# The low part is at most 2^-11 of the high one. Scaled up by that, it stays clear of float16's subnormals.
LOW_SCALE = tl.constexpr(2.0**11)
# Moves the largest value from 65,504 to a million, for the outliers of trained encoders. The smallest step is 5e-10.
RANGE = tl.constexpr(16.0)
_MOST_PARTS = tl.constexpr(MOST_PARTS)


class Target(NamedTuple):
    """Where a result goes: a dense matrix for each form in which it is wanted."""

    wide: torch.Tensor | None = None
    operand: torch.Tensor | None = None

    @property
    def split(self) -> bool:
        return self.operand is not None and len(self.operand) > 1


def partial_sums(x: torch.Tensor) -> tuple[int, int]:
    """The last two arguments of `load_sum`. Without parts the stride is 0, so that it never compiles a kernel anew."""
    return len(x), x.stride(0) if len(x) > 1 else 0


@triton.jit
def load_sum(pointers, mask, parts, part_stride):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    if parts > 1:
        for part in tl.static_range(1, _MOST_PARTS):
            exists = tl.full(pointers.shape, part, tl.int32) < parts
            total += tl.load(pointers + part * part_stride, mask & exists, 0.0)
    return total


@triton.jit
def split(x):
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * LOW_SCALE).to(tl.float16)


@triton.jit
def store(x, wide, operand, offsets, part_stride, mask, SPLIT: tl.constexpr):
    """To a `Target`."""
    if wide is not None:
        tl.store(wide + offsets, x, mask)
    if operand is not None:
        if SPLIT:
            high, low = split(x * (1 / RANGE))
            tl.store(operand + offsets, high, mask)
            tl.store(operand + part_stride + offsets, low, mask)
        else:
            tl.store(operand + offsets, x.to(operand.dtype.element_ty), mask)
