"""A decision model that an earlier release converted still opens, and answers as its publisher's code does."""

import pytest

import adjudge
from tests.conversion.stored import assert_recorded_answers
from tests.support.recorded import DATA


@pytest.mark.parametrize("name", ["decider-1", "kev-1", "base-labs-1", "pplx-decider-v1.2-1", "clef-1"])
def test_a_stored_gguf_gives_its_recorded_answers(name):
    with adjudge.load(DATA / f"stored/{name}.gguf", device="cpu", precision="fp32", decimals=12) as model:
        assert_recorded_answers(model, DATA / f"stored/{name}.answers.json")
