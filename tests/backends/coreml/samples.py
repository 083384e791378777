"""The stored package, the very small checkpoint that it was exported from, and the official runtime's answers."""

import shutil

from tests.conversion.stored import assert_recorded_answers
from tests.support.recorded import DATA, TOLERANCE

SAMPLE = DATA / "stored/coreml-1"


def checkpoint(folder):
    """A copy. It exports in a fraction of a second."""
    return shutil.copytree(SAMPLE / "checkpoint", folder)


def assert_official_answers(model, tolerance=TOLERANCE):
    assert_recorded_answers(model, SAMPLE / "answers.json", tolerance)
