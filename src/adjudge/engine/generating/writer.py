"""One loaded language model: a prompt or a chat -> a generation."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from adjudge.backends.executor import Executor
from adjudge.checkpoint.sources.source import Location
from adjudge.checkpoint.text.vocabulary import open_vocabulary
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.engine.generating.generation import Generation, describe_token
from adjudge.engine.generating.generator import Generator
from adjudge.engine.generating.scoring import ReducedJob
from adjudge.engine.job import Job
from adjudge.engine.precision import open_plan
from adjudge.engine.settings import Settings
from adjudge.errors import CheckpointError, DeviceError, RequestError, SettingError, TokenBudgetError, quote
from adjudge.generation.chat import Chat
from adjudge.generation.constraint import Constraint, Grammars
from adjudge.generation.conversation import Conversation
from adjudge.generation.reply import ReplyParser, thought_brackets
from adjudge.generation.results import Logprob
from adjudge.generation.sampler import log_softmax
from adjudge.generation.sampling import Sampling
from adjudge.models.decoders import Decoder, open_decoder
from adjudge.plan.batch import Row

DEFAULT_CONTEXT = 4096

_CHARACTERS_PER_TOKEN = 8  # twice that of prose, so this many for each allowed token is nearly always too many
_SEAM_TOKENS = 64  # more than the tokens that cutting a text can add at the cut

Prompt = str | Sequence[int] | np.ndarray[Any, Any]


def open_generator(decoder: Decoder, location: Location, settings: Settings, head: bool = True) -> Generator:
    """A decoder has one replica, since its sequences share one cache."""
    name = location.name
    context = settings.context or min(decoder.max_positions, DEFAULT_CONTEXT, settings.cache_tokens or sys.maxsize)
    if context > decoder.max_positions:
        raise SettingError(f"context is {context:,}, and {name} reads at most {decoder.max_positions:,} tokens")
    if (settings.cache_tokens or context) < context:
        raise SettingError(f"cache_tokens is {settings.cache_tokens:,}, and must hold one context of {context:,}")
    try:
        plan = decoder.plan(context, head)
        [executor] = open_plan(plan, location, settings.device, settings.precision, settings.threads, 1)
    except MemoryError:
        raise DeviceError(f"{name} is too large for memory; lower --context, or use a smaller quantization") from None
    return Generator(executor, settings.scheduling, settings.cache_tokens, settings.prefix_cache)


class Writer:
    """Thread-safe. It prepares generations in the caller's thread, so that the generator's only runs batches."""

    def __init__(self, location: Location, settings: Settings) -> None:
        self.name = location.name
        self.decoder = open_decoder(location)
        self.vocabulary = open_vocabulary(location)
        self.generator = open_generator(self.decoder, location, settings)
        self._grammars = Grammars(self.vocabulary, self.decoder.vocabulary_size)

    @property
    def executor(self) -> Executor:
        return self.generator.executors[0]

    @property
    def context(self) -> int:
        return self.generator.context

    @property
    def is_chat_model(self) -> bool:
        """Whether it has a chat template, or at least the tokens of the one that stands in."""
        return not self.vocabulary.template.is_fallback or self.vocabulary.token_id("<|im_start|>") is not None

    def complete(
        self, prompt: Prompt, sampling: Sampling, count: int = 1, splits_thoughts: bool = False
    ) -> list[Generation]:
        """`count` continuations of a text, which gets the tokenizer's BOS, or of token ids."""
        ids, schema = self.prompt_ids(prompt), sampling.json_schema
        brackets, generations = thought_brackets(self.vocabulary.template.source), []
        in_thought = isinstance(prompt, str) and prompt.rstrip().endswith(brackets[0])
        for each in _seeded(sampling, count):
            constraint = None if schema is None else self._grammars.constraint(schema)
            parser = ReplyParser(brackets, in_thought) if splits_thoughts else None
            generations.append(self._generation(ids, each, constraint, parser))
        return generations

    def chat(self, conversation: Conversation, sampling: Sampling, count: int = 1) -> list[Generation]:
        template = self.vocabulary.template
        chat = Chat(conversation, template, sampling.json_schema)
        ids = self._checked(self._encode(chat.prompt, template.is_fallback), self.context - 1)
        return [
            self._generation(
                ids, each, chat.constraint(self._grammars), chat.parser(self._prefixes_space), chat.warnings
            )
            for each in _seeded(sampling, count)
        ]

    def prompt_logprobs(self, ids: Sequence[int], sampling: Sampling, into: list[Logprob]) -> Job:
        """A job that fills `into` with an entry for each token. Nothing predicts the first, whose logprob is 0."""
        into.append(Logprob(ids[0], self.vocabulary.token_bytes(ids[0]), 0.0))

        def describe(_: int, positions: Sequence[int], outputs: Floats) -> Floats:
            for position, logits in zip(positions, outputs, strict=True):
                into.append(describe_token(ids[position + 1], log_softmax(logits), sampling.logprobs, self.vocabulary))
            return outputs[:, :0]

        return ReducedJob([Row(range(len(ids) - 1), ids=ids)] if len(ids) > 1 else [], describe, sampling.priority)

    def prompt_ids(self, prompt: Prompt, room: int = 1) -> list[int]:
        """Checked, and short enough to leave `room` tokens of the context."""
        if isinstance(prompt, str):
            return self._checked(self._encode(prompt, True), self.context - room)
        try:
            ids = np.asarray(prompt)
        except ValueError:
            ids = np.asarray(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise RequestError(f"the prompt must be text or a flat list of token ids, not {quote(prompt)}")
        self._check_ids(ids, "the prompt")
        return self._checked(ids, self.context - room)

    def _generation(
        self,
        ids: list[int],
        sampling: Sampling,
        constraint: Constraint | None,
        parser: ReplyParser | None,
        warnings: Sequence[str] = (),
    ) -> Generation:
        self._check_ids(np.array(list(sampling.logit_bias)), "logit_bias")
        room = self.context - len(ids)
        most = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        return Generation(ids, sampling, most, self.vocabulary, constraint, parser, warnings)

    def _encode(self, text: str, add_special: bool) -> np.ndarray[Any, Any]:
        """A text that is far past the context is refused for its start alone."""
        enough = _CHARACTERS_PER_TOKEN * (self.context + _SEAM_TOKENS)
        while enough < len(text):
            if (count := len(self.vocabulary.encode(text[:enough]))) > self.context + _SEAM_TOKENS:
                raise self._too_long(f"the first {enough:,} characters of the prompt have {count:,} tokens")
            enough *= 4
        ids = np.asarray(self.vocabulary.with_bos(self.vocabulary.encode(text, add_special)))
        if len(ids) and ids.max() >= self.decoder.vocabulary_size:
            raise CheckpointError(f"{self.name}'s files do not match: its tokenizer has tokens that the model lacks")
        return ids

    def _checked(self, ids: np.ndarray[Any, Any], most: int) -> list[int]:
        if not len(ids):
            raise RequestError("the prompt is empty; give at least one token")
        if len(ids) > most:
            raise self._too_long(f"the prompt has {len(ids):,} tokens")
        return list(ids.tolist())

    def _check_ids(self, ids: np.ndarray[Any, Any], where: str) -> None:
        size = self.decoder.vocabulary_size
        for token in ids[(ids < 0) | (ids >= size)][:1]:
            raise RequestError(f"{where} has the token id {token}, and {self.name}'s ids are 0 to {size - 1}")

    def _too_long(self, count: str) -> TokenBudgetError:
        most = self.decoder.max_positions
        fix = f", or raise --context (up to {most:,})" if self.context < most else ""
        return TokenBudgetError(f"{count}, and the context is {self.context:,}, reply included; shorten it{fix}")

    @cached_property
    def _prefixes_space(self) -> bool:
        """SentencePiece puts one before the first word."""
        return b"".join(map(self.vocabulary.token_bytes, self.vocabulary.encode("a"))) == b" a"


def _seeded(sampling: Sampling, count: int) -> list[Sampling]:
    return [sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + i) for i in range(count)]
