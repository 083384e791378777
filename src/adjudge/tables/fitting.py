"""Fitting a temperature, and a threshold whose error is bounded on new rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv, log_softmax

from adjudge.decisions.calibration import FittedRule
from adjudge.families.family import LEFT_OUT, Reading, softmax

CONFIDENCE = 0.95

_MOST_CUTS = 8  # more would each be held to a stricter test
_LEAST_SPACING = 1.15  # between the sizes of two cuts
_TEMPERATURES = (0.02, 100.0)
_CLEARANCE = 1e-4  # above the surest rejected row, since devices differ by this much and texts repeat


class _Candidate(NamedTuple):
    threshold: float
    accepted: int
    mistakes: int
    error_bound: float


def fit_rule(readings: Sequence[Reading], labels: Sequence[int], max_error: float, digest: str) -> FittedRule:
    temperature = fit_temperature(readings, labels)
    shares = [softmax(reading.logits, reading.temperature * temperature) for reading in readings]
    right = [each.index(max(each)) == label for each, label in zip(shares, labels, strict=True)]
    cuts = try_cuts(list(map(max, shares)), right, max_error)
    best = max((cut for cut in cuts if cut.error_bound <= max_error), key=lambda cut: cut.accepted, default=None)
    if best:
        return FittedRule(
            temperature, best.threshold, digest, len(labels), best.accepted, best.mistakes, best.error_bound
        )
    return FittedRule(temperature, None, digest, len(labels), 0, 0, None)


def fit_temperature(readings: Sequence[Reading], labels: Sequence[int]) -> float:
    """Return the likeliest temperature. As in Platt's method targets are softened, or a perfect sample gives 0."""
    logits = np.array([np.divide(reading.logits, reading.temperature) for reading in readings])
    shown = np.array([reading.logits for reading in readings]) > LEFT_OUT
    has_label = shown[np.arange(len(labels)), labels]  # no temperature helps a row whose label was left out
    logits, shown, right = logits[has_label], shown[has_label], np.array(labels)[has_label]
    if not (np.where(shown, logits, np.inf) < logits.max(axis=1, keepdims=True)).any():
        return 1.0
    doubt = 1 / (len(right) + 2)
    targets = shown * doubt / (shown.sum(axis=1, keepdims=True) - 1)
    targets[np.arange(len(right)), right] = 1 - doubt

    def loss(exponent: float) -> float:
        return float(-(targets * log_softmax(logits / math.exp(exponent), axis=1)).sum())

    return float(f"{math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method='bounded').x):.4g}")


def try_cuts(probabilities: Sequence[float], right: Sequence[bool], max_error: float) -> list[_Candidate]:
    """A few cuts, whose error bounds all hold at once with `CONFIDENCE`, so any of them may be picked.

    Their sizes depend only on the number of rows. Given the probability of the first row that a cut leaves out, the
    rows above it are a random sample of such rows, so the binomial bound is exact. Bonferroni's rule shares the risk.
    """
    ranked = sorted(zip(probabilities, right, strict=True), reverse=True)
    sizes, cuts = _cut_sizes(len(ranked), max_error), []
    for size in sizes:
        threshold = 0.0
        if size < len(ranked):
            rejected = ranked[size][0]
            size = sum(probability > rejected for probability, _ in ranked)  # a tie is never split
            if not size:
                continue
            gap = ranked[size - 1][0] - rejected
            threshold = max(rejected + min(_CLEARANCE, gap / 2), math.nextafter(rejected, 1))
        mistakes = sum(not is_right for _, is_right in ranked[:size])
        cuts.append(_Candidate(threshold, size, mistakes, upper_bound(mistakes, size, (1 - CONFIDENCE) / len(sizes))))
    return cuts


def upper_bound(count: int, total: int, risk: float) -> float:
    """Clopper and Pearson's: a share that is higher gives so low a count with a probability under `risk`."""
    return 1.0 if count == total else float(betaincinv(count + 1, total - count, 1 - risk))


def least_rows(max_error: float, cuts: int = 1) -> int:
    """The fewest that can meet the target, if none of them is a mistake."""
    return math.ceil(math.log((1 - CONFIDENCE) / cuts) / math.log1p(-max_error))


def too_few(rows: int, max_error: float) -> str | None:
    least = least_rows(max_error)
    if rows >= least:
        return None
    return (
        f"{rows:,} labelled rows are too few to show an error under {percent(max_error)}: that takes {least:,} without "
        f"a mistake; label about {float(f'{5 * least:.1g}'):,.0f}"
    )


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _cut_sizes(rows: int, max_error: float) -> list[int]:
    for count in range(_MOST_CUTS, 1, -1):
        least = least_rows(max_error, count)
        if least * _LEAST_SPACING ** (count - 1) <= rows:
            return [round(least + (rows - least) * step / (count - 1)) for step in range(count)]
    return [rows]
