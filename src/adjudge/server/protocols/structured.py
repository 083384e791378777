"""Structured output from a decision model: a chat's JSON schema becomes questions, and its messages the state."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from adjudge.decisions.keys import unknown_keys
from adjudge.decisions.request import build_request
from adjudge.decisions.results import Answer, Result
from adjudge.decisions.schema import parse_schema
from adjudge.errors import RequestError
from adjudge.generation.conversation import Conversation, parse_conversation
from adjudge.generation.messages import Messages, as_json
from adjudge.generation.tool_formats import new_call_id
from adjudge.server.protocols.call import Context, DecisionCall, convert
from adjudge.server.protocols.decisions_input import InputItem, as_state
from adjudge.server.protocols.reply_format import ResponseFormat, reply_format
from adjudge.server.protocols.single import CHAT_KEYS
from adjudge.server.protocols.system_one import SystemOneAnswer, system_one_answers
from adjudge.server.protocols.text import finite, with_overflow
from adjudge.server.protocols.text_chat import ReplyCall, ReplyFunction, TokenLogprob

_KEYS = CHAT_KEYS | {"min_confidence", "truncation", "max_tool_calls"}  # the last two are of `/v1/responses`


class _Asked(Struct):
    model: str | None = None
    response_format: ResponseFormat | None = None
    tools: list[Any] | None = None


class Structure(NamedTuple):
    """A decision, in the parts that OpenAI's replies are made of."""

    result: Result
    warnings: list[str]
    text: str  # the schema's value, as JSON
    call: ReplyCall | None  # the same as a function's arguments, if the schema was a function's
    answers: dict[str, SystemOneAnswer]
    logprobs: list[TokenLogprob]  # an entry for each answer, for the clients that pass on nothing else


def structured_call(
    fields: Mapping[str, Any], context: Context, render: Callable[[Structure], object]
) -> DecisionCall | None:
    """Return the decision that a chat request asks for. It is None for a language model, and without a schema."""
    asked = convert(fields, _Asked)
    if context.registry.generates(asked.model):
        return None
    wanted = reply_format(fields)
    if not asked.tools and (wanted is None or wanted.allows_any_object):
        return None
    conversation = parse_conversation(fields.get("messages"), asked.tools, fields.get("tool_choice"))
    warnings = unknown_keys(fields, _KEYS | {wanted.field.partition(".")[0]} if wanted else _KEYS)
    function = None
    if wanted and not conversation.must_call:
        schema = parse_schema(wanted.schema)
        if conversation.callable:
            warnings.append('a decision model calls a tool only if "tool_choice" requires it, so "tools" was ignored')
    else:
        function = _required_function(conversation)
        schema = parse_schema(conversation.callable[function])
    context.check_question_count(list(schema.questions))
    context.check_option_counts(schema.questions)

    state = fields.get("state")
    if state is None:
        state = as_state(list(_items(conversation.messages)))
    else:
        warnings.append('"state" is given, so the messages were not read')

    def finish(results: list[Result], _: float) -> object:
        [result] = results
        text = as_json(schema.value(result.answers))
        call = ReplyCall(0, new_call_id(), ReplyFunction(function, text)) if function else None
        logprobs = [_logprobs(answer) for answer in result.answers.values()]
        return render(Structure(result, warnings, text, call, system_one_answers(result, context), logprobs))

    request = build_request(state, schema.questions, fields, warnings)
    return with_overflow(DecisionCall([(context.find(asked.model), request)], finish))


def _required_function(conversation: Conversation) -> str:
    """Return the one function that must be called. A model that only fills in arguments cannot choose to call."""
    if not conversation.must_call or len(conversation.callable) > 1:
        raise RequestError(
            'a decision model only fills in arguments, and cannot choose a tool; name one function in "tool_choice"'
        )
    return next(iter(conversation.callable))


def _items(messages: Messages) -> Iterator[InputItem]:
    """Yield a chat as the `input` of `/v1/decisions`, so that both routes make the same state of it."""
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool":
            yield InputItem("function_call_output", call_id=message.get("tool_call_id"), output=message["content"])
        elif message["content"] or not calls:
            yield InputItem("message", message["role"], message["content"])
        for call in calls:
            name, arguments = call["function"]["name"], as_json(call["function"]["arguments"])
            yield InputItem("function_call", call_id=call["id"], name=name, arguments=arguments)


def _logprobs(answer: Answer) -> TokenLogprob:
    """Return an answer as a token, whose alternatives are all its options, the likeliest first."""
    yes = answer.noul or 0.0
    shares = answer.probabilities or {"true": yes, "false": 1 - yes}
    tokens = []
    for label in sorted(shares, key=lambda label: (label != answer.choice, -shares[label])):
        logprob = math.log(shares[label]) if shares[label] else -math.inf
        tokens.append(TokenLogprob(label, finite(logprob), list(label.encode())))
    return TokenLogprob(tokens[0].token, tokens[0].logprob, tokens[0].bytes, tokens)
