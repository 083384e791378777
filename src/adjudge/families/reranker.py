"""Rerankers: one logit for a query and a text. One decides a choice with the state as the query."""

from collections.abc import Sequence

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.families.family import Prompt, Reading, State
from adjudge.families.text_encoder import TextEncoder, option_text
from adjudge.plan.batch import Outputs


class Reranker(TextEncoder):
    name = "reranker"

    def can_answer(self, question: Question) -> bool:
        return question.type == "choice"

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        self.require_choice(question)
        return self.state_pairs(question, state, budget, [option_text(option) for option in question.options])

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        """Each logit is the log odds of relevance, so their softmax assumes that exactly one option is relevant."""
        return Reading([logit for (logit,) in self.logits(outputs)])
