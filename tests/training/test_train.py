"""`adjudge train`, and its result in the other commands."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import adjudge
from tests.server.process import Server
from tests.support.decoders import random_decider, random_decoder
from tests.support.encoders import random_encoder
from tests.tables.helpers import smallest_laya
from tests.training.helpers import LETTERS, STRANGER, labelled, read_csv, write_csv

NEW = labelled(30, seed=1)
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who replies?", "criteria": list(LETTERS)},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "cross", "furious"]},
    "refund": {"type": "noul", "instructions": "It asks for a refund."},
}


def load(**options):
    return adjudge.load("model", device="cpu", threads=1, **options)


def accuracy(model):
    return np.mean([model.decide(text).answers["label"].choice == label for text, label in NEW])


def test_a_plain_table_gives_a_model_that_is_right_and_knows_strangers(run, embedder):
    done = run("train", embedder, write_csv("rows.csv", labelled(150)), "--output", "model")
    name, rows, before, after = done.stdout.splitlines()[1].split()[:4]
    assert (name, rows, after) == ("label", "150", "100.0%")
    question = {"label": {"type": "choice", "criteria": list(LETTERS)}}
    with adjudge.load(embedder, device="cpu", threads=1) as base:
        right = [base.decide(text, question).answers["label"].choice == label for text, label in labelled(150)]
    assert before == f"{np.mean(right):.1%}"
    with load() as model:
        assert accuracy(model) == 1
        assert np.mean([model.decide(text).answers["label"].review for text, _ in NEW]) < 0.2
        assert model.decide(STRANGER).answers["label"].review


def test_three_types_of_question_share_one_pass(train):
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    levels = dict(zip(LETTERS, QUESTIONS["anger"]["criteria"], strict=True))
    rows = [(text, team, levels[team], "yes" if team == "billing" else "no") for text, team in labelled(60)]
    rows[0] = (*rows[0][:2], "", "")
    found, _ = train(rows, "--questions", "questions.json", header=("text", *QUESTIONS))
    assert [(each["rows"], each["accuracy_after"]) for each in found.values()] == [(60, 1), (59, 1), (59, 1)]
    with load() as model:
        result = model.decide(NEW[2][0])
        team, anger, refund = result.answers.values()
        assert (team.choice, anger.score > 1.5, refund.noul < 0.2) == ("technical", True, True)
        assert result.usage.input_tokens == 10  # eight letters and two special tokens, once
        backwards = QUESTIONS["team"] | {"criteria": list(LETTERS)[::-1]}
        assert model.decide(NEW[2][0], {"other": backwards}).answers["other"].probabilities == team.probabilities
        with pytest.raises(adjudge.RequestError, match=r"trained only for 'team', 'anger', 'refund'.*--fallback"):
            model.decide("a", {"spam": {"type": "noul"}})
        with pytest.raises(adjudge.RequestError, match="with other instructions or options"):
            model.decide("a", {"team": QUESTIONS["team"] | {"criteria": ["billing", "sales"]}})


BASES = {
    "laya": smallest_laya,
    "nli": lambda folder: random_encoder(folder, labels=["contradiction", "entailment"], num_hidden_layers=1),
    "chat": random_decoder,
    "decider": lambda folder: random_decider(folder, architecture="qwen3"),
    "embedder that pools outside its plan": lambda folder: _max_pooled(random_encoder(folder, num_hidden_layers=1)),
}


def _max_pooled(folder):
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    entries = [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules.items()]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    return folder


@pytest.mark.parametrize("kind", BASES)
def test_other_bases_learn_too(kind, train, tmp_path):
    found, _ = train(labelled(60), base=BASES[kind](tmp_path / "base"))
    assert found["label"]["accuracy_after"] > max(0.7, found["label"]["accuracy_before"] + 0.2)
    with load() as model:
        assert accuracy(model) > 0.7


def test_copies_of_a_text_are_left_out_together(train):
    """The labels are random, so only a copy that stayed behind could give the answer away."""
    chance = random.Random(0)
    rows = [(text, chance.choice(list(LETTERS))) for text, _ in labelled(90)]
    copies = [(spell(text), label) for text, label in rows for spell in (str, str.upper, " {}!".format)]
    found, warnings = train(copies)
    assert "count with it as one: 180" in warnings
    assert (found["label"]["rows"], found["label"]["threshold"]) == (90, None)
    assert found["label"]["accuracy_after"] < 0.5


def test_the_commonest_of_a_texts_labels_is_learned(train):
    _, warnings = train([*labelled(30), ("y z", "billing"), ("y z", "shipping"), ("Y Z", "shipping")])
    assert "texts with differing labels, of which the commonest is learned: 1" in warnings
    with load() as model:
        assert model.decide("y z").answers["label"].choice == "shipping"


def test_rare_labels_and_spellings(train):
    rows = [(text, label.upper() if i < 3 else label) for i, (text, label) in enumerate(labelled(30))]
    _, warnings = train([*rows, (STRANGER, "legal")])
    assert "only one row for 'legal'" in warnings
    with load() as model:
        answer = model.decide(STRANGER).answers["label"]
    assert (answer.choice, list(answer.probabilities)) == ("legal", ["billing", "legal", "shipping", "technical"])


def test_an_option_without_rows_is_known_by_its_description(train):
    criteria = dict.fromkeys(LETTERS) | {"9": STRANGER}
    Path("questions.json").write_text(json.dumps({"label": {"type": "choice", "criteria": criteria}}))
    _, warnings = train(None, "--questions", "questions.json")
    assert "no row for '9'" in warnings
    with load() as model:
        assert model.decide("1 1 2 1 1 1 1").answers["label"].choice == "9"


def test_two_rows_are_enough_but_one_label_is_not(train):
    Path("questions.json").write_text(json.dumps({"label": QUESTIONS["team"]}))
    for flags in [], ["--questions", "questions.json"]:
        _, message = train([("a", "billing"), ("b", "Billing")], *flags, status=1)
        assert "'billing'" in message.lower() and "add rows" in message
        assert not Path("model").exists()
    _, warnings = train(labelled(2))
    assert "every answer to 'label' needs review: 2 labelled rows are too few" in warnings


def test_a_long_row_is_left_out_and_reported(train):
    rows = [*labelled(30), ("a " * 300, "billing")]
    found, message = train(rows, status=1)
    assert found["label"]["rows"] == 30
    assert "1 row could not be answered" in message and "--allow-truncation" in message
    assert "--long" not in message
    assert train(rows, "--allow-truncation")[0]["label"]["rows"] == 31


def test_the_order_of_the_rows_makes_no_difference(train):
    train(labelled(30))
    first = Path("model/trained.json").read_text()
    train(labelled(30)[::-1])
    assert Path("model/trained.json").read_text() == first


def test_a_corrected_review_file_goes_beside_the_first_table(train, run):
    train(labelled(150))
    strangers = ["1 " * i + "2" + " 1" * (7 - i) for i in range(8)]
    write_csv("new.csv", enumerate([*strangers, labelled(1)[0][0]]), ("id", "text"))
    run("batch", "model", "new.csv", "--review", "review.csv")
    rows = read_csv("review.csv")
    assert sorted(row["text"] for row in rows) == sorted(strangers)
    write_csv("review.csv", [(row | {"label": "shipping"}).values() for row in rows], rows[0])
    run("train", "model", "rows.csv", "review.csv", "--output", "model")
    with load() as model:
        answer = model.decide("1 1 1 1 1 1 1 1").answers["label"]
    assert (answer.choice, answer.review) == ("shipping", False)


@pytest.mark.full
def test_it_is_a_model_in_the_other_commands(train, run, small):
    threshold = train(labelled(150), "--report", "report.html")[0]["label"]["threshold"]
    assert "rows.csv (cross-validated)" in Path("report.html").read_text()
    write_csv("test.csv", labelled(90, seed=2))
    [report] = json.loads(run("evaluate", "model", "test.csv", "--json").stdout)["questions"]
    assert (report["accuracy"]["value"], report["threshold"]["value"]) == (1, threshold)
    done = run("evaluate", "model", write_csv("more.csv", [*NEW[:3], (STRANGER, "legal"), ("z", "Legal")]), "--json")
    [report] = json.loads(done.stdout)["questions"]
    assert (report["accuracy"]["value"], report["options"]) == (3 / 5, [*LETTERS, "legal"])
    assert "never learned 'legal'" in done.stderr
    assert json.loads(run("info", "model", "--json").stdout)["model"]["base"]["family"] == "embedder"
    assert run("ask", "model", "--state", NEW[0][0]).stdout.split()[:3] == ["label:", ">", "billing"]
    assert run("pull", "model").stdout.strip() == "model"
    assert json.loads(run("bench", "model", "--seconds", "0", "--no-modes", "--json").stdout)["cases"]
    run("calibrate", "model", "test.csv", "--output", "calibration.json", "--long", "windows")
    with load(calibration="calibration.json", long="windows", precision="adaptive") as model:
        assert [model.decide(text).answers["label"].review for text in (labelled(1)[0][0], STRANGER)] == [False, True]
        assert model.decide("q r s t " * 100).answers["label"].choice == "technical"
    with load(fallback=small) as model:
        assert [model.decide(text).answers["label"].model for text in (labelled(1)[0][0], STRANGER)] == [
            "model",
            small.name,
        ]


@pytest.mark.full
def test_a_server_answers_as_python_does(train):
    train(labelled(150))
    with load() as model, Server(Path("model").resolve(), "--device", "cpu") as server:
        assert list(server.get("/v1/models").json["data"][0]["questions"]) == ["label"]
        for text in NEW[0][0], STRANGER:
            served = server.answer("/v1/systemone", {"state": text})["answers"]["label"]
            assert served.items() >= model.decide(text).to_dict()["answers"]["label"].items()
