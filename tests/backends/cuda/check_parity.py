"""The interpreted kernels beside the official runtime's recorded answers. `test_isolated.py` runs this file."""

import pytest

import adjudge
from tests.backends.cuda import truncating_dot
from tests.support import recorded


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.verify), "compensated"])
@pytest.mark.parametrize(
    ("name", "count"),
    [("edge-cases", 2), pytest.param("tickets-250", 6, marks=pytest.mark.verify)],
)
def test_tiny_stand_in(tiny, name, count, precision, monkeypatch):
    truncating_dot.install(monkeypatch)
    with adjudge.load(tiny, device="cuda", precision=precision, allow_truncation=True, decimals=17) as model:
        assert (model.backend, model.precision) == ("cuda", precision)
        results = [result.to_dict() for result in model.decide_many(recorded.requests(name)[:count])]
    print(f"{name}, {precision}: largest difference {recorded.largest_difference(results, name, tiny):.1e}")
