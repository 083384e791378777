"""From labelled rows to a calibration."""

import logging
from collections import Counter

import msgspec

from adjudge.decisions.calibration import Calibration, answering_precision, question_digest
from adjudge.decisions.questions import definition_of
from adjudge.errors import FileError, quote
from adjudge.tables.cells import repaired
from adjudge.tables.fitting import CONFIDENCE, fit_rule, percent, too_few
from adjudge.tables.labels import Labelled
from adjudge.tables.observing import Observations
from adjudge.tasks.decide.decider import Decider

log = logging.getLogger("adjudge")


def require_rows(rows: list[Labelled], max_error: float) -> None:
    """Raise, before the model runs, unless some question has enough labels."""
    problem = too_few(max(Counter(question for row in rows for question in row.labels).values()), max_error)
    if problem:
        raise FileError(problem)


def calibrate(model: Decider, found: Observations, max_error: float) -> Calibration:
    rules = {}
    for question, seen in found.by_question.items():
        readings, labels = [each.reading for each in seen], [each.label for each in seen]
        rule = fit_rule(readings, labels, max_error, question_digest(question))
        rules[question.id] = msgspec.structs.replace(rule, question=definition_of(question))
        if rule.threshold is None:
            right = sum(each.choice == each.label for each in seen)
            reason = too_few(len(seen), max_error) or (
                f"with {right:,} of {len(seen):,} right, no threshold is sure to keep the error under "
                f"{percent(max_error)}; label more rows, improve the question, or raise --max-error"
            )
            log.warning("every answer to %s needs review: %s", quote(question.id), reason)
    return Calibration(
        model=repaired(model.name),
        model_digest=model.digest,
        precision=answering_precision(model.precision),
        budgets=model.budgets,
        max_error=max_error,
        confidence=CONFIDENCE,
        questions=rules,
    )
