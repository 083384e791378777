"""Deciding on an embedder. A set of options is embedded once, and kept for the requests that follow."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.questions import Option, Question
from adjudge.decisions.request import Budget
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.errors import RequestTooLargeError
from adjudge.families.embedder import Embedder
from adjudge.families.family import Prompt, Reading, State, over_budget
from adjudge.families.text_encoder import option_text
from adjudge.plan.batch import Outputs, TokenSequence
from adjudge.settings import Settings
from adjudge.tasks.decide.decider import Decider

_KEPT_BYTES = 2**26  # about 40,000 options of MiniLM's
_SET_BYTES, _OPTION_BYTES = 1024, 192  # of their Python objects
# Under any queue policy the options must be ready before the state that waits for them.
_FIRST = -(2**31)


class _OptionSet:
    """The job that embeds some options, and once that has been read, only their directions."""

    def __init__(self, family: Embedder, job: Job, characters: int) -> None:
        self._family = family
        self._content: Job | Floats = job
        self.size = _SET_BYTES + characters + (_OPTION_BYTES + 4 * family.dimensions) * len(job.sequences)

    @property
    def has_failed(self) -> bool:
        job = self._content
        return isinstance(job, Job) and job.ended and len(job.outputs) < len(job.sequences)

    def directions(self) -> Floats:
        """Return [options, dimensions]. The job was queued before any state that needs it, so this rarely waits."""
        content = self._content
        if isinstance(content, Job):
            self._content = content = self._family.directions(content.result(), self._family.option_prompt)
        return content


class SimilarityDecider(Decider):
    family: Embedder

    def __init__(self, name: str, family: Embedder, engine: Engine, settings: Settings, context: int) -> None:
        super().__init__(name, family, engine, settings, context)
        self._sets: OrderedDict[tuple[Option, ...], _OptionSet] = OrderedDict()  # the last was used most recently
        self._size = 0
        self._lock = threading.Lock()

    def prompt(self, question: Question, state: State, budget: Budget, allowance: int) -> Prompt:
        """Options that are new are queued at once, as a job of their own that all requests share."""
        prompt = self.family.prompt(question, state, budget)
        self._option_set(question, allowance)
        return prompt

    def read(self, question: Question, prompt: Prompt, outputs: Sequence[Outputs]) -> Reading:
        return self.family.read(question, [*outputs, (self._option_set(question).directions(),)])

    def _option_set(self, question: Question, allowance: int = sys.maxsize) -> _OptionSet:
        key = question.options
        with self._lock:
            kept = self._sets.get(key)
            if kept and not kept.has_failed:
                self._sets.move_to_end(key)
                return kept
            job = Job(self._sequences(question, allowance), _FIRST)
            self.engine.submit([job])
            new = _OptionSet(self.family, job, question.characters)
            self._size += new.size - (self._sets.pop(key).size if kept else 0)
            self._sets[key] = new
            while self._size > _KEPT_BYTES and len(self._sets) > 1:
                self._size -= self._sets.popitem(last=False)[1].size
            return new

    def _sequences(self, question: Question, allowance: int) -> list[TokenSequence]:
        """An option is never cut, and a request's own `max_len` is only for its state."""
        family, max_len = self.family, self.budget.max_len or self.context
        texts = [family.option_prompt + option_text(option) for option in question.options]
        sequences = [family.sequence(ids) for ids in family.encode_many(texts)]
        lengths = [sequence.length for sequence in sequences]
        if max(lengths) > max_len:
            problem = f"one option has {max(lengths):,} tokens, and max_len is {max_len:,}"
            raise over_budget(question, problem, "shorten it", truncation_helps=False)
        if sum(lengths) > allowance:
            raise RequestTooLargeError
        return sequences
