"""The part of the act head that runs outside the plan."""

import math

import numpy as np

from adjudge.models.laya import ActHead


def test_its_gelu_is_the_exact_one_over_the_whole_line():
    head = ActHead(np.zeros((4, 256), np.float32), np.eye(256, dtype=np.float32), np.zeros(256, np.float32))
    inputs = np.concatenate([np.linspace(-7, 7, 256 * 40), np.geomspace(7, 1e30, 256) * (-1) ** np.arange(256)])
    for x in inputs.astype(np.float32).reshape(-1, 256):
        exact = [value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in x.tolist()]
        np.testing.assert_allclose(head.logits(x, [0.5, 0.5]), exact, rtol=2e-7, atol=6e-7)
    assert math.isnan(head.logits(np.full(256, np.nan, np.float32), [1.0])[0])
