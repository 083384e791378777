"""The task of generating: a prompt or a chat becomes a job that decodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adjudge.checkpoint.text.tokenizer import Tokenizer, overlong_start
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.errors import CheckpointError, RequestError, TokenBudgetError, quote
from adjudge.generation.chat import Chat
from adjudge.generation.constraint import Constraint, Grammars
from adjudge.generation.conversation import Conversation
from adjudge.generation.reply import ReplyParser, thought_brackets
from adjudge.generation.results import Logprob
from adjudge.generation.sampler import log_softmax
from adjudge.generation.sampling import Sampling
from adjudge.models.decoder import Decoder
from adjudge.plan.batch import TokenSequence
from adjudge.tasks.generate.generation import Generation, describe_token
from adjudge.tasks.generate.speculation import Drafter, Speculation

TextOrIds = str | Sequence[int] | np.ndarray[Any, Any]


class TextGenerator:
    """Prepares jobs for its `engine` in the caller's thread. Any number of threads may use it.

    A `Generation` streams its own result, so there is nothing to finish.
    """

    def __init__(
        self, name: str, decoder: Decoder, tokenizer: Tokenizer, engine: Engine, context: int, speculation: Speculation
    ) -> None:
        self.name, self.decoder, self.tokenizer, self.engine, self.context = name, decoder, tokenizer, engine, context
        self._speculation = speculation
        self._grammars = Grammars(tokenizer, decoder.vocabulary_size)

    @property
    def is_chat_model(self) -> bool:
        """Whether it has a chat template, or at least the tokens of the one that stands in."""
        return not self.tokenizer.template.is_fallback or self.tokenizer.token_id("<|im_start|>") is not None

    def complete(
        self, prompt: TextOrIds, sampling: Sampling, count: int = 1, splits_thoughts: bool = False
    ) -> list[Generation]:
        """Prepare `count` continuations of a text, which gets the tokenizer's BOS, or of token ids."""
        ids, schema = self.prompt_ids(prompt), sampling.json_schema
        brackets, generations = thought_brackets(self.tokenizer.template.source), []
        in_thought = isinstance(prompt, str) and prompt.rstrip().endswith(brackets[0])
        for each in _seeded(sampling, count):
            constraint = None if schema is None else self._grammars.constraint(schema)
            parser = ReplyParser(brackets, in_thought) if splits_thoughts else None
            generations.append(self._generation(ids, each, constraint, parser))
        return generations

    def chat(self, conversation: Conversation, sampling: Sampling, count: int = 1) -> list[Generation]:
        template = self.tokenizer.template
        chat = Chat(conversation, template, sampling.json_schema)
        ids = self._checked(self._encode(chat.prompt, template.is_fallback), self.context - 1)
        return [
            self._generation(
                ids, each, chat.constraint(self._grammars), chat.parser(self.tokenizer.prefixes_space), chat.warnings
            )
            for each in _seeded(sampling, count)
        ]

    def prompt_logprobs(self, ids: Sequence[int], sampling: Sampling, into: list[Logprob]) -> Job:
        """Prepare a job that adds each token's logprob to `into`. Nothing predicts the first, which gets 0."""
        into.append(Logprob(ids[0], self.tokenizer.token_bytes(ids[0]), 0.0))

        def describe(_: int, positions: Sequence[int], outputs: Floats) -> Floats:
            for position, logits in zip(positions, outputs, strict=True):
                into.append(describe_token(ids[position + 1], log_softmax(logits), sampling.logprobs, self.tokenizer))
            return outputs[:, :0]

        sequences = [TokenSequence(range(len(ids) - 1), ids=ids)] if len(ids) > 1 else []
        return Job(sequences, sampling.priority, describe)

    def logits(self, prompt: TextOrIds) -> Job:
        """Prepare a job whose one output is the logits after each of the prompt's tokens."""
        ids = self.prompt_ids(prompt, room=0)
        return Job([TokenSequence(range(len(ids)), ids=ids)])

    def prompt_ids(self, prompt: TextOrIds, room: int = 1) -> list[int]:
        """Return a prompt's ids, checked and short enough to leave `room` tokens of the context."""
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
        drafter = Drafter(self._speculation, ids) if self._speculation.most_tokens else None
        return Generation(ids, sampling, most, self.tokenizer, constraint, parser, warnings, drafter)

    def _encode(self, text: str, add_special: bool) -> np.ndarray[Any, Any]:
        """Tokenize a prompt. One that is far past the context is refused for its start alone."""
        start = overlong_start(self.tokenizer.encode, text, self.context)
        if start:
            raise self._too_long(f"the first {start[0]:,} characters of the prompt have {start[1]:,} tokens")
        ids = np.asarray(self.tokenizer.with_bos(self.tokenizer.encode(text, add_special)))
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


def _seeded(sampling: Sampling, count: int) -> list[Sampling]:
    return [sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + i) for i in range(count)]
