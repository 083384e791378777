import datetime
import decimal
import json
import math
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import adjudge
from adjudge.cli import tables
from adjudge.tasks.decide.decider import Decider
from tests.support.commands import COMMAND
from tests.support.decoders import random_decider, random_decoder
from tests.tables.helpers import (
    ADDED,
    QUESTIONS,
    TICKETS,
    added,
    as_csv,
    example_texts,
    expected_cells,
    read_rows,
    write,
)

FORMATS = ["csv", "tsv", "jsonl", "parquet", "xlsx"]


def save(suffix, rows):
    """With each format's own library, like `load`."""
    path, objects = Path(f"in.{suffix}"), [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(objects), path)
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif suffix == "jsonl":
        write(path, "".join(json.dumps(each) + "\n" for each in objects))
    else:
        write(path, as_csv(rows, delimiter="," if suffix == "csv" else "\t"))
    return path


def load(suffix):
    path = Path(f"out.{suffix}")
    if suffix == "parquet":
        return pq.read_table(path).to_pylist()
    if suffix == "xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    if suffix == "jsonl":
        return list(map(json.loads, path.read_text("utf-8").splitlines()))
    return read_rows(path, delimiter="," if suffix == "csv" else "\t")


@pytest.mark.parametrize(("source", "target"), list(product(FORMATS, FORMATS)))
def test_every_format_in_and_out_keeps_its_columns(run, oracle, source, target):
    run("batch", save(source, TICKETS), "--output", f"out.{target}")
    rows = [{name: "" if cell is None else str(cell) for name, cell in row.items()} for row in load(target)]
    assert rows == [dict(zip(TICKETS[0], row, strict=True)) | expected_cells(oracle, row[1]) for row in TICKETS[1:]]
    assert list(rows[0]) == TICKETS[0] + ADDED
    assert {path.name for path in Path().iterdir()} == {f"in.{source}", f"out.{target}", "questions.json"}


def test_parquet_keeps_its_types(run):
    table = pa.table(
        {
            "text": pa.array(["Late", "Lost"]).dictionary_encode(),
            "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.10"), None],
            "small": pa.array([1, 2], pa.int8()),
            "nested": [{"a": [1]}, None],
            "raw": [b"\xff", b""],
        }
    )
    pq.write_table(table, "in.parquet")
    for suffix in FORMATS:
        run("batch", "in.parquet", "--output", f"out.{suffix}")
    assert pq.read_table("out.parquet").select(table.column_names).equals(pq.read_table("in.parquet"))
    assert load("csv")[0]["price"] == "1.10" and ".123456789" in load("csv")[0]["at"]


def test_json_lines_keep_their_values_and_gaps(run, oracle):
    objects = [{"state": {"a": [1]}, "n": 2**70, "x": None, "m": 1}, {"m": "one", "state": "Late", "f": 1.5}]
    write("in.jsonl", "\n".join(map(json.dumps, objects)))
    for suffix in FORMATS:
        run("batch", "in.jsonl", "--output", f"out.{suffix}")
    assert [{name: row[name] for name in row.keys() - ADDED} for row in load("jsonl")] == objects
    assert added(load("csv")[0]) == expected_cells(oracle, {"a": [1]})
    assert load("parquet")[0]["n"] == load("xlsx")[0]["n"] == str(2**70)


def test_json_numbers_and_broken_lines_pass_through_as_typed(run):
    numbers = {"huge": "1e400", "long": "0.10000000000000000001", "price": "1.10", "nested": '[1.50, {"a": 1E2}]'}
    whole = '{"text": "Late", ' + ", ".join(f'"{name}": {number}' for name, number in numbers.items())
    broken = '{"text": "Lost",}'
    write("in.jsonl", f"{whole}}}\n{broken}\n")
    for suffix in FORMATS:
        run("batch", "in.jsonl", "--output", f"out.{suffix}", status=1)
        first, second = load(suffix)
        assert second["adjudge_unread"] == broken
        if suffix != "jsonl":
            binary = {"price": 1.1} if suffix in ("parquet", "xlsx") else {}
            assert {name: first[name] for name in numbers} == numbers | binary
    assert Path("out.jsonl").read_text().startswith(whole)


def test_floats_that_json_lacks_are_written_as_json(run):
    run("batch", save("parquet", [["text", "a", "b"], ["Late", math.nan, math.inf]]), "--output", "out.jsonl")
    assert list(load("jsonl")[0].values())[:3] == ["Late", None, "inf"]


def test_a_workbook_keeps_dates_and_numbers_and_names_a_formula_without_a_result(run):
    row = ["Late", datetime.datetime(2026, 3, 1, 9, 30), 1.5, True]
    done = run("batch", save("xlsx", [["text", "at", "n", "ok", "sum"], [*row, "=1+1"]]), "--output", "out.xlsx")
    assert list(load("xlsx")[0].values())[:5] == [*row, None]
    assert "row 2: it has a formula without a saved result" in done.stderr


def test_text_like_a_formula_stays_text(run):
    formulas, harmless = ["=1+1", "+SUM(A1)", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-5", "+1.5", "-1,5", "a=b", "#N/A"]
    write("questions.json", {"q": {"type": "choice", "criteria": ["=2+2"]}})
    write("in.csv", [["text", "=title"], *([text, text] for text in formulas + harmless)])
    for suffix in "csv", "xlsx":
        run("batch", "in.csv", "--output", f"out.{suffix}")
    assert [row["'=title"] for row in load("csv")] == [f"'{text}" for text in formulas] + harmless
    assert {row["q"] for row in load("csv")} == {"'=2+2"}
    assert [row["=title"] for row in load("xlsx")] == formulas + harmless
    assert {cell.data_type for row in openpyxl.load_workbook("out.xlsx").active for cell in row} == {"s", "n"}


def test_what_excel_cannot_hold_is_escaped_or_reported(run):
    run("batch", write("in.csv", [["text", "note"], ["a\x0bb", ""], ["Late", "x" * 40_000]]), "--output", "out.xlsx")
    assert [bool(row["error"]) for row in load("xlsx")] == [False, True]
    run("batch", Path("out.xlsx").rename("in.xlsx"))
    assert load("csv")[0]["text"] == "a\x0bb"


def test_taken_names_keep_their_input(run, oracle):
    done = run("batch", write("in.csv", [["text", "Team", "error"], ["Late", "mine", "E1"]]))
    (row,) = load("csv")
    assert (row["Team"], row["error"], row["adjudge_error"]) == ("mine", "E1", "")
    assert row["adjudge_team"] == expected_cells(oracle, "Late")["team"] and "'adjudge_team'" in done.stderr


def test_repeated_and_blank_names_lose_no_cell(run):
    run("batch", write("in.csv", "text,a,a,,a_2\nLate,1,2,3,4\n"), "--output", "out.jsonl")
    assert list(load("jsonl")[0].values())[:5] == ["Late", "1", "2", "3", "4"]


def test_several_text_columns_become_an_object(run, oracle):
    run("batch", write("in.csv", TICKETS), "--text-column", "city", "--text-column", "text")
    assert [added(row) for row in load("csv")] == [
        expected_cells(oracle, {"city": city, "text": text}) for _, text, city in TICKETS[1:]
    ]


def test_rows_run_by_length_and_return_in_order(run, oracle, monkeypatch):
    groups, submit = [], Decider.submit
    monkeypatch.setattr(Decider, "submit", lambda *all_: (groups.append([d.tokens for d in all_[1:]]), submit(*all_)))
    run("batch", write("in.csv", [["text"], *([text] for text in example_texts())]))
    assert len(groups) > 2 and all(len(set(group)) > 1 and group == sorted(group) for group in groups[:-1])
    assert [added(row) for row in load("csv")] == [expected_cells(oracle, text) for text in example_texts()]


@pytest.mark.parametrize("make", [random_decoder, random_decider])
def test_a_language_model_decides_a_table(run, tmp_path, make):
    run("batch", write("in.csv", TICKETS), model=(folder := make(tmp_path / "decoder")))
    with adjudge.load(folder, device="cpu", threads=1, decimals=17) as model:
        assert [added(row) for row in load("csv")] == [expected_cells(model, row[1]) for row in TICKETS[1:]]


def test_windows_and_cuts_are_reported(run):
    write("in.csv", [["text"], ["Late"], ["my parcel is late " * 300]])
    assert "1 read in windows" in run("batch", "in.csv", "--long", "windows").stderr
    assert [int(row["windows"]) > 1 for row in load("csv")] == [False, True]
    assert "1 truncated" in run("batch", "in.csv", "--allow-truncation").stderr
    assert [int(row["tokens_cut"]) > 0 for row in load("csv")] == [False, True]


def test_a_dry_run_counts_and_writes_nothing(run, oracle):
    write("in.csv", [["id", "text"], [1, "Late"], [2, "word " * 900], [3, ""], [4, "Lost again"]])
    found = json.loads(run("batch", "in.csv", "--dry-run", "--json").stdout)
    assert (found["rows"], found["over_budget"], found["unreadable"]) == (4, 1, 1) and found["seconds"] > 0
    assert found["tokens"] == sum(oracle.decide(text, QUESTIONS).usage.input_tokens for text in ("Late", "Lost again"))
    assert all(part in run("batch", "in.csv", "--dry-run").stdout for part in ("Expected time", "line 3: question"))
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("command", ["batch", "evaluate", "calibrate"])
def test_the_input_is_never_overwritten(run, command, link):
    before = write("in.csv", TICKETS).read_bytes()
    if link:
        link("in.csv", "out.csv")
    assert "never overwritten" in run(command, "in.csv", "--output", "out.csv" if link else "./in.csv", status=2).stderr
    assert Path("in.csv").read_bytes() == before


def test_a_fault_of_the_questions_fails_before_any_row(run):
    write("in.csv", TICKETS)
    for questions, cause in [
        ({}, "no question"),
        ({"q": {"type": "bool"}}, "questions.json: question 'q'"),
        ({"q": {"type": "noul", "instructions": "word " * 400}}, "--head-max-len"),
    ]:
        write("questions.json", questions)
        assert cause in run("batch", "in.csv", status=1).stderr
    assert not list(Path().glob("out*"))
    write("questions.json", {"state": "ignored", "questions": QUESTIONS})
    run("batch", "in.csv")


def test_progress_estimates_from_this_runs_rows(monkeypatch, capsys):
    monkeypatch.setattr("adjudge.tables.progress.time", type("Clock", (), {"monotonic": iter([0, 5, 20]).__next__}))
    with tables.progress() as show:
        for done in 1000, 1010, 1100:
            show(done, 4100)
    assert capsys.readouterr().err == "1,100 of 4,100 rows (27%), 5.0 a second, about 10 min left\n"


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda _: None)
    assert "extra `tables`" in run("batch", "in.csv", status=1).stderr


@pytest.mark.verify
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_the_same_at_ten_times_the_rows(smallest, tmp_path):
    questions = write(tmp_path / "questions.json", {"q": {"type": "choice", "criteria": ["a", "b"]}})
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [COMMAND[0], "-c", f"{report}; from adjudge.cli import main; main()", "batch", smallest, "in.csv"]
    peaks = []
    for count in 50_000, 500_000:
        write(tmp_path / "in.csv", "id,text\n" + "".join(f"{i:07},late {i % 997} {i // 997}\n" for i in range(count)))
        flags = ["--questions", questions, "--output", "out.csv", "--device", "cpu", "--threads", "1"]
        status = subprocess.check_output([*command, *flags], cwd=tmp_path, text=True)
        peaks.append(int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        assert (tmp_path / "out.csv").read_bytes().count(b"\n") == count + 1
    print("peak MiB:", peaks)
    assert peaks[1] - peaks[0] < 3  # under 8 bytes for each added row
