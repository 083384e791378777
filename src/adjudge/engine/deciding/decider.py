"""One loaded decision model: request -> job -> result."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

from adjudge.backends.executor import Executor
from adjudge.checkpoint.sources.identity import model_digest
from adjudge.checkpoint.sources.source import Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.decisions.answers import answer, usage
from adjudge.decisions.calibration import Budgets, Rules
from adjudge.decisions.families.catalog import open_family
from adjudge.decisions.families.family import NO_CUT, Family, Prompt, Reading, State
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget, Request
from adjudge.decisions.results import Answer, Result
from adjudge.decisions.windows import Frame, deciding, state_frame, windowed_prompt
from adjudge.engine.deciding.runner import Runner
from adjudge.engine.generating.generator import Generator
from adjudge.engine.job import Job
from adjudge.engine.precision import open_plan
from adjudge.engine.settings import Settings
from adjudge.errors import RequestTooLargeError, SettingError, TokenBudgetError, quote
from adjudge.plan.batch import Outputs, Row

_CHARACTERS_PER_TOKEN = 8  # twice that of prose, so this many for each allowed token is nearly always too many
_SEAM_TOKENS = 64  # more than the tokens that cutting a text can add at the cut


@dataclass(eq=False, slots=True)
class Decision:
    """A request that is tokenized and ready to queue."""

    decider: "Decider"
    request: Request
    prompts: dict[str, Prompt]  # by question id
    state_tokens: int
    tokens: int  # in all its rows
    job: Job
    rerun: list[str] | None = None  # with a second pass, the questions that got one


class SecondPass(Protocol):
    exact: "Decider"

    def __call__(self, decision: Decision) -> Job | None: ...


class Decider:
    """Thread-safe. `prepare` and `finish` run in the caller's thread, so that the runner's threads only run batches."""

    def __init__(
        self, location: Location, settings: Settings, family: Family, start: Callable[[], Runner | Generator]
    ) -> None:
        """`start` is called once the settings are known to fit the model."""
        self.name, self.settings, self.family = location.name, settings, family
        self.rules: Rules | None = None  # set at load, from the calibration
        self.second_pass: SecondPass | None = None
        self._location = location
        if settings.max_len and settings.max_len > self.longest_row:
            raise SettingError(self._too_long(settings.max_len))
        max_len = settings.max_len or min(family.budget.max_len or sys.maxsize, self.longest_row)
        self.budget = Budget(max_len, settings.head_max_len, settings.allow_truncation).over(family.budget)
        self.runner = start()

    @cached_property
    def digest(self) -> str:
        return model_digest(self._location)

    @property
    def budgets(self) -> Budgets:
        """Return the budgets in use, as a calibration records them."""
        settings, budget = self.settings, self.budget
        return Budgets(
            budget.max_len, budget.head_max_len, settings.allow_truncation, settings.long, settings.literal_text
        )

    @property
    def longest_row(self) -> int:
        return self.family.max_positions

    @property
    def executor(self) -> Executor:
        """The first replica's, which stands for all."""
        return self.runner.executors[0]

    @property
    def runners(self) -> list[Runner | Generator]:
        return [self.runner, self.second_pass.exact.runner] if self.second_pass else [self.runner]

    @property
    def batch_tokens(self) -> int:
        """What keeps every replica busy."""
        return sum(executor.batch_tokens for executor in self.runner.executors)

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        """Stops as soon as the rows hold more tokens than the `allowance`, since each has a copy of the state."""
        if request.budget.max_len and request.budget.max_len > self.longest_row:
            raise TokenBudgetError(self._too_long(request.budget.max_len))
        budget, limit = request.budget.over(self.budget), self.settings.max_input_tokens
        state = State(self._encode_state(request.state), request.keeps_end)
        prompts, tokens = {}, 0
        rows: list[Row] = []
        for question in request.questions:
            if self.rules:
                self.rules.of(question)  # a question that changed is refused before it costs anything
            if self.settings.long == "windows":
                prompt = windowed_prompt(self.family, question, state, budget, self._frame, allowance - tokens)
            else:
                prompt = self.family.prompt(question, state, budget)
            if self.rules:
                self.rules.check_budget(question, budget, prompt.cut != NO_CUT)
            prompts[question.id] = prompt
            lengths, cut = [row.length for row in prompt.rows], prompt.cut
            if limit and (whole := max(lengths) + cut.state + cut.instructions + cut.options) > limit:
                raise _over_input_limit(f"question {quote(question.id)}: with the state it has {whole:,}", limit)
            if (tokens := tokens + sum(lengths)) > allowance:
                raise RequestTooLargeError
            rows += prompt.rows
        decision = Decision(self, request, prompts, len(state.ids), tokens, self.job(rows, request.priority))
        if self.second_pass:
            decision.job.review = partial(self.second_pass, decision)
        return decision

    def job(self, rows: list[Row], priority: int) -> Job:
        return Job(rows, priority)

    def submit(self, *decisions: Decision) -> None:
        self.runner.submit([decision.job for decision in decisions])

    def read(self, decision: Decision) -> list[Reading]:
        """Wait for a submitted decision's logits."""
        try:
            outputs = decision.job.result()
        except BaseException:
            decision.job.cancel()  # after Ctrl-C, the rest of its rows need not run
            raise
        return [
            windows[0] if len(windows) == 1 else deciding(question, windows)
            for question, windows in self.window_readings(decision, outputs)
        ]

    def window_readings(self, decision: Decision, outputs: list[Outputs]) -> Iterator[tuple[Question, list[Reading]]]:
        end = 0
        for question in decision.request.questions:
            prompt = decision.prompts[question.id]
            start, end, run = end, end + len(prompt.rows), len(prompt.rows) // prompt.windows
            yield question, [self.family.read(question, outputs[i : i + run]) for i in range(start, end, run)]

    def answer(self, request: Request, question: Question, reading: Reading) -> Answer:
        """All that follows from one question's logits. It has no side effects."""
        rule = self.rules.of(question) if self.rules else None
        return answer(question, reading, self.settings.decimals, request.min_confidence, rule)

    def finish(self, decision: Decision) -> Result:
        """Wait for a submitted decision's answers."""
        request = decision.request
        answers = {
            question.id: self.answer(request, question, reading)
            for question, reading in zip(request.questions, self.read(decision), strict=True)
        }
        return Result(self.name, answers, usage(decision.prompts, decision.state_tokens, decision.rerun))

    def close(self) -> None:
        for runner in self.runners:
            runner.close()

    @cached_property
    def _frame(self) -> Frame:
        return state_frame(self._encode_state("one"), self._encode_state("two"))

    def _encode_state(self, text: str) -> Ids:
        """A state that is far past the input limit is refused for its start alone."""
        limit = self.settings.max_input_tokens
        if limit and len(text) > (enough := _CHARACTERS_PER_TOKEN * (limit + _SEAM_TOKENS)):
            count = len(self.family.encode_state(text[:enough]))
            if count > limit + _SEAM_TOKENS:
                raise _over_input_limit(f"the first {enough:,} characters of the state have {count:,}", limit)
        return self.family.encode_state(text)

    def _too_long(self, max_len: int) -> str:
        return f"max_len is {max_len:,}, and {self.name} reads at most {self.family.max_positions:,} tokens"


def open_encoder(location: Location, settings: Settings) -> Decider:
    family = open_family(location.folder, settings.literal_text)

    def start() -> Runner:
        executors = open_plan(
            family.plan, location, settings.device, settings.precision, settings.threads, settings.replicas
        )
        return Runner(executors, settings.scheduling)

    return Decider(location, settings, family, start)


def _over_input_limit(count: str, limit: int) -> TokenBudgetError:
    return TokenBudgetError(f"{count} tokens, and --max-input-tokens is {limit:,}; shorten it")
