"""The largest values of each row of logits, and a guess at the token that the host will sample from them.

The host then needs 2 KB of a row, and the next step can start from the guess while the host works.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from adjudge.plan.candidates import LEAST_CANDIDATES, Draw

# A row's record, in 32-bit words: how many values reach the floor, the floor, the guess, and room for ids and values.
ROOM = 2 * LEAST_CANDIDATES
COUNT, FLOOR, GUESS, IDS, VALUES, RECORD = 0, 1, 2, 4, 4 + ROOM, 4 + 2 * ROOM
_FLOOR, _GUESS, _IDS, _VALUES, _RECORD = map(tl.constexpr, (FLOOR, GUESS, IDS, VALUES, RECORD))
_ROOM, _LEAST, _DRAW_FIELDS = map(tl.constexpr, (ROOM, LEAST_CANDIDATES, len(Draw._fields)))


def find_candidates(records: torch.Tensor, guesses: torch.Tensor, x: torch.Tensor, draws: torch.Tensor) -> None:
    """Fill a record and a guess for each row of a dense matrix. `draws` has the fields of a `Draw` for each.

    Candidates come in any order. A count over ROOM means that too many values are tied, or that one is not finite.
    """
    _find_candidates[(len(x),)](
        *(x, x.shape[1], draws, records, guesses),
        LANES=8 * LEAST_CANDIDATES,  # so that few of the largest values share one
        STEPS=8,  # 16 values a thread, whose loads overlap
        num_warps=16,
        enable_fp_fusion=True,
    )


@triton.jit
def _find_candidates(x, width, draws, records, guesses, LANES: tl.constexpr, STEPS: tl.constexpr):
    row = tl.program_id(0)
    x += row.to(tl.int64) * width
    record = records + row * _RECORD
    tile = tl.arange(0, STEPS)[:, None] * LANES + tl.arange(0, LANES)[None, :]

    # Lane i has every column that is i modulo LANES. As many values reach any floor as lanes do, or more.
    peaks, zeros = tl.full([STEPS, LANES], float("-inf"), tl.float32), tl.zeros([STEPS, LANES], tl.float32)
    for start in range(0, width, STEPS * LANES):
        values = tl.load(x + start + tile, start + tile < width, 0.0)
        peaks = tl.where(start + tile < width, tl.maximum(peaks, values), peaks)
        zeros += 0 * values  # NaN unless they are finite
    keys = _in_order(tl.max(peaks, 0).to(tl.int32, bitcast=True))

    # The highest key that enough lanes reach, a bit at a time.
    key = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= _LEAST, 0, -(2**31))
    for bit in range(30, -1, -1):
        higher = key | 1 << bit
        key = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= _LEAST, higher, key)
    floor = _in_order(key).to(tl.float32, bitcast=True)
    tl.store(record + _FLOOR, _in_order(key))
    tl.store(record, tl.where(tl.sum(zeros) == 0, 0, _ROOM + 1))
    tl.debug_barrier()  # the count is set before any thread adds to it

    for start in range(0, width, STEPS * LANES):
        values = tl.load(x + start + tile, start + tile < width, float("nan"))
        reaches = values >= floor
        place = tl.atomic_add(record + tl.zeros_like(tile), 1, reaches, sem="relaxed", scope="cta")
        tl.store(record + _IDS + place, start + tile, reaches & (place < _ROOM))
        tl.store(record + _VALUES + place, values.to(tl.int32, bitcast=True), reaches & (place < _ROOM))
    tl.debug_barrier()  # every candidate is written
    guess = _guess(record, draws + row * _DRAW_FIELDS)
    tl.store(record + _GUESS, guess)
    tl.store(guesses + row, guess)


@triton.jit
def _guess(record, draw):
    """Sample as `generation/sampler.py` does, but without sorting. The result is always a token that exists."""
    temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2)
    min_p, uniform = tl.load(draw + 3), tl.load(draw + 4)
    count = tl.load(record, volatile=True)
    count = tl.where(count > _ROOM, 0, count)
    ids, values = _candidates(record, tl.arange(0, _ROOM), count)
    best = tl.max(values)

    # For each candidate: how many are larger, and the weight of those that sort before it.
    larger, before = tl.zeros([_ROOM], tl.int32), tl.zeros([_ROOM], tl.float32)
    for start in range(0, count, 32):
        other_ids, others = _candidates(record, start + tl.arange(0, 32)[None, :], count)
        is_larger = others > values[:, None]
        is_earlier = is_larger | (others == values[:, None]) & (other_ids < ids[:, None])
        larger += tl.sum(is_larger.to(tl.int32), 1)
        before += tl.sum(tl.where(is_earlier, tl.exp((others - best) / temperature), 0.0), 1)
    weights = tl.where(larger < top_k, tl.exp((values - best) / temperature), 0.0)
    kept = (weights > 0) & (weights >= min_p) & ((before < top_p * tl.sum(weights)) | (before == 0))
    passed = kept & (before <= uniform * tl.sum(tl.where(kept, weights, 0.0)))
    return tl.max(tl.where(passed & (before == tl.max(tl.where(passed, before, 0.0))), ids, 0))


@triton.jit
def _candidates(record, place, count):
    bits = tl.load(record + _VALUES + place, place < count, 0, volatile=True)
    values = tl.where(place < count, bits.to(tl.float32, bitcast=True), float("-inf"))
    return tl.load(record + _IDS + place, place < count, 0, volatile=True), values


@triton.jit
def _in_order(bits):
    """From a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
