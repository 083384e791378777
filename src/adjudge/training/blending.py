"""Weighing a head's signals, by the likelihood of the labels under the signals of fits that left each row out."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.plan.batch import Ints

# The weights that a few rows stay near. The last takes back the base model's habit of preferring some options.
_EMBEDDER_WEIGHTS = (4.0, 8.0, 4.0, 2.0)
_DECIDER_WEIGHTS = (2.0, 2.0, 1.0, 0.5)
_SPREAD = 0.7  # of a weight's prior, as a share of it
_MOST_STEPS = 30


def fit_blend(signals: Floats, truths: Ints, embeds: bool) -> tuple[NDArray[np.float64], float]:
    """Return a weight for each of the signals, [4, rows, options], and the loss.

    No weight is negative. A left-out row's own label is one row short, which a negative weight could exploit.
    """
    usual = np.array(_EMBEDDER_WEIGHTS if embeds else _DECIDER_WEIGHTS)
    rows = np.arange(len(truths))

    def loss(ratios: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits = blended(signals, ratios * usual)
        logits -= logits.max(axis=1, keepdims=True)
        errors = np.exp(logits)
        totals = errors.sum(axis=1)
        surprise = (np.log(totals) - logits[rows, truths]).sum(dtype=np.float64)
        errors /= totals[:, None]
        errors[rows, truths] -= 1
        slopes = np.einsum("sro,ro->sr", signals, errors).sum(axis=1, dtype=np.float64) * usual
        strays = (ratios - 1) / _SPREAD
        return (surprise + strays @ strays / 2) / len(rows), (slopes + strays / _SPREAD) / len(rows)

    settings = {"maxiter": _MOST_STEPS, "ftol": 1e-5}
    bounds = [(0, None)] * len(usual)
    best = minimize(loss, np.ones(len(usual)), jac=True, method="L-BFGS-B", bounds=bounds, options=settings)
    return best.x * usual, float(best.fun)


def blended(signals: Floats, weights: NDArray[np.float64]) -> Floats:
    logits: Floats = np.einsum("s,sro->ro", weights.astype(np.float32), signals)
    return logits
