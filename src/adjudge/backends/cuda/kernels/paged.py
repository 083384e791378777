"""A decoder's attention: writing keys and values to their pages, and flash attention over those pages.

A layer's share of a page is [parts, PAGE_TOKENS, keys then values], as operands. The query heads that share a key head
share a tile too, so a step of generation reads each key once. Such a step has few queries: to occupy the GPU, several
programs split their keys, and another kernel merges what they find.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.cache import entry_width, value_column
from adjudge.backends.cuda.kernels.attention import absorb, load_operand, product
from adjudge.backends.cuda.kernels.formats import RANGE, Target, store
from adjudge.backends.cuda.staging import TILE_FIELDS
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.cache import PAGE_TOKENS
from adjudge.plan.ops import CachedAttention

_TILE_FIELDS, _PAGE_TOKENS = tl.constexpr(TILE_FIELDS), tl.constexpr(PAGE_TOKENS)


class Paging(NamedTuple):
    """Token t lives in page pages[tables[t] + positions[t] // PAGE_TOKENS] of `cache`."""

    cache: torch.Tensor  # [pages, one layer's share]
    pages: torch.Tensor
    tables: torch.Tensor
    positions: torch.Tensor


def write_cache(
    tuning: Tuning, op: CachedAttention, paging: Paging, key: torch.Tensor, value: torch.Tensor, count: torch.Tensor
) -> None:
    """Of the first `count[0]` tokens. The rest are padding, and have no page."""
    parts, rows, _ = key.shape
    columns = min(triton.next_power_of_2(entry_width(op)), tuning.row_values)
    tile_rows = tuning.row_values // columns
    _write_cache[triton.cdiv(rows, tile_rows), triton.cdiv(entry_width(op), columns)](
        *(argument for matrix in (key, value) for argument in (matrix, matrix.stride(0), matrix.stride(1))),
        *(*paging, paging.cache.stride(0), count),
        KEY_WIDTH=op.key.width,
        ENTRY=entry_width(op),
        PARTS=parts,
        ROWS=tile_rows,
        COLUMNS=columns,
        enable_fp_fusion=True,
    )


def paged_attention(
    tuning: Tuning,
    out: Target,
    op: CachedAttention,
    paging: Paging,
    query: torch.Tensor,
    tiles: torch.Tensor,
    selected: torch.Tensor | None,
    most: int,
    empty: Callable[[tuple[int, ...], torch.dtype], torch.Tensor],
) -> None:
    """There are at most `most` queries. `selected` has each one's token, unless queries are all tokens."""
    parts, rows, _ = query.shape
    group, tile = op.query.width // op.key.width, tuning.paged_tile(op.head_size, op.value_size, most)
    heads, value_blocks = group * op.key_heads, triton.cdiv(op.value_size, tile.values)
    target, peaks, totals = out, None, None
    if tile.splits > 1:
        target = Target(empty((tile.splits, rows, op.out.width), torch.float32))
        peaks, totals = empty((2, tile.splits, rows, heads), torch.float32)
    blocks = triton.cdiv(min(most, tuning.attention.queries) * group, tile.rows)
    _paged_attention[len(tiles) // TILE_FIELDS, blocks, op.key_heads * value_blocks * tile.splits](
        *(query, query.stride(0), query.stride(1), *paging, paging.cache.stride(0)),
        *(*target, peaks, totals, rows, tiles, selected, op.head_size),
        KEY_HEADS=op.key_heads,
        GROUP=group,
        HEAD=op.head_size,
        VALUE=op.value_size,
        ENTRY=entry_width(op),
        VALUE_COLUMN=value_column(op),
        SCALE=math.log2(math.e) * op.scale,  # the hardware's exponential is in base 2
        WINDOW=op.window,
        CAUSAL=op.causal,
        SPLIT=parts > 1,
        TENSOR_CORES=tuning.attention.tensor_cores,
        ROWS=tile.rows,
        KEYS=tile.keys,
        DEPTH=tile.depth,
        VALUES=tile.values,
        KEY_SPLITS=tile.splits,
        num_stages=tuning.attention.stages,
        maxnreg=tile.registers,
        enable_fp_fusion=True,
    )
    if tile.splits > 1:
        run = tuning.row_values // 4
        _merge_splits[(triton.cdiv(most * op.out.width, run),)](
            *(target.wide, peaks, totals, *out, rows * heads),
            VALUE=op.value_size,
            SPLIT=out.split,
            KEY_SPLITS=tile.splits,
            RUN=run,
            enable_fp_fusion=True,
        )


@triton.jit
def _write_cache(
    key,
    key_part_stride,
    key_stride,
    value,
    value_part_stride,
    value_stride,
    cache,
    pages,
    tables,
    positions,
    page_stride,
    count,
    KEY_WIDTH: tl.constexpr,
    ENTRY: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = row < tl.load(count)
    table, position = pages + tl.load(tables + row, live, 0), tl.load(positions + row, live, 0)
    entries = find_entries(cache, page_stride, table, position, live, ENTRY) + column
    is_key, mask = column < KEY_WIDTH, live & (column < ENTRY)
    for part in tl.static_range(PARTS):
        keys = tl.load(key + part * key_part_stride + row * key_stride + column, mask & is_key)
        values = tl.load(value + part * value_part_stride + row * value_stride + column - KEY_WIDTH, mask & ~is_key)
        tl.store(entries + part * _PAGE_TOKENS * ENTRY, tl.where(is_key, keys, values), mask)


@triton.jit
def find_entries(cache, page_stride, table, position, mask, ENTRY: tl.constexpr):
    page = tl.load(table + position // _PAGE_TOKENS, mask, 0)
    return cache + page.to(tl.int64) * page_stride + position % _PAGE_TOKENS * ENTRY


@triton.jit
def _paged_attention(
    query,
    query_part_stride,
    query_stride,
    cache,
    pages,
    tables,
    positions,
    page_stride,
    wide,
    operand,
    peaks,
    totals,
    rows,
    tiles,
    selected,
    head_size,  # as a loop's bound. Given HEAD, the compiler would unroll the loop and spill
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    ENTRY: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    SPLIT: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_SPLITS: tl.constexpr,
):
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    query_start, first_pair = tl.load(tile), tl.program_id(1) * ROWS
    pairs = (tl.load(tile + 1) - query_start) * GROUP  # of a query and one of its heads
    if first_pair >= pairs:
        return
    key_head, rest = tl.program_id(2) % KEY_HEADS, tl.program_id(2) // KEY_HEADS
    key_split, value_block = rest % KEY_SPLITS, rest // KEY_SPLITS
    table = pages + tl.load(tables + tl.load(tile + 2))

    # A block that is not full repeats its last pair.
    pair = tl.minimum(first_pair + tl.arange(0, ROWS), pairs - 1)
    row, head = query_start + pair // GROUP, key_head * GROUP + pair % GROUP
    if CAUSAL:
        own_position = tl.load(positions + (row if selected is None else tl.load(selected + row)))
    else:  # every query sees what the chunk's last token does
        own_position = tl.zeros([ROWS], tl.int32) + tl.load(positions + tl.load(tile + 3) - 1)
    key_start, key_stop = 0, tl.max(own_position) + 1
    if WINDOW is not None:
        key_start = tl.maximum(tl.min(own_position) - WINDOW, 0)
    if KEY_SPLITS > 1:
        share = tl.cdiv(key_stop - key_start, KEY_SPLITS * KEYS) * KEYS
        key_start += key_split * share
        key_stop = tl.minimum(key_stop, key_start + share)

    inner = tl.arange(0, DEPTH)[None, :]
    queries = query + (row.to(tl.int64) * query_stride + head * HEAD)[:, None] + inner
    if HEAD <= DEPTH:  # a larger head does not fit the registers, and is read piece by piece
        q, q_low = load_operand(queries, query_part_stride, inner < HEAD, SPLIT, TENSOR_CORES)
    column = value_block * VALUES + tl.arange(0, VALUES)[None, :]
    GAIN: tl.constexpr = RANGE if SPLIT else 1.0
    PART: tl.constexpr = _PAGE_TOKENS * ENTRY

    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUES], tl.float32)
    for start in range(key_start, key_stop, KEYS):
        position = start + tl.arange(0, KEYS)
        exists = position < key_stop  # the rest of a page may hold NaN, so it is never read
        entries = find_entries(cache, page_stride, table, position, exists, ENTRY)[:, None]
        keys = entries + key_head * HEAD + inner
        if HEAD <= DEPTH:
            k, k_low = load_operand(keys, PART, exists[:, None] & (inner < HEAD), SPLIT, TENSOR_CORES)
            scores = product(q, q_low, tl.trans(k), tl.trans(k_low), SPLIT) * (SCALE * GAIN * GAIN)
        else:
            scores = tl.zeros([ROWS, KEYS], tl.float32)
            for piece in range(0, head_size, DEPTH):
                in_head = piece + inner < HEAD
                a, a_low = load_operand(queries + piece, query_part_stride, in_head, SPLIT, TENSOR_CORES)
                b, b_low = load_operand(keys + piece, PART, exists[:, None] & in_head, SPLIT, TENSOR_CORES)
                scores += product(a, a_low, tl.trans(b), tl.trans(b_low), SPLIT) * (SCALE * GAIN * GAIN)
        behind = own_position[:, None] - position[None, :]
        visible = exists[None, :] & (behind >= 0)
        if WINDOW is not None:
            visible = visible & (behind <= WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        values, mask = entries + VALUE_COLUMN + key_head * VALUE + column, exists[:, None] & (column < VALUE)
        peak, total, mixed = absorb(scores, peak, total, mixed, values, PART, mask, SPLIT, TENSOR_CORES)

    live, all_pairs = first_pair + tl.arange(0, ROWS) < pairs, rows.to(tl.int64) * (KEY_HEADS * GROUP)
    place = key_split * all_pairs + row.to(tl.int64) * (KEY_HEADS * GROUP) + head
    if KEY_SPLITS > 1:
        if value_block == 0:
            tl.store(peaks + place, peak, live)
            tl.store(totals + place, total, live)
        mixed *= GAIN
    else:
        mixed *= (1 / total * GAIN)[:, None]
    offsets = place[:, None] * VALUE + column
    store(mixed, wide, operand, offsets, all_pairs * VALUE, live[:, None] & (column < VALUE), SPLIT)


@triton.jit
def _merge_splits(
    mixed,
    peaks,
    totals,
    wide,
    operand,
    pairs,
    VALUE: tl.constexpr,
    SPLIT: tl.constexpr,
    KEY_SPLITS: tl.constexpr,
    RUN: tl.constexpr,
):
    offsets = tl.program_id(0) * RUN + tl.arange(0, RUN)
    mask, first = offsets < pairs * VALUE, tl.arange(0, KEY_SPLITS)[:, None] * pairs
    place = first + offsets[None, :] // VALUE
    peak = tl.load(peaks + place, mask[None, :], 0.0)
    fade = tl.exp2(peak - tl.max(peak, 0, keep_dims=True))
    total = tl.sum(fade * tl.load(totals + place, mask[None, :], 1.0), 0)
    result = tl.sum(fade * tl.load(mixed + first * VALUE + offsets[None, :], mask[None, :], 0.0), 0) / total
    store(result, wide, operand, offsets, pairs * VALUE, mask, SPLIT)
