"""The arithmetic of a trained head: from a text's features to a logit for each option.

A head weighs three signals for each option: a kernel ridge regression over labelled rows, the closeness of the nearest
row with that label, and the base model's own opinion. Products use `vecdot`, which wakes no BLAS threads.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.plan.batch import Ints

NO_LABEL = -1

_NEIGHBOURS = 10


@dataclass(frozen=True, eq=False)
class RowIndex:
    """The features of labelled rows, as points around the origin at a typical distance of 1.

    The closeness of two points is 1 less half their squared distance: 1 for equal ones, and 0 for a typical pair.
    """

    centre: Floats  # [width]
    scale: Floats  # [width]
    rows: NDArray[np.float16]  # [rows, width]

    def points(self, features: Floats) -> Floats:
        return (features - self.centre) * self.scale

    def closeness(self, features: Floats, products: Floats | None = None) -> Floats:
        """Return [texts, rows]. A caller may have the `products` of the features and the rows, if `scale` is even."""
        points = self.points(features)
        if products is None:
            products = np.vecdot(points[:, None], self._widened)
        else:
            products = (products - self._centre_products) * self.scale[0]
        closeness: Floats = products + self._offsets - np.vecdot(points, points)[:, None] / 2
        return closeness

    @cached_property
    def _widened(self) -> Floats:
        return self.rows.astype(np.float32)

    @cached_property
    def _offsets(self) -> Floats:
        offsets: Floats = 1 - np.einsum("ij,ij->i", self.rows, self.rows, dtype=np.float32) / 2
        return offsets

    @cached_property
    def _centre_products(self) -> Floats:
        products: Floats = np.einsum("ij,j->i", self.rows, self.centre, dtype=np.float32)
        return products


@dataclass(frozen=True, eq=False)
class RowLabels:
    """What the rows of an index are to one question."""

    labels: Ints  # [rows]: an option's index, or NO_LABEL
    names: Ints  # [options]: the row that holds the option's own words, or NO_LABEL

    @cached_property
    def members(self) -> NDArray[np.intp]:
        """The rows that have a label, in order."""
        return np.flatnonzero(self.labels != NO_LABEL)

    def neighbours(self, closeness: Floats) -> tuple[Floats, Floats]:
        """Return [texts, options], the closeness of the nearest row with each label, and each text's familiarity.

        A label without a row is as close as a typical one. A closeness of minus infinity leaves one row out.
        Half of the familiarity is the closeness of the nearest row, so that a copy of a lone row is familiar. The other
        half is that of the nearest few, which a stranger's chance likeness to one row does not fool.
        """
        rows, options, starts = self._by_label
        labelled = closeness.take(rows, axis=1)
        nearest = np.zeros((len(closeness), len(self.names)), np.float32)
        nearest[:, options] = np.maximum.reduceat(labelled, starts, axis=1)
        nearest[nearest == -np.inf] = 0
        count = max(1, min(_NEIGHBOURS, len(rows) - 1))
        labelled.partition(-count, axis=1)
        few = labelled[:, -count:]
        return nearest, (few.max(axis=1) + few.mean(axis=1)) / 2

    def to_names(self, closeness: Floats) -> Floats:
        """Return [texts, options]: the closeness of each option's words, or a typical one if it has none."""
        return np.where(self.names == NO_LABEL, np.float32(0), closeness.take(self.names, axis=1))

    @cached_property
    def _by_label(self) -> tuple[NDArray[np.intp], Ints, NDArray[np.intp]]:
        rows = self.members[np.argsort(self.labels[self.members], kind="stable")]
        options, starts = np.unique(self.labels[rows], return_index=True)
        return rows, options, starts


class Blend(NamedTuple):
    """The weight of each signal in a logit."""

    ridge: float
    nearest: float
    prior: float


@dataclass(frozen=True, eq=False)
class TrainedHead:
    rows: RowLabels
    weights: Floats  # [options, landmarks]; the landmarks are the first of `rows.members`
    bias: Floats  # [options]
    gamma: float
    blend: Blend

    def logits(self, closeness: Floats, prior: Floats | None = None) -> tuple[Floats, Floats]:
        """Return [texts, options], and each text's familiarity.

        `prior` is a decision model's own logits. An embedder's opinion is the closeness of the options' words.
        """
        rows, blend = self.rows, self.blend
        landmarks = rows.members[: self.weights.shape[1]]
        ridge = np.vecdot(rbf_kernel(closeness.take(landmarks, axis=1), self.gamma)[:, None], self.weights)
        nearest, familiarity = rows.neighbours(closeness)
        prior = rows.to_names(closeness) if prior is None else prior
        return blend.ridge * ridge + blend.nearest * nearest + blend.prior * prior + self.bias, familiarity


def rbf_kernel(closeness: Floats, gamma: float) -> Floats:
    kernel: Floats = closeness - 1
    kernel *= gamma
    return np.exp(kernel, out=kernel)
