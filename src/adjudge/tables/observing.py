"""Running a model on labelled rows."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Answer
from adjudge.errors import FileError, RequestError
from adjudge.families.family import Reading
from adjudge.families.joint import JointFamily
from adjudge.tables.inputs import Inputs
from adjudge.tables.labels import Labelled
from adjudge.tables.stream import check_questions, chosen, decided
from adjudge.tasks.decide.decider import Decider, Decision

_REORDERED_ROWS = 100  # enough to see flips in one row of 20, at a third more work on 300 rows


@dataclass
class Observation:
    place: str
    state: str
    label: int
    choice: int
    reading: Reading
    answer: Answer
    reversed_choice: int | None = None  # with the options shown in the opposite order


@dataclass
class Observations:
    by_question: dict[Question, list[Observation]]
    errors: list[str] = field(default_factory=list)  # of the rows that were left out
    unknown: dict[Question, list[str]] = field(default_factory=dict)  # the labels that follow a question's options


def observe(
    inputs: Inputs, rows: list[Labelled], model: Decider, progress: Callable[[int, int], None], reorder: bool = False
) -> Observations:
    """`model` leaves its numbers unrounded."""
    questions = tuple(question for question in inputs.questions if any(question in row.labels for row in rows))
    check_questions(model, questions)
    twins = {each: twin for each in questions if reorder and (twin := _reversed(model, each))}
    # Spread over the table, which may be sorted by label.
    reordered = {rows[i * len(rows) // _REORDERED_ROWS].record.number for i in range(_REORDERED_ROWS)}
    found = Observations({question: [] for question in questions})

    def request(row: Labelled) -> Request:
        extra = [twins[each] for each in row.labels if each in twins and row.record.number in reordered]
        # A joint family's answers depend on each other's questions, so it is asked what it will be asked in use.
        asked = inputs.questions if isinstance(model.family, JointFamily) else row.labels
        return inputs.request(row.record, (*asked, *extra))

    with closing(decided(model, rows, request, lambda done: progress(done, len(rows)))) as stream:
        for row, decision in stream:
            place = inputs.table.place(row.record)
            if isinstance(decision, RequestError):
                found.errors.append(f"{place}: {decision}")
            else:
                verdicts = _verdicts(decision)
                for question, label in row.labels.items():
                    seen = Observation(place, decision.request.state, label, *verdicts[question])
                    if question in twins and twins[question] in verdicts:
                        seen.reversed_choice = verdicts[twins[question]][0]
                    found.by_question[question].append(seen)
    found.by_question = {question: seen for question, seen in found.by_question.items() if seen}
    if not found.by_question:
        raise FileError(f"{inputs.table.path}: no labelled row could be answered; {found.errors[0]}")
    return found


def _verdicts(decision: Decision) -> dict[Question, tuple[int, Reading, Answer]]:
    decider, verdicts = decision.decider, {}
    answers = decider.finish(decision).answers.values()
    for question, reading, answer in zip(decision.request.questions, decider.readings(decision), answers, strict=True):
        verdicts[question] = chosen(question, answer), reading, answer
    return verdicts


def _reversed(model: Decider, question: Question) -> Question | None:
    """None where the model cannot see an order, as when each option has a sequence of its own, or its own head."""
    if question.type != "choice" or model.family.questions or model.settings.fallback:
        return None
    if model.settings.shortlist and len(question.options) > model.settings.shortlist_size:
        return None  # an empty state cannot tell, since the two would get other shortlists
    order = tuple(reversed(question.order or range(len(question.options))))
    twin = msgspec.structs.replace(question, id=f"{question.id} (reversed)\0", order=order)
    own, other = (list(prompt.sequences) for prompt in model.prepare(Request("", (question, twin))).prompts.values())
    return None if own == other else twin
