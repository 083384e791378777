"""Files that are easy to misread. These tests drive the reader alone, without a model."""

import json
import random
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pytest

from adjudge.decisions.stored import read_questions
from adjudge.errors import FileError, RequestError
from adjudge.tables.inputs import Inputs
from adjudge.tables.labels import read_labels
from tests.tables.helpers import QUESTIONS, as_csv, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("questions.json", QUESTIONS)


def opened(path, *columns, **options):
    return Inputs(Path(path), Path("questions.json"), columns, **options)


def states(path, *columns, **options):
    """Returns what the model would read of each row, or the row's error after a "!"."""
    inputs, found = opened(path, *columns, **options), []
    for record in inputs.table.records():
        try:
            found.append(inputs.state(record))
        except RequestError as error:
            found.append(f"!{error}")
    return found


def failed(found):
    return [index for index, state in enumerate(found) if str(state).startswith("!")]


def workbook(rows, cells=(), calculated=True):
    """`cells` gives the XML of some cells by their place, since openpyxl cannot save a formula's result."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = None if calculated else True
    for row in rows:
        book.active.append(row)
    book.save("draft.xlsx")
    with zipfile.ZipFile("draft.xlsx") as draft, zipfile.ZipFile("in.xlsx", "w") as final:
        for name in draft.namelist():
            part = draft.read(name).decode()
            for place, xml in dict(cells).items():
                part = re.sub(f'<c r="{place}".*?</c>', f'<c r="{place}" {xml}</c>', part)
            final.writestr(name, part)
    return "in.xlsx"


WESTERN = ["Café", "£5 back", "naïve", "Il pacco è rotto", "Größe", "¿Dónde está?", "It’s €20", "Þórður", "½ price"]


@pytest.mark.parametrize("plain_rows", [0, 30_000])
def test_windows_text_is_read_and_its_encoding_named(caplog, plain_rows):
    for text in WESTERN[: 1 if plain_rows else None]:
        caplog.clear()
        table = write("in.csv", as_csv([["id", "text"], *[[1, "Late"]] * plain_rows, [2, text]]).encode("cp1252"))
        assert states(table)[-1] == text
        assert "read as cp1252" in caplog.text and text[-3:] in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_is_read_without_a_word(caplog, encoding):
    for text in "Late", "Café", "Где посылка? " * 20, "返金 ✅", '<meta charset="windows-1252">é':
        assert states(write("in.csv", as_csv([["id", "text"], [1, text]]).encode(encoding))) == [text]
        assert states(write("in.jsonl", json.dumps({"text": text}, ensure_ascii=False).encode(encoding))) == [text]
    assert not caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Proszę o zwrot pieniędzy"),
        ("cp1254", "Paramı iade edin"),
        ("mac_roman", "Ça coûte très cher"),
    ],
)
def test_another_encoding_is_never_garbled_in_silence(caplog, encoding, text):
    table = write("in.csv", f"id,text\n1,{text}\n".encode(encoding))
    assert "--encoding" in states(table)[0] + caplog.text
    caplog.clear()
    assert states(table, encoding=encoding) == [text] and not caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Где моя посылка?"),
        ("gbk", "我的包裹在哪里"),
        ("cp932", "返金してください。"),
        ("cp1253", "Πού είναι το δέμα"),
    ],
)
def test_another_script_is_refused_and_not_answered(encoding, text):
    table = write("in.csv", f"id,text\n1,{text}\n".encode(encoding))
    with suppress(FileError):
        assert "--encoding" in states(table)[0]  # the row fails, or else the whole file
    assert states(table, encoding=encoding) == [text]


@pytest.mark.parametrize("text", ["Päättäjäää", "Late ————— again ……………", "«é» – “ça”"])
def test_western_text_with_many_marks_is_no_other_script(text):
    assert states(write("in.csv", f"id,text\n1,{text}\n".encode("cp1252"))) == [text]


def test_settings_beside_the_questions_of_a_file_are_not_ignored_in_silence(caplog):
    path = Path("request.json")
    path.write_text(json.dumps({"state": "x", "min_confidence": 0.9, "questions": {"q": {"type": "noul"}}}))
    assert [question.id for question in read_questions(path)] == ["q"]
    assert "min_confidence" in caplog.text and "state" not in caplog.text


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 1, 2), (1, 0, 2)])
def test_stray_quotes_in_a_tsv_swallow_no_row(caplog, order):
    texts = ['"Broken, he said', "It crashes", 'Mine is 27"', "Fine"]
    rows = [("id", "text", "city"), *((str(number), text, "Bern") for number, text in enumerate(texts))]
    assert states(write("in.tsv", "".join("\t".join(row[i] for i in order) + "\n" for row in rows))) == texts
    assert "line 2: a quote" in caplog.text


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"Broken\n2,Late, again\n3,Mine is 27"\n4,Fine\n',
        'text;team\n"Broken;billing\nLate;shipping\nMine is 27";technical\n',
        'text\n"Broken\nLate\nMine is 27"\n',
    ],
)
def test_quotes_that_may_have_swallowed_rows_are_pointed_out(caplog, table):
    states(write("in.csv", table))
    assert "line 2: a quoted cell runs over lines that look like rows" in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
def test_well_quoted_text_is_read_as_written(delimiter):
    rng = random.Random(0)
    pieces = ["Dear team", "thanks", '"', ",", ";", "\t", "\n", "\n\n", " "]
    texts = ["Hi" + "".join(rng.choices(pieces, k=6)) for _ in range(300)]
    rows = [["id", "text"], *enumerate(texts)]
    assert states(write("in.csv", as_csv(rows, delimiter=delimiter))) == texts


@pytest.mark.parametrize(
    ("lines", "broken"),
    [
        ("T-2,Dear team\nplease refund me,email", [1, 2]),
        ("T-2,Dear team\n\nplease refund 2 of them\nthanks,email", [1, 2, 3]),
        ("T-2,Dear team\nplease, refund me,email", [1, 2]),
        ("T-2,Late,by\nmail, or phone", [2]),
    ],
)
def test_the_pieces_of_a_row_fail(lines, broken):
    found = states(write("in.csv", f"id,text,channel\nT-1,Late,email\n{lines}\nT-3,Lost,chat\n"))
    assert failed(found) == broken and "line break" in found[broken[0]] and found[-1] == "Lost"


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        ("text,team\nLate,shipping\nDear team\nrefund me,billing\n", "line 3: it has fewer cells"),
        ("id,text,city\n1,Late\n2,Lost\n3,Wet,Bern\n", "line 2 and 1 more: it has fewer cells"),
        ("id,text\n1,Late\n2,Dear team\nplease, refund me\n", "line 4: it does not start like the other rows"),
        ("id,text,city\n1,Late,Bern\n2,Lost, again,\n3,Wet,\n", "line 3: it has more cells"),
        ("|id|text|\n|---|---|\n|1|Late|\n", "line 2: its text looks like a missing value"),
        ("text,amount\nLate,1\nTotal,1\n", "line 3: it looks like a row of totals"),
        ("id,text\n1,#N/A\n2,NaN\n3,#DIV/0!\n4,Late\n", "line 2 and 2 more: its text looks like a missing value"),
    ],
)
def test_a_doubtful_row_is_answered_with_a_warning(caplog, table, warning):
    assert not failed(states(write("in.csv", table))) and warning in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("first", ["id", None])
@pytest.mark.parametrize("place", [0, 2])
def test_a_row_that_holds_usual_names_is_no_header(suffix, first, place):
    rows = [[number if first else f"T{number}", f"Parcel {number}", "email", "other"] for number in range(4)]
    rows[place][2:] = "text", "refund"
    rows = [[first, "comment", "channel", "kind"], *rows]
    table = write("in.csv", rows) if suffix == "csv" else workbook(rows)
    with pytest.raises(FileError, match="give --text-column"):
        opened(table)
    with pytest.raises(FileError, match=f"no column 'text'.* {place + 2} is the header"):
        opened(table, "text")
    assert states(table, "comment") == [f"Parcel {number}" for number in range(4)]


def test_details_of_an_export_may_be_as_wide_as_the_table_above_an_empty_row():
    rows = [["Exported by", "Support"], [], ["text", "team"], ["Late", "shipping"]]
    assert states(write("in.csv", rows)) == states(workbook(rows)) == ["Late"]


def test_joined_tables_must_agree_on_the_order_of_their_columns():
    for save in workbook, lambda rows: write("in.csv", rows):
        assert states(save([["text", "city"], ["Late", "Bern"], ["Text", "City "], ["Lost", "Rome"]])) == [
            "Late",
            "Lost",
        ]
        with pytest.raises(FileError, match="3: the header is repeated in another order"):
            opened(save([["text", "city"], ["Late", "Bern"], ["city", "text"], ["Rome", "Lost"]]))


def test_spaces_after_commas_are_dropped_also_where_a_quoted_cell_has_none():
    assert states(write("in.csv", 'id, text\n1,"Late, again"\n2, Lost\n3, Wet\n')) == ["Late, again", "Lost", "Wet"]


@pytest.mark.parametrize(
    ("xml", "calculated", "expected"),
    [
        ('t="str"><f>TRIM(D2)</f><v>Late</v>', True, "Late"),
        ("><f>1-1</f><v>0</v>", True, "0"),
        ('t="str"><f>TRIM(D2)</f><v></v>', True, "!its text is empty"),
        ("><f>TRIM(D2)</f><v/>", True, "!cell B2 holds a formula without a saved result"),
        ("><f>TRIM(D2)</f>", True, "!cell B2 holds a formula without a saved result"),
        ("><f>TRIM(D2)</f><v>0</v>", False, "!cell B2 holds a formula without a saved result"),
        ('t="e"><f>NA()</f><v>#N/A</v>', True, "!cell B2 holds the error #N/A"),
        ('t="e"><v>#REF!</v>', True, "!cell B2 holds the error #REF!"),
    ],
)
def test_a_formula_gives_its_result_and_never_its_source(xml, calculated, expected):
    table = workbook([["id", "text", "other"], [1, "x", "Lost"]], {"B2": xml}, calculated)
    assert states(table)[0].startswith(expected)
    assert states(table, "other") == ["Lost"]
    assert not any("(" in str(cell) for record in opened(table).table.records() for cell in record.cells)


def test_a_label_without_a_result_fails_its_row_and_formulas_filled_down_are_no_rows():
    rows = [["text", "refund"], ["Late", "no"], ["Lost", "=B2"], ["Wet", "#N/A"], ["x", "x"]]
    empty = 't="str"><f>T(0)</f><v></v>'
    found = read_labels(opened(workbook(rows, {"A5": empty, "B5": empty})))
    assert [(row.record.error or "")[:7] for row in found] == ["", "cell B3", "cell B4"]
    assert len(states("in.xlsx")) == 3


def test_the_sheet_is_named_when_others_are_passed_over(caplog):
    book = openpyxl.load_workbook(workbook([["text"], ["Late"]]))
    book.create_sheet("June").append(["comment"])
    book.save("in.xlsx")
    assert states("in.xlsx") == ["Late"] and "the sheet 'Sheet' of 'Sheet', 'June'" in caplog.text


def test_values_that_stand_for_no_text_fail(caplog):
    values = ["NaN", "null", "[]", "{}", '[""]', '{"a": null}', "false", "true", "-Infinity", r'"\u200b\u0000"']
    table = write("in.jsonl", "".join(f'{{"text": {value}}}\n' for value in [*values, "0"]))
    assert failed(states(table)) == list(range(len(values))) and "its text is a number" in caplog.text
    assert failed(states(workbook([["id", "text"], [1, False]]))) == [0]
    table = write("in.jsonl", '{"text": NaN, "paid": false}')
    assert states(table, "text", "paid") == [{"text": "", "paid": "false"}]


def test_labels_that_are_missing_or_may_count_from_one_are_pointed_out(caplog):
    lines = ['{"text": "a", "urgency": 1.00, "refund": NaN}', '{"text": "b", "urgency": 2e0, "refund": true}']
    found = read_labels(opened(write("in.jsonl", "\n".join(lines))))
    assert [list(row.labels.values()) for row in found] == [[1], [2, 1]]
    assert "1 of 2 rows have no label for 'refund'" in caplog.text and "1 is read as 'this week'" in caplog.text
