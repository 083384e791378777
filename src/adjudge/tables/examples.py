"""Labelled rows from one table or several, with their questions."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from adjudge.decisions.questions import Question
from adjudge.decisions.stored import read_questions
from adjudge.errors import FileError, RequestError, SettingError, quote
from adjudge.tables.inputs import LABEL_NAMES, Inputs
from adjudge.tables.label_columns import obvious_label_columns, question_of
from adjudge.tables.labels import read_labels
from adjudge.tables.table import listed, loose, matches

log = logging.getLogger("adjudge")


class Example(NamedTuple):
    place: str  # for messages
    state: str  # as a request holds it
    labels: dict[str, int]  # the index of the right option, by the id of each question whose cell is filled
    reviewed: bool  # it comes from a file of `batch --review`, and so from no random sample


@dataclass
class Examples:
    questions: tuple[Question, ...]  # those that have a label
    rows: list[Example]
    errors: list[str]  # of the rows that were left out
    tables: list[Inputs]


def open_labelled(
    paths: Sequence[Path],
    questions: Path | Sequence[Question] | None = None,
    label_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[Inputs]:
    """Open tables of labelled rows. All get the same questions: the given ones, or else one for each label column.

    `sheet` is the first table's.
    """
    given = read_questions(questions) if isinstance(questions, Path) else tuple(questions or ())
    tables = [
        Inputs(path, given, text_columns, encoding, None if place else sheet, label_columns)
        for place, path in enumerate(paths)
    ]
    first = min(tables, key=lambda inputs: inputs.is_review)
    names = list(dict.fromkeys(_spelled(name, tables) for name in label_columns))
    if not given:
        names = names or [name.strip() for name in obvious_label_columns(first)]
        given = tuple(question_of(name, sorted(tables, key=lambda inputs: inputs.is_review)) for name in names)
    elif len(given) > 1 and names:
        given = tuple(_named(name, given) for name in names)
    elif len(names) > 1:
        raise SettingError(f"there is one question, {quote(given[0].id)}, so give one --label-column")
    elif not names and first.table.find(given[0].id) is None and len(given) == 1:
        names = [name for name in first.table.columns if loose(name) in LABEL_NAMES][:1]
    for inputs in tables:
        inputs.questions = given
        inputs.files += [questions] if isinstance(questions, Path) else []
        is_renamed = len(given) == 1 and names and not inputs.has_suggestions(given[0].id)
        if is_renamed and inputs.table.find(names[0]) is not None:
            inputs.label_columns = {given[0].id: names[0]}
    return tables


def read_examples(tables: list[Inputs]) -> Examples:
    """Read every labelled row. A table's label for a text replaces those of earlier ones, and reviews come last."""
    rows: list[Example] = []
    errors: list[str] = []
    for inputs in sorted(tables, key=lambda each: each.is_review):
        own = _read(inputs, f"{inputs.table.path.name}, " * (len(tables) > 1), errors)
        rows = _without(rows, own, inputs) + own
    if not rows:
        raise FileError(f"{tables[0].table.path} has no usable row; {errors[0]}")
    asked = {name for row in rows for name in row.labels}
    return Examples(tuple(each for each in tables[0].questions if each.id in asked), rows, errors, tables)


def _spelled(name: str, tables: list[Inputs]) -> str:
    """Return a column's name as the first table that has it spells it."""
    inputs = next((each for each in tables if each.table.find(name) is not None), tables[0])
    return inputs.table.columns[inputs.column(name)].strip()


def _named(name: str, questions: tuple[Question, ...]) -> Question:
    ids = [question.id for question in questions]
    found = matches(name, ids)
    if not found:
        raise SettingError(f"--label-column {quote(name)} is none of the questions, {listed(ids)}; rename the column")
    return questions[found[0]]


def _read(inputs: Inputs, prefix: str, errors: list[str]) -> list[Example]:
    rows = []
    for record, labels in read_labels(inputs):
        place = prefix + inputs.table.place(record)
        try:
            state = inputs.request(record, ()).state
        except RequestError as error:
            errors.append(f"{place}: {error}")
        else:
            rows.append(Example(place, state, {each.id: label for each, label in labels.items()}, inputs.is_review))
    return rows


def _without(earlier: list[Example], later: list[Example], inputs: Inputs) -> list[Example]:
    """Return the earlier rows, less the labels that the later ones give again."""
    newer = {(loose(row.state), name): label for row in later for name, label in row.labels.items()} if earlier else {}
    kept, changed = [], 0
    for row in earlier:
        text = loose(row.state)
        labels = {name: label for name, label in row.labels.items() if (text, name) not in newer}
        changed += any(newer.get((text, name), label) != label for name, label in row.labels.items())
        if labels:
            kept.append(row._replace(labels=labels))
    if changed:
        log.warning("%s corrects the labels of earlier rows: %d", inputs.table.path, changed)
    return kept
