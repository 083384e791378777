"""Speculative decoding: which tokens a reply drafts, and how many of them are worth checking.

The sampler still chooses every token, so drafts change only how many steps a reply takes. Costs are in units of a step
with one token. They are fixed numbers, never timings, so a run can be repeated step for step.
"""

import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from adjudge.backends.executor import Executor
from adjudge.engine.job import DecodeJob
from adjudge.plan.cache import slot_floats
from adjudge.plan.ops import IDS, Experts, Op, multiplied_weights
from adjudge.tasks.generate.draft_model import DraftModel

# A step of n > 1 tokens takes about 1 + batch + (n - 1) * token, since a lone token has a kernel of its own. These are
# (batch, token) as measured on SmolLM2 with AVX-512, rounded up. A GPU is taken to be no worse than the first.
_Q8_COSTS = 0.1, 0.1
_FLOAT_COSTS = 0.45, 0.15  # also for smaller formats, which leave less time to hide arithmetic in
_SNAPSHOT_COST = 0.05  # of copying recurrent state

# How often a match of 1, 2, 3... tokens goes on, before a reply shows otherwise. The last stands for all longer ones.
_MATCH_PRIORS = (0.15, 0.3, 0.45, 0.65, 0.8, 0.85, 0.9, 0.93)
_MODEL_PRIOR = 0.8
_LEARNING_RATE = 0.1  # the weight of the latest guess in an acceptance rate
_RECOVERY_RATE = 0.01  # for each step that a draft model sits out, so that it is tried again


@dataclass(frozen=True)
class Speculation:
    """What the replies of one model share."""

    most_tokens: int  # that a reply drafts in a step
    vocabulary_size: int
    batch_cost: float
    token_cost: float
    recurrent: bool
    model: DraftModel | None = None
    model_cost: float = 0.0  # of each of its guesses

    @classmethod
    def for_executor(cls, executor: Executor, most_tokens: int, model: DraftModel | None = None) -> "Speculation":
        """Estimate the costs from the weights that a token reads. Tokens share them all, except for experts."""
        plan = executor.plan
        total = _weight_bytes(plan.ops)
        q8_bytes = _weight_bytes(plan.ops, "Q8_0") if executor.precision == "int8" else 0
        batch_cost, token_cost = _Q8_COSTS if executor.backend != "cpu" or 2 * q8_bytes > total else _FLOAT_COSTS
        token_cost += (1 - token_cost) * _weight_bytes([op for op in plan.ops if isinstance(op, Experts)]) / total
        model_cost = _weight_bytes(model.executor.plan.ops) / total if model else 0.0
        return cls(most_tokens, plan.inputs[IDS], batch_cost, token_cost, bool(slot_floats(plan)), model, model_cost)


def _weight_bytes(ops: Sequence[Op], only_format: str | None = None) -> int:
    weights = (weight for op in ops for weight in multiplied_weights(op))
    return sum(weight.data.nbytes for weight in weights if only_format in (None, weight.format))


class PromptLookup:
    """Guesses that the text goes on as it did after the longest earlier n-gram that equals its end.

    Every token shows whether the guess was right, drafted or not. So backing off and resuming cost no step.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(_character, prompt))  # a string, for its fast search
        self._matched = 0  # the n-gram's length, up to the longest that has a rate
        self._next = 0  # the place that follows it
        self._rates = list(_MATCH_PRIORS)

    def add(self, token: int) -> None:
        self._text += _character(token)
        if self._matched:
            is_right = self._text[self._next] == self._text[-1]
            self._rates[self._matched - 1] += _LEARNING_RATE * (is_right - self._rates[self._matched - 1])
            if is_right:
                self._matched, self._next = min(self._matched + 1, len(self._rates)), self._next + 1
                return
        self._search()

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Yield tokens, each with its chance if those before it are right. A match that reaches the end is a loop."""
        following = self._text[self._next : self._next + most] if self._matched else ""
        for matched, character in enumerate(islice(cycle(following), most), self._matched):
            yield ord(character), self._rates[min(matched, len(self._rates)) - 1]

    def _search(self) -> None:
        """Find the longest match. Of equal ones, take the first after the last match, where a copy would resume."""
        text, resume = self._text, self._next
        self._matched = 0
        for length in range(1, min(len(self._rates) + 1, len(text))):
            ending = text[-length:]
            start = text.find(ending, max(0, resume - length), -1)
            if start < 0:
                start = text.rfind(ending, 0, -1)
            if start < 0:
                return
            self._matched, self._next = length, start + length


class Drafter:
    """One reply's drafts. They come from prompt lookup, or else from the draft model."""

    def __init__(self, speculation: Speculation, prompt: Sequence[int]) -> None:
        self._speculation = speculation
        self.has_model = speculation.model is not None
        self._lookup = PromptLookup(prompt)
        self._ids = array("i", prompt)
        self._model_rate = _MODEL_PRIOR
        self._unchecked: list[int] = []  # the draft model's guesses at the next tokens

    def add(self, token: int) -> None:
        """Record the token that was chosen."""
        self._lookup.add(token)
        self._ids.append(token)
        if self._unchecked:
            is_right = self._unchecked.pop(0) == token
            self._model_rate += _LEARNING_RATE * (is_right - self._model_rate)
            if not is_right:
                self._unchecked.clear()

    def draft(self, job: DecodeJob, most: int, step_tokens: int) -> list[int]:
        most, model = min(most, self._speculation.most_tokens), self._speculation.model
        step = _Step(self._speculation, step_tokens)
        for token, chance in self._lookup.guesses(most):
            if not step.gains(chance):
                break
            step.add(token, chance)
        drafts = step.drafts()
        return self._ask(model, job, most, step_tokens) if model and not drafts else drafts

    def _ask(self, model: DraftModel, job: DecodeJob, most: int, step_tokens: int) -> list[int]:
        """Run the draft model for as long as its next guess is likely to repay its step."""
        step, rate, cost = _Step(self._speculation, step_tokens), self._model_rate, self._speculation.model_cost
        self._unchecked = []
        if not step.gains(rate, cost + step.entry_cost):
            self._model_rate += _RECOVERY_RATE * (_MODEL_PRIOR - rate)
            return []
        for token, probability in islice(model.guesses(job, self._ids, self._speculation.vocabulary_size), most):
            self._unchecked.append(token)
            chance = (rate + probability) / 2
            if not step.gains(chance):
                break
            step.add(token, chance)
            if not step.gains(rate, cost):
                break
        return step.drafts()


class _Step:
    """The tokens that a step is expected to yield, and its cost, as one reply's drafts are added to it."""

    def __init__(self, speculation: Speculation, tokens: int) -> None:
        self._token_cost, self._recurrent = speculation.token_cost, speculation.recurrent
        self._tokens = float(tokens)
        self._cost = 1 + speculation.batch_cost * (tokens > 1) + (tokens - 1) * self._token_cost
        self._plain_speed = self._tokens / self._cost
        # What the step pays for having any draft at all.
        self.entry_cost = speculation.batch_cost * (tokens == 1) + _SNAPSHOT_COST * self._recurrent
        self._drafts: list[int] = []
        self._chance = 1.0  # that all of them are accepted

    def gains(self, chance: float, drafting_cost: float = 0.0) -> bool:
        """Tell whether one more draft would yield tokens faster than the step does so far."""
        return self._chance * chance * self._cost > self._tokens * (self._added_cost(chance) + drafting_cost)

    def add(self, token: int, chance: float) -> None:
        self._cost += self._added_cost(chance)
        self._chance *= chance
        self._tokens += self._chance
        self._drafts.append(token)

    def drafts(self) -> list[int]:
        """Return those that were added, unless the step is faster with none."""
        return self._drafts if self._tokens > self._plain_speed * (self._cost + self.entry_cost) else []

    def _added_cost(self, chance: float) -> float:
        """If this draft is the first that misses, a recurrent model computes the tokens before it again."""
        recomputed = self._chance * (1 - chance) * (1 + len(self._drafts)) if self._recurrent else 0
        return self._token_cost * (1 + recomputed)


def _character(token: int) -> str:
    return chr(min(token, sys.maxunicode))
