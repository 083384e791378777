"""A calibration file, and applying it: a temperature for each question, and the threshold of `review`."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from adjudge.decisions.questions import Question, parse_question
from adjudge.decisions.stored import as_stored, read_json
from adjudge.errors import FileError, RequestError

FORMAT, VERSION = "adjudge-calibration", 2

Share = Annotated[float, Meta(ge=0, le=1)]


class Rule(msgspec.Struct, frozen=True):
    temperature: Annotated[float, Meta(ge=1e-3, le=1e3)]  # on top of the model's own
    threshold: Share | None  # the least calibrated probability that needs no review; None when none is enough

    def reviews(self, probability: float) -> bool:
        return self.threshold is None or probability < self.threshold


ALWAYS_REVIEW = Rule(1.0, None)


class FittedRule(Rule, frozen=True):
    """With the evidence for it, which only people read."""

    digest: str  # of the question
    rows: int
    accepted: int
    mistakes: int  # among the accepted
    error_bound: Share | None
    question: dict[str, Any] | None = None  # its System One form, for a server to list; version 1 lacks it


class Budgets(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that decide what a model reads of a request, under the names of their flags."""

    max_len: int | None
    head_max_len: int | None
    allow_truncation: bool
    long: str
    literal_text: bool
    shortlist: str | None = None  # the last part of the embedder's source
    shortlist_size: int | None = None
    tournament: bool = False


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    model: str
    model_digest: str
    precision: str | None = None  # as `answering_precision` names it; version 1 has neither this nor the budgets
    budgets: Budgets | None = None
    max_error: Share
    confidence: Share
    questions: dict[str, FittedRule]

    def stored_questions(self) -> tuple[Question, ...]:
        return tuple(parse_question(name, rule.question) for name, rule in self.questions.items() if rule.question)

    def check(self, path: object, precision: str, budgets: Budgets) -> None:
        """Raise unless the model runs as it did for the fit, since the error bounds hold for nothing else."""
        pairs = {"precision": (self.precision, answering_precision(precision))} if self.precision else {}
        if self.budgets:
            pairs |= {name: (getattr(self.budgets, name), getattr(budgets, name)) for name in Budgets.__struct_fields__}
        differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        if differing:
            fitted, running = (", ".join(_flag(name, pair[i]) for name, pair in differing.items()) for i in (0, 1))
            raise FileError(
                f"{path} was fitted with {fitted}, and the model is loaded with {running}; "
                "load it as it was fitted, or run `adjudge calibrate` again"
            )


def answering_precision(precision: str) -> str:
    """Name the mode whose answers a running one gives.

    `compensated` keeps float32's probabilities, and `adaptive` runs in float32 whatever is near a threshold.
    """
    return "fp32" if precision in ("compensated", "adaptive") else precision


def _flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {value}"


def read_calibration(path: Path) -> Calibration:
    fix = "make one with `adjudge calibrate`"
    calibration = as_stored(path, read_json(path), FORMAT, VERSION, Calibration, fix)
    if calibration.version > 1 and not (calibration.precision and calibration.budgets):
        raise FileError(f"{path} is damaged: it lacks its precision or its budgets; {fix}")
    try:
        calibration.stored_questions()
    except RequestError as error:
        raise FileError(f"{path} is damaged: {error}; {fix}") from None
    return calibration


def question_digest(question: Question) -> str:
    """Hash all that a model reads of a question. Stored files hold these, so the recipe must not change."""
    return (_remembered_digest if question.characters < 4_000 else _digest)(question)


def _digest(question: Question) -> str:
    options = [[option.label, option.description] for option in question.options]
    order = list(question.order or range(len(options)))
    return hashlib.sha256(json.dumps([question.type, question.instructions, options, order]).encode()).hexdigest()


_remembered_digest = lru_cache(1024)(_digest)
