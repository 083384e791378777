"""A full fine-tune by the official `laya-train` is a model that adjudge loads."""

import pytest

import adjudge
from tests.tables.helpers import smallest_laya
from tests.training.helpers import LETTERS, labelled, write_csv

QUESTIONS = {"label": {"type": "choice", "instructions": "Who replies?", "criteria": list(LETTERS)}}


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:laya.train")
def test_its_output_gives_the_official_runtimes_answers(tmp_path):
    import laya
    from laya.train_cli import main

    base, tuned = smallest_laya(tmp_path / "base"), tmp_path / "tuned"
    table = write_csv(tmp_path / "rows.csv", labelled(30))
    flags = ["--data", table, "--base", base, "--out", tuned, "--epochs", 1, "--head-lr", 0.01, "--device", "cpu"]
    assert not main(list(map(str, flags)))
    text = labelled(1, seed=1)[0][0]
    official = laya.load(str(tuned), device="cpu").predict(text, QUESTIONS)["answers"]["label"]["probabilities"]
    with adjudge.load(tuned, device="cpu", precision="fp32") as ours, adjudge.load(base, device="cpu") as untuned:
        assert ours.decide(text, QUESTIONS).answers["label"].probabilities == pytest.approx(official, abs=2e-4)
        assert untuned.decide(text, QUESTIONS).answers["label"].probabilities != pytest.approx(official, abs=1e-2)
