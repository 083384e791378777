"""A conversation on stdin and stdout."""

import io
import logging
import sys
import time
from contextlib import closing, suppress
from typing import Any

from adjudge.cli.output import visible
from adjudge.errors import RequestError, TokenBudgetError
from adjudge.generation.conversation import parse_conversation
from adjudge.generation.sampling import Sampling
from adjudge.tasks.generate.generation import Generation, stream
from adjudge.tasks.generate.generator import TextGenerator

_EXITS = ("/exit", "/quit", "exit", "quit")

_log = logging.getLogger("adjudge")


class TerminalChat:
    def __init__(self, generator: TextGenerator, sampling: Sampling, system: str | None, shows_thoughts: bool) -> None:
        """Without a `system` prompt, not even an empty one, there is no chat template either."""
        self._generator, self._sampling, self._system, self._shows_thoughts = (
            generator,
            sampling,
            system,
            shows_thoughts,
        )
        self._turns: list[tuple[str, str]] = []  # questions and answers
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def converse(self) -> None:
        """Ctrl-C stops a reply. A line that is refused ends nothing."""
        at_terminal = sys.stdin.isatty()
        if at_terminal:
            with suppress(ImportError):
                import readline  # noqa: F401 - gives `input` line editing
            print(f"{self._generator.name}: /clear forgets the chat, /exit or Ctrl-D ends it", file=sys.stderr)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")
        failures = 0
        with suppress(EOFError):
            while (line := input("> " if at_terminal and sys.stdout.isatty() else "")).strip() not in _EXITS:
                try:
                    if line.strip() == "/clear":
                        self._turns.clear()
                    elif line.strip():
                        self.answer(line)
                except RequestError as error:
                    failures += 1
                    _log.error("%s", error)
                except KeyboardInterrupt:
                    if not at_terminal:
                        raise
        if failures and not at_terminal:
            raise RequestError(f"{failures:,} of the lines were not answered")

    def answer(self, question: str) -> None:
        generation, started = self._prepare(question), time.perf_counter()
        said, in_thought = [], False
        try:
            with closing(stream(generation, self._generator.engine.submit)) as parts:
                for part in parts:
                    said.append(part.text)
                    if part.reasoning and self._shows_thoughts:
                        _write(part.reasoning if in_thought else f"<think>\n{part.reasoning}")
                        in_thought = True
                    if in_thought and (part.text or part.finish_reason):
                        _write("\n</think>\n\n" if part.text else "\n</think>")
                        in_thought = False
                    _write(part.text)
        finally:
            self._turns.append((question, "".join(said)))
            _write("\n")
        if part.finish_reason == "length":
            limit = "--max-tokens" if part.completion_tokens == self._sampling.max_tokens else "--context"
            _log.warning("the reply was cut at %s tokens; raise %s", f"{part.completion_tokens:,}", limit)
        if sys.stderr.isatty() and part.completion_tokens > 1:
            reading = (part.prompt_tokens - part.cached_tokens) / (generation.first_token_at - started)
            writing = (part.completion_tokens - 1) / (time.perf_counter() - generation.first_token_at)
            print(f"[prompt {reading:,.0f} tokens/s, reply {writing:,.1f} tokens/s]", file=sys.stderr)

    def _prepare(self, question: str) -> Generation:
        """The oldest turns make room for the reply, or for half the context if the reply may be longer."""
        room = min(self._sampling.max_tokens or 0, self._generator.context // 2)
        for first in range(len(self._turns)):
            with suppress(TokenBudgetError):
                generation = self._generation(self._turns[first:], question)
                if generation.most_tokens >= room:
                    break
        else:
            first, generation = len(self._turns), self._generation([], question)
        if first:
            _log.warning("the chat has outgrown --context, so its oldest turns are forgotten")
            del self._turns[:first]
        return generation

    def _generation(self, turns: list[tuple[str, str]], question: str) -> Generation:
        if self._system is None:
            text = "".join(f"{asked}{answer}\n" for asked, answer in turns) + question
            return self._generator.complete(text, self._sampling, splits_thoughts=not self._shows_thoughts)[0]
        messages: list[dict[str, Any]] = [{"role": "system", "content": self._system}] if self._system else []
        for asked, answer in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        conversation = parse_conversation([*messages, {"role": "user", "content": question}])
        return self._generator.chat(conversation, self._sampling)[0]


def _write(text: str) -> None:
    """A model's text must not steer a terminal. A pipe gets it unchanged."""
    if text:
        sys.stdout.write(visible(text, "\n\t") if sys.stdout.isatty() else text)
        sys.stdout.flush()
