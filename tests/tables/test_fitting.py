"""The statistics, against simulations whose truth is known."""

import math

import numpy as np
import pytest

from adjudge.families.family import Reading
from adjudge.tables.evaluation import share
from adjudge.tables.fitting import fit_rule, fit_temperature, least_rows, try_cuts, upper_bound

TARGET = 0.05


def population(kind):
    """Every row that could be drawn: the model's logits, and each option's true probability."""
    rng, size = np.random.default_rng(0), 4000
    logits = 6 * rng.standard_normal((size, 4))
    if kind == "ties":
        logits = logits[rng.integers(12, size=size)]
    truth = np.exp(logits / (2 if kind == "too sure" else 1))
    truth /= truth.sum(axis=1, keepdims=True)
    if kind == "just over":  # no threshold is right, and each looks nearly so
        truth = np.where(logits == logits.max(axis=1, keepdims=True), 0.949, 0.017)
    return logits, truth


def simulate(kind, trials):
    """How often the fitted threshold misses, how often the cut that just meets the target does, and the coverage."""
    (logits, truth), rng = population(kind), np.random.default_rng(1)
    readings, answers = [Reading(row) for row in logits.tolist()], logits.argmax(axis=1)
    risks, shifted = 1 - truth[np.arange(len(truth)), answers], logits - logits.max(axis=1, keepdims=True)
    misses = naive_misses = coverage = 0
    for _ in range(trials):
        rows = rng.integers(len(logits), size=300)
        labels = (rng.random((300, 1)) > truth[rows].cumsum(axis=1)[:, :-1]).sum(axis=1)
        rule = fit_rule([readings[row] for row in rows], labels.tolist(), TARGET, "")
        sureness = 1 / np.exp(shifted / rule.temperature).sum(axis=1)
        if rule.threshold is not None:
            misses += risks[accepted := sureness >= rule.threshold].mean() > TARGET
            coverage += accepted.mean()
        order = np.argsort(-sureness[rows])
        if len(fine := np.flatnonzero(np.cumsum((labels != answers[rows])[order]) <= TARGET * np.arange(1, 301))):
            naive_misses += risks[sureness >= sureness[rows][order[fine[-1]]]].mean() > TARGET
    return misses / trials, naive_misses / trials, coverage / trials


@pytest.mark.full
@pytest.mark.parametrize("kind", ["calibrated", "too sure", "just over", "ties"])
def test_the_threshold_misses_in_at_most_5_percent_of_1000_simulations(kind):
    misses, naive_misses, coverage = simulate(kind, 1000)
    print(f"{kind}: misses {misses:.1%}, the naive cut {naive_misses:.1%}, coverage {coverage:.1%}")
    assert misses <= 0.05 < 0.3 < naive_misses
    assert kind != "calibrated" or coverage > 0.4  # accepting nothing would never miss


@pytest.mark.parametrize(("count", "total"), [(0, 59), (1, 130), (7, 300), (19, 20)])
def test_the_bound_is_the_exact_binomial_one(count, total):
    bound = upper_bound(count, total, 0.01)
    tail = sum(math.comb(total, k) * bound**k * (1 - bound) ** (total - k) for k in range(count + 1))
    assert tail == pytest.approx(0.01)


def test_intervals_at_the_ends():
    assert (share(0, 10).low, share(0, 10).high) == (0, pytest.approx(1 - 0.025**0.1))
    assert (share(10, 10).low, share(10, 10).high) == (pytest.approx(0.025**0.1), 1)


def test_59_rows_without_a_mistake_are_the_fewest():
    assert least_rows(TARGET) == 59 and 0.95**59 < 0.05 < 0.95**58
    rules = [fit_rule([Reading([2.0, 0.0])] * rows, [0] * rows, TARGET, "") for rows in (58, 59)]
    assert [rule.threshold for rule in rules] == [None, 0]


def test_a_cut_never_splits_a_tie():
    cuts = try_cuts([0.9] * 150 + [0.8] * 150, [True] * 200 + [False] * 100, TARGET)
    assert {(cut.accepted, cut.mistakes, 0.8 < cut.threshold <= 0.9) for cut in cuts} == {
        (150, 0, True),
        (300, 100, False),
    }


def test_the_temperature_undoes_overconfidence():
    (logits, truth), rng = population("too sure"), np.random.default_rng(0)
    labels = [rng.choice(4, p=row) for row in truth]
    assert fit_temperature([Reading(row, 0.5) for row in logits.tolist()], labels) == pytest.approx(4, rel=0.06)
    assert fit_temperature([Reading([1.0])] * 9, [0] * 9) == 1
