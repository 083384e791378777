"""Everything that works on one row at a time, in one pass: look-up, bias, activation, gate, residual and norm."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, load_sum, partial_sums, store
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.ops import Function


class Normalization(NamedTuple):
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    epsilon: float = 0.0
    out: Target = Target()
    centered: bool = True


def rowwise(
    tuning: Tuning,
    out: Target,
    x: torch.Tensor,
    *,
    index: torch.Tensor | None = None,
    scale: float = 1.0,
    bias: torch.Tensor | None = None,
    function: Function | None = None,
    gate: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    norm: Normalization = Normalization(),  # noqa: B008 - a tuple
) -> None:
    """out = function(scale * x[index] + bias) * (gate + gate_bias) + residual, and norm.out = norm(out).

    A norm that is narrower than x takes each head as a row, and comes alone. x and the gate may be partial sums of one
    product.
    """
    width = x.shape[2] if norm.weight is None else len(norm.weight)
    heads = x.shape[2] // width
    rows = heads * x.shape[1] if index is None else len(index)
    columns = triton.next_power_of_2(width)
    if norm.weight is None:  # only a norm needs a whole row in one program
        columns = min(columns, tuning.row_values)
    tile_rows = max(1, tuning.row_values // columns)
    _rowwise[triton.cdiv(rows, tile_rows), triton.cdiv(width, columns)](
        *(x, x.stride(1), *partial_sums(x), index, scale, bias),
        *(gate, 0 if gate is None else gate.stride(1), gate_bias),
        *(residual, 0 if residual is None else residual.stride(1)),
        *(*out, norm.weight, norm.bias, norm.epsilon, *norm.out, rows),
        WIDTH=width,
        HEADS=heads,
        FUNCTION=function,
        CENTERED=norm.centered,
        SPLIT=out.split or norm.out.split,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 256)),
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["parts"])
def _rowwise(
    x,
    x_stride,
    parts,
    part_stride,
    index,
    scale,
    bias,
    gate,
    gate_stride,
    gate_bias,
    residual,
    residual_stride,
    wide,
    operand,
    norm_weight,
    norm_bias,
    epsilon,
    norm_wide,
    norm_operand,
    rows,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    FUNCTION: tl.constexpr,
    CENTERED: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]  # a table may pass 2^31 values
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_row = column < WIDTH
    mask = (row < rows) & in_row

    source = row
    if index is not None:
        source = tl.load(index + row, row < rows, 0).to(tl.int64)
    if HEADS > 1:
        x, source = x + row % HEADS * WIDTH, row // HEADS
    y = load_sum(x + source * x_stride + column, mask, parts, part_stride) * scale
    if bias is not None:
        y += tl.load(bias + column, in_row, 0.0)
    y = activate(y, FUNCTION)
    if gate is not None:
        factor = load_sum(gate + row * gate_stride + column, mask, parts, part_stride)
        if gate_bias is not None:
            factor += tl.load(gate_bias + column, in_row, 0.0)
        y *= factor
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, mask, 0.0)
    offsets, out_stride = row * WIDTH + column, rows.to(tl.int64) * WIDTH
    store(y, wide, operand, offsets, out_stride, mask, SPLIT)

    if norm_weight is not None:
        if FUNCTION == "sigmoid":  # past the row's end y is 0, as every other activation keeps it
            y = tl.where(in_row, y, 0.0)
        if CENTERED:
            y = tl.where(in_row, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + epsilon)
        y *= tl.load(norm_weight + column, in_row, 0.0)
        if norm_bias is not None:
            y += tl.load(norm_bias + column, in_row, 0.0)
        store(y, norm_wide, norm_operand, offsets, out_stride, mask, SPLIT)


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu":  # unlike a maximum, this keeps the NaN that reports an overflow
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "tanh":  # near 0 the sigmoid cancels, and below 1/8 the series is exact to 2e-7
        square = x * x
        x = tl.where(square < 1 / 64, x + x * square * (square * (2 / 15) - 1 / 3), 2 * tl.sigmoid(2 * x) - 1)
    return x
