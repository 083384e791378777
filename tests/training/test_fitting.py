"""The fit's arithmetic, against the textbook's formulas and against simulation."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import binomtest

from adjudge.decisions.heads import NO_LABEL
from adjudge.training import heads, ridge
from adjudge.training.heads import HeadFitter, Targets
from adjudge.training.review import fit_cutoff

GAMMA, PENALTY = 1.0, 0.3


@pytest.mark.parametrize("landmarks", [40, 12])
def test_a_left_out_prediction_is_that_of_a_fit_without_the_row(landmarks, monkeypatch):
    monkeypatch.setattr(ridge, "_MOST_LANDMARKS", landmarks)
    rng = np.random.default_rng(0)
    points, labels = (rng.normal(size=(40, 8)) / 3).astype(np.float32), rng.integers(3, size=40, dtype=np.int32)
    kernel, targets = np.exp(-GAMMA * cdist(points, points[:landmarks], "sqeuclidean") / 2), np.eye(3)[labels]
    norm = kernel[:landmarks] + ridge._JITTER * np.eye(landmarks) * (landmarks < 40)

    def weights(rows):
        return np.linalg.solve(kernel[rows].T @ kernel[rows] + PENALTY * norm, kernel[rows].T @ targets[rows])

    held_out = np.array([0, 7, 39])
    fitted, left_out = ridge.fit_ridge(points, labels, 3, GAMMA, PENALTY, held_out)
    np.testing.assert_allclose(fitted.T, weights(np.arange(40)), atol=1e-3)
    np.testing.assert_allclose(left_out, [kernel[i] @ weights(np.arange(40) != i) for i in held_out], atol=1e-4)


@pytest.mark.parametrize("stored", [600, 200])
def test_cross_validation_foretells_the_accuracy_on_new_rows(stored, monkeypatch):
    """Also where the rows are too many to store, or to be all landmarks."""
    monkeypatch.setattr(heads, "MOST_STORED_ROWS", stored)
    monkeypatch.setattr(heads, "_TRIAL_ROWS", 100)
    monkeypatch.setattr(ridge, "_MOST_LANDMARKS", stored - 100)
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(4, 16)) / 2, rng.integers(4, size=3600, dtype=np.int32)
    features = (centres[labels] + rng.normal(size=(3600, 16))).astype(np.float32)
    best = np.mean(cdist(features, centres).argmin(axis=1) == labels)  # Bayes' rule
    targets = Targets(labels[:600], labels[:600], np.full(4, NO_LABEL, np.int32))
    fitter = HeadFitter(features[:600], [targets])
    fit = fitter.fit(targets, 0.05)
    logits, familiarity = fit.head.logits(fitter.index.closeness(features[600:]))
    accuracy = np.mean(logits.argmax(axis=1) == labels[600:])
    assert len(fitter.index.rows) == stored
    assert best - 0.04 < accuracy < best + 0.01
    assert np.mean(fit.logits.argmax(axis=1) == labels[fit.judged]) == pytest.approx(accuracy, abs=0.04)
    assert np.mean(familiarity < fit.least_familiarity) == pytest.approx(0.035, abs=0.02)


def test_the_error_above_a_threshold_passes_the_target_in_under_one_sample_of_twenty():
    """Probabilities are even from 0.5 to 1, and honest. So above t the error is (1 - t) / 2, and 0.8 is just enough."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(100):
        probabilities = rng.uniform(0.5, 1, 2000)
        thresholds.append(fit_cutoff(probabilities, rng.random(2000) < probabilities, 0.1).threshold or 1)
    errors = (1 - np.array(thresholds)) / 2
    assert np.mean(errors > 0.1) <= 0.05
    assert np.median(errors) > 0.06  # and it is not much stricter than it has to be


def test_the_bound_is_clopper_and_pearsons():
    right = np.arange(400) >= 4
    cutoff = fit_cutoff(np.full(400, 0.9), right, 0.05)
    exact = binomtest(4, 400, alternative="less").proportion_ci(1 - 0.05 / 4).high
    assert cutoff == (0.5, 400, 4, pytest.approx(exact))


@pytest.mark.parametrize(("rows", "probability"), [(58, 0.99), (400, 0.4)])
def test_too_few_rows_or_unlikely_answers_give_no_threshold(rows, probability):
    assert fit_cutoff(np.full(rows, probability), np.full(rows, True), 0.05).threshold is None
