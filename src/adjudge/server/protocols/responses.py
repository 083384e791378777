"""OpenAI's Responses protocol, without stored state. A request runs as the chat that means the same."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from adjudge.errors import RequestError
from adjudge.generation.reply import thought_brackets
from adjudge.generation.results import Completion
from adjudge.server.exchange import NAMED_EVENTS
from adjudge.server.failures import INTERNAL_FAILURE
from adjudge.server.protocols.call import Context, DecisionCall, Events, as_object
from adjudge.server.protocols.responses_input import ResponsesBody, as_chat, parse_responses_body
from adjudge.server.protocols.responses_output import ResponseBuilder
from adjudge.server.protocols.structured import Structure, structured_call
from adjudge.server.protocols.text_chat import TextChat, TokenLogprob, reply_calls
from adjudge.server.protocols.usage import decision_usage, token_usage


def responses(content: object, context: Context) -> "DecisionCall | TextResponse":
    fields = as_object(content)
    body = parse_responses_body(fields)
    chat = as_chat(body, fields)
    decision = structured_call(chat, context, partial(_decided, body))
    if decision:
        return decision
    if not context.registry.generates(body.model):
        name = context.find(body.model).name
        raise RequestError(f'{name} does not generate text; give a JSON schema in "text.format" to get a decision')
    return TextResponse(body, chat, context)


class TextResponse(TextChat):
    framing = NAMED_EVENTS

    def __init__(self, body: ResponsesBody, chat: Mapping[str, Any], context: Context) -> None:
        super().__init__(chat, context)
        if self.format and chat.get("response_format"):
            self.format = self.format._replace(field="text.format")
        self._body = body
        self._token_ids: list[int] = []
        self._logprobs_so_far: list[TokenLogprob] = []
        self._has_reasoning = False
        self._reported: int | None = None  # the first token whose logprob the text does not have yet

    def reply(self, completions: Sequence[Completion]) -> object:
        self._add(completions[0])
        return self._builder.reply

    def first_chunks(self) -> list[object]:
        return self._builder.take_events()

    def chunks(self, index: int, part: Completion) -> list[object]:
        self._add(part)
        return self._builder.take_events()

    def last_chunks(self, ends: Sequence[Completion]) -> list[object]:
        return []

    def failure_chunks(self) -> list[object]:
        self._builder.fail(INTERNAL_FAILURE)
        return self._builder.take_events()

    @cached_property
    def _builder(self) -> ResponseBuilder:
        """It is made on first use, when `prepare` has found all the warnings."""
        return ResponseBuilder(self._body, self.generator.name, self.warnings)

    def _add(self, part: Completion) -> None:
        builder, is_cut = self._builder, part.finish_reason == "length"
        self._token_ids += part.token_ids
        self._logprobs_so_far += self.token_logprobs(part)
        if part.reasoning:
            self._has_reasoning = True
            builder.add_reasoning(part.reasoning)
        is_silent = part.finish_reason == "stop" and self._reported is None  # clients expect a message even so
        if part.text or is_silent:
            start = self._count_reasoning() if self._reported is None else self._reported
            builder.add_text(part.text, self._logprobs_so_far[start:])
            self._reported = len(self._logprobs_so_far)
        for call in reply_calls(part):
            builder.add_call(call)
        if part.finish_reason:
            counts = part.prompt_tokens, part.completion_tokens, part.cached_tokens
            builder.end(token_usage(*counts, self._count_reasoning()), is_cut)

    def _count_reasoning(self) -> int:
        """Return how many of the reply's tokens are its thought, with the brackets."""
        if not self._has_reasoning:
            return 0
        tokenizer = self.generator.tokenizer
        closing, tail = thought_brackets(tokenizer.template.source)[1].encode(), b""
        for count, token in enumerate(self._token_ids, 1):
            tail = tail[-len(closing) :] + tokenizer.token_bytes(token)
            if closing in tail:
                return count
        return len(self._token_ids)


def _decided(body: ResponsesBody, structure: Structure) -> object:
    builder = ResponseBuilder(body, structure.result.model, structure.warnings)
    if structure.call:
        builder.add_call(structure.call)
    else:
        builder.add_text(structure.text, structure.logprobs)
    builder.reply.answers = structure.answers
    builder.end(decision_usage(structure.result.usage))
    return Events(builder.take_events(), NAMED_EVENTS) if body.stream else builder.reply
