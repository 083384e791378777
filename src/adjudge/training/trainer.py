"""From a base model's features to a trained model, and to what it does on the texts that each fit left out."""

import logging
from dataclasses import dataclass

import numpy as np

from adjudge.decisions.calibration import FittedRule, question_digest
from adjudge.decisions.heads import NO_LABEL, RowIndex
from adjudge.decisions.questions import Question, definition_of
from adjudge.decisions.trained import StoredHead
from adjudge.errors import quote
from adjudge.families.family import Reading
from adjudge.settings import UNROUNDED
from adjudge.tables.fitting import percent, too_few
from adjudge.tables.observing import Observation
from adjudge.tasks.decide.answers import answer
from adjudge.training.features import FeatureTable
from adjudge.training.heads import HeadFit, HeadFitter

log = logging.getLogger("adjudge")


@dataclass(frozen=True, eq=False)
class Learned:
    """One question's head, with the evidence for it."""

    question: Question
    table: FeatureTable
    index: RowIndex
    fit: HeadFit
    stored: StoredHead

    def observations(self) -> list[Observation]:
        """Return the answer for each judged text, from the fit that left it out."""
        fit, question, seen = self.fit, self.question, []
        for row, logits, is_strange in zip(fit.judged, fit.logits, fit.strange.tolist(), strict=True):
            text, reading = self.table.texts[row], Reading(logits.tolist(), is_strange=is_strange)
            verdict = int(logits.argmax()), reading, answer(question, reading, UNROUNDED, None, self.stored.rule)
            seen.append(Observation(text.place, text.state, text.truths[question.id], *verdict))
        return seen


def learn(tables: list[FeatureTable], max_error: float) -> list[Learned]:
    learned = []
    for number, table in enumerate(tables):
        fitter = HeadFitter(table.features, list(table.targets.values()))
        for question, targets in table.targets.items():
            fit = fitter.fit(targets, max_error)
            stored = _stored(question, table, number, fit)
            learned.append(Learned(question, table, fitter.index, fit, stored))
            if stored.rule.threshold is None:
                reason = too_few(stored.rule.rows, max_error) or (
                    f"no threshold is sure to keep the error under {percent(max_error)}; "
                    "label more rows, or raise --max-error"
                )
                log.warning("every answer to %s needs review: %s", quote(question.id), reason)
    return learned


def _stored(question: Question, table: FeatureTable, index: int, fit: HeadFit) -> StoredHead:
    targets, before = table.targets[question], table.base_choices(question)
    truths = targets.truths[fit.judged]
    accepted, mistakes, bound = fit.cutoff.accepted, fit.cutoff.mistakes, fit.cutoff.error_bound
    digest, definition = question_digest(question), definition_of(question)
    return StoredHead(
        rule=FittedRule(1.0, fit.cutoff.threshold, digest, len(truths), accepted, mistakes, bound, definition),
        least_familiarity=fit.least_familiarity,
        index=index,
        names=fit.head.rows.names.tolist(),
        gamma=fit.head.gamma,
        blend=fit.head.blend,
        labelled_rows=int(np.count_nonzero(targets.labels[: len(table.texts)] != NO_LABEL)),
        commonest=float(np.bincount(truths).max() / len(truths)),
        accuracy_before=None if before is None else float(np.mean(before[fit.judged] == truths)),
        accuracy_after=float(np.mean(fit.logits.argmax(axis=1) == truths)),
    )
