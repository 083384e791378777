"""`--variant auto`: two models, picked by the language of each state."""

import sys
from collections.abc import Mapping

from adjudge.decisions.calibration import FittedRule, Rule
from adjudge.decisions.language import EnglishTest
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Result
from adjudge.engine.engine import Engine
from adjudge.families.family import Reading
from adjudge.tasks.decide.decider import Decider, Decision, Wrapper

AUTO = "auto"
ROUTED_VARIANTS = ("multilingual", "english")  # a source that lacks a variant lacks the first, so that is opened first


class LanguageRouter(Wrapper):
    """Hands each whole request to one of the two. Where one model must be described, the English one is."""

    def __init__(self, name: str, english: Decider, multilingual: Decider) -> None:
        super().__init__(english, name)
        self.english, self.multilingual = english, multilingual
        self._is_english = EnglishTest()

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        decider = self.english if self._is_english(request.state, request.language) else self.multilingual
        return decider.prepare(request, allowance)

    def finish(self, decision: Decision) -> Result:
        return decision.decider.finish(decision)

    def readings(self, decision: Decision) -> list[Reading]:
        return decision.decider.readings(decision)

    def rule(self, question: Question) -> Rule | None:
        """Return None, since the rule depends on the state's language."""
        return None

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.english.questions or self.multilingual.questions

    @property
    def fitted(self) -> Mapping[str, FittedRule]:
        return self.english.fitted or self.multilingual.fitted

    @property
    def digest(self) -> str:
        return self.english.digest + self.multilingual.digest

    @property
    def engines(self) -> list[Engine]:
        return self.english.engines + self.multilingual.engines
