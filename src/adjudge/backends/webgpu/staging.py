"""A batch as one array of integers: its rows of each kind, FIRST_GROUP, where each section starts, and the sections."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from adjudge.backends.webgpu.tuning import ceil_div
from adjudge.plan.batch import Batch, Ints
from adjudge.plan.ops import POSITIONS, RowKind

FIRST_GROUP = len(RowKind)  # the place of a number that is 0, but while part of a dispatch runs
_HEADER = FIRST_GROUP + 1
_APART = 2**26  # between the positions of two sequences: more than a position and two windows
_ANY_DISTANCE = 2**24  # positions stay below this


@dataclass(frozen=True)
class Input:
    name: str

    def values(self, batch: Batch) -> Ints:
        return batch.inputs[self.name]


@dataclass(frozen=True)
class Selected:
    """For each selected row: its token, and the first and the end of its sequence's."""

    def values(self, batch: Batch) -> Ints:
        starts, counts = batch.offsets[RowKind.TOKENS], np.diff(batch.offsets[RowKind.SELECTED])
        return np.stack([batch.selected, starts[:-1].repeat(counts), starts[1:].repeat(counts)], axis=1)


@dataclass(frozen=True)
class AttentionTiles:
    """For each run of up to `queries` rows of one sequence: its first and its end, then those of the keys in reach."""

    rows: RowKind
    queries: int
    window: int | None
    causal: bool

    def values(self, batch: Batch) -> Ints:
        starts, tokens = batch.offsets[self.rows], batch.offsets[RowKind.TOKENS]
        counts = -(-np.diff(starts) // self.queries)
        sequence = np.arange(batch.sequences).repeat(counts)
        first = starts[sequence] + self.queries * (np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence])
        end = np.minimum(first + self.queries, starts[sequence + 1])

        # Positions may repeat or go back, as in Laya's parallel layout. Their running extremes are sorted all the same.
        places = batch.inputs[POSITIONS] + _APART * np.arange(batch.sequences, dtype=np.int64).repeat(np.diff(tokens))
        own = places if self.rows is RowKind.TOKENS else places[batch.selected]
        behind = _ANY_DISTANCE if self.window is None else min(self.window, _ANY_DISTANCE)
        lowest = np.minimum.reduceat(own, first) - behind
        highest = np.maximum.reduceat(own, first) + (0 if self.causal else behind)
        first_key = np.maximum.accumulate(places).searchsorted(lowest)
        end_key = np.minimum.accumulate(places[::-1])[::-1].searchsorted(highest, side="right")
        return np.stack([first, end, first_key, end_key], axis=1).astype(np.int32)

    def count(self, batch: Batch) -> int:
        return sum(ceil_div(rows, self.queries) for rows in np.diff(batch.offsets[self.rows]).tolist())


Section = Input | Selected | AttentionTiles


class Staging:
    def __init__(self) -> None:
        self._sections: dict[Section, int] = {}

    def include(self, section: Section) -> int:
        """The place in the array that says where this section starts."""
        return self._sections.setdefault(section, _HEADER + len(self._sections))

    def write(self, batch: Batch) -> bytes:
        parts = [section.values(batch).ravel() for section in self._sections]
        starts = accumulate(map(len, parts[:-1]), initial=_HEADER + len(parts))
        return np.concatenate([[*map(batch.rows, RowKind), 0, *starts], *parts], dtype=np.int32).tobytes()
