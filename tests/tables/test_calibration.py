"""`adjudge calibrate`, and its file in Python, `decide`, `batch` and the server."""

import json
import shutil
from pathlib import Path

import pytest

import adjudge
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources import identity
from adjudge.families.family import Family
from adjudge.families.joint import JointFamily
from tests.decisions.helpers import ask
from tests.families.qwen_models import random_model
from tests.server.process import Server
from tests.support import commands
from tests.support.decoders import random_decoder
from tests.tables.helpers import EXAMPLES, QUESTIONS, example_texts, read_rows, smallest_laya, write

TEXTS = example_texts()
TEAM = {"team": QUESTIONS["team"]}
SAMPLE = Path(__file__).parents[1] / "data/stored/calibration-1.json"
SAMPLE_2 = SAMPLE.with_name("calibration-2.json")


def fit(run, folder, *flags):
    """Fits on labels that agree with the model on all but some of its least sure rows. Returns the plain answers."""
    with adjudge.load(folder, device="cpu", threads=1, decimals=17) as model:
        answers = [model.decide(text, TEAM).answers["team"] for text in TEXTS]
    doubtful = sorted(answer.answer_confidence for answer in answers)[30]
    labels = [
        each.choice if each.answer_confidence > doubtful else sorted(each.probabilities, key=each.probabilities.get)[1]
        for each in answers
    ]
    write("questions.json", TEAM)
    write("in.csv", [["text", "team"], *zip(TEXTS, labels, strict=True)])
    done = run("calibrate", "in.csv", "--max-error", "0.1", "--output", "fit.json", *flags, model=folder)
    assert "Threshold" in done.stdout
    return answers


@pytest.fixture
def rule(run, smallest):
    fit(run, smallest)
    return json.loads(Path("fit.json").read_text())["questions"]["team"]


@pytest.mark.parametrize("make", [smallest_laya, random_decoder])
def test_python_batch_and_evaluate_apply_what_was_fitted(run, make):
    plain = fit(run, folder := make(Path("model")))
    rule = json.loads(Path("fit.json").read_text())["questions"]["team"]
    with adjudge.load(folder, device="cpu", threads=1, decimals=17, calibration="fit.json") as model:
        answers = [model.decide(text, TEAM).answers["team"] for text in TEXTS]
    for before, after in zip(plain, answers, strict=True):
        powers = [share ** (1 / rule["temperature"]) for share in before.probabilities.values()]
        assert list(after.probabilities.values()) == pytest.approx([power / sum(powers) for power in powers])
        assert before.review is None and after.review == (after.answer_confidence < rule["threshold"])
    assert 0 < sum(not answer.review for answer in answers) == rule["accepted"] < len(TEXTS)

    run(
        "batch",
        write("new.csv", [["id", "text"], *enumerate([*TEXTS, ""])]),
        "--calibration",
        "fit.json",
        model=folder,
        status=1,
    )
    assert [row["team_review"] == "true" for row in read_rows("out.csv")] == [*(each.review for each in answers), True]
    report = json.loads(run("evaluate", "in.csv", "--calibration", "fit.json", "--json", model=folder).stdout)
    automated = report["questions"][0]["automated_mistakes"]
    assert (automated["count"], automated["total"]) == (rule["mistakes"], rule["accepted"])


def test_rounding_does_not_move_a_review(rule, smallest):
    with adjudge.load(smallest, device="cpu", threads=1, decimals=0, calibration="fit.json") as model:
        assert sum(not model.decide(text, TEAM).answers["team"].review for text in TEXTS) == rule["accepted"]


def test_decide_and_every_route_add_review(rule, smallest):
    flags, question = ("--device", "cpu", "--calibration", Path("fit.json").resolve()), TEAM["team"]
    bodies = [{"state": text, "questions": TEAM} for text in TEXTS]
    (line,) = commands.json_lines(commands.adjudge("decide", smallest, *flags, stdin=json.dumps(bodies)))
    reviews = [result["answers"]["team"]["review"] for result in line["results"]]
    assert reviews.count(False) == rule["accepted"]
    with Server(smallest, smallest_laya(Path("other").resolve(), seed=1), *flags) as server:
        for review in False, True:
            body = bodies[reviews.index(review)]
            single = {"state": body["state"], "question": question["instructions"], "options": question["criteria"]}
            chat = single | {"messages": [{"role": "user", "content": question["instructions"]}]}
            choices = question | {"choices": [{"value": label} for label in question["criteria"]]}
            decisions = {"input": body["state"], "questions": [choices]}
            assert server.answer("/v1/systemone", body)["answers"]["team"]["review"] is review
            assert server.answer("/v1/choice", single)["review"] is review
            assert server.answer("/v1/chat/completions", chat)["verdict"]["review"] is review
            assert server.answer("/v1/decisions", decisions)["answers"][0]["review"] is review
            assert server.answer("/v1/choice", single | {"model": "other"})["review"] is True


def test_it_is_tied_to_the_model_and_the_questions(rule, smallest):
    with pytest.raises(adjudge.FileError, match="was fitted for the model 'smallest'"):
        adjudge.load(smallest_laya(Path("other/smallest"), seed=1), device="cpu", calibration="fit.json")
    with adjudge.load(shutil.copytree(smallest, "moved"), device="cpu", calibration="fit.json") as model:
        for change in {"instructions": "Which?"}, {"criteria": ["billing", "sales"]}, {"option_order": [2, 1, 0]}:
            with pytest.raises(adjudge.RequestError, match="'team' differs from the one that was calibrated"):
                model.decide("Late", {"team": TEAM["team"] | change})
        assert all(model.decide(text, QUESTIONS).answers["refund"].review for text in TEXTS[:20])


@pytest.mark.parametrize(
    ("fitted", "alike"),
    [
        ("auto", ["auto", "fp32", "compensated", "adaptive"]),
        ("adaptive", ["auto", "fp32", "compensated", "adaptive"]),
        ("int8", ["int8"]),
    ],
)
def test_it_is_tied_to_the_modes_that_give_the_same_answers(run, small, tmp_path, monkeypatch, fitted, alike):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write("in.csv", [["text", "refund"], *([f"Ticket {i}", "no"] for i in range(6))])
    run("calibrate", "in.csv", "--max-error", "0.5", "--output", "fit.json", "--precision", fitted, model=small)
    for precision in "auto", "fp32", "compensated", "adaptive", "int8":
        if precision in alike:
            adjudge.load(small, device="cpu", precision=precision, calibration="fit.json").close()
        else:
            with pytest.raises(adjudge.FileError, match=r"fitted with --precision \w+, and the model is loaded with"):
                adjudge.load(small, device="cpu", precision=precision, calibration="fit.json")


def test_it_is_tied_to_the_budgets(run, smallest):
    fit(run, smallest, "--max-len", "300")
    for change, fragment in [
        ({"max_len": None}, "with --max-len 300, and the model is loaded with --max-len 512;"),
        ({"head_max_len": 50}, "loaded with --head-max-len 50;"),
        ({"allow_truncation": True}, "with no --allow-truncation, and the model is loaded with --allow-truncation;"),
        ({"long": "windows"}, "with --long refuse, and the model is loaded with --long windows;"),
        ({"literal_text": True}, "loaded with --literal-text;"),
    ]:
        with pytest.raises(adjudge.FileError, match=fragment):
            adjudge.load(smallest, device="cpu", calibration="fit.json", **{"max_len": 300} | change)
    with adjudge.load(smallest, device="cpu", calibration="fit.json", max_len=300, head_max_len=192) as model:
        assert ask(model, "Late", TEAM, max_len=300, allow_truncation=True) == model.decide("Late", TEAM)
        for state, keys in [("Late", {"max_len": 200}), ("Late", {"head_max_len": 99}), ("late " * 400, {})]:
            with pytest.raises(adjudge.RequestError, match="'team' was calibrated with"):
                ask(model, state, TEAM, allow_truncation=True, **keys)
            assert ask(model, state, {"new": {"type": "noul"}}, allow_truncation=True, **keys).answers["new"].review


def test_a_remembered_digest_follows_the_file(smallest, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("adjudge.checkpoint.cache._WORTH_REMEMBERING", 0)
    location = Location("", shutil.copytree(smallest, tmp_path / "model"))
    assert identity.model_digest(location) == (first := identity.model_digest(location))
    weights = location.folder / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    write(tmp_path / "new", bytes(content)).replace(weights)
    assert identity.model_digest(location) != first


def test_24_rows_are_too_few(run):
    write("in.csv", [["text", "refund"], *([text, "no"] for text in TEXTS[:24])])
    message = run("calibrate", "in.csv", "--output", "fit.json", status=1).stderr
    assert "24 labelled rows are too few" in message and "takes 59" in message and "about 300" in message
    assert not Path("fit.json").exists()
    assert "such as 0.05 for 5%" in run("calibrate", "in.csv", "--output", "x", "--max-error", "5", status=2).stderr


def test_a_model_that_guesses_gets_no_threshold(run):
    assert "no threshold is sure" in run("calibrate", EXAMPLES / "labelled.csv", "--output", "fit.json").stderr
    assert [rule["threshold"] for rule in json.loads(Path("fit.json").read_text())["questions"].values()] == [None] * 2


@pytest.mark.parametrize(("sample", "settings"), [(SAMPLE, {}), (SAMPLE, {"max_len": 99}), (SAMPLE_2, {})])
def test_each_version_still_fits_its_questions(smallest, oracle, monkeypatch, sample, settings):
    stored, questions = (json.loads(path.read_text()) for path in (sample, EXAMPLES / "questions.json"))
    monkeypatch.setattr(Family, "digest", stored["model_digest"])
    with adjudge.load(smallest, device="cpu", decimals=17, calibration=sample, **settings) as model:
        yes, before = (each.decide("Late", questions).answers["refund"].noul for each in (model, oracle))
    assert yes / (1 - yes) == pytest.approx(
        (before / (1 - before)) ** (1 / stored["questions"]["refund"]["temperature"])
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "version 3, and this adjudge reads up to 2; upgrade"),
        ('"version": 1', '"version": 2', "damaged: it lacks its precision"),
        ('"version": 1', '"version": "1"', "has no version"),
        ("adjudge-calibration", "other", "is not an"),
        ('"temperature": ', '"temperature": -', "damaged: .*temperature"),
        ('"max_error"', '"model"', "appears twice"),
        ("}", "", "invalid JSON"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(smallest, tmp_path, old, new, cause):
    with pytest.raises(adjudge.FileError, match=cause):
        adjudge.load(smallest, calibration=write(tmp_path / "fit.json", SAMPLE.read_text().replace(old, new)))


@pytest.mark.full
def test_a_joint_family_is_fitted_on_all_its_questions_even_where_a_row_lacks_a_label(run, monkeypatch):
    folder, counts, build = random_model(Path("model"), "pplx-decider-v1.2"), [], JointFamily._joint_prompt
    monkeypatch.setattr(JointFamily, "_joint_prompt", lambda *given: counts.append(len(given[1])) or build(*given))
    rows = [[f"ticket {i}", "billing" * (i % 2), "yes" * (1 - i % 2)] for i in range(40)]
    write("in.csv", [["text", "team", "refund"], *rows])
    run("calibrate", "in.csv", "--max-error", "0.3", "--output", "fit.json", model=folder)
    assert counts.count(len(QUESTIONS)) == len(rows)
    with adjudge.load(folder, device="cpu", calibration="fit.json") as model:
        assert all(answer.review is not None for answer in model.decide("ticket", QUESTIONS).answers.values())
