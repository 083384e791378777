"""Finding the columns that hold labels, and making a question of one."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adjudge.decisions.questions import Question, parse_question
from adjudge.errors import FileError, quote
from adjudge.tables.cells import is_blank
from adjudge.tables.doubts import is_placeholder
from adjudge.tables.inputs import LABEL_NAMES, Inputs, is_id
from adjudge.tables.labels import label_text, truth
from adjudge.tables.table import listed, loose

MOST_LABELS = 1000

_NUMBER = re.compile(r"-?\d+(\.\d+)?")

log = logging.getLogger("adjudge")


def obvious_label_columns(inputs: Inputs) -> list[str]:
    """Return those that `batch --review` left to fill in, or the only one with a usual name, or the only one."""
    table, read = inputs.table, inputs.text_columns.values()
    named = [name for index, name in enumerate(table.columns) if loose(name) and index not in read]
    reviewed = [name for name in named if inputs.has_suggestions(name)]
    if reviewed:
        return reviewed
    found = [name for name in named if loose(name) == "label"] or [name for name in named if loose(name) in LABEL_NAMES]
    found = found or [name for name in named if not is_id(name)]
    if len(found) != 1:
        problem = f"it is not clear which of {listed(table.columns)} holds the labels"
        raise FileError(f"{table.path}: {problem}; give --label-column, or --questions")
    if loose(found[0]) != "label":
        log.warning("the labels are the column %s; --label-column picks another", quote(found[0]))
    return found


def question_of(name: str, tables: Sequence[Inputs]) -> Question:
    """Return a yes/no question for a column of such words, and otherwise a choice among its values.

    Numbers are a choice too, since they may be the ids of classes. The order of the rows makes no difference.
    """
    spellings: dict[str, Counter[str]] = {}
    for inputs in tables:
        known = set(spellings)
        _count(name, inputs, spellings)
        new = [_usual(counts) for key, counts in spellings.items() if key not in known]
        if known and new:
            log.warning("%s adds labels to %s: %s; check their spelling", inputs.table.path, quote(name), listed(new))
    path, labels = tables[0].table.path, [_usual(counts) for counts in spellings.values()]
    if not labels:
        raise FileError(f"{path} has no labelled row; fill in {quote(name)}")
    _refuse_stray_punctuation(path, name, labels)
    truths = set(map(truth, labels))
    is_yes_or_no = None not in truths and not all(map(_NUMBER.fullmatch, labels))
    if len(truths if is_yes_or_no else labels) == 1:
        problem = f"every label in {quote(name)} is {quote(labels[0])}"
        raise FileError(f"{path}: {problem}, and a question needs two answers; add rows with another label")
    if is_yes_or_no:
        return parse_question(name, {"type": "noul"})
    merged = [" and ".join(map(quote, sorted(counts)[:3])) for counts in spellings.values() if len(counts) > 1]
    if merged:
        others = f", and so for {len(merged) - 1:,} more" if len(merged) > 1 else ""
        log.warning("in %s, %s count as one label%s; --questions can keep them apart", quote(name), merged[0], others)
    labels.sort(key=float if all(map(_NUMBER.fullmatch, labels)) else loose)
    return parse_question(name, {"type": "choice", "criteria": labels})


def _count(name: str, inputs: Inputs, spellings: dict[str, Counter[str]]) -> None:
    """Add a table's labels to `spellings`, which has the ways in which each is written."""
    table = inputs.table
    index = table.find(name)
    if index is None:
        return
    for record in table.records():
        cell: Any = record.cells[index]
        if record.error or index in record.faults or is_blank(cell):
            continue
        text = label_text(cell)
        if isinstance(cell, dict | list) or is_placeholder(text):
            problem = f"{quote(text)} in {quote(name)} is not one label"
            raise FileError(f"{table.path}, {table.place(record)}: {problem}; write one, or leave the cell empty")
        spellings.setdefault(loose(text), Counter())[text] += 1
        if len(spellings) > MOST_LABELS:
            problem = f"{quote(name)} has over {MOST_LABELS:,} different values"
            raise FileError(f"{table.path}: {problem}; give the column of labels as --label-column")


def _refuse_stray_punctuation(path: Path, name: str, labels: Sequence[str]) -> None:
    """A slip of the hand would become an option of its own, and split its label's probability."""
    by_words: dict[str, str] = {}
    for label in sorted(labels):
        words = loose(label).rstrip(" .,;!?")
        if words and by_words.setdefault(words, label) != label:
            problem = f"{quote(by_words[words])} and {quote(label)} in {quote(name)} differ only in punctuation"
            raise FileError(f"{path}: {problem}; write them alike, or keep both with --questions")


def _usual(spellings: Counter[str]) -> str:
    return max(spellings, key=lambda text: (spellings[text], text))
