"""The largest values of each row, so that a sampler needs a few kilobytes of a row of logits and not all of it."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.plan.candidates import LEAST_CANDIDATES

# A row's record, in 32-bit words: how many values reach the floor, the floor, room for their columns, and for them.
ROOM = 2 * LEAST_CANDIDATES
COUNT, FLOOR, IDS, VALUES, RECORD = 0, 1, 4, 4 + ROOM, 4 + 2 * ROOM
_LANES = 8 * LEAST_CANDIDATES  # so that few of the largest values share one, and about 7% more reach the floor
_ROOM, _LEAST, _RECORD = tl.constexpr(ROOM), tl.constexpr(LEAST_CANDIDATES), tl.constexpr(RECORD)
_FLOOR, _IDS, _VALUES = tl.constexpr(FLOOR), tl.constexpr(IDS), tl.constexpr(VALUES)


def find_candidates(records: torch.Tensor, x: torch.Tensor, count: torch.Tensor, most: int) -> None:
    """Fill the records of the first `count[0]` rows of a dense matrix, which are at most `most`.

    Candidates come in any order. A count over ROOM means that the record is of no use: too many values are tied, or
    one is not finite.
    """
    _find_candidates[(most,)](
        *(x, x.shape[1], count, records),
        LANES=_LANES,
        STEPS=8,  # 16 values a thread, whose loads overlap
        num_warps=16,
        enable_fp_fusion=True,
    )


@triton.jit
def _find_candidates(x, width, count, records, LANES: tl.constexpr, STEPS: tl.constexpr):
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    x += row.to(tl.int64) * width
    record = records + row * _RECORD
    tile = tl.arange(0, STEPS)[:, None] * LANES + tl.arange(0, LANES)[None, :]

    # Lane i has every column that is i modulo LANES. As many values reach any floor as lanes do, or more.
    peaks, zeros = tl.full([STEPS, LANES], float("-inf"), tl.float32), tl.zeros([STEPS, LANES], tl.float32)
    for start in range(0, width, STEPS * LANES):
        values = tl.load(x + start + tile, start + tile < width, 0.0)
        peaks = tl.where(start + tile < width, tl.maximum(peaks, values), peaks)
        zeros += 0 * values  # NaN unless they are finite
    keys = _in_order(tl.max(peaks, 0).to(tl.int32, bitcast=True))

    # The highest key that enough lanes reach, a bit at a time.
    key = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= _LEAST, 0, -(2**31))
    for bit in range(30, -1, -1):
        higher = key | 1 << bit
        key = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= _LEAST, higher, key)
    floor = _in_order(key).to(tl.float32, bitcast=True)
    tl.store(record + _FLOOR, _in_order(key))
    tl.store(record, tl.where(tl.sum(zeros) == 0, 0, _ROOM + 1))
    tl.debug_barrier()  # the count is set before any thread adds to it

    for start in range(0, width, STEPS * LANES):
        values = tl.load(x + start + tile, start + tile < width, float("nan"))
        reaches = values >= floor
        place = tl.atomic_add(record + tl.zeros_like(tile), 1, reaches, sem="relaxed", scope="cta")
        tl.store(record + _IDS + place, start + tile, reaches & (place < _ROOM))
        tl.store(record + _VALUES + place, values.to(tl.int32, bitcast=True), reaches & (place < _ROOM))


@triton.jit
def _in_order(bits):
    """From a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
