"""The loop of labels: stored questions, the rows to review, and their way back."""

import json
from pathlib import Path

import pytest

import adjudge
from adjudge.tables import report
from adjudge.tables.examples import open_labelled, read_examples
from tests.support.encoders import random_encoder
from tests.support.reviewing import median_calibration
from tests.support.sentence_folders import pooling, sentence_folder
from tests.tables.helpers import QUESTIONS, example_texts, read_rows, smallest_laya, write

TEXTS = ["=1+1 is what the invoice says", *example_texts()[:11]]
TEAM = {"team": QUESTIONS["team"]}
MOODS = ["angry", "calm", "glad"]


@pytest.fixture
def calibrated(run, smallest):
    """Runs a command with a calibration, whose question `team` is the stored one."""
    median_calibration(Path("fit.json"), smallest, TEAM, TEXTS)
    write("in.csv", [["id", "text"], *enumerate(TEXTS)])
    return lambda command, table, *flags, **options: run(
        command, table, "--calibration", "fit.json", *flags, questions=None, **options
    )


@pytest.fixture
def figures(run, monkeypatch):
    monkeypatch.setattr(report, "render", lambda _: "")
    return lambda *arguments, **options: json.loads(
        run("evaluate", *arguments, "--json", questions=None, **options).stdout
    )["questions"]


def test_the_doubtful_rows_come_least_sure_first_with_the_runner_up(calibrated, oracle):
    assert "6 to review in review.csv" in calibrated("batch", "in.csv", "--review", "review.csv").stderr
    ranks = [
        sorted(oracle.decide(text, TEAM).answers["team"].probabilities.items(), key=lambda pair: -pair[1])
        for text in TEXTS
    ]
    doubtful = sorted(range(len(TEXTS)), key=lambda index: ranks[index][0][1])[:6]
    expected = [
        [str(i), "", *(str(cell) for name, share in ranks[i][:2] for cell in (name, round(share, 4))), ""]
        for i in doubtful
    ]
    rows = read_rows("review.csv")
    assert list(rows[0]) == [
        "id",
        "text",
        "team",
        "team_suggested",
        "team_probability",
        "team_runner_up",
        "team_runner_up_probability",
        "error",
    ]
    assert [[cell for name, cell in row.items() if name != "text"] for row in rows] == expected
    both = Path("out.csv").read_bytes()
    calibrated("batch", "in.csv")
    assert Path("out.csv").read_bytes() == both


@pytest.mark.parametrize(
    "suffix", ["csv", "jsonl", *(pytest.param(each, marks=pytest.mark.full) for each in ("xlsx", "parquet"))]
)
def test_suggestions_alone_are_no_labels(calibrated, suffix):
    calibrated("batch", "in.csv", "--output", f"all.{suffix}", "--review", f"review.{suffix}")
    with pytest.raises(adjudge.FileError, match="has no labelled row; fill in 'team'"):
        open_labelled([Path(f"review.{suffix}")])


def test_corrections_go_back_and_are_never_overwritten(run):
    write("questions.json", TEAM)
    write("first.csv", [["text", "team"], *([text, "billing"] for text in TEXTS)])
    assert "gets every row" in run("batch", "first.csv", "--review", "review.csv").stderr
    run("batch", "first.csv", "--review", "review.csv")  # its labels are still the input's
    rows = read_rows("review.csv")
    write(
        "review.csv", [list(rows[0]), *((row | {"team": "shipping" * ("1+1" in row["text"])}).values() for row in rows)]
    )
    found = read_examples(open_labelled([Path("first.csv"), Path("review.csv")]))
    assert {row.state: row.labels["team"] for row in found.rows} == dict.fromkeys(TEXTS, 0) | {TEXTS[0]: 1}
    assert len(found.rows) == len(TEXTS)
    assert "with labels in it" in run("batch", "first.csv", "--review", "review.csv", status=2).stderr


def test_a_failed_row_is_reviewed_first_and_an_interrupted_run_resumes(calibrated, monkeypatch):
    from adjudge.tables.review import ReviewTable

    write("in.csv", [["id", "text"], *enumerate([*TEXTS, ""])])
    calibrated("batch", "in.csv", "--review", "whole.csv", status=1)
    assert read_rows("whole.csv")[0]["error"] == "line 14: its text is empty"
    with monkeypatch.context() as patch:
        patch.setattr(ReviewTable, "save", lambda *_: (_ for _ in ()).throw(adjudge.FileError("the disk is full")))
        calibrated("batch", "in.csv", "--review", "review.csv", status=1)
    assert "13 resumed" in calibrated("batch", "in.csv", "--review", "review.csv", "--resume", status=1).stderr
    assert read_rows("review.csv") == read_rows("whole.csv")


def test_a_fallback_is_named_in_each_row_and_measured(calibrated, figures):
    calibrated("batch", "in.csv", "--fallback", smallest_laya(Path("large"), seed=1))
    rows = read_rows("out.csv")
    assert (
        sorted((row["team_model"], row["team_review"]) for row in rows)
        == [("large", "")] * 6 + [("smallest", "false")] * 6
    )
    [team] = figures("out.csv", "--calibration", "fit.json", "--fallback", "large")
    assert (team["accuracy"]["count"], team["passed_on"]["count"], team["automated_mistakes"]["total"]) == (12, 6, 6)


def test_a_classifier_needs_no_questions(run, figures):
    model = random_encoder("moods", labels=MOODS)
    with adjudge.load(model, device="cpu") as classifier:
        answers = [max(shares, key=shares.get) for shares in classifier.classify(TEXTS)]
    run("batch", write("in.csv", [["text"], *zip(TEXTS)]), model=model, questions=None)
    assert [row["label"] for row in read_rows("out.csv")] == answers
    for column, flags in ("label", []), ("intent", []), ("mood", ["--label-column", "mood"]):
        write("in.csv", [["text", column], *zip(TEXTS, answers, strict=True)])
        assert figures("in.csv", *flags, model=model)[0]["accuracy"]["value"] == 1
    assert "stores no questions; give --questions" in run("batch", "in.csv", questions=None, status=2).stderr


@pytest.mark.full
def test_many_labels_from_a_plain_table(run, figures, monkeypatch):
    texts = example_texts()[:80]
    labels = [f"topic {index % 20}" for index in range(len(texts))]
    flags = [
        write("in.csv", [["text", "label"], *zip(texts, labels, strict=True)]),
        "--shortlist",
        sentence_folder(Path("near"), pooling()),
        "--shortlist-size",
        "3",
    ]
    run("calibrate", *flags, "--output", "fit.json", questions=None)
    assert 0.02 < json.loads(Path("fit.json").read_text())["questions"]["label"]["temperature"] <= 100
    assert "fitted with --shortlist near" in run("batch", "in.csv", "--calibration", "fit.json", status=1).stderr
    run("batch", *flags, "--calibration", "fit.json", questions=None)
    pairs = [(row["label"], row["adjudge_label"]) for row in read_rows("out.csv")]
    [found] = figures(*flags)
    for each in found["labels"]:
        right, answers = pairs.count((each["label"],) * 2), sum(answer == each["label"] for _, answer in pairs)
        assert (each["recall"], each["precision"]) == (right / 4, right / answers if answers else None)
    counts = [pairs.count((each["label"], each["answer"])) for each in found["confusions"]]
    commonest = sorted((pairs.count(pair) for pair in set(pairs) if pair[0] != pair[1]), reverse=True)
    assert [each["count"] for each in found["confusions"]] == counts == commonest[:15]
    summary = run("evaluate", *flags, questions=None).stdout
    assert "Weakest of 20 labels" in summary and "Commonest confusions" in summary and len(summary.splitlines()) < 30
