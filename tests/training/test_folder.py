"""A trained model's folder, and its base."""

import json
import shutil
from pathlib import Path

import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.tables import output
from tests.checkpoint.conftest import hub, mirror  # noqa: F401
from tests.support.encoders import random_encoder
from tests.training.helpers import STRANGER, labelled

STORED = Path(__file__).parents[1] / "data/stored"
TEXT = labelled(1)[0][0]


def answer(source="model", text=TEXT):
    with adjudge.load(source, device="cpu", threads=1, precision="fp32") as model:
        return model.decide(text).answers["label"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["on-embedder", "on-kev"])
def test_the_first_version_still_answers_alike(name):
    for text, stored in json.loads((STORED / "trained-1/answers.json").read_text())[name].items():
        found = answer(STORED / "trained-1" / name, text)
        assert found.probabilities == pytest.approx(stored["probabilities"], abs=2e-3)
        assert found.review == stored["review"]


def test_a_local_base_may_move_with_the_folder_but_not_change_or_go(train, embedder, tmp_path):
    train(base=shutil.copytree(embedder, "base"))
    expected = answer()
    Path("moved").mkdir()
    shutil.move("model", "moved")
    assert answer("moved/model") == expected
    shutil.move("base", "moved")
    assert answer("moved/model") == expected
    random_encoder("moved/base", num_hidden_layers=1, seed=1)
    with pytest.raises(CheckpointError, match=r"the base of model, .*base, has changed since the training"):
        answer("moved/model")
    shutil.rmtree("moved/base")
    with pytest.raises(CheckpointError, match=r'the base of model is missing.*"source" in trained.json'):
        answer("moved/model")
    config = json.loads(Path("moved/model/trained.json").read_text())
    config["base"]["source"] = str(embedder)
    Path("moved/model/trained.json").write_text(json.dumps(config))
    assert answer("moved/model") == expected


def test_from_a_hub_it_fetches_the_revision_that_it_was_trained_on(train, embedder, mirror, tmp_path):  # noqa: F811
    mirror.repos["acme/base"] = contents(embedder)
    train(base="acme/base")
    expected, base = answer(), json.loads(Path("model/trained.json").read_text())["base"]
    assert (base["source"], len(base["revision"])) == ("acme/base", 40)
    shutil.rmtree(tmp_path / "cache/hub")
    mirror.repos["acme/tickets"] = contents("model")
    mirror.revisions[base["revision"]] = mirror.repos["acme/base"]
    mirror.repos["acme/base"] = contents(random_encoder("newer", num_hidden_layers=1, seed=1))
    assert answer("acme/tickets") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config, heads: config.update(version=2), "format version 2.*upgrade adjudge"),
        (lambda config, heads: config.pop("base"), "trained.json is damaged"),
        (lambda config, heads: config["questions"]["label"]["names"].pop(), "does not match the question 'label'"),
        (lambda config, heads: config["questions"]["label"].update(index=1), "lacks the tensor indexes.1"),
        (lambda config, heads: heads.write_bytes(heads.read_bytes()[:-1] + b"\x01"), "safetensors is damaged"),
        (lambda config, heads: heads.unlink(), "safetensors is missing"),
    ],
)
def test_damage_is_named(change, message, tmp_path):
    folder = shutil.copytree(STORED / "trained-1", tmp_path / "copy") / "on-embedder"
    config = json.loads((folder / "trained.json").read_text())
    change(config, next(folder.glob("heads-*")))
    (folder / "trained.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=message):
        answer(folder)


def test_only_a_trained_model_is_replaced_and_other_files_stay(train):
    Path("model").mkdir()
    Path("model/notes.txt").write_text("mine")
    assert "neither empty nor a trained model" in train(status=2)[1]
    shutil.move("model/notes.txt", ".")
    train()
    shutil.move("notes.txt", "model")
    train([*labelled(30), (STRANGER, "legal")])
    assert sorted(name[:5] for name in contents("model")) == ["heads", "notes", "train"]
    assert answer(text=STRANGER).choice == "legal"


def test_a_full_disk_leaves_the_earlier_model_or_none(train, monkeypatch):
    move = output.move_into_place

    def fail_last(draft, path):
        if path.suffix == ".json":
            raise OSError(28, "No space left on device")
        move(draft, path)

    train()
    earlier = contents("model")
    monkeypatch.setattr(output, "move_into_place", fail_last)
    assert "No space left" in train(labelled(33), status=1)[1]
    assert contents("model") == earlier
    shutil.rmtree("model")
    train(status=1)
    assert not Path("model").exists()
