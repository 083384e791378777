"""What surrounds the experts' products: choosing them, sorting rows by expert, and the weighted sum of their results.

All of it stays on the GPU, in launches whose sizes do not depend on the choice, so a graph can record it.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, store
from adjudge.backends.cuda.kernels.stored_gemm import EXPERT_TILE_FIELDS, Pairs
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.ops import Route


def route(tuning: Tuning, out: Target, op: Route, logits: torch.Tensor, bias: torch.Tensor | None) -> None:
    """Whatever the logits hold, every index in `out` is an expert's."""
    _, rows, experts = logits.shape
    columns, chosen = triton.next_power_of_2(experts), op.out.width // 2
    tile_rows = max(1, tuning.row_values // max(256, columns))
    _route[(triton.cdiv(rows, tile_rows),)](
        *(logits, logits.stride(1), bias, op.scale, *out, rows),
        EXPERTS=experts,
        CHOSEN=chosen,
        SIGMOID=op.sigmoid,
        GROUPS=op.groups,
        KEPT_GROUPS=op.kept_groups,
        NORMALIZED=op.normalized,
        SPLIT=out.split,
        ROWS=tile_rows,
        COLUMNS=columns,
        PLACES=triton.next_power_of_2(chosen),
        enable_fp_fusion=True,
    )


def tile_fields(pairs: int, experts: int, tile_rows: int) -> int:
    """The length of `Pairs.tiles`: each expert may leave one tile partly empty."""
    return (pairs // tile_rows + experts) * int(EXPERT_TILE_FIELDS.value)


def sort_pairs(
    tuning: Tuning, pairs: Pairs, routes: torch.Tensor, count: torch.Tensor, experts: int, tile_rows: int
) -> None:
    """Fills `pairs.order` and `pairs.tiles` from the first `count[0]` rows of `routes`."""
    assert pairs.order is not None
    _sort_pairs[(experts,)](
        *(routes, count, pairs.order, pairs.tiles, len(pairs.order)),
        EXPERTS=experts,
        CHOSEN=pairs.chosen,
        ROWS=tile_rows,
        RUN=min(tuning.row_values, 1024),
        enable_fp_fusion=True,
    )


def mix_experts(tuning: Tuning, out: Target, results: torch.Tensor, routes: torch.Tensor, most: int) -> None:
    """`results` is dense, with a row for each pair."""
    (_, rows, fields), width = routes.shape, results.shape[2]
    columns = min(triton.next_power_of_2(width), tuning.row_values)
    tile_rows = tuning.row_values // columns
    _mix_experts[triton.cdiv(most, tile_rows), triton.cdiv(width, columns)](
        *(results, routes, *out, rows),
        WIDTH=width,
        CHOSEN=fields // 2,
        SPLIT=out.split,
        ROWS=tile_rows,
        COLUMNS=columns,
        enable_fp_fusion=True,
    )


@triton.jit
def _route(
    logits,
    logits_stride,
    bias,
    scale,
    wide,
    operand,
    rows,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLACES: tl.constexpr,
):
    row, expert = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    x = tl.load(logits + tl.minimum(row, rows - 1) * logits_stride + expert, expert < EXPERTS, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranks = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    ranks = tl.where(expert < EXPERTS, ranks, float("-inf"))
    if KEPT_GROUPS < GROUPS:
        ranks = _keep_groups(ranks, expert, EXPERTS, GROUPS, KEPT_GROUPS)

    place = tl.arange(0, PLACES)[None, :]
    indices, weights = tl.zeros([ROWS, PLACES], tl.float32), tl.zeros([ROWS, PLACES], tl.float32)
    for turn in range(CHOSEN):
        best = _best(ranks, expert, EXPERTS)
        indices = tl.where(place == turn, best.to(tl.float32), indices)
        weights = tl.where(place == turn, tl.sum(tl.where(expert == best, scores, 0.0), 1, keep_dims=True), weights)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    if NORMALIZED:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    offsets, mask = row * (2 * CHOSEN) + place, (row < rows) & (place < CHOSEN)
    store(indices, wide, operand, offsets, rows * (2 * CHOSEN), mask, SPLIT)
    store(weights * scale, wide, operand, offsets + CHOSEN, rows * (2 * CHOSEN), mask, SPLIT)


@triton.jit
def _best(ranks, expert, EXPERTS: tl.constexpr):
    """The lowest index among equals. Unlike `argmax`, it is in range when ranks are NaN."""
    is_best = ranks == tl.max(ranks, 1, keep_dims=True)
    return tl.minimum(tl.min(tl.where(is_best, expert, EXPERTS), 1, keep_dims=True), EXPERTS - 1)


@triton.jit
def _keep_groups(ranks, expert, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr):
    SIZE: tl.constexpr = EXPERTS // GROUPS
    group_ranks = tl.full(ranks.shape, float("-inf"), tl.float32)  # each expert has its group's
    for group in range(GROUPS):
        own = tl.where(expert // SIZE == group, ranks, float("-inf"))
        others = tl.where(expert == _best(own, expert, EXPERTS), float("-inf"), own)
        best_two = tl.max(own, 1, keep_dims=True) + tl.max(others, 1, keep_dims=True)
        group_ranks = tl.where(expert // SIZE == group, best_two, group_ranks)
    kept = tl.full(ranks.shape, float("-inf"), tl.float32)
    for _ in range(KEPT_GROUPS):
        wins = expert // SIZE == _best(group_ranks, expert, EXPERTS) // SIZE
        kept, group_ranks = tl.where(wins, ranks, kept), tl.where(wins, float("-inf"), group_ranks)
    return kept


@triton.jit
def _sort_pairs(
    routes,
    count,
    order,
    tiles,
    room,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
):
    """A counting sort in which each expert's program finds its own pairs, so their order is the same every time."""
    expert, pairs = tl.program_id(0), tl.load(count) * CHOSEN
    start = tl.zeros([], tl.int32)
    for first in range(0, pairs, RUN):
        start += tl.sum((_experts_of(routes, first + tl.arange(0, RUN), pairs, EXPERTS, CHOSEN) < expert).to(tl.int32))
    stop = start
    for first in range(0, pairs, RUN):
        pair = first + tl.arange(0, RUN)
        own = _experts_of(routes, pair, pairs, EXPERTS, CHOSEN) == expert
        tl.store(order + stop + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        stop += tl.sum(own.to(tl.int32))

    # Its tiles begin where those of the experts before it must have ended. The spare ones start at or after their stop.
    first_tile = start // ROWS + expert
    for index in range(first_tile, tl.where(expert == EXPERTS - 1, room, stop) // ROWS + expert + 1):
        tile = tiles + index * EXPERT_TILE_FIELDS
        tl.store(tile, expert)
        tl.store(tile + 1, start + (index - first_tile) * ROWS)
        tl.store(tile + 2, stop)


@triton.jit
def _experts_of(routes, pair, pairs, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr):
    return tl.load(routes + pair // CHOSEN * CHOSEN + pair, pair < pairs, EXPERTS).to(tl.int32)


@triton.jit
def _mix_experts(
    results,
    routes,
    wide,
    operand,
    rows,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (row < rows) & (column < WIDTH)
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    for place in range(CHOSEN):
        weight = tl.load(routes + (2 * row + 1) * CHOSEN + place, row < rows, 0.0)
        y += weight * tl.load(results + (row * CHOSEN + place) * WIDTH + column, mask, 0.0)
    store(y, wide, operand, row * WIDTH + column, rows.to(tl.int64) * WIDTH, mask, SPLIT)
