"""OpenAI's chat completions, with Verdict's extra fields. A decision is whole at once, so its stream has one chunk."""

import secrets
import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from adjudge.decisions.questions import QuestionType
from adjudge.decisions.results import Answer, Cut, Result
from adjudge.errors import RequestError, TokenBudgetError
from adjudge.generation.messages import ContentPart, text_of
from adjudge.server.protocols.call import Context, DecisionCall, Events, as_object, convert, single_call
from adjudge.server.protocols.single import Stated, Texts, numbers, one_question
from adjudge.server.protocols.text import StreamOptions, overflow
from adjudge.server.protocols.text_chat import TextChat


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None


class StructuredOutputs(Struct):
    """vLLM's name for `options`."""

    choice: Texts | None = None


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


class ChatReply(Struct):
    """`verdict` has the numbers of the route for the same type of question."""

    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    verdict: dict[str, Any]
    object: Literal["chat.completion"] = "chat.completion"


def chat(content: object, context: Context) -> DecisionCall | TextChat:
    fields = as_object(content)
    guided = fields.get("structured_outputs")
    asked = [
        *map(fields.get, ("options", "levels", "claim")),
        guided.get("choice") if isinstance(guided, dict) else guided,
    ]
    if context.registry.first_generator and all(field is None for field in asked):
        return TextChat(fields, context)
    body = convert(content, ChatBody)
    model = context.find(body.model)
    kind, texts = _task(body)
    text = body.claim if body.claim and body.claim.strip() else _last_user_text(body.messages)

    def render(result: Result, _: float) -> ChatReply | Events:
        answer, tokens = result.answers[kind], result.usage.input_tokens
        reply = ChatReply(
            id=f"chatcmpl-{secrets.token_hex(12)}",
            created=int(time.time()),
            model=result.model,
            choices=[ChatChoice(ChatMessage("assistant", _in_words(answer, texts or [])))],
            usage=ChatUsage(tokens, 0, tokens, result.usage.cuts, result.usage.windows),
            verdict=numbers(answer),
        )
        return _stream(reply, body.stream_options or StreamOptions()) if body.stream else reply

    return _with_overflow(single_call(model, one_question(content, context, kind, text, texts), render))


def _with_overflow(call: DecisionCall) -> DecisionCall:
    """Returns the call with its error for a question that is too long in the words of a chat's."""

    def render(results: list[Result | Exception], seconds: float) -> object:
        [result] = results
        if isinstance(result, Exception):
            raise overflow(result) if isinstance(result, TokenBudgetError) else result
        return call.render(results, seconds)

    return DecisionCall(call.items, render, partial=True)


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
            'this server decides and does not generate text; add "options", "levels" or "claim" to the request '
            "(with the openai SDK, in extra_body)"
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


def _stream(reply: ChatReply, options: StreamOptions) -> Events:
    head = {"id": reply.id, "object": "chat.completion.chunk", "created": reply.created, "model": reply.model}
    choice = {"index": 0, "delta": reply.choices[0].message, "finish_reason": "stop"}
    # Never silent, even without a usage chunk.
    notes = {name: getattr(reply.usage, name) for name in ("cuts", "windows") if getattr(reply.usage, name)}
    events: list[object] = [{**head, "choices": [choice], "verdict": reply.verdict, **notes}]
    if options.include_usage:
        events.append({**head, "choices": [], "usage": reply.usage})
    return Events(events)
