"""What the layout promises and import-linter cannot see."""

import ast
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import adjudge
from adjudge.checkpoint.sources.layout import needed_files
from adjudge.families.causal import CausalFamily, Ending
from adjudge.families.family import Reading
from adjudge.loading import families
from tests.decisions.helpers import noul
from tests.support.decoders import random_decoder

PACKAGE = Path(adjudge.__file__).parent


class Columns(CausalFamily):
    """Its logits are the first columns of the last hidden state. A family that is otherwise refused has its file."""

    name = "columns"
    files = ("schema_config.json",)
    _opening = (1,)

    def _endings(self, question):
        return [Ending.read_last(self._encode(question.instructions))]

    def read(self, question, outputs):
        temperature = json.loads((self.location.folder / "schema_config.json").read_text())
        return Reading(outputs[0][0][0, : len(question.options)].tolist(), temperature)


def test_a_family_is_one_class_and_one_line_of_the_table(tmp_path, monkeypatch):
    folder = random_decoder(tmp_path / "model")
    (folder / "schema_config.json").write_text("1.0")
    with pytest.raises(adjudge.CheckpointError, match="does not run"):
        adjudge.load(folder, device="cpu")
    monkeypatch.setattr(families, "FAMILIES", [Columns, *families.FAMILIES])

    odds, digests = [], set()
    for temperature in "1.0", "2.0":
        (folder / "schema_config.json").write_text(temperature)
        with adjudge.load(folder, device="cpu", decimals=17) as model:
            yes = model.decide("late", {"q": noul()}).answers["q"].noul
            odds.append(np.log(yes / (1 - yes)))
            digests.add(model._decider.digest)
    assert odds[0] == pytest.approx(2 * odds[1]) and odds[0] and len(digests) == 2
    assert "schema_config.json" in needed_files(
        ["config.json", "schema_config.json"], "", families.catalog().family_files
    )


def test_the_engine_has_at_most_twelve_files():
    assert len(list((PACKAGE / "engine").rglob("*.py"))) <= 12


def test_no_two_classes_have_one_name():
    modules = [ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
