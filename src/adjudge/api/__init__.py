"""`load`, and the model that it returns."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, Unpack, overload

from adjudge.api.decision_model import Body, DecisionModel
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.values import as_boolean, plain
from adjudge.engine.job import Job
from adjudge.errors import SettingError, quote
from adjudge.generation.conversation import parse_conversation
from adjudge.generation.results import Completion
from adjudge.generation.sampling import Options, Sampling
from adjudge.loading.loader import load_model
from adjudge.settings import DEFAULT_SHORTLIST_SIZE, DEFAULT_SPECULATE, Settings
from adjudge.tasks.classify import ClassifyRequest
from adjudge.tasks.embed import EmbedRequest
from adjudge.tasks.generate.generation import Generation, astream, stream
from adjudge.tasks.generate.generator import TextOrIds
from adjudge.tasks.rerank import RerankRequest
from adjudge.tasks.text_lists import arun_texts, as_texts, run_texts

__all__ = ["DecisionModel", "Model", "load"]

TextOrPair = str | tuple[str, str]


def load(
    source: str | os.PathLike[str] | None = None,
    variant: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    allow_truncation: bool = False,
    *,
    max_len: int | None = None,
    head_max_len: int | None = None,
    decimals: int = 4,
    literal_text: bool = False,
    long: str = "refuse",
    calibration: str | os.PathLike[str] | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    speculate: int = DEFAULT_SPECULATE,
    draft: str | os.PathLike[str] | None = None,
    fallback: str | os.PathLike[str] | None = None,
    shortlist: str | os.PathLike[str] | None = None,
    shortlist_size: int = DEFAULT_SHORTLIST_SIZE,
    tournament: bool = False,
) -> "Model":
    """Load a model, downloading it first if no cache holds it.

    Args:
        source: A folder, a `.gguf` file, a repository id, `id@REVISION` or `id:FILE_OR_QUANT`. The default is Laya.
        variant: Of Laya: `english` (the default), `multilingual` or `typed-decisions`. `auto` loads the first two,
            and picks one for each request by the language of its state.
        device: Where to run. `auto` takes the fastest device that works.
        precision: `auto` gives the official float32 answers, except that a quantized file runs in `int8`.
        threads: CPU threads. The default is one for each physical core that the process may use.
        allow_truncation: Cut input that is over a token budget and report it in `usage`, instead of refusing it.
        max_len: Tokens in one question's sequence, state included. The default is the checkpoint's.
        head_max_len: Tokens for one question's instructions and options. The default is the checkpoint's.
        decimals: How numbers in answers are rounded.
        literal_text: Read the text of special tokens, such as `[SEP]`, as plain text.
        long: `windows` decides a state that is over `max_len` from overlapping windows, and reports it in `usage`.
        calibration: A file from `adjudge calibrate`. It rescales probabilities, and adds `review` to each answer.
        context: A language model's tokens in one sequence, reply included. The default is its own, at most 4,096.
        cache_tokens: Room for all its sequences together. The default is 8 contexts, or less if memory is short.
        prefix_cache: Reuse what earlier prompts share with later ones.
        speculate: The most tokens that a step of generation drafts and checks. 0 turns speculative decoding off.
        draft: A smaller language model with the same vocabulary. It drafts where the text so far gives no guess.
        fallback: A second model, for the answers that need review and the questions that the first was not trained for.
        shortlist: An embedder. Of a choice's many options, the model reads only those most like the state.
        shortlist_size: How many options that is.
        tournament: Decide a choice of many options in groups, and then among the groups' winners.
    """
    settings = Settings(
        device=device,
        precision=precision,
        threads=threads,
        allow_truncation=allow_truncation,
        max_len=max_len,
        head_max_len=head_max_len,
        decimals=decimals,
        literal_text=literal_text,
        long=long,
        calibration=calibration,
        context=context,
        cache_tokens=cache_tokens,
        prefix_cache=prefix_cache,
        speculate=speculate,
        draft=draft,
        fallback=fallback,
        shortlist=shortlist,
        shortlist_size=shortlist_size,
        tournament=tournament,
    )
    source, variant = plain(source), plain(variant)
    if not isinstance(source, str | os.PathLike | None):
        raise SettingError(f"source must be a path or a repository id, not {quote(source)}")
    if not isinstance(variant, str | None):
        raise SettingError(f"variant must be a name, such as english, not {quote(variant)}")
    return Model(load_model(source, variant, settings))


class ChatOptions(Options, total=False):
    """`tools` and `tool_choice` have OpenAI's shapes. `switches` are the template's, such as `enable_thinking`."""

    tools: Sequence[Body] | None
    tool_choice: str | Body | None
    parallel_tool_calls: bool
    switches: Body | None
    reasoning_effort: str | None
    continue_final_message: bool | None


Parts = Generator[Completion, None, None]
AsyncParts = AsyncGenerator[Completion, None]


class Model(DecisionModel):
    """A model may also generate, embed, rerank or classify. A method that it has no head for raises `RequestError`.

    With `stream=True` a reply comes as an iterator of its parts. Closing that drops the rest of the work.
    """

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self._context or self._loaded.require_generator().context

    @overload
    def generate(
        self, prompt: TextOrIds, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: TextOrIds, *, stream: Literal[True], **options: Unpack[Options]) -> Parts: ...
    @overload
    def generate(self, prompt: TextOrIds, *, stream: bool, **options: Unpack[Options]) -> Completion | Parts: ...
    def generate(self, prompt: TextOrIds, *, stream: bool = False, **options: Unpack[Options]) -> Completion | Parts:
        """Continue a text or a list of token ids, with no chat template."""
        return self._run(self._completion(prompt, options), stream)

    @overload
    async def agenerate(
        self, prompt: TextOrIds, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompt: TextOrIds, *, stream: Literal[True], **options: Unpack[Options]
    ) -> AsyncParts: ...
    @overload
    async def agenerate(
        self, prompt: TextOrIds, *, stream: bool, **options: Unpack[Options]
    ) -> Completion | AsyncParts: ...
    async def agenerate(
        self, prompt: TextOrIds, *, stream: bool = False, **options: Unpack[Options]
    ) -> Completion | AsyncParts:
        """`generate`, without blocking the event loop. Cancelling the task drops the rest of the work."""
        return await self._arun(await asyncio.to_thread(self._completion, prompt, options), stream)

    @overload
    def chat(
        self, messages: Sequence[Body], *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Body], *, stream: Literal[True], **options: Unpack[ChatOptions]) -> Parts: ...
    @overload
    def chat(self, messages: Sequence[Body], *, stream: bool, **options: Unpack[ChatOptions]) -> Completion | Parts: ...
    def chat(
        self, messages: Sequence[Body], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Completion | Parts:
        """Answer messages in OpenAI's shape, through the model's chat template."""
        return self._run(self._reply(messages, options), stream)

    @overload
    async def achat(
        self, messages: Sequence[Body], *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Sequence[Body], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncParts: ...
    @overload
    async def achat(
        self, messages: Sequence[Body], *, stream: bool, **options: Unpack[ChatOptions]
    ) -> Completion | AsyncParts: ...
    async def achat(
        self, messages: Sequence[Body], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Completion | AsyncParts:
        """`chat`, without blocking the event loop. Cancelling the task drops the rest of the work."""
        return await self._arun(await asyncio.to_thread(self._reply, messages, options), stream)

    def logits(self, token_ids: TextOrIds) -> Floats:
        """[tokens, vocabulary]: row i scores the token that follows the first i + 1."""
        job = self._loaded.require_generator().logits(token_ids)
        self._submit([job])
        return job.result()[0][0]

    async def alogits(self, token_ids: TextOrIds) -> Floats:
        """`logits`, without blocking the event loop."""
        job = await asyncio.to_thread(self._loaded.require_generator().logits, token_ids)
        self._submit([job])
        await job.wait()
        return job.result()[0][0]

    def embed(
        self,
        texts: Iterable[str],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        *,
        allow_truncation: bool | None = None,
    ) -> Floats:
        """Return float32 [texts, width], as sentence-transformers' `encode` does.

        `dimensions` keeps each vector's first values, and does not scale it again. `prompt_name` picks one of the
        model's prompts, such as `query`.
        """
        return run_texts(self._loaded.require_embedder(), _to_embed(texts, dimensions, prompt_name, allow_truncation))

    async def aembed(
        self,
        texts: Iterable[str],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        *,
        allow_truncation: bool | None = None,
    ) -> Floats:
        """`embed`, without blocking the event loop. Cancelling the task drops the work that has not run."""
        task = self._loaded.require_embedder()
        return await arun_texts(task, _to_embed(texts, dimensions, prompt_name, allow_truncation))

    def rerank(self, query: str, texts: Iterable[str], *, allow_truncation: bool | None = None) -> Floats:
        """Return float32 [texts], in the order given, as CrossEncoder's `predict` does. Higher is more relevant."""
        task = self._loaded.require_reranker()
        return run_texts(task, RerankRequest(query=query, **_text_fields(texts, allow_truncation)))

    async def arerank(self, query: str, texts: Iterable[str], *, allow_truncation: bool | None = None) -> Floats:
        """`rerank`, without blocking the event loop. Cancelling the task drops the work that has not run."""
        task = self._loaded.require_reranker()
        return await arun_texts(task, RerankRequest(query=query, **_text_fields(texts, allow_truncation)))

    def classify(self, texts: Iterable[TextOrPair], *, allow_truncation: bool | None = None) -> list[dict[str, float]]:
        """Return `{label: probability}` for each text or pair, the likeliest first, as transformers' pipeline does."""
        task = self._loaded.require_classifier()
        return task.by_label(run_texts(task, ClassifyRequest(**_text_fields(texts, allow_truncation))))

    async def aclassify(
        self, texts: Iterable[TextOrPair], *, allow_truncation: bool | None = None
    ) -> list[dict[str, float]]:
        """`classify`, without blocking the event loop. Cancelling the task drops the work that has not run."""
        task = self._loaded.require_classifier()
        return task.by_label(await arun_texts(task, ClassifyRequest(**_text_fields(texts, allow_truncation))))

    def _completion(self, prompt: TextOrIds, options: Body) -> Generation:
        return self._loaded.require_generator().complete(prompt, Sampling().updated(_checked(options)))[0]

    def _reply(self, messages: Sequence[Body], options: Body) -> Generation:
        generator, rest = self._loaded.require_generator(), _checked(options)
        names = ChatOptions.__annotations__.keys() - Options.__annotations__.keys()
        conversation = parse_conversation(messages, **{name: rest.pop(name) for name in names if name in rest})
        return generator.chat(conversation, Sampling().updated(rest))[0]

    def _submit(self, jobs: Sequence[Job]) -> None:
        """Queue jobs. A stream calls this bound method, whose reference keeps the model open."""
        self._loaded.require_generator().engine.submit(jobs)

    def _run(self, generation: Generation, streams: bool) -> Completion | Parts:
        if as_boolean("stream", streams):
            return stream(generation, self._submit)
        self._submit([generation])
        return generation.completion()

    async def _arun(self, generation: Generation, streams: bool) -> Completion | AsyncParts:
        if as_boolean("stream", streams):
            return self._aparts(generation)
        self._submit([generation])
        await generation.wait()
        return generation.completion()

    async def _aparts(self, generation: Generation) -> AsyncParts:
        async with aclosing(astream([generation], self._submit)) as groups:
            async for group in groups:
                for _, part in group:
                    yield part


def _text_fields(texts: object, allow_truncation: object) -> dict[str, Any]:
    may_cut = None if allow_truncation is None else as_boolean("allow_truncation", allow_truncation)
    return {"texts": as_texts(texts), "allow_truncation": may_cut}


def _to_embed(texts: object, dimensions: object, prompt_name: object, allow_truncation: object) -> EmbedRequest:
    fields = _text_fields(texts, allow_truncation)
    return EmbedRequest(dimensions=plain(dimensions), prompt_name=plain(prompt_name), **fields)


def _checked(options: Body) -> dict[str, Any]:
    """Return the options as built-in values. Those that are on or off would take any text for on."""
    checked = {name: plain(value) for name, value in options.items()}
    for name in checked.keys() & {"ignore_eos", "parallel_tool_calls", "continue_final_message"}:
        checked[name] = as_boolean(name, checked[name])
    switches = checked.get("switches")
    if isinstance(switches, Mapping) and switches.get("enable_thinking") is not None:
        checked["switches"] = {
            **switches,
            "enable_thinking": as_boolean("enable_thinking", switches["enable_thinking"]),
        }
    return checked
