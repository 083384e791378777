"""The threshold that a report shows for a question: the calibration's, or else the one that `calibrate` would fit."""

import msgspec

from adjudge.decisions.calibration import Calibration, FittedRule, question_digest
from adjudge.decisions.questions import Question
from adjudge.tables.fitting import fit_rule, percent, too_few
from adjudge.tables.observing import Observation

USUAL_TARGET = 0.05

_WIDER_TARGETS = (0.08, 0.1, 0.15, 0.2)


class Threshold(msgspec.Struct):
    value: float | None  # the least calibrated probability that needs no review
    max_error: float  # the target that it was fitted for
    automated: int  # of the report's rows
    mistakes: int  # among those
    error_bound: float | None  # on new rows like the fit's
    advice: str  # what to do next, and why there is no value if there is none


def find_threshold(question: Question, seen: list[Observation], calibration: Calibration | None) -> Threshold:
    if calibration is None:
        return _fitted(seen)
    digest, target = question_digest(question), calibration.max_error
    same = [rule for rule in calibration.questions.values() if rule.digest == digest]
    if not same:
        return _absent(target, "the calibration lacks this question; run `adjudge calibrate` with it")
    rule = calibration.questions.get(question.id, same[-1])
    if rule.threshold is None:
        return _absent(target, too_few(rule.rows, target) or _unproven(rule.rows, target))
    wrong = [each.choice != each.label for each in seen if each.answer.review is False]
    if not wrong:
        advice = "no answer here reaches it; check that these rows are like those of the fit"
    elif sum(wrong) > target * len(wrong):
        advice = f"the error here is over the target of {percent(target)}; label more such rows, and calibrate again"
    else:
        advice = f"it was fitted on {rule.rows:,} rows; only other rows than those can test it"
    return Threshold(rule.threshold, target, len(wrong), sum(wrong), rule.error_bound, advice)


def _fitted(seen: list[Observation]) -> Threshold:
    def fit(target: float) -> FittedRule:
        return fit_rule([each.reading for each in seen], [each.label for each in seen], target, "")

    rule = fit(USUAL_TARGET)
    if rule.threshold is not None:
        advice = "it applies to calibrated probabilities: run `adjudge calibrate`, and pass its file as --calibration"
        return Threshold(rule.threshold, USUAL_TARGET, rule.accepted, rule.mistakes, rule.error_bound, advice)
    advice = too_few(len(seen), USUAL_TARGET) or _unproven(len(seen), USUAL_TARGET)
    for target in _WIDER_TARGETS:
        rule = fit(target)
        if rule.threshold is not None:
            advice += f". With `adjudge calibrate --max-error {target:g}`, {rule.accepted / len(seen):.0%} is automated"
            break
    return _absent(USUAL_TARGET, advice)


def _unproven(rows: int, target: float) -> str:
    return (
        f"no cut of {rows:,} labelled rows is sure to keep the error under {percent(target)}; "
        "label more rows, improve the question, or allow more error"
    )


def _absent(target: float, advice: str) -> Threshold:
    return Threshold(None, target, 0, 0, None, advice)
