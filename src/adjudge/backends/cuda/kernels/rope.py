"""RoPE, fused with the end of the product that makes queries, keys and values."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, load_sum, partial_sums, store
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.ops import Rope


def rope(
    tuning: Tuning,
    out: Target,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    table: torch.Tensor,
    positions: torch.Tensor,
    op: Rope,
) -> None:
    """out = x + bias, with the heads in its first columns rotated. `out` may be x itself, or have x as its start."""
    _, rows, width = x.shape
    head_size, rotated = op.head_size, table.shape[-1]
    target = out.wide if out.operand is None else out.operand
    assert target is not None
    half = triton.next_power_of_2(rotated // 2)
    tile_heads = max(1, tuning.row_values // triton.next_power_of_2(head_size // 2))
    _rope[(triton.cdiv(rows * width // head_size, tile_heads),)](
        *(x, x.stride(1), *partial_sums(x), bias, table, positions, *out, target.stride(0), target.stride(1), rows),
        HEADS=width // head_size,
        ROTATED=op.x.width // head_size,
        HEAD=head_size,
        HALF=rotated // 2,
        INTERLEAVED=op.interleaved,
        SPLIT=out.split,
        TILE_HEADS=tile_heads,
        TILE_HALF=half,
        TILE_REST=triton.next_power_of_2(head_size - rotated),
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["parts"])
def _rope(
    x,
    x_stride,
    parts,
    part_stride,
    bias,
    table,
    positions,
    wide,
    operand,
    out_part_stride,
    out_stride,
    rows,
    HEADS: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    TILE_REST: tl.constexpr,
):
    # Heads are counted through all rows, so that a tile is full however many a row has.
    count = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row, head = (count // HEADS).to(tl.int64), count % HEADS
    component = tl.arange(0, TILE_HALF)[None, :]
    mask = (row < rows) & (component < HALF)
    column = head * HEAD + (2 * component if INTERLEAVED else component)
    PARTNER: tl.constexpr = 1 if INTERLEAVED else HALF

    inputs = x + row * x_stride
    u = _biased(inputs, parts, part_stride, bias, column, mask)
    v = _biased(inputs, parts, part_stride, bias, column + PARTNER, mask)
    angles = table + tl.load(positions + row, row < rows, 0) * (2 * HALF) + component
    cos = tl.load(angles, mask & (head < ROTATED), 1.0)
    sin = tl.load(angles + HALF, mask & (head < ROTATED), 0.0)
    offsets = row * out_stride + column
    store(u * cos - v * sin, wide, operand, offsets, out_part_stride, mask, SPLIT)
    store(v * cos + u * sin, wide, operand, offsets + PARTNER, out_part_stride, mask, SPLIT)

    if HEAD > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, TILE_REST)[None, :]
        in_rest = (row < rows) & (rest < HEAD)
        kept = _biased(inputs, parts, part_stride, bias, head * HEAD + rest, in_rest)
        store(kept, wide, operand, row * out_stride + head * HEAD + rest, out_part_stride, in_rest, SPLIT)


@triton.jit
def _biased(inputs, parts, part_stride, bias, column, mask):
    y = load_sum(inputs + column, mask, parts, part_stride)
    if bias is not None:
        y += tl.load(bias + column, mask, 0.0)
    return y
