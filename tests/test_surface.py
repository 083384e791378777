"""What a release made public stays so. Each release's lines are kept in tests/data/stored."""

import base64
import pickle
from pathlib import Path

from tests.support import surface

RELEASED = [
    line for path in Path(__file__).parent.glob("data/stored/surface-*.txt") for line in path.read_text().splitlines()
]


def released(*kinds):
    lines = {line for line in RELEASED if line.split()[0] in kinds}
    assert lines
    return lines


def test_python_names_and_parameters_remain():
    """A parameter that was required may gain a default."""
    present = {form for line in surface.python_names() for form in (line, line.partition("=")[0])}
    assert released("name", "base", "field", "attribute", "parameter") <= present


def test_flags_remain():
    assert released("flag") <= set(surface.flags())


def test_routes_and_metrics_remain(tmp_path):
    assert released("route", "metric") <= set(surface.routes_and_metrics(tmp_path / "model"))


def test_pickled_results_still_load():
    """A pickle names the module of each class, so those cannot move."""
    for line in released("pickle"):
        assert pickle.loads(base64.b64decode(line.split()[1])) == surface.results()
