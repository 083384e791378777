"""Decoding weights in the formats of `checkpoint/weights/formats.py`, a tile at a time.

Each field of a format's blocks lies in an array of its own. That takes the same bytes as the file does, and aligns
them: a file's blocks of 18 or 210 bytes could only be read two bytes at a time. In every format, a run of 16 values has
one scale and comes from 16 adjacent bytes, which is one load.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.codebooks import signed_entries, ternary_entries
from adjudge.backends.cuda.tuning import Tuning
from adjudge.checkpoint.weights.formats import IQ4_LEVELS

_IQ4_0, _IQ4_4, _IQ4_8, _IQ4_12 = map(tl.constexpr, IQ4_LEVELS.astype("i1").view("<i4").tolist())  # four in each
_EACH_BYTE = tl.constexpr(0x01010101)


class Fields(NamedTuple):
    """[rows, ...] each. A format without blocks has its values in `low`, and FP8 has each row's factors in `d`.

    A format with a codebook has no offsets, and `m` is that codebook.
    """

    low: torch.Tensor
    high: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    d: torch.Tensor | None = None
    m: torch.Tensor | None = None


class Stored(NamedTuple):
    """Matrices of one shape and format, one below the other. Rows between them hold anything."""

    format: str
    depth: int
    fields: Fields
    span: int = 0  # the columns that share an FP8 factor


def look_up(tuning: Tuning, out: torch.Tensor, table: Stored, index: torch.Tensor) -> None:
    """out = table[index], where `out` is dense float32."""
    step = max(16, min(triton.next_power_of_2(table.depth), tuning.row_values))
    tile_rows = min(16, tuning.row_values // step)  # which divides every count of rows
    _look_up[len(index) // tile_rows, triton.cdiv(table.depth, step)](
        *(*table.fields, index, out, table.depth),
        FORMAT=table.format,
        SPAN=table.span,
        ROWS=tile_rows,
        STEP=step,
        enable_fp_fusion=True,
    )


@triton.jit
def _look_up(
    low,
    high,
    scales,
    d,
    m,
    index,
    out,
    depth,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    row, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * STEP
    values = dequantize(low, high, scales, d, m, tl.load(index + row), start, depth, FORMAT, SPAN, STEP)
    column = start + tl.arange(0, STEP)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * depth + column, values, column < depth)


@triton.jit
def dequantize(
    low, high, scales, d, m, row, start, depth, FORMAT: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr
):
    """Columns `start` to `start + STEP` of some rows, in float32 unless F16. Past `depth` they are merely finite."""
    if FORMAT == "F32" or FORMAT == "F16" or FORMAT == "BF16":
        column = start + tl.arange(0, STEP)[None, :]
        values = tl.load(low + row.to(tl.int64)[:, None] * depth + column, column < depth, 0.0)
        if FORMAT == "BF16":
            values = values.to(tl.float32)
    else:
        rows, runs = row[:, None, None], (start // 16 + tl.arange(0, STEP // 16))[None, :, None]
        last_run, lane = (depth - 1) // 16, tl.arange(0, 16)[None, None, :]
        if FORMAT == "F8_E4M3" or FORMAT == "F8_E5M2":
            column = runs * 16 + lane
            cube = _fp8(tl.load(low + rows.to(tl.int64) * depth + column, column < depth, 0), FORMAT)
            if d is not None:
                cube *= tl.load(d + rows * ((depth - 1) // SPAN + 1) + tl.minimum(runs, last_run) // (SPAN // 16))
        else:  # runs are counted through all rows. Unsigned, they divide by shifting
            run = rows.to(tl.uint32) * (last_run + 1).to(tl.uint32) + tl.minimum(runs, last_run).to(tl.uint32)
            if FORMAT == "MXFP4":
                cube = _mxfp4(low, scales, run, lane)
            elif FORMAT == "IQ1_S" or FORMAT == "IQ1_M":
                cube = ternary_entries(low, high, scales, d, m, run, lane, FORMAT)
            elif (
                FORMAT == "IQ3_S"
                or FORMAT == "IQ3_XXS"
                or FORMAT == "IQ2_S"
                or FORMAT == "IQ2_XS"
                or FORMAT == "IQ2_XXS"
            ):
                cube = signed_entries(low, high, scales, d, m, run, lane, FORMAT)
            else:
                levels, scale, offset = unpack(low, high, scales, d, m, run, lane, FORMAT)
                cube = scale * levels.to(tl.float32)
                if m is not None:
                    cube += offset
        values = tl.reshape(cube, (row.shape[0], STEP))
    return values


@triton.jit
def _fp8(codes, FORMAT: tl.constexpr):
    """By way of float16's bits, since GPUs before 8.9 have no E4M3."""
    bits = codes.to(tl.uint16)
    if FORMAT == "F8_E5M2":
        values = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # float16's exponent is biased by 8 more
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
        values = tl.where(bits & 127 == 127, float("nan"), values)
    return values


@triton.jit
def unpack(low, high, scales, d, m, run, lane, FORMAT: tl.constexpr):
    """The levels, scale and offset of runs, whose weights are scale * level + offset. Without `m` there is no offset.

    With 16 lanes, each has one level. With 4, `low` and `high` point to words, and each lane has four signed bytes.
    """
    if scales is None:
        levels, scale, offset = _small_blocks(low, high, d, m, run, lane, FORMAT)
    else:
        levels, scale, offset = _large_blocks(low, high, scales, d, m, run, lane, FORMAT)
    return levels, scale, offset


@triton.jit
def _small_blocks(low, high, d, m, run, lane, FORMAT: tl.constexpr):
    """Of 32 values."""
    if FORMAT == "Q8_0":
        levels = tl.load(low + run.to(tl.int64) * lane.shape[2] + lane)
        if lane.shape[2] == 16:
            levels = _signed(levels)
    else:
        levels = _fields(low, run, lane, 4, 16)
    if high is not None:
        if lane.shape[2] == 16:
            levels |= ((_byte(high, 2 * run) | _byte(high, 2 * run + 1) << 8) >> lane & 1) << 4
        else:  # the product sends each of four bits to a byte of its own
            four = tl.load(high + run // 2) >> ((run % 2).to(tl.int32) * 16 + 4 * lane) & 15
            levels |= (four * 0x00204081 & _EACH_BYTE) << 4
    if FORMAT == "Q4_0":
        levels = _minus(levels, 8)
    elif FORMAT == "Q5_0":
        levels = _minus(levels, 16)
    elif FORMAT == "IQ4_NL":
        levels = _iq4(levels)
    offset = 0.0
    if m is not None:
        offset = tl.load(m + run // 2).to(tl.float32)
    return levels, tl.load(d + run // 2).to(tl.float32), offset


@triton.jit
def _mxfp4(low, scales, run, lane):
    """Blocks of 32 E2M1 floats, doubled to make them whole, times 2^(exponent - 128). The two least are subnormal."""
    codes, exponent = _fields(low, run, lane, 4, 16), _byte(scales, run // 2)
    scale = tl.maximum((exponent - 1) << 23, (exponent + 1) << 21).to(tl.float32, bitcast=True)
    magnitudes = tl.where((codes & 7) < 2, codes & 1, (2 + (codes & 1)) << (codes >> 1 & 3) >> 1)
    return scale * tl.where(codes < 8, magnitudes, -magnitudes).to(tl.float32)


@triton.jit
def _large_blocks(low, high, scales, d, m, run, lane, FORMAT: tl.constexpr):
    """Of 256 values, whose parts have an integer scale each, and may have an integer offset."""
    block, part = run // 16, (run % 16).to(tl.int32)
    if FORMAT == "Q2_K":
        both = _byte(scales, run)
        scale, offset, levels = both & 15, both >> 4, _fields(low, run, lane, 2, 32)
    elif FORMAT == "Q3_K":
        scale = _byte(scales, 12 * block + run % 8) >> part // 8 * 4 & 15
        scale = (scale | (_byte(scales, 12 * block + 8 + run % 4) >> part // 4 * 2 & 3) << 4) - 32
        levels = _minus(_fields(low, run, lane, 2, 32) | _fields(high, run, lane, 1, 32) << 2, 4)
    elif FORMAT == "Q6_K":
        scale = _signed(tl.load(scales + run))
        levels = _minus(_fields(low, run, lane, 4, 64) | _fields(high, run, lane, 2, 32) << 4, 32)
    elif FORMAT == "IQ4_XS":
        scale = _byte(scales, run // 4) >> part // 2 % 2 * 4 & 15
        scale = (scale | (_byte(high, run // 8) >> part // 2 % 4 * 2 & 3) << 4) - 32
        levels = _iq4(_fields(low, run, lane, 4, 16))
    else:  # Q4_K and Q5_K
        place = 12 * block + run // 2 % 4
        first, second, rest = _byte(scales, place), _byte(scales, place + 4), _byte(scales, place + 8)
        scale = tl.where(part < 8, first & 63, rest & 15 | first >> 6 << 4)
        offset = tl.where(part < 8, second & 63, rest >> 4 | second >> 6 << 4)
        levels = _fields(low, run, lane, 4, 32)
        if high is not None:
            levels |= _fields(high, run, lane, 1, 32) << 4
    shift = 0.0
    if m is not None:
        shift = -tl.load(m + block).to(tl.float32) * offset.to(tl.float32)
    return levels, tl.load(d + block).to(tl.float32) * scale.to(tl.float32), shift


@triton.jit
def _fields(packed, run, lane, BITS: tl.constexpr, BYTES: tl.constexpr):
    """Each stretch of `BYTES` gives all its lowest fields, then the next ones."""
    RUNS: tl.constexpr = BYTES // 16
    first = ((run // (RUNS * 8 // BITS)) * RUNS + run % RUNS).to(tl.int64) * lane.shape[2]
    shift = (run // RUNS % (8 // BITS) * BITS).to(tl.int32)
    MASK: tl.constexpr = (2**BITS - 1) * (1 if lane.shape[2] == 16 else _EACH_BYTE)
    return tl.load(packed + first + lane).to(tl.int32) >> shift & MASK


@triton.jit
def _minus(levels, ZERO: tl.constexpr):
    if levels.shape[2] == 16:
        levels -= ZERO
    else:  # with 128 added, no byte borrows from the next. Flipping each top bit takes that off again
        levels = (levels + (128 - ZERO) * _EACH_BYTE) ^ (128 * _EACH_BYTE - 2**32)
    return levels


@triton.jit
def _iq4(index):
    four = tl.where(index < 8, tl.where(index < 4, _IQ4_0, _IQ4_4), tl.where(index < 12, _IQ4_8, _IQ4_12))
    return _signed(four >> (index & 3) * 8)


@triton.jit
def _byte(array, index):
    return tl.load(array + index).to(tl.int32)


@triton.jit
def _signed(lowest_byte):
    return lowest_byte.to(tl.int8).to(tl.int32)
