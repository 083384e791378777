"""The GEMMs of `fp32` and `compensated`. cuBLAS could keep the promise of neither.

For float32, torch turns TF32 on or off by a switch that the whole process shares. We may neither rely on it nor flip it
under other threads.

Tensor cores cut off the end of their running sum at every step, where float32 would round it. Over the whole depth
those errors all point towards zero, and add up to more than 1e-4 in a probability. So the product of split operands
starts from zero every few steps, and is added up outside the tensor cores.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import LOW_SCALE, RANGE
from adjudge.backends.cuda.tuning import Tuning


def exact_gemm(
    tuning: Tuning, out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, low_weight: torch.Tensor | None = None
) -> None:
    """out = x weight. `out` is dense float32, x is float32 or split, and both weights are [depth, width] alike.

    Each part of `out` gets the sum over its share of the depth, and whoever reads it adds them up (split-K).
    """
    (parts, rows, depth), width = x.shape, weight.shape[1]
    tile = tuning.gemm_tile(rows, width)
    # Columns first: programs that run together then share their rows of x, and the weights stay in the L2 cache.
    _exact_gemm[triton.cdiv(width, tile.columns), triton.cdiv(rows, tile.rows), len(out)](
        *(x, x.stride(0), x.stride(1), weight, low_weight, *weight.stride(), out, out.stride(0), rows, width, depth),
        SPLIT=parts > 1,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages - (low_weight is not None),  # it takes a stage's shared memory
        maxnreg=tile.registers,
        enable_fp_fusion=True,
    )


@triton.jit
def share_of_depth(depth, STEP: tl.constexpr):
    """The start and stop of this program's steps, where the grid's third axis splits the depth."""
    share = tl.cdiv(depth, tl.num_programs(2) * STEP) * STEP
    first = tl.program_id(2) * share
    return first, tl.minimum(first + share, depth)


@triton.jit
def _exact_gemm(
    x,
    part_stride,
    x_stride,
    weight,
    low_weight,
    depth_stride,
    column_stride,
    out,
    out_part_stride,
    rows,
    width,
    depth,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    first_row = tl.program_id(1) * ROWS
    x += first_row.to(tl.int64) * x_stride  # offsets within a tile then fit in 32 bits
    out += first_row.to(tl.int64) * width + tl.program_id(2) * out_part_stride
    row = tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inner = tl.arange(0, STEP)
    in_rows = row < rows - first_row

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    first, stop = share_of_depth(depth, STEP)
    for start in range(first, stop, STEP):
        left = x + row * x_stride + (start + inner)[None, :]
        left_mask = in_rows & (inner[None, :] < depth - start)
        right = (start + inner)[:, None] * depth_stride + column * column_stride
        right_mask = (inner[:, None] < depth - start) & (column < width)
        a = tl.load(left, left_mask, 0.0)
        b = tl.load(weight + right, right_mask, 0.0)
        if SPLIT:
            sums += tl.dot(a, b) * RANGE  # without a factor, the compiler would move this sum into the product
            low = tl.dot(tl.load(left + part_stride, left_mask, 0.0), b)
            if low_weight is not None:
                low = tl.dot(a, tl.load(low_weight + right, right_mask, 0.0), low)
            sums += low * (RANGE / LOW_SCALE)
        else:  # Triton's default for float32 is TF32
            sums = tl.dot(a, b.to(tl.float32), sums, input_precision="ieee")
    tl.store(out + row * width + column, sums, in_rows & (column < width))
