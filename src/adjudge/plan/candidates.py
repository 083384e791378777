"""A decoder's output while it stays on its device, which sends the host only the largest values of each row."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.plan.batch import Ints

LEAST_CANDIDATES = 128


class Candidates(NamedTuple):
    """All the values of a row that reach `floor`. There are at least LEAST_CANDIDATES, and the whole row is finite."""

    ids: Ints  # rising
    values: Floats
    floor: float


class Draw(NamedTuple):
    """How a device guesses the token that the host will sample from a row. The default is the largest value's."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number


class ResidentRows(ABC):
    """The output of a batch that was launched. Call `wait` first. It lasts until two more batches are launched."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def candidates(self, row: int) -> Candidates | None:
        """Return None if the row has too many ties, or a value that is not finite."""

    @abstractmethod
    def guess(self, row: int) -> int:
        """Return the token of the row's `Draw`. Rounding may make it another than the host samples."""

    @abstractmethod
    def fetch(self, start: int, stop: int) -> Floats:
        """Copy whole rows to the host."""
