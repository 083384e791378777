"""Kernel ridge regression, with the prediction for each row of a fit that left that row out.

Those predictions have a closed form, so cross-validation with as many folds as rows costs no second fit.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cholesky, lapack

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.heads import rbf_kernel
from adjudge.plan.batch import Ints

# The time grows with the square of the landmarks. Twice the least gained nothing in cross-validation on banking77's 77
# labels, and 0.7 points on CLINC150's 150.
_LEAST_LANDMARKS = 2048
_MOST_LANDMARKS = 4096
_LANDMARKS_PER_LABEL = 28
_EXACT_RATIO = 1.5  # up to so many rows for each landmark, it is faster to make every row one
_RUN_ROWS = 2048  # so that memory does not grow with the rows
_JITTER = 1e-3  # keeps the landmarks' kernel positive in float32

Indices = NDArray[np.intp]


def closeness_of(points: Floats, others: Floats) -> Floats:
    """`RowIndex.closeness` for many points at once, on BLAS."""
    closeness: Floats = blas.sgemm(1, others.T, points.T, trans_a=True).T
    closeness += 1 - np.vecdot(others, others) / 2
    closeness -= np.vecdot(points, points)[:, None] / 2
    return closeness


def runs(count: int, size: int = _RUN_ROWS) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def fit_ridge(
    points: Floats, labels: Ints, options: int, gamma: float, penalty: float, held_out: Indices
) -> tuple[Floats, Floats]:
    """Return the weights, [options, landmarks], and the left-out predictions of the rows `held_out`.

    The targets are one-hot labels, and the first points are the landmarks.
    """
    landmarks = min(max(_LANDMARKS_PER_LABEL * options, _LEAST_LANDMARKS), _MOST_LANDMARKS)
    if len(points) <= _EXACT_RATIO * landmarks:
        landmarks = len(points)
    one_hot = np.eye(options, dtype=np.float32)
    kernel = rbf_kernel(closeness_of(points[:landmarks], points[:landmarks]), gamma)
    if landmarks == len(points):
        whitener, targets = _inverse_root(kernel, penalty), one_hot[labels]
        weights = _product(whitener.T, _product(whitener, targets))
        left_out = targets - weights / np.einsum("ij,ij->j", whitener, whitener)[:, None]
        return np.ascontiguousarray(weights.T), left_out[held_out]

    # Nyström's method: ordinary ridge regression on each row's kernel with the landmarks, whitened.
    def features(rows: slice | Indices, whitener: Floats) -> Floats:
        kernel = rbf_kernel(closeness_of(points[rows], points[:landmarks]), gamma)
        whitened: Floats = blas.strmm(1, whitener, kernel.T, lower=True, overwrite_b=True)
        return whitened  # [landmarks, rows]

    whitener = _inverse_root(kernel, _JITTER)
    gram = np.zeros((landmarks, landmarks), np.float32, order="F")
    moments = np.zeros((landmarks, options), np.float32)
    for run in runs(len(points)):
        part = features(run, whitener)
        gram = blas.ssyrk(1, part, beta=1, c=gram, lower=True, overwrite_c=True)
        moments += _product(part, one_hot[labels[run]])
    root = _inverse_root(gram, penalty)
    whitener, solution = blas.strmm(1, root, whitener, lower=True), _product(root, moments)
    predictions = []
    for run in runs(len(held_out)):
        part = features(held_out[run], whitener)
        leverage = np.einsum("ij,ij->j", part, part)[:, None]
        predictions.append((_product(part.T, solution) - leverage * one_hot[labels[held_out[run]]]) / (1 - leverage))
    return np.ascontiguousarray(_product(solution.T, whitener)), np.concatenate(predictions)


def _product(left: Floats, right: Floats) -> Floats:
    """NumPy and SciPy each have a BLAS, whose threads would spin against each other. So all runs on SciPy's."""
    flipped = left.flags.c_contiguous
    product: Floats = blas.sgemm(1, left.T if flipped else left, right, trans_a=flipped)
    return product


def _inverse_root(matrix: Floats, added: float) -> Floats:
    """Return the inverse of the Cholesky factor of a symmetric matrix, after adding to its diagonal in place."""
    matrix[np.diag_indices(len(matrix))] += added
    inverse: Floats = lapack.strtri(cholesky(matrix, lower=True, check_finite=False), lower=True, overwrite_c=True)[0]
    return inverse
