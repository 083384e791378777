"""From a decoder's projections to its attention in one kernel: norms of heads, RoPE and the cache write."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.fusion import PreparedHeads
from adjudge.backends.cuda.kernels.formats import Target, store
from adjudge.backends.cuda.kernels.paged import Paging, find_entries
from adjudge.backends.cuda.kernels.rowwise import Normalization
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.cache import PAGE_TOKENS

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


class HeadSource(NamedTuple):
    x: torch.Tensor
    norm: Normalization  # an RMSNorm of each head, if it has a weight


def prepare_heads(
    tuning: Tuning,
    out: Target,
    op: PreparedHeads,
    query: HeadSource,
    key: HeadSource,
    value: torch.Tensor,
    table: torch.Tensor,
    paging: Paging,
    count: torch.Tensor,
    split: bool,
) -> None:
    """Write the queries of the first `count[0]` tokens to `out`, and their keys and values to their pages."""
    rows, size = value.shape[1], op.rope.head_size
    heads, depth = op.query.width // size, triton.next_power_of_2(size)
    tile_heads = max(1, tuning.row_values // depth)
    _prepare_heads[triton.cdiv(rows * max(heads, op.attention.key_heads), tile_heads), 2](
        *(argument for x, norm in (query, key) for argument in (x, x.stride(1), norm.weight, norm.epsilon)),
        *(value, value.stride(1), table, *paging, paging.cache.stride(0), count, *out, rows),
        HEADS=heads,
        KEY_HEADS=op.attention.key_heads,
        HEAD=size,
        HALF=table.shape[-1] // 2,
        INTERLEAVED=op.rope.interleaved,
        SPLIT=split,
        TILE_HEADS=tile_heads,
        DEPTH=depth,
        enable_fp_fusion=True,
    )


@triton.jit
def _prepare_heads(
    query,
    query_stride,
    query_weight,
    query_epsilon,
    key,
    key_stride,
    key_weight,
    key_epsilon,
    value,
    value_stride,
    table,
    cache,
    pages,
    tables,
    positions,
    page_stride,
    count,
    wide,
    operand,
    rows,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Heads are counted through all rows. The grid's second axis tells queries from keys and values.
    counted = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    component = tl.arange(0, DEPTH)[None, :]
    heads = tl.where(tl.program_id(1) == 0, HEADS, KEY_HEADS)
    row, start = (counted // heads).to(tl.int64), counted % heads * HEAD
    live = row < tl.load(count)
    mask, position = live & (component < HEAD), tl.load(positions + row, live, 0)
    angles = table + position * (2 * HALF)
    if tl.program_id(1) == 0:
        inputs = query + row * query_stride + start
        y = _turned(inputs, query_weight, query_epsilon, angles, component, mask, HEAD, HALF, INTERLEAVED)
        store(y, wide, operand, row * (HEADS * HEAD) + start + component, rows.to(tl.int64) * HEADS * HEAD, mask, SPLIT)
    else:
        WIDTH: tl.constexpr = KEY_HEADS * HEAD
        entries = find_entries(cache, page_stride, pages + tl.load(tables + row, live, 0), position, live, 2 * WIDTH)
        inputs = key + row * key_stride + start
        y = _turned(inputs, key_weight, key_epsilon, angles, component, mask, HEAD, HALF, INTERLEAVED)
        store(y, None, entries, start + component, _PAGE_TOKENS * 2 * WIDTH, mask, SPLIT)
        y = tl.load(value + row * value_stride + start + component, mask, 0.0)
        store(y, None, entries, WIDTH + start + component, _PAGE_TOKENS * 2 * WIDTH, mask, SPLIT)


@triton.jit
def _turned(
    inputs, weight, epsilon, angles, component, mask, HEAD: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Each component reads its partner too, so that a head is one tile. The norm's factor is common to both."""
    if INTERLEAVED:
        is_first, partner, angle = component % 2 == 0, component ^ 1, component // 2
    else:
        is_first, partner, angle = component < HALF, (component + HALF) % (2 * HALF), component % HALF
    turns = component < 2 * HALF
    own, other = tl.load(inputs + component, mask, 0.0), tl.load(inputs + partner, mask & turns, 0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD + epsilon)
        own *= factor * tl.load(weight + component, component < HEAD, 0.0)
        other *= factor * tl.load(weight + partner, turns, 0.0)
    cos, sin = tl.load(angles + angle, mask & turns, 1.0), tl.load(angles + HALF + angle, mask & turns, 0.0)
    return own * cos + other * tl.where(is_first, -sin, sin)
