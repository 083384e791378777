"""From a table's records to their added cells: by a model of this process, or by replicas of it elsewhere."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import NamedTuple, Protocol

from adjudge.decisions.calibration import ALWAYS_REVIEW
from adjudge.decisions.questions import Question
from adjudge.errors import RequestError, SettingError
from adjudge.tables.columns import Cells, Columns
from adjudge.tables.stream import check_questions, decided
from adjudge.tables.table import Record
from adjudge.tasks.decide.decider import Decider

Answers = Generator[tuple[Cells, Record], None, None]


class Profile(NamedTuple):
    """What a command must know of a model, which may run elsewhere."""

    batch_tokens: int
    questions: tuple[Question, ...]  # those given, or else its stored ones
    reviews: bool  # whether it marks answers
    uncalibrated: list[str]  # the ids of the questions that a calibration lacks


class Answerer(Protocol):
    columns: Columns

    @property
    def digest(self) -> str:
        """The model's."""

    def answers(self, records: Iterator[Record], places: range, progress: Callable[[int], None], /) -> Answers:
        """Yield the records' cells in order. `places` are theirs in the table, and `progress` gets how many ran."""


class LocalAnswerer:
    """`model` leaves its numbers unrounded."""

    def __init__(self, columns: Columns, model: Decider) -> None:
        self.columns, self._model = columns, model

    @property
    def digest(self) -> str:
        return self._model.digest

    def answers(self, records: Iterator[Record], _: range, progress: Callable[[int], None]) -> Answers:
        inputs = self.columns.inputs
        stream = decided(self._model, records, lambda each: inputs.request(each, inputs.questions), progress)
        with closing(stream):
            for record, decision in stream:
                if isinstance(decision, RequestError):
                    yield self.columns.failure(f"{inputs.table.place(record)}: {decision}"), record
                else:
                    yield self.columns.cells(self._model.finish(decision)), record


def profile(model: Decider, questions: tuple[Question, ...]) -> Profile:
    """Raise unless the model can answer the questions, or without any, has some of its own."""
    questions = questions or model.questions
    if not questions:
        raise SettingError(f"{model.name} stores no questions; give --questions FILE")
    check_questions(model, questions)
    rules = {question.id: model.rule(question) for question in questions}
    uncalibrated = [name for name, rule in rules.items() if rule is ALWAYS_REVIEW and model.settings.calibration]
    return Profile(model.batch_tokens, questions, any(rules.values()), uncalibrated)
