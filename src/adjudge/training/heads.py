"""Fitting heads to the features of labelled texts. Every choice and every figure comes from left-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.heads import NO_LABEL, Blend, RowIndex, RowLabels, TrainedHead
from adjudge.plan.batch import Ints
from adjudge.training.blending import blended, fit_blend
from adjudge.training.review import Cutoff, fit_cutoff, least_familiarity
from adjudge.training.ridge import Indices, closeness_of, fit_ridge, runs

MOST_STORED_ROWS = 20_000  # any others count only in the regression

_MOST_JUDGED_ROWS = 20_000
_TRIAL_ROWS = 1000  # on which the settings are compared
_SETTINGS = ((0.5, 0.01), (1.0, 0.03), (1.0, 0.3), (1.0, 3.0), (3.0, 0.1))  # gamma and the penalty
_NEAREST_RUN = 512  # rows, each with a closeness to every stored one
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Targets:
    """One question's labels for rows of features. Each row is a distinct text, or an option's own words."""

    labels: Ints  # [rows], or NO_LABEL
    truths: Ints  # [rows]: what a left-out answer is held against, or NO_LABEL for a row that is not judged
    names: Ints  # [options]: the row of its words, or NO_LABEL
    logits: Floats | None = None  # [rows, options]: a decision model's own


@dataclass(frozen=True, eq=False)
class HeadFit:
    head: TrainedHead
    least_familiarity: float
    cutoff: Cutoff
    # Of the judged rows, each by a fit that left it out.
    judged: Indices
    logits: Floats
    strange: NDArray[np.bool_]


class HeadFitter:
    """Fits the heads of questions that share their features, and so one index of rows."""

    def __init__(self, features: Floats, questions: Sequence[Targets]) -> None:
        self._embeds = questions[0].logits is None
        self._order = _storing_order(questions)
        centre, variances = features.mean(axis=0), features.var(axis=0)
        # A few columns of a hidden state are far larger than the rest. An embedding's distances are already right.
        variances = np.full_like(variances, variances.mean()) if self._embeds else variances + np.median(variances)
        variances = np.maximum(variances, _LEAST_VARIANCE)
        total = max(float((features.var(axis=0) / variances).sum()), 1.0)
        scale = (1 / np.sqrt(variances * total)).astype(np.float32)
        rounded = ((features[self._order] - centre) * scale).astype(np.float16)
        self.index = RowIndex(centre, scale, rounded[:MOST_STORED_ROWS])
        self._points = rounded.astype(np.float32)

    def fit(self, targets: Targets, max_error: float) -> HeadFit:
        order, stored = self._order, len(self.index.rows)
        labels, truths = targets.labels[order], targets.truths[order]
        names = np.where(targets.names == NO_LABEL, NO_LABEL, np.argsort(order)[targets.names]).astype(np.int32)
        logits = None if targets.logits is None else targets.logits[order]
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(truths != NO_LABEL))

        trial = shuffled[:_TRIAL_ROWS]
        trial_labels = np.full_like(labels, NO_LABEL)
        kept = np.concatenate([trial, names[names != NO_LABEL]])
        trial_labels[kept] = labels[kept]
        gamma, penalty = self._best_settings(RowLabels(trial_labels, names), trial, truths[trial], logits)

        judged = np.sort(shuffled[:_MOST_JUDGED_ROWS])
        rows = RowLabels(labels[:stored], names)
        signals, familiarity = self._signals(rows, judged, logits)
        weights, signals[0] = self._ridge(RowLabels(labels, names), judged, gamma, penalty)
        blend, _ = fit_blend(signals, truths[judged], self._embeds)
        bias = np.float32(blend[3]) * signals[3, 0]
        head = TrainedHead(rows, weights, bias, gamma, Blend(*blend[:3].tolist()))

        left_out, limit = blended(signals, blend), least_familiarity(familiarity)
        strange = familiarity < limit
        probabilities = np.where(strange, 0, softmax(left_out.astype(np.float64), axis=1).max(axis=1))
        cutoff = fit_cutoff(probabilities, left_out.argmax(axis=1) == truths[judged], max_error)
        return HeadFit(head, limit, cutoff, order[judged], left_out, strange)

    def _best_settings(
        self, rows: RowLabels, judged: Indices, truths: Ints, logits: Floats | None
    ) -> tuple[float, float]:
        signals, _ = self._signals(rows, judged, logits)

        def loss(settings: tuple[float, float]) -> float:
            _, signals[0] = self._ridge(rows, judged, *settings)
            return fit_blend(signals, truths, self._embeds)[1]

        return min(_SETTINGS, key=loss)

    def _ridge(self, rows: RowLabels, judged: Indices, gamma: float, penalty: float) -> tuple[Floats, Floats]:
        members = rows.members
        points, labels, held_out = self._points[members], rows.labels[members], np.searchsorted(members, judged)
        return fit_ridge(points, labels, len(rows.names), gamma, penalty, held_out)

    def _signals(self, rows: RowLabels, judged: Indices, logits: Floats | None) -> tuple[Floats, Floats]:
        """Return the judged rows' signals, with room for the ridge's, and their familiarity."""
        members = rows.members
        names = np.where(rows.names == NO_LABEL, NO_LABEL, np.searchsorted(members, rows.names)).astype(np.int32)
        dense, points = RowLabels(rows.labels[members], names), self._points[members]
        signals = np.zeros((4, len(judged), len(names)), np.float32)
        familiarity = np.empty(len(judged), np.float32)
        for run in runs(len(judged), _NEAREST_RUN):
            closeness = closeness_of(self._points[judged[run]], points)
            signals[2, run] = dense.to_names(closeness) if logits is None else logits[judged[run]]
            [among] = np.nonzero(np.isin(judged[run], members))
            closeness[among, np.searchsorted(members, judged[run][among])] = -np.inf  # a row is not its own neighbour
            signals[1, run], familiarity[run] = dense.neighbours(closeness)
        signals[3] = -signals[2].mean(axis=0)
        return signals, familiarity


def _storing_order(questions: Sequence[Targets]) -> Indices:
    """Return the options' words, then a random row of each label in turn, so that the first rows cover all labels."""
    count = len(questions[0].labels)
    shuffled, turns = np.random.default_rng(0).permutation(count), np.full(count, count)
    for targets in questions:
        rows = shuffled[targets.labels[shuffled] != NO_LABEL]
        rows = rows[np.argsort(targets.labels[rows], kind="stable")]
        labels = targets.labels[rows]
        turns[rows] = np.minimum(turns[rows], np.arange(len(rows)) - np.searchsorted(labels, labels))
        turns[targets.names[targets.names != NO_LABEL]] = -1
    return shuffled[np.argsort(turns[shuffled], kind="stable")]
