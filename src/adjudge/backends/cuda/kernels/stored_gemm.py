"""Products with weights as they are stored: for linear ops, for heads, and for experts.

A tile of one row is plain float32 arithmetic in every precision, since reading the weights takes longer than that.
Larger tiles sum as `gemm.py` explains.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import LOW_SCALE, RANGE, split
from adjudge.backends.cuda.kernels.gemm import share_of_depth
from adjudge.backends.cuda.kernels.stored import Stored, dequantize
from adjudge.backends.cuda.tuning import GemmTile, Tuning

EXPERT_TILE_FIELDS = tl.constexpr(3)  # an expert, and the start and stop of some of its pairs in `order`


class Pairs(NamedTuple):
    """The rows of an expert product: row r with the j-th expert chosen for it is pair r * chosen + j.

    Tiles of one row read their expert from `routes`. Larger ones need the pairs sorted by expert.
    """

    chosen: int = 1
    routes: torch.Tensor | None = None
    order: torch.Tensor | None = None
    tiles: torch.Tensor | None = None


def stored_gemm(
    tuning: Tuning,
    tile: GemmTile,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: Stored,
    count: torch.Tensor,
    most: int,
    heads: int = 1,
    pairs: Pairs = Pairs(),  # noqa: B008 - a tuple
) -> None:
    """out = x weight', for the first `count[0]` rows, which are at most `most`. `out` is dense.

    With `pairs`, `out` has a row for each pair, and x has one either for each pair or for each row.
    The parts of `out` split the depth, as in `exact_gemm`.
    """
    width = out.shape[2] // heads
    if pairs.tiles is None:
        row_tiles = triton.cdiv(most * pairs.chosen, tile.rows)
    else:
        row_tiles = len(pairs.tiles) // EXPERT_TILE_FIELDS.value
    _stored_gemm[row_tiles * triton.cdiv(width, tile.columns), heads, len(out)](
        *(x, x.stride(0), x.stride(1), *weight.fields, out, out.stride(0), out.stride(1), count),
        *(pairs.routes, pairs.order, pairs.tiles, row_tiles, width, weight.depth),
        FORMAT=weight.format,
        SPAN=weight.span,
        CHOSEN=pairs.chosen,
        SHARING=out.shape[1] // x.shape[1],
        SPLIT=len(x) > 1,
        TENSOR_CORES=tuning.attention.tensor_cores,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["row_tiles"])
def _stored_gemm(
    x,
    part_stride,
    x_stride,
    low,
    high,
    scales,
    d,
    m,
    out,
    out_part_stride,
    out_stride,
    count,
    routes,
    order,
    tiles,
    row_tiles,
    width,
    depth,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    CHOSEN: tl.constexpr,
    SHARING: tl.constexpr,
    SPLIT: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    # Rows first: programs that run together then share their weights, which come from memory once.
    row_tile, column_tile, head = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles, tl.program_id(1)
    if tiles is None:
        matrix, first, stop = head, row_tile * ROWS, tl.load(count) * CHOSEN
    else:
        tile = tiles + row_tile * EXPERT_TILE_FIELDS
        matrix, first, stop = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first >= stop:
        return
    if routes is not None:
        matrix = tl.load(routes + first // CHOSEN * CHOSEN + first).to(tl.int32)  # a row of routes is twice as long

    # A tile that is not full repeats its last row and its last column.
    place, column = first + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.minimum(place, stop - 1)
    if order is not None:
        row = tl.load(order + row)
    weight_row = matrix * width + tl.minimum(column, width - 1)
    inner = tl.arange(0, STEP)[None, :]
    left = x + (row // SHARING).to(tl.int64)[:, None] * x_stride + head * depth + inner

    sums = tl.zeros([COLUMNS, STEP] if ROWS == 1 else [ROWS, COLUMNS], tl.float32)
    first_step, last_step = share_of_depth(depth, STEP)
    for start in range(first_step, last_step, STEP):
        a = tl.load(left + start, inner < depth - start, 0.0)
        a_low = tl.load(left + part_stride + start, inner < depth - start, 0.0) if SPLIT else a
        b = dequantize(low, high, scales, d, m, weight_row, start, depth, FORMAT, SPAN, STEP)
        if ROWS == 1:
            wide = (a.to(tl.float32) + a_low.to(tl.float32) * (1 / LOW_SCALE)) * RANGE if SPLIT else a.to(tl.float32)
            sums += wide * b.to(tl.float32)
        elif SPLIT:
            sums = _add_split_gemm(sums, a, a_low, tl.trans(b))
        elif TENSOR_CORES:
            sums = tl.dot(a, tl.trans(b.to(a.dtype)), sums)
        else:  # Triton's default for float32 is TF32
            sums = tl.dot(a.to(tl.float32), tl.trans(b.to(tl.float32)), sums, input_precision="ieee")
    result = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
    out += tl.program_id(2) * out_part_stride
    targets = out + row.to(tl.int64)[:, None] * out_stride + head * width + column[None, :]
    tl.store(targets, result, (place < stop)[:, None] & (column < width)[None, :])


@triton.jit
def _add_split_gemm(sums, a, a_low, b):
    if b.dtype == tl.float16:
        b_high, small = b, tl.dot(a_low, b)
    else:
        b_high, b_low = split(b)
        small = tl.dot(a, b_low, tl.dot(a_low, b_high))
    return sums + tl.dot(a, b_high, small * (1 / LOW_SCALE)) * RANGE
