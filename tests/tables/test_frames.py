import runpy
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pytest

import adjudge
from tests.tables.helpers import ADDED, EXAMPLES, QUESTIONS, example_texts, expected_cells, read_rows

TEXTS = example_texts()[:5]
CONTENT = {"id": [5, 4, 3, 2, 1, 0], "body": [*TEXTS[:2], None, *TEXTS[2:]], "note": list("abcdef")}
LIBRARIES = ["pyarrow", pytest.param("pandas", marks=pytest.mark.full), pytest.param("polars", marks=pytest.mark.full)]


@pytest.fixture(scope="module")
def model(smallest):
    with adjudge.load(smallest, device="cpu", threads=1) as model:
        yield model


def made(library, content):
    return pa.table(content) if library == "pyarrow" else __import__(library).DataFrame(content)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_gets_the_columns_of_batch(library, model, oracle, caplog):
    frame, steps = made(library, CONTENT), []
    decided = model.decide_frame(frame, QUESTIONS, text="body", progress=lambda *step: steps.append(step))
    table = pa.table(decided)
    assert type(decided) is type(frame) and table.column_names == [*CONTENT, *ADDED] and frame.shape == (6, 3)
    assert table.select(list(CONTENT)).to_pydict() == CONTENT and steps[-1] == (6, 6)
    rows = table.select(ADDED).to_pylist()
    assert rows.pop(2) == dict.fromkeys(ADDED) | {"error": "row 2: its text is empty"}
    assert "1 of 6 rows could not be answered" in caplog.text
    for row, text in zip(rows, TEXTS, strict=True):
        assert {name: "" if cell is None else str(cell) for name, cell in row.items()} == expected_cells(oracle, text)
    assert model.decide_frame(frame[:0], QUESTIONS).shape == (0, len(CONTENT) + len(ADDED))


@pytest.mark.full
def test_pandas_keeps_its_index_and_its_types(smallest):
    import pandas as pd

    index = pd.MultiIndex.from_tuples([("b", 1), ("a", 1), ("b", 1)], names=["shop", "day"])
    frame = pd.DataFrame({0: pd.array([TEXTS[0], pd.NA, TEXTS[1]]), "team": pd.Categorical(list("xyx"))}, index)
    with adjudge.load(smallest, device="cpu", allow_truncation=True) as model:
        decided = model.decide_frame(frame, QUESTIONS, text=0)
        teams = [model.decide(text, QUESTIONS).answers["team"].choice for text in TEXTS[:2]]
    pd.testing.assert_frame_equal(decided.iloc[:, :2], frame, check_column_type=False)
    assert decided["adjudge_team"].tolist() == [teams[0], pd.NA, teams[1]]
    assert decided["tokens_cut"].tolist() == [0, pd.NA, 0]


@pytest.mark.full
def test_a_conversation_that_pandas_holds_as_an_array(model):
    frame = pa.table({"text": [TEXTS[:2]]}).to_pandas()
    expected = model.decide(TEXTS[:2], QUESTIONS).answers["team"].answer_confidence
    assert model.decide_frame(frame, QUESTIONS)["team_probability"].tolist() == [expected]


def test_a_class_and_several_columns(model):
    @dataclass
    class Triage:
        team: Literal["billing", "shipping"]

    decided = model.decide_frame(pa.table(CONTENT), Triage, text=["body", "note"]).to_pylist()[0]
    answer = model.decide({"body": TEXTS[0], "note": "a"}, Triage).answers["team"]
    assert (decided["team"], decided["team_probability"]) == (answer.choice, answer.answer_confidence)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (TEXTS, {}, "takes a pandas, polars or pyarrow table that is in memory, not 'list'"),
        (pa.table(CONTENT), {"text": "subject"}, "the frame has no column 'subject'; it has 'id', 'body', 'note'"),
        (pa.table({"a": ["x"], "b": ["y"]}), {}, "is the text; give text="),
        (pa.table([["x"], ["y"]], ["text", "text"]), {}, "have one name"),
    ],
)
def test_what_cannot_be_read_is_refused(model, frame, options, message):
    with pytest.raises(adjudge.RequestError, match=message):
        model.decide_frame(frame, QUESTIONS, **options)


@pytest.mark.full
def test_the_example(smallest, oracle, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["data_frame.py", str(smallest)])
    questions = runpy.run_path(str(EXAMPLES.parent / "data_frame.py"))["QUESTIONS"]
    answers = {
        row["text"]: oracle.decide(row["text"], questions).answers["team"] for row in read_rows(EXAMPLES / "new.csv")
    }
    counts, least_sure = capsys.readouterr().out.split("\n\n")
    teams = Counter(answer.choice for answer in answers.values())
    assert dict(map(str.split, counts.splitlines()[1:])) == {team: str(count) for team, count in teams.items()}
    assert min(answers, key=lambda text: answers[text].answer_confidence) in least_sure
