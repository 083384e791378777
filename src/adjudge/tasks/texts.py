"""What embedding, reranking and classifying share: texts become sequences, and their outputs a row each."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from adjudge.checkpoint.text.tokenizer import Ids, overlong_start
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.errors import CheckpointError, EmptyTextError, RequestError, RequestTooLargeError, TokenBudgetError, quote
from adjudge.families.text_encoder import TextEncoder
from adjudge.plan.batch import Outputs, TokenSequence
from adjudge.settings import Settings
from adjudge.tasks.task import Prepared, Task

Encoded = tuple[Ids, Ids | None]  # a text's tokens, or those of a pair


class TextRequest(msgspec.Struct, frozen=True, kw_only=True):
    texts: Sequence[Any]  # which `prepare` checks
    allow_truncation: bool | None = None  # None leaves it to the model's settings
    keeps_end: bool | None = None  # whether a cut takes a text's start. None leaves it to the tokenizer's config
    priority: int = 0
    places: Sequence[int] | None = None  # of the texts in a longer list, for messages

    def naming(self, index: int) -> str:
        """Return what a message calls a text. Users count from 1."""
        return f"text {(index if self.places is None else self.places[index]) + 1:,}"


class TextResult(msgspec.Struct, frozen=True):
    model: str
    values: Floats  # a row for each text, in the request's order
    tokens: int  # that were read, special ones included
    dropped_tokens: int  # that truncation took


@dataclass(eq=False, slots=True)
class PreparedTexts(Prepared):
    request: Any  # of its task's kind
    dropped_tokens: int


TextRequestT = TypeVar("TextRequestT", bound=TextRequest)


class TextTask(Task[TextRequestT, PreparedTexts, TextResult], Generic[TextRequestT]):
    def __init__(self, name: str, family: TextEncoder, engine: Engine, settings: Settings) -> None:
        super().__init__(name, engine)
        self.family, self.settings = family, settings
        self.max_len = settings.max_len or family.budget.max_len or family.max_positions

    @abstractmethod
    def encode(self, request: TextRequestT) -> list[Encoded]:
        """Check a request, and return the tokens of each of its texts, uncut and without the special ones."""

    @abstractmethod
    def values(self, request: TextRequestT, rows: Floats) -> Floats:
        """Turn the model's rows into what the request asks for."""

    def prompt(self, request: TextRequestT) -> str:
        """Return the text that goes before each of a request's."""
        return self.family.default_prompt

    def prepare(self, request: TextRequestT, allowance: int = sys.maxsize) -> PreparedTexts:
        family, limit = self.family, self.settings.max_input_tokens or sys.maxsize
        sequences, tokens, dropped = [], 0, 0
        for index, (first, second) in enumerate(self.encode(request)):
            sequence = family.sequence(first, second)
            if sequence.length > self.max_len or sequence.length > limit:
                whole, sequence = sequence.length, self._cut(request, index, first, second, sequence.length)
                dropped += whole - sequence.length
            tokens += sequence.length
            if tokens > allowance:
                raise RequestTooLargeError
            sequences.append(sequence)
        if family.head and not family.head.pools_in_plan:
            job: Job = _PoolingJob(sequences, request.priority, partial(family.pool, prompt=self.prompt(request)))
        else:
            job = Job(sequences, request.priority)
        return PreparedTexts(self.engine, job, tokens, request, dropped)

    def finish(self, prepared: PreparedTexts) -> TextResult:
        rows = self.family.rows(prepared.job.result())
        if not np.isfinite(rows).all():
            raise CheckpointError(
                f"{self.name}'s output is not a number; its weights are damaged, or overflow at this --precision"
            )
        return TextResult(self.name, self.values(prepared.request, rows), prepared.tokens, prepared.dropped_tokens)

    def tokenize(
        self,
        request: TextRequestT,
        texts: Sequence[Any],
        naming: Callable[[int], str],
        prompt: str = "",
        is_cut: bool = False,
    ) -> list[Ids]:
        """Check texts, and return their tokens after the prompt. One far past a limit is refused for its start.

        `is_cut` says that the caller cuts them, even if the request allows no truncation.
        """
        limit = self.settings.max_input_tokens if is_cut or self._may_cut(request) else self.max_len
        for index, text in enumerate(texts):
            if not isinstance(text, str) or not text:
                raise _not_a_text(naming(index), text)
            if not text.isascii() and not _is_unicode(text):
                raise RequestError(f"{naming(index)} has a lone surrogate; send valid Unicode")
            start = limit and len(text) > limit and overlong_start(self.family.tokenizer.encode, text, limit)
            if start:
                raise self._too_long(f"the first {start[0]:,} characters of {naming(index)} have", start[1])
        return self.family.encode_many([prompt + text for text in texts] if prompt else texts)

    def _may_cut(self, request: TextRequestT) -> bool:
        return self.settings.allow_truncation if request.allow_truncation is None else request.allow_truncation

    def _cut(self, request: TextRequestT, index: int, first: Ids, second: Ids | None, length: int) -> TokenSequence:
        """Return what fits of a text. Of a pair, the longer text is cut first, as in transformers."""
        room = self.family.room(self.max_len, is_pair=second is not None)
        if not self._may_cut(request) or length > (self.settings.max_input_tokens or length):
            subject = request.naming(index) if second is None else f"the pair of {request.naming(index)}"
            raise self._too_long(f"{subject} has", length)
        if room < (1 if second is None else 2):
            raise TokenBudgetError(f"max_len {self.max_len} leaves no room for {request.naming(index)}; raise it")
        keeps_end = self.family.keeps_end if request.keeps_end is None else request.keeps_end

        def kept(ids: Ids, count: int) -> Ids:
            return ids[len(ids) - count :] if keeps_end else ids[:count]

        if second is None:
            return self.family.sequence(kept(first, room))
        shorter = min(len(first), len(second), room // 2)
        own = shorter if len(first) <= len(second) else room - shorter
        return self.family.sequence(kept(first, own), kept(second, room - own))

    def _too_long(self, subject: str, tokens: int) -> TokenBudgetError:
        limit = self.settings.max_input_tokens
        if limit and tokens > limit:
            return TokenBudgetError(f"{subject} {tokens:,} tokens, and --max-input-tokens is {limit:,}; shorten it")
        longer = ", raise --max-len" if tokens <= self.family.max_positions else ""
        return TokenBudgetError(
            f"{subject} {tokens:,} tokens, and max_len is {self.max_len:,}; shorten it{longer}, or allow truncation "
            "(allow_truncation, or --allow-truncation)"
        )


class _PoolingJob(Job):
    """Pools each text as it is delivered, so that the hidden states of a large request are never kept."""

    __slots__ = ("_pool",)

    def __init__(self, sequences: Sequence[TokenSequence], priority: int, pool: Callable[[Outputs], Outputs]) -> None:
        super().__init__(sequences, priority)
        self._pool = pool

    def deliver(self, index: int, outputs: Outputs) -> None:
        super().deliver(index, self._pool(outputs))


def _not_a_text(subject: str, value: object) -> RequestError:
    if isinstance(value, str):
        return EmptyTextError(f"{subject} is empty; give it some text, or leave it out")
    return RequestError(f"{subject} must be a string, not {quote(value)}")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
