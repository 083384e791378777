"""One reply on its way through the engine, and the caller's end of it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from adjudge.checkpoint.text.tokenizer import Tokenizer
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.engine.job import DecodeJob
from adjudge.generation.constraint import Constraint
from adjudge.generation.reply import ReplyParser
from adjudge.generation.results import Completion, FinishReason, Logprob
from adjudge.generation.sampler import Sampler, largest, log_softmax
from adjudge.generation.sampling import Sampling
from adjudge.generation.text import TextStream
from adjudge.plan.candidates import Candidates, Draw
from adjudge.tasks.generate.speculation import Drafter

# A reader's thread takes a core from the kernels, so it is woken no more often than a screen is drawn.
_WAKE_SECONDS = 0.02


class _Generated(NamedTuple):
    token: int
    text: str
    logprob: Logprob | None


class Generation(DecodeJob):
    """The engine's thread calls `extend`. One other thread reads, with `completion` or `news`."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        most_tokens: int,
        tokenizer: Tokenizer,
        constraint: Constraint | None = None,
        parser: ReplyParser | None = None,
        warnings: Sequence[str] = (),
        drafter: Drafter | None = None,
    ) -> None:
        super().__init__(prompt, most_tokens, sampling.priority)
        self.warnings = warnings
        self.first_token_at = 0.0  # by `time.perf_counter`
        self.generated: list[_Generated] = []
        self.wake: Callable[[], object] | None = None  # a reader's, called when there is news
        self._tokenizer, self._constraint, self._parser = tokenizer, constraint, parser
        self._sampler, self._text = Sampler(sampling, prompt), TextStream(sampling.stop)
        self._drafter = drafter
        self._alternatives = sampling.logprobs
        self.takes_candidates = self._sampler.takes_candidates and constraint is None and sampling.logprobs is None
        self._end_ids = () if sampling.ignore_eos and not constraint else tokenizer.end_ids
        # Special tokens have no text, unless a stop string or the parser looks for it.
        markers = [*sampling.stop, *(parser.markers if parser else ())]
        self._shown: Collection[int | None] = {tokenizer.token_id(marker) for marker in markers}
        self._reason: FinishReason = "length"
        self._wake_at = 0.0
        self._read = 0

    def extend(self, logits: Floats) -> int:
        """Choose the next token."""
        tokenizer, logprob = self._tokenizer, None
        logprobs = None if self._alternatives is None else log_softmax(logits)
        if self._constraint:
            self._constraint.mask(logits)
        token = self._sampler.sample(logits)
        if logprobs is not None:
            logprob = describe_token(token, logprobs, self._alternatives, tokenizer)
        return self._add(token, logprob)

    def extend_from(self, candidates: Candidates) -> int | None:
        token = self._sampler.sample_from(candidates)
        return None if token is None else self._add(token, None)

    def draw(self, ahead: int) -> Draw | None:
        has_draft_model = self._drafter and self._drafter.has_model  # whose guesses go further
        return self._sampler.draw(ahead) if self.takes_candidates and not has_draft_model else None

    def _add(self, token: int, logprob: Logprob | None) -> int:
        tokenizer = self._tokenizer
        stops = token in self._end_ids
        is_hidden = stops or (tokenizer.is_special(token) and token not in self._shown)
        if self._constraint and not stops:
            stops = self._constraint.advance(token)
        is_last = stops or len(self.generated) + 1 == self.most_tokens
        text = self._text.add(b"" if is_hidden else tokenizer.token_bytes(token), is_last)
        self.generated.append(_Generated(token, text, logprob))
        now = time.perf_counter()
        self.first_token_at = self.first_token_at or now
        if stops or self._text.stopped:
            self._reason, is_last = "stop", True
        if is_last:
            self.end()
        elif self.wake and now >= self._wake_at:
            self._wake_at = now + _WAKE_SECONDS
            self.wake()
        if self._drafter:
            self._drafter.add(token)
        return token

    def draft(self, most: int, step_tokens: int) -> Sequence[int]:
        return self._drafter.draft(self, most, step_tokens) if self._drafter else ()

    def end(self, error: Exception | None = None) -> None:
        super().end(error)
        if self.wake:
            self.wake()

    def completion(self) -> Completion:
        """Wait for the whole reply."""
        self.result()
        return self._part(self.generated, True)

    def news(self) -> list[Completion]:
        """Return a part for each token since the last call. A failure is raised once all tokens were read."""
        ended = self.ended  # read first: no token comes after it
        generated = self.generated[self._read :]
        self._read += len(generated)
        if generated:
            return [self._part([each], False) for each in generated]
        if ended:
            self.result()
        return [self._part([], True)] if ended else []

    def _part(self, generated: Sequence[_Generated], is_last: bool) -> Completion:
        part = Completion("".join([each.text for each in generated]), [each.token for each in generated])
        part.logprobs = [each.logprob for each in generated if each.logprob]
        if self._parser:
            is_cut = is_last and (self._reason == "length" or self._text.stopped)
            part.reasoning, part.text, part.tool_calls = self._parser.add(part.text, is_last, is_cut)
        if is_last:
            part.finish_reason = "tool_calls" if part.tool_calls and self._reason == "stop" else self._reason
            part.prompt_tokens, part.cached_tokens = len(self.prompt), self.cached_tokens
            part.completion_tokens = len(self.generated)
        return part


def describe_token(token: int, logprobs: Floats, alternatives: int | None, tokenizer: Tokenizer) -> Logprob:
    best = largest(logprobs, alternatives)[:alternatives] if alternatives else np.empty(0, np.intp)
    top = tuple(Logprob(each, tokenizer.token_bytes(each), float(logprobs[each])) for each in best.tolist())
    return Logprob(token, tokenizer.token_bytes(token), float(logprobs[token]), top)


Submit = Callable[[Sequence[Generation]], None]


def stream(generation: Generation, submit: Submit) -> Generator[Completion, None, None]:
    """Yield a reply's parts. It is submitted when the first is asked for. Closing this cancels the rest."""
    woken = threading.Event()
    generation.wake = woken.set
    try:
        submit([generation])
        while True:
            woken.wait()
            woken.clear()
            for parts in iter(generation.news, []):
                yield from parts
                if parts[-1].finish_reason:
                    return
    finally:
        generation.cancel()


async def astream(
    generations: Sequence[Generation], submit: Submit
) -> AsyncGenerator[list[tuple[int, Completion]], None]:
    """Yield the parts that are ready together, each with the index of its generation."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    def news() -> list[tuple[int, Completion]]:
        return [(index, part) for index, each in unfinished.items() for part in each.news()]

    unfinished = dict(enumerate(generations))
    for generation in generations:
        generation.wake = wake
    try:
        submit(generations)
        while unfinished:
            await woken.wait()
            woken.clear()
            for parts in iter(news, []):
                for index, part in parts:
                    if part.finish_reason:
                        del unfinished[index]
                yield parts
    finally:
        for generation in generations:
            generation.cancel()
