"""OpenAI's completions: plain text or token ids in, their continuation out."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from adjudge.errors import RequestError
from adjudge.generation.results import Completion, FinishReason, Logprob
from adjudge.server.protocols.call import Context, as_object, convert
from adjudge.server.protocols.text import Alternatives, TextBody, TextCall, TextUsage, finite
from adjudge.tasks.generate.generation import Generation

_DEFAULT_TOKENS = 16  # OpenAI's

TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class CompletionBody(TextBody, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool | None = None
    logprobs: Alternatives | None = None
    suffix: str | None = None
    best_of: int | None = None


class CompletionLogprobs(Struct):
    """The first token of an echoed prompt has none."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class CompletionReply(Struct):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: TextUsage
    object: Literal["text_completion"] = "text_completion"
    warnings: list[str] | UnsetType = UNSET


class Completions(TextCall):
    id_prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, content: object, context: Context) -> None:
        body = convert(content, CompletionBody)
        if body.suffix or (body.best_of or 1) > (body.n or 1):
            raise RequestError(f'"{"suffix" if body.suffix else "best_of"}" is not supported; leave it out')
        self._prompts: list[Any] = [body.prompt]
        if isinstance(body.prompt, list) and not all(isinstance(each, int) for each in body.prompt):
            self._prompts = body.prompt
        max_tokens = context.sampling.max_tokens or _DEFAULT_TOKENS if body.max_tokens is None else body.max_tokens
        sampling = body.sampling(context.sampling, max_tokens, body.logprobs)
        super().__init__(context.registry.generator(body.model), as_object(content), body, sampling, len(self._prompts))
        limit = context.limits.max_states
        if self.count > limit:
            raise RequestError(f"the call asks for {self.count:,} completions, and --max-states is {limit:,}")
        self._echoes = bool(body.echo)
        self._unechoed: dict[int, tuple[str, list[Logprob]]] = {}  # by choice
        self._offsets = [0] * self.count

    def generations(self) -> list[Generation]:
        generations: list[Generation] = []
        for prompt in self._prompts:
            own = self.generator.complete(prompt, self.sampling, self.each)
            if self._echoes:
                ids, logprobs = own[0].prompt, list[Logprob]()
                if self.sampling.logprobs is not None:
                    self.first_jobs.append(self.generator.prompt_logprobs(ids, self.sampling, logprobs))
                if not isinstance(prompt, str):
                    prompt = b"".join(map(self.generator.tokenizer.token_bytes, ids)).decode(errors="replace")
                self._unechoed |= {len(generations) + index: (prompt, logprobs) for index in range(self.each)}
            generations += own
        return generations

    def reply(self, completions: Sequence[Completion]) -> CompletionReply:
        choices = [self._choice(index, whole) for index, whole in enumerate(completions)]
        usage, warnings = self.usage(completions), self.warnings or UNSET
        return CompletionReply(self.id, self.created, self.generator.name, choices, usage, warnings=warnings)

    def deltas(self, index: int, part: Completion) -> list[object]:
        choice = self._choice(index, part)
        return [choice] if choice.text or choice.logprobs or choice.finish_reason else []

    def _choice(self, index: int, part: Completion) -> CompletionChoice:
        text, echoed = self._unechoed.pop(index, ("", []))
        choice = CompletionChoice(index, text + part.text, None, part.finish_reason)
        if self.sampling.logprobs is not None:
            tokens = [*echoed, *self.logprobs(part)]
            *offsets, self._offsets[index] = accumulate([self._offsets[index], *(len(each.text) for each in tokens)])
            choice.logprobs = listed = CompletionLogprobs([each.text for each in tokens], [], [], offsets)
            for token in tokens:
                is_first = bool(echoed) and token is echoed[0]
                listed.token_logprobs.append(None if is_first else finite(token.logprob))
                listed.top_logprobs.append(None if is_first else _by_text([*token.top, token]))
        return choice


def _by_text(tokens: list[Logprob]) -> dict[str, float]:
    """Parts of characters all read alike, and the likeliest stands for them."""
    listed: dict[str, float] = {}
    for token in tokens:
        listed.setdefault(token.text, finite(token.logprob))
    return listed
