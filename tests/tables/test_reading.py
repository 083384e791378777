"""A table as people really save it gives the clean table's answers, or a message that names the cause."""

import json
from pathlib import Path

import openpyxl
import pytest

from adjudge.tables.inputs import Inputs
from tests.tables.helpers import TICKETS, added, as_csv, expected_cells, read_rows, write

HEADER, *ROWS = TICKETS
CLEAN = as_csv(TICKETS)
SAVED = {
    "clean": CLEAN,
    "semicolons": as_csv(TICKETS, delimiter=";"),
    "tabs": as_csv(TICKETS, delimiter="\t"),
    "pipes": as_csv(TICKETS, delimiter="|"),
    "all quoted": as_csv(TICKETS, quoting=1),
    "a sep line": "sep=;\r\n" + as_csv(TICKETS, delimiter=";"),
    "a sep line with a rare delimiter": "\ufeffsep=~\n" + as_csv(TICKETS, delimiter="~"),
    "a BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": as_csv(TICKETS, delimiter="\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": as_csv(TICKETS, delimiter=";").encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a title": "Tickets, March\n\n" + CLEAN,
    "a padded title": "Tickets;;\nExported;2026-03-01;\n;;\n" + as_csv(TICKETS, delimiter=";"),
    "a title that is a column's name": "Text\n" + CLEAN,
    "empty rows": as_csv([[], HEADER, [], ROWS[0], ["", " ", ""], *ROWS[1:], [], []]),
    "another case and stray spaces": as_csv([[" ID", " TEXT\xa0", "City "], *ROWS]),
    "a trailing delimiter": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "short rows": as_csv([HEADER, *(row if row[2] else row[:2] for row in ROWS)]),
    "two files joined": as_csv(TICKETS[:3]) + "\ufeff" + as_csv([HEADER, *ROWS[2:]]),
}


def check(oracle):
    rows = read_rows("out.csv")
    assert [added(row) for row in rows] == [expected_cells(oracle, text) for _, text, _ in ROWS]
    assert [(first, city) for first, _, city, *_ in map(dict.values, rows)] == [(row[0], row[2]) for row in ROWS]


@pytest.mark.parametrize("flags", [(), ("--text-column", "text")], ids=["found", "named"])
@pytest.mark.parametrize("way", SAVED)
def test_a_saved_table_gives_the_clean_answers(run, oracle, way, flags):
    run("batch", write("in.csv", SAVED[way]), *flags)
    check(oracle)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_with_a_cover_a_title_and_formatted_numbers(run, oracle):
    rows = [[int(first), *rest] for first, *rest in ROWS]
    book = workbook(Cover=[["Read me"]], Data=[["Tickets"], [], ["ID", " Text ", "city"], rows[0], [], *rows[1:]])
    for cell in book["Data"]["A"]:
        cell.number_format = "000"
    book.save("in.xlsx")
    run("batch", "in.xlsx")
    check(oracle)


def test_two_sheets_need_a_choice(run, oracle):
    workbook(May=TICKETS[:2], June=TICKETS).save("in.xlsx")
    assert "'May', 'June'; pick one with --sheet" in run("batch", "in.xlsx", status=1).stderr
    run("batch", "in.xlsx", "--sheet", "june")
    check(oracle)


def test_a_lone_column_needs_no_quotes(run):
    texts = ["Hello, it broke", "Thanks; bye", "Late, again, and wet", "Fine"]
    for header in "text", "Comment":
        run("batch", write("in.csv", "\n".join([header, *texts])))
        assert [row[header] for row in read_rows("out.csv")] == texts


def test_a_usual_name_among_the_data_is_not_a_header(run):
    rows = [["id", "comment", "channel"], ["1", "Late", "phone"], ["2", "Lost", "message"], ["3", "Wet", "mail"]]
    assert "which of 'id', 'comment', 'channel'" in run("batch", write("in.csv", rows), status=1).stderr


def test_spaces_after_commas_do_not_break_quotes(run):
    for cell in '"Late, again"', "Late":
        run("batch", write("in.csv", f"id, text\n1, {cell}\n2, Lost\n"))
        assert [row["text"] for row in read_rows("out.csv")] == [cell.strip('"'), "Lost"]


def test_the_model_reads_composed_accents(run):
    write("in.csv", "text\ncafe\u0301\n")
    inputs = Inputs(Path("in.csv"), Path("questions.json"))
    assert [inputs.request(record, ()).state for record in inputs.table.records()] == ["caf\xe9"]


def test_another_encoding_must_be_named(run):
    texts = ["Где моя посылка?", "Верните деньги, пожалуйста"]
    write("in.csv", as_csv([["id", "text"], *enumerate(texts)]).encode("cp1251"))
    assert "give its --encoding" in run("batch", "in.csv", status=1).stderr
    assert "is unknown" in run("batch", "in.csv", "--encoding", "rot13", status=2).stderr
    run("batch", "in.csv", "--encoding", "cp1251")
    assert [row["text"] for row in read_rows("out.csv")] == texts


def test_one_accent_in_a_long_windows_table_is_not_damage(run):
    run("batch", write("in.csv", as_csv([["id", "text"], *enumerate(["Late"] * 99), [99, "Café"]]).encode("cp1252")))
    assert read_rows("out.csv")[-1]["text"] == "Café"


def test_cells_with_line_breaks_give_one_answer_a_row(run, oracle):
    texts = ["one\ntwo", "one\u2028two\u2029three", "a\x85b\x0bc\x0cd\x1ce"]
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    for table in write("in.csv", [["id", "text"], *enumerate(texts)]), write("in.jsonl", lines):
        run("batch", table)
        assert [(row["text"], added(row)) for row in read_rows("out.csv")] == [
            (text, expected_cells(oracle, text)) for text in texts
        ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"x,caf\xff\xfe broken", "bytes that are not utf-8"),
        (b"x,cut short \xe2\x82", "bytes that are not utf-8"),
        (b"x,  ", "text is empty"),
        (b"x," + b"word " * 30_000, "use --long windows"),
        (b'x,"never closed', "quotes do not pair up"),
        (b"x,Late, again", "it has 3 cells, and the header has 2"),
    ],
    ids=["undecodable", "cut", "empty", "long", "quote", "wide"],
)
def test_one_bad_row_among_hundreds_carries_the_only_error(run, line, cause):
    write("questions.json", {"refund": {"type": "noul"}})
    lines = [b"%d,Late" % number for number in range(200)]
    done = run("batch", write("in.csv", b"\n".join(["n°,text".encode(), *lines[:70], line, *lines[70:]])), status=1)
    bad = (rows := read_rows("out.csv")).pop(70)
    assert bad["error"].startswith("line 72: ") and cause in bad["error"] and not bad["refund"]
    assert bad["error"] in done.stderr
    assert [row["n°"] for row in rows if row["refund"] and not row["error"]] == list(map(str, range(200)))


def test_bad_json_lines_fail_alone(run):
    lines = ['{"text": "a"}', '{"text": ', "[1]", '{"text": "a", "text": "b"}', r'{"text": "\ud800"}', "[" * 5000]
    run("batch", write("in.jsonl", "\n".join([*lines, "", '{"text": "b"}'])), status=1)
    assert [row["error"][:6] for row in read_rows("out.csv")] == ["", *(f"line {i}" for i in range(2, 7)), ""]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "", "is empty"),
        ("in.csv", "\n,,\n,,\n", "is empty"),
        ("in.csv", "subject,notes\na,b\n", "give --text-column"),
        ("in.csv", "ticket_id,team\n1,billing\n", "give --text-column"),
        ("in.csv", "text,Text\na,b\n", "give --text-column"),
        ("in.csv", b"PK\x03\x04abc", "is really an .xlsx"),
        ("in.jsonl", '[\n{"text":\n"a"}\n]', "is not JSON Lines"),
        ("in.xlsx", CLEAN, "cannot be read as a workbook"),
        ("in.parquet", CLEAN, "cannot be read as Parquet"),
        ("in.xls", CLEAN, "save it as .csv"),
    ],
)
def test_what_cannot_be_read_is_named_in_one_line(run, name, content, cause):
    (line,) = run("batch", write(name, content), status=1).stderr.splitlines()
    assert cause in line and name in line
    assert not list(Path().glob("out*"))


def test_a_missing_or_repeated_column_is_named(run):
    write("in.csv", "Note,note ,id\na,b,1\n")
    assert "no column 'body'; it has 'Note'" in run("batch", "in.csv", "--text-column", "body", status=1).stderr
    assert "columns 1 and 2 are both named" in run("batch", "in.csv", "--text-column", "NOTE", status=1).stderr
