"""The base of the wrappers that decide a request in several stages, each with decisions of other deciders."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from adjudge.decisions.request import Request
from adjudge.decisions.results import Result
from adjudge.engine.relay import Allowance, Relay, StagedJob, Stages
from adjudge.errors import RequestTooLargeError
from adjudge.families.family import Reading, State
from adjudge.tasks.decide.decider import Decider, Decision, Wrapper


class Decided(NamedTuple):
    result: Result
    readings: Callable[[], list[Reading]]


class Staged(Wrapper):
    def __init__(self, inner: Decider) -> None:
        super().__init__(inner)
        self._relay = Relay()

    def finish(self, decision: Decision) -> Result:
        return self._decided(decision).result if decision.decider is self else self.inner.finish(decision)

    def readings(self, decision: Decision) -> list[Reading]:
        return self._decided(decision).readings() if decision.decider is self else self.inner.readings(decision)

    @cached_property
    def _short_state(self) -> State:
        """A state with which to try a question alone."""
        return State(self.encode_state("a"), False)

    def _staged(
        self, request: Request, stages: Stages[Decided], like: Decision, tokens: int, allowance: int
    ) -> Decision:
        """`like` has the prompts that stand for the request's in an estimate. `tokens` are those known so far."""
        job = StagedJob(stages, Allowance(allowance - tokens))
        return Decision(self._relay, job, tokens, self, request, like.prompts, like.state_tokens)

    def _decided(self, decision: Decision) -> Decided:
        assert isinstance(decision.job, StagedJob)
        decided: Decided = decision.job.value()
        return decided


def prepare_later(decider: Decider, request: Request, allowance: int) -> Decision:
    """Prepare a stage after the first, for which no caller words the refusal."""
    try:
        return decider.prepare(request, allowance)
    except RequestTooLargeError:
        problem = f"with what {decider.name} must read next, this call has more tokens than --max-call-tokens"
        raise RequestTooLargeError(f"{problem}; split the call") from None
