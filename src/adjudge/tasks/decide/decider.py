"""The task of deciding on one family's model, and the base of its wrappers."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from adjudge.backends.executor import Executor
from adjudge.checkpoint.text.tokenizer import Ids, overlong_start
from adjudge.decisions.calibration import Budgets, FittedRule, Rule
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget, Request
from adjudge.decisions.results import Answer, Result
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.errors import RequestTooLargeError, TokenBudgetError, quote
from adjudge.families.family import Family, Prompt, Reading, State
from adjudge.families.joint import JointSequence
from adjudge.plan.batch import Outputs, TokenSequence
from adjudge.settings import Settings
from adjudge.tasks.decide.answers import answer, usage
from adjudge.tasks.task import Prepared, Task


@dataclass(eq=False, slots=True)
class Decision(Prepared):
    """Its job has the sequences of each prompt in turn. A prompt may be that of several questions."""

    decider: "Decider"  # the one that built its prompts, and reads its outputs
    request: Request
    prompts: dict[str, Prompt]  # by question id
    state_tokens: int

    def spans(self) -> Iterator[tuple[Question, Prompt, slice]]:
        """Yield each question with its prompt, and the place of that prompt's sequences in the job."""
        end, places = 0, dict[int, slice]()
        for question in self.request.questions:
            prompt = self.prompts[question.id]
            if id(prompt) not in places:
                start, end = end, end + len(prompt.sequences)
                places[id(prompt)] = slice(start, end)
            yield question, prompt, places[id(prompt)]

    @property
    def is_heavy(self) -> bool:
        return self.decider.family.has_heavy_readout or super(Decision, self).is_heavy


class Decider(Task[Request, Decision, Result]):
    """Each question passes three steps, `prompt`, `read` and `answer`, which a wrapper may change."""

    def __init__(self, name: str, family: Family, engine: Engine, settings: Settings, context: int) -> None:
        """`context` is the longest sequence that the engine takes."""
        super().__init__(name, engine)
        self.family, self.settings, self.context = family, settings, context
        max_len = settings.max_len or min(family.budget.max_len or sys.maxsize, context)
        self.budget = Budget(max_len, settings.head_max_len, settings.allow_truncation).over(family.budget)

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        if request.budget.max_len and request.budget.max_len > self.context:
            raise TokenBudgetError(past_context(self.name, self.family, self.context, request.budget.max_len))
        budget, limit = request.budget.over(self.budget), self.settings.max_input_tokens
        state = State(self.encode_state(request.state), request.keeps_end, request.questions)
        prompts, taken, tokens = {}, set(), 0
        sequences: list[TokenSequence] = []
        for question in request.questions:
            prompt = prompts[question.id] = self.prompt(question, state, budget, allowance - tokens)
            if id(prompt) in taken:
                continue
            taken.add(id(prompt))
            lengths, cut = [sequence.length for sequence in prompt.sequences], prompt.cut
            uncut = max(lengths) + cut.state + cut.instructions + cut.options
            if limit and uncut > limit:
                raise _over_input_limit(f"question {quote(question.id)}: with the state it has {uncut:,}", limit)
            tokens += sum(lengths)
            if tokens > allowance:  # checked for each question, since each has a copy of the state
                raise RequestTooLargeError
            sequences += prompt.sequences
        job = Job(sequences, request.priority, self.family.reduce)
        return Decision(self.engine, job, tokens, self, request, prompts, len(state.ids))

    def finish(self, decision: Decision) -> Result:
        request = decision.request
        answers = {
            question.id: self.answer(request, question, reading)
            for question, reading in zip(request.questions, self.readings(decision), strict=True)
        }
        return Result(self.name, answers, usage(decision.prompts, decision.state_tokens))

    def readings(self, decision: Decision) -> list[Reading]:
        """Wait for a submitted decision's outputs, and return each question's logits."""
        outputs = decision.job.result()
        return [self.read(question, prompt, outputs[span]) for question, prompt, span in decision.spans()]

    def encode_state(self, text: str) -> Ids:
        """Tokenize a state. One that is far past the input limit is refused for its start alone."""
        text, limit = self.family.spell_state(text), self.settings.max_input_tokens
        start = limit and overlong_start(self.family.encode_state, text, limit)
        if limit and start:
            raise _over_input_limit(f"the first {start[0]:,} characters of the state have {start[1]:,}", limit)
        return self.family.encode_state(text)

    def prompt(self, question: Question, state: State, budget: Budget, allowance: int) -> Prompt:
        """Build a question's sequences."""
        return self.family.prompt(question, state, budget)

    def read(self, question: Question, prompt: Prompt, outputs: Sequence[Outputs]) -> Reading:
        """Turn the outputs of a question's sequences into a logit for each option."""
        sequence = prompt.sequences[0]
        if isinstance(sequence, JointSequence):
            return sequence.read(question, outputs[0])
        return self.family.read(question, outputs)

    def answer(self, request: Request, question: Question, reading: Reading) -> Answer:
        """Compute all that follows from a question's logits, with no side effects."""
        return answer(question, reading, self.settings.decimals, request.min_confidence)

    def suited(self, samples: Sequence[Request]) -> list[Request]:
        """Return sample requests with questions that the model can answer: its own, or those of the right kinds."""
        family = self.family
        return [
            msgspec.structs.replace(
                each, questions=family.questions or tuple(filter(family.can_answer, each.questions))
            )
            for each in samples
        ]

    def rule(self, question: Question) -> Rule | None:
        """Return the rule by which a calibration judges a question's answers, or None without a calibration."""
        return None

    @property
    def questions(self) -> tuple[Question, ...]:
        """The stored questions, which are asked of a request that has none."""
        return self.settings.questions or self.family.questions

    @property
    def fitted(self) -> Mapping[str, FittedRule]:
        """The rules that a calibration has for this model, by question id."""
        return {}

    @property
    def budgets(self) -> Budgets:
        """The budgets in use, as a calibration records them."""
        settings, budget = self.settings, self.budget
        return Budgets(
            max_len=budget.max_len,
            head_max_len=budget.head_max_len,
            allow_truncation=settings.allow_truncation,
            long=settings.long,
            literal_text=settings.literal_text,
            shortlist=Path(settings.shortlist).name if settings.shortlist else None,
            shortlist_size=settings.shortlist_size if settings.shortlist else None,
            tournament=settings.tournament,
        )

    @property
    def digest(self) -> str:
        return self.family.digest

    @property
    def executor(self) -> Executor:
        """The first replica's executor, which stands for all."""
        return self.engine.executors[0]

    @property
    def precision(self) -> str:
        return self.executor.precision

    @property
    def engines(self) -> list[Engine]:
        """Every engine that its jobs may reach."""
        return [self.engine]

    def close(self) -> None:
        for engine in self.engines:
            engine.close()


class Wrapper(Decider):
    """A decider that leaves each step to an inner one. A subclass overrides what it changes.

    The inherited `prepare`, `readings` and `finish` run the three steps themselves. So a wrapper of whole requests,
    which may go around another such as `Adaptive`, overrides those and calls the inner decider's.
    """

    def __init__(self, inner: Decider, name: str | None = None) -> None:
        super().__init__(name or inner.name, inner.family, inner.engine, inner.settings, inner.context)
        self.inner = inner

    def prompt(self, question: Question, state: State, budget: Budget, allowance: int) -> Prompt:
        return self.inner.prompt(question, state, budget, allowance)

    def read(self, question: Question, prompt: Prompt, outputs: Sequence[Outputs]) -> Reading:
        return self.inner.read(question, prompt, outputs)

    def answer(self, request: Request, question: Question, reading: Reading) -> Answer:
        return self.inner.answer(request, question, reading)

    def rule(self, question: Question) -> Rule | None:
        return self.inner.rule(question)

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.inner.questions

    @property
    def fitted(self) -> Mapping[str, FittedRule]:
        return self.inner.fitted

    @property
    def precision(self) -> str:
        return self.inner.precision

    @property
    def engines(self) -> list[Engine]:
        return self.inner.engines


def past_context(name: str, family: Family, context: int, max_len: int) -> str:
    """Say why a `max_len` that is above the context cannot be used."""
    if max_len > family.max_positions:
        return f"max_len is {max_len:,}, and {name} reads at most {family.max_positions:,} tokens"
    return f"max_len is {max_len:,}, and {name} is loaded with a context of {context:,}; raise --context"


def _over_input_limit(count: str, limit: int) -> TokenBudgetError:
    return TokenBudgetError(f"{count} tokens, and --max-input-tokens is {limit:,}; shorten it")
