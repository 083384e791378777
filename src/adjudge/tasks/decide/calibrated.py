"""`--calibration`: a temperature for each question, and the threshold below which an answer needs review."""

from collections.abc import Mapping

from adjudge.decisions.calibration import ALWAYS_REVIEW, Calibration, FittedRule, Rule, question_digest
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget, Request
from adjudge.decisions.results import Answer
from adjudge.errors import RequestError, quote
from adjudge.families.family import NO_CUT, Prompt, Reading, State
from adjudge.tasks.decide.answers import answer
from adjudge.tasks.decide.decider import Decider, Wrapper


class Calibrated(Wrapper):
    """Every answer needs review unless the calibration was fitted for this model and for that question."""

    def __init__(self, inner: Decider, calibration: Calibration) -> None:
        super().__init__(inner)
        is_own = calibration.model_digest == inner.digest
        self._fitted_budgets = calibration.budgets if is_own else None
        self._by_id = calibration.questions if is_own else {}
        self._by_digest = {rule.digest: rule for rule in self._by_id.values()}  # some routes give questions no id
        self._questions = calibration.stored_questions() if is_own else ()

    def prompt(self, question: Question, state: State, budget: Budget, allowance: int) -> Prompt:
        rule = self.rule(question)  # a question that changed is refused before it costs anything
        prompt = self.inner.prompt(question, state, budget, allowance)
        if rule is not ALWAYS_REVIEW:
            self._check_budget(question, budget, prompt)
        return prompt

    def answer(self, request: Request, question: Question, reading: Reading) -> Answer:
        return answer(question, reading, self.settings.decimals, request.min_confidence, self.rule(question))

    def rule(self, question: Question) -> Rule:
        question = question.whole or question
        digest, rule = question_digest(question), self._by_id.get(question.id)
        if rule is None:
            return self._by_digest.get(digest, ALWAYS_REVIEW)
        if rule.digest != digest:
            raise RequestError(
                f"question {quote(question.id)} differs from the one that was calibrated; ask it in the same words, "
                "with its options in the same order, or run `adjudge calibrate` again"
            )
        return rule

    @property
    def questions(self) -> tuple[Question, ...]:
        """The model's stored questions, or else those that were calibrated."""
        return self.inner.questions or self._questions

    @property
    def fitted(self) -> Mapping[str, FittedRule]:
        return self._by_id

    def _check_budget(self, question: Question, budget: Budget, prompt: Prompt) -> None:
        """Raise if a request's own budget has a calibrated question read otherwise than in the fit."""
        fitted = self._fitted_budgets
        if fitted is None:
            return
        if prompt.cut != NO_CUT and not fitted.allow_truncation:
            problem = "without truncation; shorten the request"
        elif budget.max_len != fitted.max_len or budget.head_max_len != fitted.head_max_len:
            problem = 'with other token budgets; leave "max_len" and "head_max_len" out of the request'
        else:
            return
        raise RequestError(f"question {quote(question.id)} was calibrated {problem}, or run `adjudge calibrate` again")
