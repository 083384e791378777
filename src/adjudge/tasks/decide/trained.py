"""Deciding on a trained model, whose answers say whether they need review."""

import logging
from collections.abc import Mapping, Sequence

from adjudge.decisions.calibration import ALWAYS_REVIEW, FittedRule, Rule, answering_precision
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Answer
from adjudge.engine.engine import Engine
from adjudge.families.family import Prompt, Reading
from adjudge.families.trained import Trained
from adjudge.plan.batch import Outputs
from adjudge.settings import Settings
from adjudge.tasks.decide.answers import answer
from adjudge.tasks.decide.decider import Decider

_log = logging.getLogger("adjudge")


class TrainedDecider(Decider):
    family: Trained

    def __init__(self, name: str, family: Trained, engine: Engine, settings: Settings, context: int) -> None:
        super().__init__(name, family, engine, settings, context)
        fitted, running = family.config.precision, answering_precision(self.precision)
        if fitted != running and settings.calibration is None:
            advice = f"use --precision {fitted}, or train it in {running}"
            _log.warning("%s was trained in %s, and its error bound is for that mode; %s", name, fitted, advice)

    def read(self, question: Question, prompt: Prompt, outputs: Sequence[Outputs]) -> Reading:
        return self.family.read(question, outputs)

    def answer(self, request: Request, question: Question, reading: Reading) -> Answer:
        return answer(question, reading, self.settings.decimals, request.min_confidence, self.rule(question))

    def rule(self, question: Question) -> Rule:
        trained = self.family.find(question)
        return trained.stored.rule if trained else ALWAYS_REVIEW

    @property
    def fitted(self) -> Mapping[str, FittedRule]:
        return {name: stored.rule for name, stored in self.family.config.questions.items()}
