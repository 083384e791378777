"""What the two routes that generate text share: sampling fields, usage, and the call that a body becomes."""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from adjudge.decisions.results import Result
from adjudge.engine.job import Job
from adjudge.errors import RequestError, TokenBudgetError, quote
from adjudge.generation.results import Completion, Logprob
from adjudge.generation.sampling import MAX_LOGPROBS, Sampling
from adjudge.generation.schemas import enforceable
from adjudge.server.exchange import DATA_EVENTS
from adjudge.server.protocols.call import DecisionCall
from adjudge.server.protocols.reply_format import ResponseFormat, reply_format
from adjudge.tasks.generate.generation import Generation
from adjudge.tasks.generate.generator import TextGenerator

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_IGNORED = ("min_tokens", "stop_token_ids", "stop_regex")  # other servers' ways to say where a reply ends

_log = logging.getLogger("adjudge")


class StreamOptions(Struct):
    include_usage: bool | None = None


class TextBody(Struct, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int | None = None

    def sampling(self, defaults: Sampling, max_tokens: int | None, logprobs: int | None) -> Sampling:
        for key in self.logit_bias or ():
            if not (key.isascii() and key.isdecimal() and len(key) < 10):
                raise RequestError(f"the keys of logit_bias must be token ids, not {quote(key)}")
        options = {name: getattr(self, name) for name in (*_SAME_NAME, "ignore_eos", "priority")}
        options["repetition_penalty"] = (
            self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        )
        options["logit_bias"] = {int(key): bias for key, bias in (self.logit_bias or {}).items()}
        return defaults.updated(options | {"max_tokens": max_tokens, "logprobs": logprobs})


class PromptDetails(Struct):
    cached_tokens: int


class TextUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class TextCall(ABC):
    """Its choices are numbered by prompt, and then within each prompt."""

    id_prefix: str
    chunk_object: str
    framing = DATA_EVENTS

    def __init__(
        self, generator: TextGenerator, fields: Mapping[str, Any], body: TextBody, sampling: Sampling, prompts: int = 1
    ) -> None:
        """`body` is `fields`, checked."""
        self.generator, self.sampling, self.streams = generator, sampling, bool(body.stream)
        self.each, self.count = body.n or 1, prompts * (body.n or 1)
        self.id, self.created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self.first_jobs: list[Job] = []  # what has to end before the reply starts
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.format = reply_format(fields)
        self.warnings = [f'"{name}" is not supported, and has no effect' for name in _IGNORED if fields.get(name)]

    def prepare(self) -> list[Generation]:
        """Compiles, renders and tokenizes, on another thread."""
        if self.format:
            schema, warnings = enforceable(self.format.schema, f'"{self.format.field}"', self.format.strict)
            self.sampling = replace(self.sampling, json_schema=schema)
            self.warnings += warnings
        for warning in self.warnings:
            _log.warning("%s", warning)
        try:
            generations = self.generations()
        except TokenBudgetError as error:
            raise overflow(error, f"{self.generator.context} tokens") from None
        self.warnings += generations[0].warnings
        return generations

    @abstractmethod
    def generations(self) -> list[Generation]: ...

    @abstractmethod
    def reply(self, completions: Sequence[Completion]) -> object: ...

    @abstractmethod
    def deltas(self, index: int, part: Completion) -> list[object]:
        """What a stream says of one part: the choice of each of its chunks."""

    def first_chunks(self) -> list[object]:
        return []

    def chunks(self, index: int, part: Completion) -> list[object]:
        return [self._chunk([choice], None) for choice in self.deltas(index, part)]

    def last_chunks(self, ends: Sequence[Completion]) -> list[object]:
        return [self._chunk([], self.usage(ends))] if self._streams_usage else []

    def failure_chunks(self) -> list[object]:
        """What a stream that fails says before its error event."""
        return []

    def usage(self, ends: Sequence[Completion]) -> TextUsage:
        prompts, written = ends[:: self.each], sum(end.completion_tokens for end in ends)
        read, cached = sum(end.prompt_tokens for end in prompts), sum(end.cached_tokens for end in prompts)
        return TextUsage(read, written, read + written, PromptDetails(cached))

    def logprobs(self, part: Completion) -> list[Logprob]:
        """The token that ends a reply is no part of its text."""
        ends = () if self.sampling.ignore_eos else self.generator.tokenizer.end_ids
        return [each for each in part.logprobs if each.id not in ends]

    def _chunk(self, choices: list[object], usage: TextUsage | None) -> object:
        """The first chunk of a stream carries the warnings."""
        head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": self.generator.name}
        chunk: dict[str, object] = {**head, "choices": choices}
        if self._streams_usage:
            chunk["usage"] = usage
        if self.warnings:
            chunk["warnings"], self.warnings = self.warnings, []
        return chunk


def overflow(error: TokenBudgetError, limit: str = "exceeded") -> TokenBudgetError:
    """Returns the error with the words by which LiteLLM and LangChain know an overflow."""
    return TokenBudgetError(f"this model's maximum context length is {limit} (context_length_exceeded): {error}")


def with_overflow(call: DecisionCall) -> DecisionCall:
    """Returns the call with its error for a question that is too long in the words of a chat's."""

    def render(results: list[Result | Exception], seconds: float) -> object:
        [result] = results
        if isinstance(result, Exception):
            raise overflow(result) if isinstance(result, TokenBudgetError) else result
        return call.render(results, seconds)

    return DecisionCall(call.items, render, partial=True)


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)
