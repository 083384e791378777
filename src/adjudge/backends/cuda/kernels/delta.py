"""The gated delta rule: token by token for a decode step, and a chunk at a time for a prompt.

A program keeps some columns of a head's state in its registers from a sequence's first token in the batch to its last.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.backends.cuda.kernels.formats import Target, store
from adjudge.backends.cuda.kernels.recurrent import Recurrence
from adjudge.backends.cuda.staging import TILE_FIELDS
from adjudge.backends.cuda.tuning import Tuning
from adjudge.plan.ops import GatedDelta

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_CHUNK = 16  # tokens. It is the least side of a product, and `_inverse` is written for it
_CHUNK_TOKENS = tl.constexpr(_CHUNK)
_LONGEST_STEP = 2 * _CHUNK  # a sequence with no more tokens in a batch goes token by token
_LARGEST_CHUNKED_KEY = 128  # a larger state would not fit the registers


def gated_delta(
    tuning: Tuning,
    out: Target,
    op: GatedDelta,
    operands: list[torch.Tensor],
    vectors: list[torch.Tensor],
    recurrence: Recurrence,
) -> None:
    """`operands` and `vectors` are the op's, in order. Each kernel takes the sequences of its own lengths."""
    rows, depth = operands[0].shape[1], triton.next_power_of_2(op.key_size)
    is_chunked = rows > _LONGEST_STEP and depth <= _LARGEST_CHUNKED_KEY

    def launch(kernel: triton.JITFunction, depth: int, values: int, warps: int, stages: int) -> None:
        kernel[len(recurrence.tiles) // TILE_FIELDS, op.a.width, triton.cdiv(op.value_size, values)](
            *(argument for matrix in operands for argument in (matrix, matrix.stride(1))),
            *(*vectors, *recurrence, recurrence.states.stride(0), *out, rows, _LONGEST_STEP if is_chunked else rows),
            HEADS=op.a.width,
            KEY_HEADS=op.key_heads,
            KEY=op.key_size,
            VALUE=op.value_size,
            TILED=op.tiled,
            SPLIT=out.split,
            DEPTH=depth,
            VALUES=values,
            num_warps=warps,
            num_stages=stages,
            maxnreg=255,
            enable_fp_fusion=True,
        )

    # One warp shares nothing with others, so no token waits at a barrier.
    values = min(triton.next_power_of_2(op.value_size), max(1, tuning.row_values // depth))
    launch(_gated_delta, depth, values, 1, 3)
    if is_chunked:
        launch(_chunked_delta, max(_CHUNK, depth), max(_CHUNK, values), 8, 1)


@triton.jit(do_not_specialize=["longest"])
def _gated_delta(
    x,
    x_stride,
    a,
    a_stride,
    b,
    b_stride,
    rates,
    a_biases,
    states,
    slots,
    positions,
    tiles,
    slot_stride,
    wide,
    operand,
    rows,
    longest,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TILED: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
):
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    start, stop = tl.load(tile + 2), tl.load(tile + 3)
    if (start == stop) | (start != tl.load(tile)) | (stop - start > longest):
        return
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    inner, value = tl.arange(0, DEPTH), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    in_key, in_value, column = inner < KEY, value < VALUE, head * VALUE + value
    rate, a_bias = tl.load(rates + head), tl.load(a_biases + head)

    # The state is kept transposed, [values, keys], so that a program's share is one stretch of memory.
    place = states + tl.load(slots + start).to(tl.int64) * slot_stride + column[:, None] * KEY + inner[None, :]
    in_state = in_value[:, None] & in_key[None, :]
    state = tl.zeros([VALUES, DEPTH], tl.float32)
    if tl.load(positions + start) > 0:
        state = tl.load(place, in_state, 0.0)
    for token in tl.range(start.to(tl.int64), stop.to(tl.int64), num_stages=3):
        inputs = x + token * x_stride
        q = tl.load(inputs + key_head * KEY + inner, in_key, 0.0)
        k = tl.load(inputs + (KEY_HEADS + key_head) * KEY + inner, in_key, 0.0)
        v = tl.load(inputs + 2 * KEY_HEADS * KEY + column, in_value, 0.0)
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(rate * _softplus(tl.load(a + token * a_stride + head) + a_bias))
        change = tl.sigmoid(tl.load(b + token * b_stride + head)) * (v - tl.sum(state * k[None, :], 1))
        state += change[:, None] * k[None, :]
        offsets, out_stride = token * (HEADS * VALUE) + column, rows.to(tl.int64) * (HEADS * VALUE)
        store(tl.sum(state * q[None, :], 1), wide, operand, offsets, out_stride, in_value, SPLIT)
    tl.store(place, state, in_state)


@triton.jit(do_not_specialize=["longest"])
def _chunked_delta(
    x,
    x_stride,
    a,
    a_stride,
    b,
    b_stride,
    rates,
    a_biases,
    states,
    slots,
    positions,
    tiles,
    slot_stride,
    wide,
    operand,
    rows,
    longest,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TILED: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
):
    """With fade[t, s] the decay from token s to t, a chunk's changes U to the state solve a triangular system:

        (1 + beta fade K K') U = beta (V - decay K S),  where K K' is taken below its diagonal.

    The rest is products too, all in float32. Keys are cut into pieces of 16 along a first axis, since a thread holds
    the whole depth of a product's operands in registers.
    """
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    start, stop = tl.load(tile + 2), tl.load(tile + 3)
    if (start != tl.load(tile)) | (stop - start <= longest):
        return
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    PIECES: tl.constexpr = DEPTH // 16
    inner = 16 * tl.arange(0, PIECES)[:, None] + tl.arange(0, 16)[None, :]
    value = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    in_key, in_value, column = inner[:, None, :] < KEY, value < VALUE, head * VALUE + value
    rate, a_bias = tl.load(rates + head), tl.load(a_biases + head)
    step = tl.arange(0, _CHUNK_TOKENS)
    later, earlier = step[:, None], step[None, :]

    place = states + tl.load(slots + start).to(tl.int64) * slot_stride + column * KEY + inner[:, :, None]
    in_state = in_value & (inner[:, :, None] < KEY)
    state = tl.zeros([PIECES, 16, VALUES], tl.float32)
    if tl.load(positions + start) > 0:
        state = tl.load(place, in_state, 0.0)
    for first in range(start, stop, _CHUNK_TOKENS):
        # Past the end, a token has no key and no decay, and so changes nothing.
        token = (first + later).to(tl.int64)
        live, inputs = token < stop, x + token * x_stride
        logs = tl.where(live, rate * _softplus(tl.load(a + token * a_stride + head, live, 0.0) + a_bias), 0.0)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head, live, 0.0))
        # Each span is summed for itself. As a difference of two running sums, a short one would lose its digits.
        spans = tl.where(later > earlier, logs, 0.0)
        fade = tl.where(later >= earlier, tl.exp(tl.cumsum(spans, 0)), 0.0)
        decay, fade_to_end = tl.exp(tl.cumsum(logs, 0)), tl.exp(tl.sum(spans, 0))[:, None]

        k = tl.load(inputs + (KEY_HEADS + key_head) * KEY + inner[:, None, :], live & in_key, 0.0)
        k *= tl.rsqrt(_squares(k) + 1e-6)
        k_across = tl.permute(k, (0, 2, 1))
        v = tl.load(inputs + 2 * KEY_HEADS * KEY + column, live & in_value, 0.0)
        lower = tl.where(later > earlier, beta * fade * tl.sum(_dot(k, k_across), 0), 0.0)
        changes = _dot(_inverse(lower, later, earlier), beta * (v - decay * tl.sum(_dot(k, state), 0)))

        q = tl.load(inputs + key_head * KEY + inner[:, None, :], live & in_key, 0.0)
        q *= tl.rsqrt((_squares(q) + 1e-6) * KEY)
        y = decay * tl.sum(_dot(q, state), 0) + _dot(fade * tl.sum(_dot(q, k_across), 0), changes)
        offsets, out_stride = token * (HEADS * VALUE) + column, rows.to(tl.int64) * (HEADS * VALUE)
        store(y, wide, operand, offsets, out_stride, live & in_value, SPLIT)
        lasting = tl.broadcast_to((changes * fade_to_end)[None, :, :], (PIECES, _CHUNK_TOKENS, VALUES))
        state = state * tl.exp(tl.sum(logs)) + _dot(k_across, lasting)
    tl.store(place, state, in_state)


@triton.jit
def _inverse(lower, row, column):
    """Of 1 + `lower`, by blocks that double. A power series would cancel badly where a prompt repeats a token."""
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        joining = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= _dot(_dot(inverse, joining), inverse)
    return inverse


@triton.jit
def _squares(pieces):
    return tl.sum(tl.sum(pieces * pieces, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
