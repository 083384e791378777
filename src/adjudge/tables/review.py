"""`batch --review`: the rows that a person should check, least sure first, as a table to fill in."""

from collections.abc import Iterator
from pathlib import Path

from adjudge.errors import FileError, SettingError
from adjudge.tables.cells import is_blank
from adjudge.tables.columns import Cells, Columns, free_names
from adjudge.tables.formats import Added, open_table, writer_for
from adjudge.tables.inputs import SUGGESTED, Inputs
from adjudge.tables.labels import label_text
from adjudge.tables.output import replacing
from adjudge.tables.table import ReadOptions, Record, Table, loose, matches


class ReviewTable(Table):
    """A question's own column is left empty, so that only what a person writes there becomes a label."""

    def __init__(self, columns: Columns) -> None:
        source = columns.inputs.table
        self.path, self.columns, self.wants_bom = source.path, source.columns, source.wants_bom
        self._batch_columns, self._questions = columns, columns.inputs.questions
        self._unlabelled = [not matches(question.id, source.columns) for question in self._questions]
        self._marks = columns.reviews and len(self._questions) > 1  # which of a row's answers are in doubt
        self._rows: list[tuple[float, Record, Cells]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Record, cells: Cells) -> None:
        """Keep a row unless all its answers are known to need no review. One that failed comes first."""
        verdicts = self._batch_columns.verdicts(cells)
        doubts = [each.probability or 0.0 for each in verdicts if each.review is not False]
        if not doubts:
            return
        own: Cells = []
        for each, unlabelled in zip(verdicts, self._unlabelled, strict=True):
            own += [None] * unlabelled + [each.answer, each.probability, each.runner_up, each.runner_up_probability]
            own += [each.review is not False] * self._marks + [each.model] * self._batch_columns.models
        self._rows.append((min(doubts), record, [*own, cells[-1]]))

    def records(self) -> Iterator[Record]:
        return (record for _, record, _ in self._rows)

    def save(self, path: Path, advice: str) -> None:
        self._rows.sort(key=lambda row: row[0])
        write = writer_for(path, len(self._rows))
        with replacing(path, advice) as file:
            write(file, self, self._added(), (record.cells + cells for _, record, cells in self._rows))

    def _added(self) -> Added:
        wanted: list[tuple[str, type]] = []
        for question, unlabelled in zip(self._questions, self._unlabelled, strict=True):
            name = question.id
            wanted += [(name, str)] * unlabelled + [(f"{name}_{SUGGESTED}", str), (f"{name}_probability", float)]
            wanted += [(f"{name}_runner_up", str), (f"{name}_runner_up_probability", float)]
            wanted += [(f"{name}_review", bool)] * self._marks + [(f"{name}_model", str)] * self._batch_columns.models
        return free_names([*wanted, ("error", str)], self.columns)


def protect_labels(output: Path, inputs: Inputs) -> None:
    """Raise if an output would replace an earlier table to review, into which a person has written labels."""
    names, text = [question.id for question in inputs.questions], next(iter(inputs.text_columns))
    try:
        table = open_table(output, ReadOptions(likely=[text, *names]))
        reviewed = [name for name in names if matches(f"{name}_{SUGGESTED}", table.columns)]
        written = _labels(table, text, reviewed) if reviewed else set()
    except FileError:
        return
    if written and not written <= _labels(inputs.table, text, reviewed):
        raise SettingError(f"{output} is a table to review with labels in it; choose another name, or delete it")


def _labels(table: Table, text_column: str, names: list[str]) -> set[tuple[str, ...]]:
    """Return each filled cell of the named columns, with its column and its row's text."""
    text, columns = table.find(text_column), [(name, place) for name in names for place in matches(name, table.columns)]
    return {
        (name, label_text(record.cells[place]), "" if text is None else loose(label_text(record.cells[text])))
        for record in table.records()
        for name, place in columns
        if not is_blank(record.cells[place])
    }
