"""What labelled rows say about each question."""

from collections import Counter

import msgspec
import numpy as np

from adjudge.decisions.calibration import Calibration
from adjudge.decisions.questions import Question, QuestionType, option_names
from adjudge.errors import quote
from adjudge.tables.cells import repaired
from adjudge.tables.fitting import CONFIDENCE, too_few, upper_bound
from adjudge.tables.observing import Observation, Observations
from adjudge.tables.threshold import USUAL_TARGET, Threshold, find_threshold

_BINS = 10
_MISTAKES = 10
_CONFUSIONS = 15
_EXCERPT = 400
_LEAST_ALIKE = 5  # rows, below which equal answers mean nothing
_ALIKE_SHARE = 0.98
_FLIP_SHARE = 0.02


class Proportion(msgspec.Struct):
    """With its exact two-sided interval."""

    count: int
    total: int
    value: float
    low: float
    high: float


class Bin(msgspec.Struct):
    probability: float  # the mean
    accuracy: Proportion


class Mistake(msgspec.Struct):
    place: str
    text: str
    label: str
    answer: str
    probability: float


class LabelReport(msgspec.Struct):
    label: str
    rows: int  # that have this label
    answers: int  # that gave it
    right: int
    precision: float | None  # the share of those answers that is right
    recall: float | None  # the share of those rows that is found


class Confusion(msgspec.Struct):
    label: str
    answer: str
    count: int
    example: str  # the text of the surest such mistake


class QuestionReport(msgspec.Struct):
    id: str
    type: QuestionType
    instructions: str
    options: list[str]
    accuracy: Proportion
    baseline: float  # the accuracy of always giving the commonest label
    calibration_error: float
    confusion: list[list[int]]  # [label][answer]
    labels: list[LabelReport]  # in the order of the options
    confusions: list[Confusion]  # the commonest, first
    reliability: list[Bin]
    coverage: list[Proportion]  # the mistakes among the surest rows, for more and more of them
    mistakes: list[Mistake]
    flips: Proportion | None  # when the options are reversed
    automated_mistakes: Proportion | None  # with a calibration: among the answers that need no review
    passed_on: Proportion | None  # the right answers among those of a fallback
    threshold: Threshold
    warnings: list[str]

    def weakest_first(self) -> list[LabelReport]:
        """Return the labels that occur in the table or the answers, by their F1 score."""
        occurring = [each for each in self.labels if each.rows or each.answers]
        return sorted(occurring, key=lambda each: (each.right / (each.rows + each.answers), -each.rows))


class Report(msgspec.Struct):
    model: str
    table: str
    calibrated: bool
    questions: list[QuestionReport]
    errors: list[str]


def evaluate(model: str, table: str, found: Observations, calibration: Calibration | None = None) -> Report:
    calibrated = any(each.answer.review is not None for seen in found.by_question.values() for each in seen)
    questions = [
        _question(model, question, seen, calibration, found.unknown.get(question, []))
        for question, seen in found.by_question.items()
    ]
    return Report(repaired(model), repaired(table), calibrated, questions, list(map(repaired, found.errors)))


def share(count: int, total: int) -> Proportion:
    risk = (1 - CONFIDENCE) / 2
    return Proportion(
        count, total, count / total, 1 - upper_bound(total - count, total, risk), upper_bound(count, total, risk)
    )


def _question(
    model: str, question: Question, seen: list[Observation], calibration: Calibration | None, unknown: list[str]
) -> QuestionReport:
    names, ranked = option_names(question) + unknown, sorted(seen, key=lambda each: -each.answer.answer_confidence)
    probabilities = np.array([each.answer.answer_confidence for each in ranked])
    right = np.array([each.choice == each.label for each in ranked])
    pairs = Counter((each.label, each.choice) for each in seen)
    places = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    bins = [
        Bin(float(probabilities[inside].mean()), share(int(right[inside].sum()), int(inside.sum())))
        for inside in (places == place for place in np.unique(places))
    ]
    # A threshold cannot split equal probabilities.
    ends, wrong = np.flatnonzero(np.diff(probabilities, append=-1)), np.cumsum(~right)
    ends = ends[np.unique(np.linspace(len(ends) - 1, 0, 200).round().astype(int))]
    flipped = [each.reversed_choice != each.choice for each in seen if each.reversed_choice is not None]
    automated = [each.choice != each.label for each in seen if each.answer.review is False]
    passed_on = [each.choice == each.label for each in seen if each.answer.model not in (None, model)]
    flips = share(sum(flipped), len(flipped)) if flipped else None
    warnings = [_alike(seen, names), _beaten(seen, names), _order(flips), too_few(len(seen), USUAL_TARGET)]
    return QuestionReport(
        id=question.id,
        type=question.type,
        instructions=str(question.instructions),
        options=names,
        accuracy=share(int(right.sum()), len(seen)),
        baseline=max(Counter(each.label for each in seen).values()) / len(seen),
        calibration_error=sum(abs(each.probability - each.accuracy.value) * each.accuracy.total for each in bins)
        / len(seen),
        confusion=[[pairs[label, choice] for choice in range(len(names))] for label in range(len(names))],
        labels=_labels(seen, names),
        confusions=_confusions(ranked, names),
        reliability=bins,
        coverage=[share(int(wrong[end]), int(end) + 1) for end in ends],
        mistakes=[_mistake(each, names) for each in ranked if each.choice != each.label][:_MISTAKES],
        flips=flips,
        automated_mistakes=share(sum(automated), len(automated)) if automated else None,
        passed_on=share(sum(passed_on), len(passed_on)) if passed_on else None,
        threshold=find_threshold(question, seen, calibration),
        warnings=list(filter(None, warnings)),
    )


def _labels(seen: list[Observation], names: list[str]) -> list[LabelReport]:
    labelled, answered = Counter(each.label for each in seen), Counter(each.choice for each in seen)
    found = Counter(each.label for each in seen if each.choice == each.label)
    reports = []
    for index, name in enumerate(names):
        rows, answers, right = labelled[index], answered[index], found[index]
        precision, recall = (right / total if total else None for total in (answers, rows))
        reports.append(LabelReport(name, rows, answers, right, precision, recall))
    return reports


def _confusions(ranked: list[Observation], names: list[str]) -> list[Confusion]:
    wrong = [each for each in ranked if each.choice != each.label]
    surest = {(each.label, each.choice): each for each in reversed(wrong)}
    commonest = Counter((each.label, each.choice) for each in wrong).most_common(_CONFUSIONS)
    return [
        Confusion(names[label], names[choice], count, _mistake(surest[label, choice], names).text)
        for (label, choice), count in commonest
    ]


def _mistake(seen: Observation, names: list[str]) -> Mistake:
    text = seen.state[:_EXCERPT] + "..." * (len(seen.state) > _EXCERPT)
    return Mistake(seen.place, text, names[seen.label], names[seen.choice], seen.answer.answer_confidence)


def _alike(seen: list[Observation], names: list[str]) -> str | None:
    ((choice, count),) = Counter(each.choice for each in seen).most_common(1)
    labelled, name = sum(each.label == choice for each in seen), quote(names[choice])
    if len(seen) < _LEAST_ALIKE or count < _ALIKE_SHARE * len(seen):
        return None
    if count == labelled == len(seen):
        return f"it is always answered {name}, and every label is the same; label some rows that differ"
    if len(seen) - labelled <= 2 * (len(seen) - count):  # the other answers are about as rare as their labels
        return None
    how_often, differing = "always" if count == len(seen) else "nearly always", len(seen) - labelled
    return f"it is {how_often} answered {name}, whatever the text, though {differing:,} labels differ; reword it"


def _beaten(seen: list[Observation], names: list[str]) -> str | None:
    ((label, count),) = Counter(each.label for each in seen).most_common(1)
    right = sum(each.choice == each.label for each in seen)
    if right >= count:
        return None
    return (
        f"the commonest label does better than the model: always answering {quote(names[label])} gets {count:,} of "
        f"{len(seen):,} right, and the model gets {right:,}; reword the question, or try another model"
    )


def _order(flips: Proportion | None) -> str | None:
    if flips is None or flips.value < _FLIP_SHARE:
        return None
    return (
        f"the answer depends on the order of the options: reversing them changed {flips.count} of {flips.total} "
        "answers; describe the options so that they differ more"
    )
