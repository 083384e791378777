"""State in a sequence's slot, and the convolution that keeps some. Only the program with its first tile touches it."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, store
from adjudge.backends.cuda.staging import TILE_FIELDS
from adjudge.backends.cuda.tuning import Tuning

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)


class Recurrence(NamedTuple):
    """Token t continues states[slots[t]], unless its sequence starts at position 0."""

    states: torch.Tensor  # [slots, one op's share]
    slots: torch.Tensor
    positions: torch.Tensor
    tiles: torch.Tensor


def causal_conv(tuning: Tuning, out: Target, x: torch.Tensor, weight: torch.Tensor, recurrence: Recurrence) -> None:
    """`weight` is [taps, channels]. A tile has more rows than there are taps, so no later one needs the state."""
    (taps, width), tile_rows = weight.shape, tuning.attention.queries
    columns = min(triton.next_power_of_2(width), max(32, tuning.row_values // tile_rows))  # a 128-byte line, or more
    _causal_conv[len(recurrence.tiles) // TILE_FIELDS, triton.cdiv(width, columns)](
        *(x, x.stride(1), weight, *recurrence, recurrence.states.stride(0), *out, x.shape[1]),
        WIDTH=width,
        TAPS=taps,
        SPLIT=out.split,
        ROWS=tile_rows,
        KEPT=triton.next_power_of_2(taps - 1),
        COLUMNS=columns,
        num_warps=8,
        enable_fp_fusion=True,
    )


@triton.jit
def _causal_conv(
    x,
    x_stride,
    weight,
    states,
    slots,
    positions,
    tiles,
    slot_stride,
    wide,
    operand,
    rows,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEPT: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    first, last = tl.load(tile), tl.load(tile + 1)
    if first == last:
        return
    start, stop = tl.load(tile + 2), tl.load(tile + 3)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    past = tl.load(positions + start)
    inputs = x + start.to(tl.int64) * x_stride + column
    state_end = states + tl.load(slots + start).to(tl.int64) * slot_stride + (TAPS - 1) * WIDTH + column

    row = (first + tl.arange(0, ROWS))[:, None]
    mask = (row < last) & (column < WIDTH)
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(TAPS):
        earlier = _history(inputs, x_stride, state_end, row - start + tap - (TAPS - 1), mask, past, WIDTH)
        y += earlier * tl.load(weight + tap * WIDTH + column, column < WIDTH, 0.0)
    store(y * tl.sigmoid(y), wide, operand, row.to(tl.int64) * WIDTH + column, rows.to(tl.int64) * WIDTH, mask, SPLIT)

    if first == start:
        back = tl.arange(0, KEPT)[:, None] - (TAPS - 1)
        in_state = (back < 0) & (column < WIDTH)
        kept = _history(inputs, x_stride, state_end, stop - start + back, in_state, past, WIDTH)
        tl.debug_barrier()  # every thread has read the old state
        tl.store(state_end + back * WIDTH, kept, in_state)


@triton.jit
def _history(inputs, x_stride, state_end, index, mask, past, WIDTH: tl.constexpr):
    """Rows of a sequence, counted from its first in this batch. The `past` ones before that end in the state."""
    new = tl.load(inputs + index.to(tl.int64) * x_stride, mask & (index >= 0), 0.0)
    return new + tl.load(state_end + index * WIDTH, mask & (index < 0) & (index >= -past), 0.0)
