"""OpenAI's chat completions, answered by a language model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from adjudge.errors import RequestError
from adjudge.generation.conversation import Tool, ToolChoice, parse_conversation
from adjudge.generation.messages import Message
from adjudge.generation.results import Completion, FinishReason, Logprob
from adjudge.server.protocols.call import Context, convert
from adjudge.server.protocols.text import Alternatives, TextBody, TextCall, TextUsage, finite
from adjudge.tasks.generate.generation import Generation


class TextChatBody(TextBody, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ReplyFunction(Struct):
    name: str
    arguments: str


class ReplyCall(Struct):
    index: int
    id: str
    function: ReplyFunction
    type: Literal["function"] = "function"


class ReplyMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ReplyCall] | None = None


class TokenLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[TokenLogprob] | None" = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class TextChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class TextChatReply(Struct):
    id: str
    created: int
    model: str
    choices: list[TextChatChoice]
    usage: TextUsage
    object: Literal["chat.completion"] = "chat.completion"
    warnings: list[str] | UnsetType = UNSET


class TextChat(TextCall):
    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def __init__(self, content: Mapping[str, Any], context: Context) -> None:
        body = convert(content, TextChatBody)
        if content.get("functions"):
            raise RequestError('"functions" is the older form of "tools"; send "tools"')
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        logprobs = body.top_logprobs or 0 if body.logprobs or body.top_logprobs else None
        sampling = body.sampling(context.sampling, max_tokens, logprobs)
        super().__init__(context.registry.generator(body.model), content, body, sampling)
        messages = body.messages
        if context.system and messages and messages[0].role not in ("system", "developer"):
            messages = [Message("system", context.system), *messages]
        self._conversation = parse_conversation(
            messages,
            content.get("tools"),
            body.tool_choice,
            body.parallel_tool_calls is not False,
            body.chat_template_kwargs,
            reasoning_effort=body.reasoning_effort,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
        )
        self._unopened = set(range(self.count))

    def generations(self) -> list[Generation]:
        return self.generator.chat(self._conversation, self.sampling, self.each)

    def reply(self, completions: Sequence[Completion]) -> object:
        choices = []
        for index, whole in enumerate(completions):
            content = None if whole.tool_calls and not whole.text else whole.text
            message = ReplyMessage("assistant", content, whole.reasoning or None, reply_calls(whole) or None)
            choices.append(TextChatChoice(index, message, self._logprobs(whole), whole.finish_reason))
        usage, warnings = self.usage(completions), self.warnings or UNSET
        return TextChatReply(self.id, self.created, self.generator.name, choices, usage, warnings=warnings)

    def deltas(self, index: int, part: Completion) -> list[object]:
        def choice(delta: object, logprobs: ChatLogprobs | None = None, reason: str | None = None) -> object:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        choices = [choice({"role": "assistant", "content": ""})] if index in self._unopened else []
        self._unopened.discard(index)
        fields = {"reasoning_content": part.reasoning, "content": part.text, "tool_calls": reply_calls(part)}
        delta = {name: value for name, value in fields.items() if value}
        if delta or part.logprobs:
            choices.append(choice(delta, self._logprobs(part)))
        if part.finish_reason:
            choices.append(choice({}, reason=part.finish_reason))
        return choices

    def token_logprobs(self, part: Completion) -> list[TokenLogprob]:
        return [_token(each, [_token(other) for other in each.top]) for each in self.logprobs(part)]

    def _logprobs(self, part: Completion) -> ChatLogprobs | None:
        return None if self.sampling.logprobs is None else ChatLogprobs(self.token_logprobs(part))


def _token(token: Logprob, top: list[TokenLogprob] | None = None) -> TokenLogprob:
    return TokenLogprob(token.text, finite(token.logprob), list(token.data), top)


def reply_calls(part: Completion) -> list[ReplyCall]:
    def as_text(arguments: object) -> str:  # a lone surrogate that the model wrote as an escape stays one
        return json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()

    calls = enumerate(part.tool_calls)
    return [ReplyCall(i, call.id, ReplyFunction(call.name, as_text(call.arguments))) for i, call in calls]
