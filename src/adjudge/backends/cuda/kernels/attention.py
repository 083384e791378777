"""Flash attention over packed sequences. A program takes one head of one tile of queries from `staging.py`."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import LOW_SCALE, RANGE, Target, split, store
from adjudge.backends.cuda.staging import TILE_FIELDS
from adjudge.backends.cuda.tuning import AttentionTile
from adjudge.plan.ops import Attention

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))  # the hardware's exponential is in base 2


class RelativeTables(NamedTuple):
    """Those of a `RelativeAttention`."""

    distances: torch.Tensor | None = None
    query_terms: torch.Tensor | None = None
    key_terms: torch.Tensor | None = None


def attention(
    tile: AttentionTile,
    out: Target,
    op: Attention,
    operands: list[torch.Tensor],
    tiles: torch.Tensor,
    selected: torch.Tensor | None,
    positions: torch.Tensor,
    groups: torch.Tensor | None,
    relative: RelativeTables,
) -> None:
    """`operands` are the queries, keys and values. `selected` has each query's token, unless queries are all tokens."""
    parts, rows, width = operands[0].shape
    distances, *terms = relative
    reads_positions = op.causal or op.window is not None or distances is not None
    if distances is not None:
        tile = tile.with_lookups()
    _attention[len(tiles) // TILE_FIELDS, width // op.head_size](
        *(argument for matrix in operands for argument in (matrix, matrix.stride(0), matrix.stride(1))),
        *(*out, rows, tiles, selected, positions if reads_positions else None, groups, *relative),
        WIDTH=width,
        HEAD=op.head_size,
        SCALE=_LOG2_E.value * op.scale,
        REACH=0 if distances is None else len(distances) // 2,
        PITCH=0 if distances is None else distances.shape[1],
        QUERY_TERMS=0 if terms[0] is None else terms[0].shape[2],
        KEY_TERMS=0 if terms[1] is None else terms[1].shape[2],
        WINDOW=op.window,
        CAUSAL=op.causal,
        SPLIT=parts > 1,
        TENSOR_CORES=tile.tensor_cores,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        DEPTH=max(16, triton.next_power_of_2(op.head_size)),  # a tensor core's product is 16 deep
        maxnreg=tile.registers,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


@triton.jit
def _attention(
    query,
    query_part_stride,
    query_stride,
    key,
    key_part_stride,
    key_stride,
    value,
    value_part_stride,
    value_stride,
    wide,
    operand,
    rows,
    tiles,
    selected,
    positions,
    groups,
    distances,
    query_terms,
    key_terms,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    SCALE: tl.constexpr,
    REACH: tl.constexpr,
    PITCH: tl.constexpr,
    QUERY_TERMS: tl.constexpr,
    KEY_TERMS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    SPLIT: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    query_start, query_stop = tl.load(tile), tl.load(tile + 1)
    if query_start == query_stop:
        return
    key_start, key_stop, drift = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)

    # A tile that is not full repeats its last query.
    row = tl.minimum(query_start + tl.arange(0, QUERIES), query_stop - 1)
    token, first, last = row, query_start, query_stop - 1
    if selected is not None:
        token = tl.load(selected + row)
        first, last = tl.min(token), tl.max(token)
    if WINDOW is not None:
        key_start = tl.maximum(key_start, first - WINDOW - drift)
        key_stop = tl.minimum(key_stop, last + WINDOW + drift + 1)
    if CAUSAL:
        key_stop = tl.minimum(key_stop, last + drift + 1)
    if positions is not None:
        own_position = tl.load(positions + token)[:, None]
    if groups is not None:
        own_group = tl.load(groups + token)[:, None]

    in_head = tl.arange(0, DEPTH)[None, :] < HEAD
    column = tl.program_id(1) * HEAD + tl.arange(0, DEPTH)[None, :]
    queries = query + row.to(tl.int64)[:, None] * query_stride + column
    q, q_low = load_operand(queries, query_part_stride, in_head, SPLIT, TENSOR_CORES)
    GAIN: tl.constexpr = RANGE if SPLIT else 1.0

    # The peak starts finite, so that a step in which a query sees no key gives it zeros and not NaN.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DEPTH], tl.float32)
    for start in range(key_start, key_stop, KEYS):
        other = start + tl.arange(0, KEYS)
        exists = other < key_stop
        # Rows past the end are never read: they are another sequence's, or padding, and may hold NaN.
        mask = exists[:, None] & in_head
        other_row = other.to(tl.int64)[:, None]
        k, k_low = load_operand(key + other_row * key_stride + column, key_part_stride, mask, SPLIT, TENSOR_CORES)
        scores = product(q, q_low, tl.trans(k), tl.trans(k_low), SPLIT) * (SCALE * GAIN * GAIN)

        visible = exists[None, :]
        if positions is not None:
            behind = own_position - tl.load(positions + other, exists, 0)[None, :]
            if WINDOW is not None:
                visible = visible & (tl.abs(behind) <= WINDOW)
            if CAUSAL:
                visible = visible & (behind >= 0)
        if distances is not None:
            distance = distances + (tl.minimum(tl.maximum(behind, -REACH), REACH) + REACH) * PITCH
            if PITCH > 1:
                scores += tl.load(distance + 1 + tl.program_id(1)) * _LOG2_E
            bucket, own = tl.load(distance).to(tl.int32), (row - query_start)[:, None]
            if query_terms is not None:
                scores += _terms(query_terms, query_start, own, bucket, QUERY_TERMS, WIDTH // HEAD) * SCALE
            if key_terms is not None:
                others = tl.minimum(other, key_stop - 1)[None, :] - start
                scores += _terms(key_terms, start, others, bucket, KEY_TERMS, WIDTH // HEAD) * SCALE
        if groups is not None:
            group = tl.load(groups + other, exists, 0)[None, :]
            visible = visible & ((own_group == group) | (own_group == 0) | (group == 0))
        scores = tl.where(visible, scores, float("-inf"))

        values = value + other_row * value_stride + column
        peak, total, mixed = absorb(scores, peak, total, mixed, values, value_part_stride, mask, SPLIT, TENSOR_CORES)

    out_row = (query_start + tl.arange(0, QUERIES))[:, None]
    offsets, out_stride = out_row.to(tl.int64) * WIDTH + column, rows.to(tl.int64) * WIDTH
    mixed *= (1 / total * GAIN)[:, None]
    store(mixed, wide, operand, offsets, out_stride, (out_row < query_stop) & in_head, SPLIT)


@triton.jit
def _terms(table, first_row, rows, bucket, WIDTH: tl.constexpr, HEADS: tl.constexpr):
    """Offsets from the first row fit in 32 bits, which halves their registers."""
    table += tl.cast(first_row, tl.int64) * WIDTH + tl.program_id(1) * (WIDTH // HEADS)
    return tl.load(table + (rows * WIDTH + bucket))


@triton.jit
def absorb(scores, peak, total, mixed, values, part_stride, mask, SPLIT: tl.constexpr, TENSOR_CORES: tl.constexpr):
    """One step of the running softmax, whose three parts it returns."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    total = total * fade + tl.sum(shares, 1)
    v, v_low = load_operand(values, part_stride, mask, SPLIT, TENSOR_CORES)
    if SPLIT:
        p, p_low = split(shares)
        mixed = mixed * fade[:, None] + product(p, p_low, v, v_low, SPLIT)
    else:
        mixed = tl.dot(shares.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_peak, total, mixed


@triton.jit
def load_operand(pointers, part_stride, mask, SPLIT: tl.constexpr, TENSOR_CORES: tl.constexpr):
    """The second result means something only for a split operand."""
    high = tl.load(pointers, mask, 0.0)
    if not TENSOR_CORES:
        high = high.to(tl.float32)
    low = tl.load(pointers + part_stride, mask, 0.0) if SPLIT else high
    return high, low


@triton.jit
def product(a, a_low, b, b_low, SPLIT: tl.constexpr):
    if SPLIT:  # low times low is under 2^-22 of the result
        small = tl.dot(a_low, b, tl.dot(a, b_low))
        result = tl.dot(a, b, small * (1 / LOW_SCALE))
    else:  # Triton's default for float32 is TF32
        result = tl.dot(a, b, input_precision="ieee")
    return result
