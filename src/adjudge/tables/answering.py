"""From a table's records to their added cells: by a model of this process, or by replicas of it elsewhere."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Protocol

from adjudge.decisions.calibration import ALWAYS_REVIEW
from adjudge.errors import RequestError
from adjudge.tables.columns import Cells, Columns
from adjudge.tables.stream import check_questions, decided
from adjudge.tables.table import Record
from adjudge.tasks.decide.decider import Decider

Answers = Generator[tuple[Cells, Record], None, None]


class Answerer(Protocol):
    columns: Columns
    digest: str  # of the model
    uncalibrated: list[str]  # the ids of the questions that a calibration lacks

    def answers(self, records: Iterator[Record], places: range, progress: Callable[[int], None], /) -> Answers:
        """Yield the records' cells in order. `places` are theirs in the table, and `progress` gets how many ran."""


class LocalAnswerer:
    """`model` leaves its numbers unrounded."""

    def __init__(self, columns: Columns, model: Decider) -> None:
        questions = columns.inputs.questions
        check_questions(model, questions)
        self.columns, self.digest, self._model = columns, model.digest, model
        self.uncalibrated = [question.id for question in questions if model.rule(question) is ALWAYS_REVIEW]

    def answers(self, records: Iterator[Record], _: range, progress: Callable[[int], None]) -> Answers:
        inputs = self.columns.inputs
        stream = decided(self._model, records, lambda each: inputs.request(each, inputs.questions), progress)
        with closing(stream):
            for record, decision in stream:
                if isinstance(decision, RequestError):
                    yield self.columns.failure(f"{inputs.table.place(record)}: {decision}"), record
                else:
                    yield self.columns.cells(self._model.finish(decision)), record
