"""Reading the right answers from a table. A label column is named after its question."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from adjudge.decisions.questions import Question, option_names
from adjudge.errors import FileError, quote
from adjudge.tables.cells import cell_text, is_blank, narrowed
from adjudge.tables.formats.delimited import unguarded
from adjudge.tables.inputs import Inputs
from adjudge.tables.table import Record, Table, listed, loose, matches

# With the words that spreadsheets in some other languages save for a boolean.
_TRUTH = {
    **dict.fromkeys(("no", "n", "false", "f", "0", "nein", "falsch", "non", "faux", "falso", "onwaar"), False),
    **dict.fromkeys(("yes", "y", "true", "t", "1", "ja", "wahr", "oui", "vrai", "verdadero", "vero", "waar"), True),
}
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")  # a column of integers with a gap is often saved as floats

log = logging.getLogger("adjudge")


class Labelled(NamedTuple):
    record: Record
    labels: dict[Question, int]  # the index of the right option, for each question whose cell is filled


def read_labels(inputs: Inputs, unknown: dict[Question, list[str]] | None = None) -> list[Labelled]:
    """With `unknown`, a choice's label that is no option is added there, and numbered on from the last option."""
    table = inputs.table
    places = {each: table.find(inputs.label_columns.get(each.id, each.id)) for each in inputs.questions}
    columns = {question: index for question, index in places.items() if index is not None}
    clash = next((each for each, index in columns.items() if index in inputs.text_columns.values()), None)
    if clash:
        raise FileError(
            f"the column {quote(clash.id)} holds labels, so the model must not read it; change --text-column"
        )
    missing = [question.id for question in inputs.questions if question not in columns]
    if not columns:
        problem = f"{table.path} has no column of labels, only {listed(table.columns)}"
        raise FileError(f"{problem}; name one after each question: {listed(missing)}, or give --label-column")
    _warn_of_predictions(table, columns.values())
    rows, total = [], 0
    for record in table.records():
        labels, total = {}, total + 1
        faults = [record.faults[index] for index in columns.values() if index in record.faults]
        if faults and not record.error:
            record = record._replace(error=faults[0])
        for question, index in columns.items():
            if not record.error and not is_blank(cell := record.cells[index]):
                label = _option(question, cell)
                if label is None and unknown is not None and question.type == "choice":
                    label = _extra_label(question, label_text(cell), unknown.setdefault(question, []))
                if label is None:
                    raise FileError(f"{table.path}, {table.place(record)}: {_unknown(question, cell)}")
                labels[question] = label
        if labels or record.error:
            rows.append(Labelled(record, labels))
    if not any(row.labels for row in rows):
        if rows:
            raise FileError(f"{table.path} has no usable label; {table.place(rows[0].record)}: {rows[0].record.error}")
        raise FileError(f"{table.path} has no labelled row; fill in {listed([question.id for question in columns])}")
    unlabelled = [each.id for each in inputs.questions if not any(each in row.labels for row in rows)]
    if unlabelled:
        log.warning("%s has no labels for %s, which is left out", table.path, listed(unlabelled))
    readable = total - sum(row.record.error is not None for row in rows)
    for question, index in columns.items():
        _warn_of_labels(table, question, [row.record.cells[index] for row in rows if question in row.labels], readable)
    return rows


def label_text(cell: Any) -> str:
    """Return a label as its author meant it: a whole number has no decimals, and a formula's guard is dropped."""
    value = unguarded(cell_text(narrowed(cell)).strip())
    whole = _WHOLE.fullmatch(value)
    return whole[1] if whole else value


def truth(text: str) -> bool | None:
    return _TRUTH.get(loose(text))


def _warn_of_predictions(table: Table, columns: Iterable[int]) -> None:
    """`batch` puts the probability of an answer right after it."""
    for index in columns:
        name = table.columns[index]
        if matches(f"{name}_probability", table.columns[index + 1 : index + 2]):
            log.warning(
                "%s: %s looks like the answers of `adjudge batch`, and each counts as a label; "
                "empty those that nobody checked, or correct a file of `batch --review` instead",
                table.path,
                quote(name),
            )


def _warn_of_labels(table: Table, question: Question, cells: list[Any], rows: int) -> None:
    """`cells` are those that hold a label. Merged cells and a misspelled JSON key both look like gaps."""
    name = quote(question.id)
    if 0 < len(cells) < rows:
        log.warning(
            "%s: %d of %d rows have no label for %s, and do not count", table.path, rows - len(cells), rows, name
        )
    if _takes_numbers(question):
        names = option_names(question)
        numbers = {_option(question, cell) for cell in cells if not matches(cell_text(cell), names)}
        if numbers and 0 not in numbers:
            advice = "if they count from 1, write the levels' texts instead"
            log.warning("%s: no label for %s is 0, and 1 is read as %s; %s", table.path, name, quote(names[1]), advice)


def _option(question: Question, cell: Any) -> int | None:
    """Return the index of the option that a cell names, or None unless it names exactly one."""
    text, names = cell_text(cell).strip(), option_names(question)
    plain = label_text(cell)
    if question.type == "noul":
        found = matches(text, [option.label for option in question.options]) or _by_truth(plain, names)
    else:
        found = matches(text, names) or matches(plain, names)
        if question.type == "choice":
            found = found or _by_truth(plain, names)
        elif _takes_numbers(question):
            found = found or matches(plain, [option.key for option in question.options])
    return found[0] if len(found) == 1 else None


def _extra_label(question: Question, text: str, extras: list[str]) -> int | None:
    """Return None for a text that fits several options, or once there are more extras than options."""
    if not matches(text, extras):
        if matches(text, option_names(question)) or len(extras) >= len(question.options):
            return None
        extras.append(text)
    return len(question.options) + matches(text, extras)[0]


def _by_truth(text: str, names: Sequence[str]) -> list[int]:
    truths = list(map(truth, names))
    return [] if None in truths else [i for i, each in enumerate(truths) if each is truth(text)]


def _takes_numbers(question: Question) -> bool:
    """Where levels have numbers of their own, as in "1 star", one counted from 0 would be misread."""
    return question.type == "score" and not any(re.match(r"\s*-?\d", name) for name in option_names(question))


def _unknown(question: Question, cell: Any) -> str:
    numbers = f", or a number from 0 to {len(question.options) - 1}" if _takes_numbers(question) else ""
    problem = f"{quote(cell_text(cell))} is not one answer to {quote(question.id)}"
    return f"{problem}; use {listed(option_names(question))}{numbers}, or leave the cell empty"
