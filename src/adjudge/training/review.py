"""The two limits past which a trained model's answer needs review: one for being unsure, one for a strange text."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.tables.fitting import CONFIDENCE, least_rows, upper_bound

LEAST_PROBABILITY = 0.5  # below it an answer is more likely wrong than right, whatever the average error

_STRANGE_SHARE = 0.035  # of left-out rows. Of CLINC150's validation rows, by other writers, it marks twice as many
_STARTS = (1, 2 / 3, 1 / 3, 1 / 8)  # of the walks, as shares of the rows
_STEPS = 200  # from no row to all
_CLEARANCE = 1e-4  # since devices differ by this much and texts repeat


class Cutoff(NamedTuple):
    threshold: float | None
    accepted: int
    mistakes: int
    error_bound: float | None


def least_familiarity(left_out: Floats) -> float:
    """Return the familiarity under which a text is strange, from that of left-out rows."""
    rank = max(0, int(_STRANGE_SHARE * (len(left_out) + 1)) - 1)
    return float(np.partition(left_out, rank)[rank]) - _CLEARANCE


def fit_cutoff(probabilities: NDArray[np.float64], right: NDArray[np.bool_], max_error: float) -> Cutoff:
    """Return the widest cut whose error is bounded with `CONFIDENCE`. A strange row has the probability 0.

    This is fixed-sequence testing, as in Learn then Test (Angelopoulos et al.). A walk widens the cut in small steps
    and ends at the first whose binomial bound misses the target, so its steps need no correction. A few walks start
    at sizes that depend only on the number of rows, and Bonferroni's rule shares the risk among them.
    """
    rows = len(right)
    order = np.argsort(-probabilities, kind="stable")
    ranked, mistakes = probabilities[order], np.cumsum(~right[order])
    starts = _STARTS[: 1 + rows // least_rows(max_error, len(_STARTS))]
    least, risk = least_rows(max_error, len(starts)), (1 - CONFIDENCE) / len(starts)
    step = math.ceil(rows / _STEPS)
    best = Cutoff(None, 0, 0, None)
    for start in starts:
        for size in *range(max(least, int(start * rows)), rows, step), rows:
            threshold = max(_threshold(ranked, size), LEAST_PROBABILITY)
            accepted = int(np.count_nonzero(ranked >= threshold))
            wrong = int(mistakes[accepted - 1]) if accepted else 0
            bound = upper_bound(wrong, accepted, risk)
            if bound > max_error:
                break
            if accepted > best.accepted:
                best = Cutoff(threshold, accepted, wrong, bound)
    return best


def _threshold(ranked: NDArray[np.float64], size: int) -> float:
    """Return a probability just above that of the first row that a cut leaves out, so that no tie is split."""
    if size >= len(ranked):
        return 0.0
    rejected = float(ranked[size])
    return max(rejected + min(_CLEARANCE, float(ranked[size - 1] - rejected) / 2), math.nextafter(rejected, 2))
