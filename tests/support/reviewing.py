"""A model that marks some answers for review, with no labels or fit."""

import statistics

import msgspec

import adjudge
from adjudge.decisions.calibration import Calibration, FittedRule, question_digest
from adjudge.decisions.questions import definition_of
from adjudge.decisions.request import parse_questions


def median_calibration(path, source, questions, states):
    """Write a calibration under which each question's less sure half of `states` needs review."""
    with adjudge.load(source, device="cpu", threads=1, decimals=17) as model:
        results, decider, rules = list(model.decide_many(states, questions)), model._decider, {}
        for question in parse_questions(questions):
            middle = statistics.median(result.answers[question.id].answer_confidence for result in results)
            digest = question_digest(question)
            rules[question.id] = FittedRule(1.0, middle, digest, 100, 50, 0, 0.05, definition_of(question))
        facts = {"model": model.name, "model_digest": decider.digest, "budgets": decider.budgets}
    calibration = Calibration(**facts, precision="fp32", max_error=0.05, confidence=0.95, questions=rules)
    path.write_bytes(msgspec.json.encode(calibration))
    return path
