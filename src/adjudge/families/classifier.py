"""Classifiers with fixed labels. They answer only the questions that they were trained for, and so store those."""

from collections import Counter
from collections.abc import Sequence

from adjudge.checkpoint.location import TRANSFORMERS_CONFIG, Location
from adjudge.decisions.questions import Question, parse_question
from adjudge.decisions.request import Budget
from adjudge.errors import CheckpointError, RequestError, quote
from adjudge.families.family import Prompt, Reading, State
from adjudge.families.text_encoder import TextEncoder
from adjudge.plan.batch import Outputs

LABEL = "label"

_LISTED = 8


class Classifier(TextEncoder):
    """Its question is a choice of its labels. If any number of those may apply, each is a noul instead."""

    name = "classifier"

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        [(commonest, count)] = Counter(self.labels).most_common(1)
        if count > 1:
            path = self.setup.modules.encoder / TRANSFORMERS_CONFIG
            raise CheckpointError(f"{path} has the label {quote(commonest)} twice; give each its own name")
        # A label's own spelling wins over another's lower case.
        places = list(enumerate(self.labels))
        self._columns = {label.lower(): i for i, label in places} | {label: i for i, label in places}
        self._is_multi_label = self.setup.problem == "multi_label_classification" or len(self.labels) == 1
        if self._is_multi_label:
            self.questions = tuple(parse_question(label, {"type": "noul"}) for label in self.labels)
        elif self.setup.problem != "regression":
            self.questions = (parse_question(LABEL, {"type": "choice", "criteria": self.labels}),)
        self.reruns = bool(self.questions)

    def can_answer(self, question: Question) -> bool:
        return bool(self._columns_of(question))

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        if not self.can_answer(question):
            raise RequestError(f"question {quote(question.id)}: {self._refusal()}")
        return self.lone_state(question, state, budget)

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        [logits] = self.logits(outputs)
        own = [logits[column] for column in self._columns_of(question)]
        return Reading([0.0, *own] if question.type == "noul" else own)

    def _columns_of(self, question: Question) -> list[int]:
        """Return the places of the logits that answer a question, or none if the model was not trained for it."""
        if question.type == "choice" and self.questions and len(question.options) == len(self.labels) > 1:
            columns = [self._column(option.key) for option in question.options]
            if min(columns) >= 0 and len(set(columns)) == len(columns):
                return columns
        if question.type == "noul" and self._is_multi_label:
            for name in question.instructions, question.id:
                if self._column(name) >= 0:
                    return [self._column(name)]
        return []

    def _column(self, name: str) -> int:
        return self._columns.get(name, self._columns.get(name.lower(), -1))

    def _refusal(self) -> str:
        if not self.questions:
            return "this regression model gives numbers, and answers no question; use classify"
        more = f" and {len(self.labels) - _LISTED:,} more" if len(self.labels) > _LISTED else ""
        labels = ", ".join(map(quote, self.labels[:_LISTED])) + more
        kind = "a noul named after one of its labels" if self._is_multi_label else "a choice of all its labels"
        return f"this classifier answers only {kind} ({labels}); leave the questions out, or use an NLI model"
