"""OpenAI's chat completions, with Verdict's extra fields. A decision is whole at once, so one chunk holds it."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct

from adjudge.decisions.questions import QuestionType
from adjudge.decisions.results import Answer, Cut, Result
from adjudge.errors import RequestError
from adjudge.generation.messages import ContentPart, text_of
from adjudge.server.protocols.call import Context, DecisionCall, Events, Warned, as_object, convert, single_call
from adjudge.server.protocols.single import Stated, Texts, numbers, one_question
from adjudge.server.protocols.structured import Structure, structured_call
from adjudge.server.protocols.system_one import SystemOneAnswer
from adjudge.server.protocols.text import StreamOptions, with_overflow
from adjudge.server.protocols.text_chat import ChatLogprobs, ReplyMessage, TextChat, TextChatChoice


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None


class StructuredOutputs(Struct):
    """vLLM's name for `options`."""

    choice: Texts | None = None


class _Streamed(Struct):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class ChatBody(Stated, kw_only=True):
    """The last user message is the question. One of `options`, `levels` and `claim` picks its type."""

    messages: list[ChatMessage]
    options: Texts | None = None
    levels: Texts | None = None
    claim: str | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


_EXAMPLE = {
    "messages": [{"role": "user", "content": "Which team?"}],
    "state": "I paid twice.",
    "options": ["billing", "sales"],
}
DocumentedChatBody = Annotated[ChatBody, Meta(examples=[_EXAMPLE])]  # the schema alone does not show a valid one


class ChatChoice(Struct):
    message: ChatMessage
    index: int = 0
    finish_reason: Literal["stop"] = "stop"


class ChatUsage(Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cuts: dict[str, Cut] | None = None
    windows: dict[str, int] | None = None
    left_out: dict[str, list[str]] | None = None


class ChatReply(Struct):
    """`verdict` has the numbers of the route for the same type of question."""

    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    verdict: dict[str, Any]
    object: Literal["chat.completion"] = "chat.completion"


class StructuredReply(Warned):
    """A decision model's reply to a JSON schema. `answers` are those of `/v1/systemone`."""

    id: str
    created: int
    model: str
    choices: list[TextChatChoice]
    usage: ChatUsage
    answers: dict[str, SystemOneAnswer]
    object: Literal["chat.completion"] = "chat.completion"


def chat(content: object, context: Context) -> DecisionCall | TextChat:
    fields = as_object(content)
    guided = fields.get("structured_outputs")
    asked = [
        *map(fields.get, ("options", "levels", "claim")),
        guided.get("choice") if isinstance(guided, dict) else guided,
    ]
    if all(field is None for field in asked):
        decision = structured_call(fields, context, partial(_structured, convert(fields, _Streamed)))
        if decision:
            return decision
        if context.registry.first_generator:
            return TextChat(fields, context)
    body = convert(content, ChatBody)
    model = context.find(body.model)
    kind, texts = _task(body)
    text = body.claim if body.claim and body.claim.strip() else _last_user_text(body.messages)

    def render(result: Result, _: float) -> ChatReply | Events:
        answer = result.answers[kind]
        reply = ChatReply(
            id=f"chatcmpl-{secrets.token_hex(12)}",
            created=int(time.time()),
            model=result.model,
            choices=[ChatChoice(ChatMessage("assistant", _in_words(answer, texts or [])))],
            usage=_usage(result),
            verdict=numbers(answer),
        )
        if not body.stream:
            return reply
        choice = {"index": 0, "delta": reply.choices[0].message, "finish_reason": "stop"}
        return _stream(reply, [choice], {"verdict": reply.verdict}, body.stream_options)

    return with_overflow(single_call(model, one_question(content, context, kind, text, texts), render))


def _structured(body: _Streamed, structure: Structure) -> StructuredReply | Events:
    logprobs = ChatLogprobs(structure.logprobs)
    if structure.call:
        whole = TextChatChoice(0, ReplyMessage("assistant", None, tool_calls=[structure.call]), logprobs, "tool_calls")
    else:
        whole = TextChatChoice(0, ReplyMessage("assistant", structure.text), logprobs, "stop")
    reply = StructuredReply(
        id=f"chatcmpl-{secrets.token_hex(12)}",
        created=int(time.time()),
        model=structure.result.model,
        choices=[whole],
        usage=_usage(structure.result),
        answers=structure.answers,
        warnings=structure.warnings or UNSET,
    )
    if not body.stream:
        return reply
    # Clients that add up a stream expect its first chunk to open the message, and to hold none of it.
    delta = {"tool_calls": [structure.call]} if structure.call else {"content": structure.text}
    choices = [
        {"index": 0, "delta": {"role": "assistant"}, "finish_reason": None},
        {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": whole.finish_reason},
    ]
    extras = {"answers": reply.answers, **({"warnings": reply.warnings} if structure.warnings else {})}
    return _stream(reply, choices, extras, body.stream_options)


def _usage(result: Result) -> ChatUsage:
    tokens = result.usage.input_tokens
    return ChatUsage(tokens, 0, tokens, result.usage.cuts, result.usage.windows, result.usage.left_out)


def _task(body: ChatBody) -> tuple[QuestionType, list[str] | None]:
    guided = body.structured_outputs.choice if body.structured_outputs else None
    lists: list[tuple[QuestionType, Texts | None]] = [
        ("choice", body.options),
        ("choice", guided),
        ("score", body.levels),
    ]
    tasks = [task for task in lists if task[1] is not None]
    if body.claim is not None:
        tasks.append(("noul", None))
    if not tasks:
        raise RequestError(
            'this server decides and does not generate text; give a JSON schema in "response_format", or add '
            '"options", "levels" or "claim" to the request (with the openai SDK, in extra_body)'
        )
    if len(tasks) > 1:
        raise RequestError('give only one of "options", "structured_outputs.choice", "levels" and "claim"')
    return tasks[0]


def _last_user_text(messages: list[ChatMessage]) -> str:
    message = next((message for message in reversed(messages) if message.role == "user"), None)
    if message is None:
        raise RequestError('"messages" has no user message; the last one is the question')
    return text_of(message.content)


def _in_words(answer: Answer, texts: list[str]) -> str:
    if answer.probabilities is None:
        return "true" if (answer.noul or 0) >= 0.5 else "false"
    shares = list(answer.probabilities.values())
    return answer.choice or texts[shares.index(max(shares))]


def _stream(
    reply: ChatReply | StructuredReply, choices: Sequence[object], extras: dict[str, Any], options: StreamOptions | None
) -> Events:
    """Return a chunk for each of `choices`. The first has the `extras`."""
    head = {"id": reply.id, "object": "chat.completion.chunk", "created": reply.created, "model": reply.model}
    # Never silent, even without a usage chunk.
    notes = {name: getattr(reply.usage, name) for name in ("cuts", "windows", "left_out") if getattr(reply.usage, name)}
    events: list[object] = [{**head, "choices": [choices[0]], **extras, **notes}]
    events += [{**head, "choices": [choice]} for choice in choices[1:]]
    if options and options.include_usage:
        events.append({**head, "choices": [], "usage": reply.usage})
    return Events(events)
