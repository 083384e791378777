"""`--long windows`: deciding a state that is longer than a sequence, from overlapping windows of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import msgspec

from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.errors import RequestTooLargeError, TokenBudgetError
from adjudge.families.family import Prompt, Reading, State, softmax
from adjudge.plan.batch import Outputs
from adjudge.tasks.decide.decider import Wrapper

_LEAST_WINDOW = 16  # tokens; a smaller one holds no sentence


class Windowed(Wrapper):
    def prompt(self, question: Question, state: State, budget: Budget, allowance: int) -> Prompt:
        """Return the sequences of each window in turn. A state that fits has its usual prompt."""
        refusal = None
        try:
            whole = self.inner.prompt(question, state, budget, allowance)
            if not whole.cut.state:
                return whole
            room = len(state.ids) - whole.cut.state
        except TokenBudgetError as error:
            if error._state_room is None:
                raise
            room, refusal = error._state_room, error
        if room - sum(self._frame) < _LEAST_WINDOW:
            if refusal:
                raise refusal
            return whole
        prompts = []
        for ids in self._windows(state.ids, room):  # each asks its question alone, whatever the family
            prompt = self.inner.prompt(question, State(ids, state.keeps_end), budget, allowance)
            prompts.append(prompt)
            allowance -= sum(sequence.length for sequence in prompt.sequences)
            if allowance < 0:
                raise RequestTooLargeError
        sequences = [sequence for each in prompts for sequence in each.sequences]
        return Prompt(sequences, prompt.cut, prompt.collapsed, len(prompts))

    def read(self, question: Question, prompt: Prompt, outputs: Sequence[Outputs]) -> Reading:
        if prompt.windows == 1:
            return self.inner.read(question, prompt, outputs)
        run = len(outputs) // prompt.windows
        spans = [slice(start, start + run) for start in range(0, len(outputs), run)]
        windows = [self.inner.read(question, Prompt(prompt.sequences[span]), outputs[span]) for span in spans]
        return msgspec.structs.replace(strongest(question, windows), windows=windows)

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """How many tokens at a state's start and end are the family's own words: those that any two states share."""
        first, second = self.encode_state("one"), self.encode_state("two")
        return _shared(first, second), _shared(first[::-1], second[::-1])

    def _windows(self, ids: Ids, room: int) -> Iterator[Ids]:
        """Yield evenly spaced, full windows. Each shares at least half of itself with the next."""
        before, after = self._frame
        opening, text, closing = ids[:before], ids[before : len(ids) - after], ids[len(ids) - after :]
        size = room - before - after
        last = len(text) - size
        steps = -(-last // (size // 2))
        for step in range(steps + 1):
            start = step * last // steps
            yield opening + text[start : start + size] + closing


def strongest(question: Question, windows: Sequence[Reading]) -> Reading:
    """Return the window that says yes most strongly, or for any other type of question the surest.

    Most of a long text is neutral, and would outvote the one passage that matters.
    """

    def strength(reading: Reading) -> float:
        shares = softmax(reading.logits, reading.temperature)
        return shares[1] if question.type == "noul" else max(shares)

    # NaN loses every comparison, and must reach `answer`, which reports it.
    return max(windows, key=lambda reading: (not reading.is_finite, strength(reading)))


def _shared(left: Ids, right: Ids) -> int:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), 0)
