"""Zero-shot decisions from a classifier trained on natural language inference. The state is the premise."""

from collections.abc import Sequence

from adjudge.checkpoint.location import Location
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.families.family import Prompt, Reading, State
from adjudge.families.text_encoder import TextEncoder
from adjudge.plan.batch import Outputs


class Nli(TextEncoder):
    name = "nli"

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        assert self.setup.nli_columns
        self._contradiction, self._entailment = self.setup.nli_columns
        self.budget = Budget(self.max_positions)
        self.tokenizer.pair_frame()  # which refuses a tokenizer that has none

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        return self.state_pairs(question, state, budget, _hypotheses(question))

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        logits = self.logits(outputs)
        if question.type == "noul":
            return Reading([logits[0][self._contradiction], logits[0][self._entailment]])
        return Reading([each[self._entailment] for each in logits])


def _hypotheses(question: Question) -> list[str]:
    if question.type == "noul":
        return [question.instructions]
    texts = (option.text if question.type == "choice" else option.description for option in question.options)
    return [f"{question.instructions} {text}" for text in texts]
