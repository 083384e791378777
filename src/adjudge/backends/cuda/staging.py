"""A batch as one array of integers, so that one copy takes it to the GPU.

Padding is all zeros. A padding token is token 0 at position 0, which every table has; a padding selection is the
batch's first token; a padding tile has no queries. Only tiles join rows together, and none covers padding, so whatever
is computed there stays there. Only counted tokens are written to a decoder's pages, and only tiles reach its slots, so
a batch that is all padding leaves the cache as it is.
"""

from dataclasses import dataclass

import numpy as np

from adjudge.backends.cuda.buckets import Bucket, round_up
from adjudge.plan.batch import Batch, Ints
from adjudge.plan.ops import POSITIONS, Plan, RowKind

# A tile is a run of one sequence's queries: their start and stop, the start and stop of the sequence's tokens, and its
# drift. Two tokens whose positions are d apart are at most d + drift rows apart; it is 0 where positions count up.
TILE_FIELDS = 5


@dataclass(frozen=True, eq=False)
class StagingLayout:
    """Where each part of a bucket's batch lies in the array."""

    bucket: Bucket
    tile_queries: int
    inputs: dict[str, slice]
    selected: slice
    tiles: dict[RowKind, slice]  # by the kind of row that the queries are
    counts: dict[RowKind, slice]  # of the rows that are not padding
    # A decoder's, and otherwise empty.
    slots: slice  # for each token, its sequence's
    tables: slice  # for each token, where its sequence's pages start
    pages: slice  # last, since a batch rarely fills it
    size: int


def lay_out(plan: Plan, bucket: Bucket, tile_queries: int, sequence_pages: int = 0) -> StagingLayout:
    """`sequence_pages` are the most that one sequence of a decoder can have."""
    size = 0

    def take(count: int) -> slice:
        nonlocal size
        start, size = size, size + round_up(count, 4)  # to 16 bytes
        return slice(start, start + count)

    inputs = {name: take(bucket.rows(RowKind.TOKENS)) for name in plan.inputs}
    selected = take(bucket.rows(RowKind.SELECTED))
    # Each sequence has a tile, and one more for every `tile_queries` rows after its first.
    tiles = {kind: take((bucket.sequences + (bucket.most(kind) - 1) // tile_queries) * TILE_FIELDS) for kind in RowKind}
    counts = {kind: take(1) for kind in RowKind}
    slots, tables = (take(bucket.tokens if sequence_pages else 0) for _ in range(2))
    pages = take(bucket.sequences * sequence_pages)
    return StagingLayout(bucket, tile_queries, inputs, selected, tiles, counts, slots, tables, pages, size)


def write(batch: Batch, layout: StagingLayout, array: Ints) -> int:
    """Returns the length written. The batch fits the layout's bucket. The array may hold an earlier batch."""
    array[: layout.pages.start] = 0
    for name, values in batch.inputs.items():
        array[layout.inputs[name]][: len(values)] = values
    array[layout.selected][: len(batch.selected)] = batch.selected

    offsets = batch.offsets[RowKind.TOKENS]
    lag = np.arange(offsets[-1], dtype=np.int32) - batch.inputs[POSITIONS]
    drifts = (np.maximum.reduceat(lag, offsets[:-1]) - np.minimum.reduceat(lag, offsets[:-1])).tolist()
    sequences, step = batch.spans(RowKind.TOKENS), layout.tile_queries
    for kind, place in layout.tiles.items():
        fields = [
            field
            for queries, tokens, drift in zip(batch.spans(kind), sequences, drifts, strict=True)
            for start in range(queries.start, queries.stop, step)
            for field in (start, min(start + step, queries.stop), tokens.start, tokens.stop, drift)
        ]
        array[place][: len(fields)] = fields
        array[layout.counts[kind]] = batch.rows(kind)

    if batch.block_tables is None or batch.slots is None:
        return int(layout.pages.start)
    sequence = np.arange(batch.sequences).repeat(offsets[1:] - offsets[:-1])
    array[layout.slots][: len(sequence)] = batch.slots[sequence]
    array[layout.tables][: len(sequence)] = sequence * batch.block_tables.shape[1]
    array[layout.pages][: batch.block_tables.size] = batch.block_tables.ravel()
    return int(layout.pages.start + batch.block_tables.size)
