"""A linear op on the few rows of a decode step, in one kernel: RMSNorm, product, activation, gate and residual sum.

A program takes some columns of one row, and its threads split the depth in runs of 16. Activations are float32 in every
precision. Quantized weights meet them in integer dot products, four weights to an instruction: a run of activations is
rounded to 24 bits of its largest value, and each of those three bytes has a product of its own. So the result is as
close as float32's, where one byte would cost two digits.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, store
from adjudge.backends.cuda.kernels.rowwise import Normalization, activate
from adjudge.backends.cuda.kernels.stored import Stored, dequantize, unpack
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.ops import Function

# Those whose levels are bit fields. The others look theirs up, and are multiplied as floats.
INTEGER_FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
_LARGEST = tl.constexpr(8.0e6)  # what a run's largest activation becomes: under 2^23, whatever the division rounds
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Epilogue(NamedTuple):
    bias: torch.Tensor | None = None
    function: Function | None = None
    gated: bool = False  # the second half of the matrix is the gate's
    gate_bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None


def gemv(
    tuning: Tuning,
    out: Target,
    x: torch.Tensor,
    norm: Normalization,
    weight: Stored,
    epilogue: Epilogue,
    count: torch.Tensor,
    most: int,
) -> None:
    """out = epilogue(norm(x) weight'), for the first `count[0]` rows, which are at most `most`."""
    target = out.wide if out.operand is None else out.operand
    if target is None:  # nothing reads it
        return
    width, integers, residual = target.shape[2], weight.format in INTEGER_FORMATS, epilogue.residual
    tile, fields = tuning.gemv_tile(weight.depth, integers), weight.fields
    if integers:
        high = None if fields.high is None else fields.high.view(torch.int32)
        fields = fields._replace(low=fields.low.view(torch.int32), high=high)
    _gemv[(most * triton.cdiv(width * (1 + epilogue.gated), tile.columns),)](
        *(x, x.stride(1), norm.weight, norm.epsilon, *fields, epilogue.bias, epilogue.gate_bias),
        *(residual, 0 if residual is None else residual.stride(1), *out, target.stride(0)),
        *(count, most, width, len(fields.low) // 2 if epilogue.gated else 0, weight.depth),
        FORMAT=weight.format,
        SPAN=weight.span,
        INTEGERS=integers,
        FUNCTION=epilogue.function,
        GATED=epilogue.gated,
        SPLIT=out.split,
        COLUMNS=tile.columns,
        STEP=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["most"])
def _gemv(
    x,
    x_stride,
    norm_weight,
    epsilon,
    low,
    high,
    scales,
    d,
    m,
    bias,
    gate_bias,
    residual,
    residual_stride,
    wide,
    operand,
    out_part_stride,
    count,
    most,
    width,
    gate_start,
    depth,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    INTEGERS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    SPLIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    # Rows first: programs that run together then share their weights, which come from memory once.
    row, column_tile = tl.program_id(0) % most, tl.program_id(0) // most
    if row >= tl.load(count):
        return
    # A column and its gate are neighbours in the tile. One that is not full repeats its last column.
    KINDS: tl.constexpr = 2 if GATED else 1
    first, place = column_tile * (COLUMNS // KINDS), tl.arange(0, COLUMNS)
    weight_row = tl.minimum(first + place // KINDS, width - 1) + place % KINDS * gate_start
    x += row * x_stride
    if INTEGERS:
        y, squares = _integer_sums(x, norm_weight, low, high, scales, d, m, weight_row, depth, FORMAT, STEP)
    else:
        y, squares = _float_sums(x, norm_weight, low, high, scales, d, m, weight_row, depth, FORMAT, SPAN, STEP)
    if norm_weight is not None:
        y *= tl.rsqrt(squares / depth + epsilon)

    column = first + tl.arange(0, COLUMNS // KINDS)
    mask = column < width
    if GATED:
        y, factor = tl.split(tl.reshape(y, (COLUMNS // 2, 2)))
        if gate_bias is not None:
            factor += tl.load(gate_bias + column, mask, 0.0)
    if bias is not None:
        y += tl.load(bias + column, mask, 0.0)
    y = activate(y, FUNCTION)
    if GATED:
        y *= factor
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask, 0.0)
    store(y, wide, operand, row * width + column, out_part_stride, mask, SPLIT)


@triton.jit
def _activations(x, norm_weight, index, mask):
    """The values times the norm's weights, and their squares. The norm's factor is applied to the sums."""
    values = tl.load(x + index, mask, 0.0)
    squares = values * values
    if norm_weight is not None:
        values *= tl.load(norm_weight + index, mask, 0.0)
    return values, squares


@triton.jit
def _float_sums(
    x,
    norm_weight,
    low,
    high,
    scales,
    d,
    m,
    weight_row,
    depth,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
):
    inner = tl.arange(0, STEP)[None, :]
    sums, all_squares = tl.zeros([weight_row.shape[0], STEP], tl.float32), tl.zeros([1, STEP], tl.float32)
    for start in range(0, depth, STEP):
        values, squares = _activations(x, norm_weight, start + inner, inner < depth - start)
        sums += values * dequantize(low, high, scales, d, m, weight_row, start, depth, FORMAT, SPAN, STEP).to(
            tl.float32
        )
        all_squares += squares
    return tl.sum(sums, 1), tl.sum(all_squares)


@triton.jit
def _integer_sums(x, norm_weight, low, high, scales, d, m, weight_row, depth, FORMAT: tl.constexpr, STEP: tl.constexpr):
    """Tensors are [columns, runs, 4], and a thread has one run of every column."""
    RUNS: tl.constexpr = STEP // 16
    runs, lane = depth // 16, tl.arange(0, 4)[None, None, :]
    row_start = weight_row.to(tl.uint32)[:, None, None] * runs.to(tl.uint32)
    sums, all_squares = tl.zeros([weight_row.shape[0], RUNS, 1], tl.float32), tl.zeros([1, RUNS, 4], tl.float32)
    for start in range(0, runs, RUNS):
        run = start + tl.arange(0, RUNS)[None, :, None]
        index, exists = 16 * run + lane, run < runs
        a, a_squares = _activations(x, norm_weight, index, exists)
        b, b_squares = _activations(x, norm_weight, index + 4, exists)
        c, c_squares = _activations(x, norm_weight, index + 8, exists)
        e, e_squares = _activations(x, norm_weight, index + 12, exists)
        all_squares += a_squares + b_squares + c_squares + e_squares
        total = tl.sum(a + b + c + e, 2, keep_dims=True)
        peak = tl.max(tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.maximum(tl.abs(c), tl.abs(e))), 2, keep_dims=True)
        unit = tl.maximum(peak, 1e-30) / _LARGEST + 0 * total  # a maximum drops NaN, and a sum keeps it
        gain = 1 / unit
        a, b, c, e = (a * gain).to(tl.int32), (b * gain).to(tl.int32), (c * gain).to(tl.int32), (e * gain).to(tl.int32)

        place = row_start + tl.minimum(run, runs - 1).to(tl.uint32)
        levels, scale, offset = unpack(low, high, scales, d, m, place, lane, FORMAT)
        lowest = _dot(levels, _words(a, b, c, e, lane, 0), False)
        middle = _dot(levels, _words(a, b, c, e, lane, 1), False)
        top = _dot(levels, _words(a, b, c, e, lane, 2), True)
        sums += scale * unit * (top.to(tl.float32) * 65536 + (middle * 256 + lowest).to(tl.float32))
        if m is not None:
            sums += offset * total
    return tl.reshape(tl.sum(sums, 1), (weight_row.shape[0],)), tl.sum(all_squares)


@triton.jit
def _words(a, b, c, e, lane, BYTE: tl.constexpr):
    """One byte of each of a run's 16 integers, in four words, as the weights' levels are."""
    first = tl.where(lane == 0, _word(a, lane, BYTE), _word(b, lane, BYTE))
    return tl.where(lane < 2, first, tl.where(lane == 2, _word(c, lane, BYTE), _word(e, lane, BYTE)))


@triton.jit
def _word(four, lane, BYTE: tl.constexpr):
    return tl.sum((four >> 8 * BYTE & 255) << 8 * lane, 2, keep_dims=True)


@triton.jit
def _dot(levels, words, SIGNED: tl.constexpr):
    """The sum of the 16 products of a run's bytes. Levels are signed."""
    if _INTERPRETED:  # it has no assembly
        sums = tl.zeros_like(levels)
        for byte in tl.static_range(4):
            other = (words >> 8 * byte).to(tl.int8 if SIGNED else tl.uint8)
            sums += (levels >> 8 * byte).to(tl.int8).to(tl.int32) * other.to(tl.int32)
    else:
        code: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, 0;" if SIGNED else "dp4a.s32.u32 $0, $1, $2, 0;"
        sums = tl.inline_asm_elementwise(code, "=r,r,r", [levels, words], tl.int32, is_pure=True, pack=1)
    return tl.sum(sums, 2, keep_dims=True)
