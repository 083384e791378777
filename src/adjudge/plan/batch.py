"""Token sequences, and the batches into which they are packed end to end."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import CheckpointError
from adjudge.plan.ops import POSITIONS, Plan, RowKind

Ints = NDArray[np.int32]
Outputs = tuple[Floats, ...]  # one matrix for each output of a plan


def as_ints(values: Sequence[int]) -> Ints:
    """Return a read-only int32 array, three times as fast as `np.array` would."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


class TokenSequence:
    """An integer per token for each input of the plan, and the tokens whose results are read.

    Positions count from 0 unless given. Equal contents make equal sequences, which a batch runs once.
    A bidirectional decoder reads it as one block, or as one more from each position in `block_starts`.
    """

    __slots__ = ("_key", "block_starts", "inputs", "length", "selected")

    def __init__(
        self, selected: Sequence[int], block_starts: Sequence[int] | Ints = (), **inputs: Sequence[int] | Ints
    ) -> None:
        self.selected, self.block_starts = tuple(selected), tuple(map(int, block_starts))
        self.inputs = {name: np.asarray(values, np.int32) for name, values in inputs.items()}
        self.length = len(next(iter(self.inputs.values())))
        for values in self.inputs.values():
            if values.shape != (self.length,):
                raise ValueError("a sequence's inputs differ in length")
        if POSITIONS not in self.inputs:
            self.inputs[POSITIONS] = np.arange(self.length, dtype=np.int32)
        if not self.selected or min(self.selected) < 0 or max(self.selected) >= self.length:
            raise ValueError("a sequence must select some of its own tokens")
        self._key = (self.selected, self.block_starts, *map(np.ndarray.tobytes, self.inputs.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenSequence) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class Batch:
    """Made by `pack` and `pack_chunks` alone, so backends can trust every index in it."""

    inputs: dict[str, Ints]  # [tokens] each, in the order of `Plan.inputs`
    selected: Ints  # [selected], counted from the batch's first token
    offsets: dict[RowKind, Ints]  # [sequences + 1]: where each sequence's rows start
    block_tables: Ints | None = None  # a decoder's: [sequences, the most pages of any], padded with zeros
    slots: Ints | None = None  # a decoder's: [sequences]

    @property
    def sequences(self) -> int:
        return len(self.offsets[RowKind.TOKENS]) - 1

    def rows(self, kind: RowKind) -> int:
        return int(self.offsets[kind][-1])

    def spans(self, kind: RowKind) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self.offsets[kind].tolist())]


def pack(plan: Plan, sequences: Sequence[TokenSequence]) -> Batch:
    inputs = {name: np.concatenate([each.inputs[name] for each in sequences]) for name in plan.inputs}
    for name, limit in plan.inputs.items():
        # As unsigned numbers, negative ones are past every limit too.
        largest = inputs[name].view(np.uint32).max()
        if largest >= limit:
            raise CheckpointError(
                f"the checkpoint's files do not match: {name} reach {largest:,}, and the model has only {limit:,}"
            )
    starts = list(accumulate((each.length for each in sequences), initial=0))
    selected = [start + index for start, each in zip(starts, sequences, strict=False) for index in each.selected]
    offsets = {
        RowKind.TOKENS: np.array(starts, np.int32),
        RowKind.SELECTED: np.array(list(accumulate((len(each.selected) for each in sequences), initial=0)), np.int32),
    }
    return Batch(inputs, np.array(selected, np.int32), offsets)


def unpack(plan: Plan, batch: Batch, outputs: Outputs) -> list[Outputs]:
    """Return each sequence's share of a batch's outputs."""
    shares = [
        [matrix[span] for span in batch.spans(value.rows)] for value, matrix in zip(plan.outputs, outputs, strict=True)
    ]
    return list(zip(*shares, strict=True))
