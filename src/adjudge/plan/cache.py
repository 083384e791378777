"""What a decoder keeps between batches, and the batches that read and extend it.

A backend holds the memory: pages of keys and values, and slots of recurrent state. Its caller decides who owns each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from adjudge.errors import CheckpointError
from adjudge.plan.batch import Batch, as_ints
from adjudge.plan.ops import IDS, POSITIONS, CachedAttention, CausalConv, GatedDelta, Plan, RowKind

PAGE_TOKENS = 16


@dataclass(frozen=True)
class CacheSize:
    pages: int
    slots: int = 1


class Chunk(NamedTuple):
    """The next tokens of one sequence, whose earlier ones are in the cache.

    Position p lives in block_table[p // PAGE_TOKENS]. A batch's chunks may share pages that none of them writes.
    """

    ids: Sequence[int]
    start: int  # the position of the first
    block_table: Sequence[int]
    selected: Sequence[int] = ()  # rising indices into `ids`, whose results are read. There may be none
    slot: int = 0  # its own within a batch, if the plan is recurrent


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_values(plan: Plan) -> int:
    """The keys and values of one page, over all layers."""
    return PAGE_TOKENS * sum(op.key.width + op.value.width for op in plan.ops if isinstance(op, CachedAttention))


def slot_floats(plan: Plan) -> int:
    """The recurrent state of one sequence. It cannot be wound back, so a prefix is reused only from a copy."""
    return sum(op.state_floats for op in plan.ops if isinstance(op, CausalConv | GatedDelta))


def pack_chunks(plan: Plan, size: CacheSize, chunks: Sequence[Chunk]) -> Batch:
    """This runs for every generated token, and lists are faster than NumPy on so few numbers."""
    ids: list[int] = []
    positions: list[int] = []
    selected: list[int] = []
    pages: list[int] = []
    width = max(pages_for(chunk.start + len(chunk.ids)) for chunk in chunks)
    for chunk in chunks:
        count = len(chunk.ids)
        used = pages_for(chunk.start + count)
        fits = count and chunk.start >= 0 and used <= len(chunk.block_table) and 0 <= chunk.slot < size.slots
        if not fits or not all(0 <= index < count for index in chunk.selected):
            raise ValueError("a chunk is empty, or reaches past its pages, its tokens or the slots")
        selected += [len(ids) + index for index in chunk.selected]
        ids += chunk.ids
        positions += range(chunk.start, chunk.start + count)
        pages += [*chunk.block_table[:used], *[0] * (width - used)]
    if min(pages) < 0 or max(pages) >= size.pages or max(positions) >= plan.inputs[POSITIONS]:
        raise ValueError("a chunk reaches past the cache or the context")
    if min(ids) < 0 or max(ids) >= (limit := plan.inputs[IDS]):
        raise CheckpointError(f"the checkpoint's files do not match: a token id is outside the model's {limit:,}")
    inputs = {IDS: ids, POSITIONS: positions}
    return Batch(
        {name: as_ints(inputs[name]) for name in plan.inputs},
        as_ints(selected),
        {
            RowKind.TOKENS: as_ints([0, *accumulate(len(chunk.ids) for chunk in chunks)]),
            RowKind.SELECTED: as_ints([0, *accumulate(len(chunk.selected) for chunk in chunks)]),
        },
        as_ints(pages).reshape(-1, width),
        as_ints([chunk.slot for chunk in chunks]),
    )


def is_decoder(plan: Plan) -> bool:
    return bool(page_values(plan) or slot_floats(plan))


def is_bidirectional(plan: Plan) -> bool:
    """Whether a token sees the rest of its chunk, so that results depend on where a sequence is cut into chunks."""
    return any(isinstance(op, CachedAttention) and not op.causal for op in plan.ops)
