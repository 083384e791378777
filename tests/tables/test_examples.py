"""Labelled tables without a file of questions."""

from pathlib import Path

import pytest

from adjudge.decisions.questions import option_names
from adjudge.decisions.request import parse_questions
from adjudge.errors import AdjudgeError
from adjudge.tables.examples import open_labelled, read_examples
from tests.tables.helpers import QUESTIONS, write


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*tables, **options):
    """Return each question's type and options, and each row's text and labels."""
    paths = [write(f"{number}.csv", table) for number, table in enumerate(tables, 1)]
    found = read_examples(open_labelled(paths, **options))
    names = {question.id: option_names(question) for question in found.questions}
    rows = [(row.state, *(names[name][label] for name, label in row.labels.items())) for row in found.rows]
    return {question.id: (question.type, names[question.id]) for question in found.questions}, rows


def column(*labels, header=("text", "label")):
    return [header, *([f"ticket {number}", label] for number, label in enumerate(labels))]


@pytest.mark.parametrize(
    ("labels", "kind", "options", "meant"),
    [
        (["sales", "billing", "", "sales"], "choice", ["billing", "sales"], ["sales", "billing", "sales"]),
        (["Top up", "top_up ", "Top up", "fee"], "choice", ["fee", "Top up"], ["Top up"] * 3 + ["fee"]),
        (["10", "2.0", "2", "-1"], "choice", ["-1", "2", "10"], ["10", "2", "2", "-1"]),
        (["1", "0"], "choice", ["0", "1"], ["1", "0"]),
        (["TRUE", "no", "1"], "noul", ["no", "yes"], ["yes", "no", "yes"]),
        (["yes", "no", "maybe"], "choice", ["maybe", "no", "yes"], ["yes", "no", "maybe"]),
    ],
)
def test_a_column_becomes_a_question(labels, kind, options, meant):
    questions, rows = read(column(*labels))
    assert questions == {"label": (kind, options)}
    assert [label for _, label in rows] == meant


def test_merged_spellings_are_named(caplog):
    read(column("Fee", "fee", "other"))
    assert "'Fee' and 'fee' count as one label" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (column("fee", "Fee", ""), "every label in 'label' is 'fee'"),
        (column("yes", "true"), "a question needs two answers"),
        (column("", ""), "has no labelled row; fill in 'label'"),
        (column("fee", "#N/A"), "line 3: '#N/A' in 'label' is not one label"),
        (column(*range(1001)), "over 1,000 different values"),
        (column("billing", "shipping", "Billing."), "'Billing.' and 'billing' in 'label' differ only in punctuation"),
        (column("yes", "no", "yes?"), r"'yes' and 'yes\?' in 'label' differ only in punctuation"),
        ([["text", "team", "city"], ["Hello", "a", "b"]], "give --label-column"),
    ],
)
def test_a_column_that_makes_no_question_is_refused(table, message):
    with pytest.raises(AdjudgeError, match=message):
        read(table)


def test_label_columns_are_found_or_named():
    assert list(read(column("a", "b", header=("utterance", "Intent")))[0]) == ["Intent"]
    table = [["id", "text", "label", "urgent"], [1, "One", "a", "yes"], [2, "Two", "b", "no"]]
    assert list(read(table)[0]) == ["label"]
    assert read(table, label_columns=["URGENT", "label"])[1] == [("One", "yes", "a"), ("Two", "no", "b")]
    with pytest.raises(AdjudgeError, match="has no column 'team'"):
        read(table, label_columns=["team"])


def test_a_label_column_picks_among_given_questions():
    questions = parse_questions(QUESTIONS)
    table = [["text", "queue", "refund"], ["One", "shipping", "yes"]]
    assert read(table, questions=questions[:1], label_columns=["queue"])[1] == [("One", "shipping")]
    assert read(table, questions=questions, label_columns=["refund"])[1] == [("One", "yes")]
    with pytest.raises(AdjudgeError, match="none of the questions"):
        read(table, questions=questions, label_columns=["queue"])


@pytest.mark.parametrize("order", [1, -1])
def test_corrections_win_and_suggestions_are_no_labels(order, caplog):
    first = [["note", "label"], ["-5 charged", "a"], ["Two", "b"], ["Three", "b"]]
    header = ["note", "label", "label_suggested", "label_probability", "error"]
    review = [header, ["'-5 charged", "b", "a", 0.5, ""], ["Three", "", "a", 0.6, ""], ["Four", "c", "a", 0.7, ""]]
    assert read(*[first, review][::order])[1] == [("Two", "b"), ("Three", "b"), ("-5 charged", "b"), ("Four", "c")]
    assert "corrects the labels of earlier rows: 1" in caplog.text and "adds labels to 'label': 'c'" in caplog.text


def test_the_answers_of_batch_do_not_become_labels_silently(caplog):
    read([["text", "label", "label_probability"], ["One", "a", 0.5], ["Two", "b", 0.5]])
    assert "looks like the answers of `adjudge batch`" in caplog.text


def test_a_row_without_text_is_left_out():
    found = read_examples(open_labelled([write("in.csv", [*column("a", "b"), ["", "a"]])]))
    assert (len(found.rows), found.errors) == (2, ["line 4: its text is empty"])
    assert found.tables[0].files == [Path("in.csv")]
