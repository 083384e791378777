"""`--precision adaptive`: a pass in int8, then float32 again for the questions that it leaves too close to call."""

import json
import logging
import math
import sys
from contextlib import suppress
from dataclasses import replace

import msgspec

from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.checkpoint.weights.quantized import cache_path, stamp
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Result
from adjudge.decisions.samples import varied_requests
from adjudge.engine.engine import Engine
from adjudge.engine.job import ChainedJob, Job
from adjudge.errors import CheckpointError, SettingError, TokenBudgetError
from adjudge.families.family import Reading
from adjudge.plan.batch import Outputs
from adjudge.tasks.decide.decider import Decider, Decision, Wrapper
from adjudge.tasks.decide.windows import strongest
from adjudge.version import __version__

# The margin, in root-mean-square errors. Errors have long tails, but a wrong decision needs a large one that also
# points the wrong way, on a question that is just outside the margin.
_ERRORS_IN_MARGIN = 3


class Adaptive(Wrapper):
    def __init__(self, inner: Decider, exact: Engine, margin: float) -> None:
        """`inner` runs in int8. `margin` bounds how far that moves the difference between a question's logits."""
        super().__init__(inner)
        self.exact, self.margin = exact, margin

    def prepare(self, request: Request, allowance: int = sys.maxsize) -> Decision:
        decision = super().prepare(request, allowance)
        return replace(decision, job=_TwoPasses(self, decision))

    def finish(self, decision: Decision) -> Result:
        assert isinstance(decision.job, _TwoPasses)
        result = super().finish(decision)
        usage = msgspec.structs.replace(result.usage, rerun_questions=decision.job.rerun)
        return msgspec.structs.replace(result, usage=usage) if result.answers else result

    def is_close(self, request: Request, question: Question, reading: Reading) -> bool:
        """Tell whether what the caller would act on can change when the leading option gains or loses the margin."""
        windows = reading.windows or [reading]
        if not all(window.is_finite for window in windows):
            return True
        winner = strongest(question, windows)

        def outcome(own: float, others: float) -> tuple[object, ...]:
            nudged = [_nudged(question, each, own if each is winner else others) for each in windows]
            moved = strongest(question, nudged)
            answer = self.answer(request, question, moved)
            return _best(moved), answer.abstention, answer.review

        up, down = self.margin, -self.margin
        return len({outcome(0, 0), outcome(up, up), outcome(down, down), outcome(down, up)}) > 1

    @property
    def precision(self) -> str:
        return "adaptive"

    @property
    def engines(self) -> list[Engine]:
        return [*self.inner.engines, self.exact]


class _TwoPasses(ChainedJob):
    """A decision's job in int8, followed by its close questions in float32, whose outputs replace the first ones."""

    __slots__ = ("_adaptive", "_decision", "_places", "rerun")

    def __init__(self, adaptive: Adaptive, decision: Decision) -> None:
        super().__init__(decision.job.sequences, decision.job.priority, decision.job.reduce)
        self._adaptive, self._decision = adaptive, decision
        self._places: list[int] = []  # of the sequences that run again
        self.rerun: list[str] = []  # the ids of their questions

    def follow(self, outputs: list[Outputs]) -> Job | None:
        adaptive, decision = self._adaptive, self._decision
        for question, prompt, span in decision.spans():
            if adaptive.is_close(decision.request, question, adaptive.read(question, prompt, outputs[span])):
                self.rerun.append(question.id)
                self._places += range(span.start, span.stop)
        self._places = sorted(set(self._places))  # questions that are asked together share their sequence
        if not self._places:
            return None
        second = Job([self.sequences[place] for place in self._places], self.priority, self.reduce)
        adaptive.exact.submit([second])
        return second

    def result(self) -> list[Outputs]:
        outputs = super().result()
        if self.sequel:
            for place, exact in zip(self._places, self.sequel.result(), strict=True):
                outputs[place] = exact
        return outputs


def measure_margin(fast: Decider, exact: Engine) -> float:
    """Return the margin of a checkpoint's int8 on this instruction set.

    It is measured once on fixed samples and kept in the cache, so that an answer never depends on earlier requests.
    """
    location = fast.family.location
    path = cache_path(location, f"-{chosen_isa()}.margin")
    origin = f"{__version__} {fast.budget} {stamp(location)}"
    with suppress(OSError, msgspec.DecodeError):
        made_from, margin = msgspec.json.decode(path.read_bytes(), type=tuple[str, float])
        if made_from == origin and margin >= 0:
            return margin
    logging.getLogger("adjudge").warning("measuring the error of int8 on %s, once", location.name)
    errors = []
    for request in fast.suited(varied_requests()):
        for rough, true in zip(_readings(fast, fast.engine, request), _readings(fast, exact, request), strict=True):
            moves = [a - b for a, b in zip(rough.logits, true.logits, strict=True)]
            own = moves.pop(_best(true))
            errors += [own - move for move in moves]  # in the best option's lead over each other
    margin = _ERRORS_IN_MARGIN * math.hypot(*errors) / math.sqrt(len(errors))
    if not math.isfinite(margin):
        raise CheckpointError(f"{location.name}'s output is not a number; its weights are damaged")
    with suppress(OSError):  # a part of it would not parse, and is measured again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([origin, margin]))
    return margin


def _readings(decider: Decider, engine: Engine, request: Request) -> list[Reading]:
    try:
        decision = decider.prepare(request)
    except TokenBudgetError as error:
        problem = f"--precision adaptive measures its margin on sample questions, which fail: {error}"
        raise SettingError(problem) from None
    engine.submit([decision.job])
    return decider.readings(decision)


def _best(reading: Reading) -> int:
    return reading.logits.index(max(reading.logits))


def _nudged(question: Question, reading: Reading, shift: float) -> Reading:
    leading = 1 if question.type == "noul" else _best(reading)  # as `strongest` ranks windows
    logits = [logit + shift * (index == leading) for index, logit in enumerate(reading.logits)]
    return msgspec.structs.replace(reading, logits=logits)
