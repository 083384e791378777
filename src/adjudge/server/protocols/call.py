"""What every protocol shares: the call that a body becomes, and the limits on its questions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.decisions.results import Answer, Result
from adjudge.errors import RequestError, explain_mismatch, quote
from adjudge.generation.sampling import Sampling
from adjudge.server.config import Limits
from adjudge.server.dispatcher import Submission
from adjudge.server.exchange import DATA_EVENTS, Framing
from adjudge.server.registry import Registry
from adjudge.tasks.decide.decider import Decider

T = TypeVar("T")

_MOST_WARNINGS = 64  # in one reply

Content = str | dict[str, Any] | list[Any]
# For the OpenAPI document. The code that reads such a value checks it, with a better message than msgspec's.
Text = Annotated[str, Meta(extra_json_schema={"minLength": 1})]
PositiveInteger = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class Controls(msgspec.Struct, kw_only=True):
    """What any request may carry."""

    model: str | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    allow_truncation: bool | None = None
    max_len: PositiveInteger | None = None
    head_max_len: PositiveInteger | None = None
    lang: str | None = None
    lang_guess: str | None = None


class Warned(msgspec.Struct, kw_only=True):
    """`warnings` names the keys of the request that were ignored, if there were any."""

    warnings: list[str] | msgspec.UnsetType = msgspec.UNSET


class Events(msgspec.Struct):
    """A reply that goes out as server-sent events."""

    events: list[object]
    framing: Framing = DATA_EVENTS


class DecisionCall(msgspec.Struct):
    items: Sequence[Submission]
    render: Callable[[list[Any], float], object]  # from the items' results, and the seconds since the call arrived
    partial: bool = False  # whether `render` takes an exception in place of a result

    @property
    def questions(self) -> int:
        return sum([len(item[1].questions) for item in self.items if isinstance(item, tuple)])


def single_call(model: Decider, request: Request, render: Callable[[Result, float], object]) -> DecisionCall:
    return DecisionCall(
        [(model, request)], lambda results, seconds: warned(render(results[0], seconds), request.warnings)
    )


def warned(reply: object, warnings: Sequence[str]) -> object:
    """Add `warnings` to a reply of any protocol, or to the first event of a stream, if there are any."""
    if not warnings:
        return reply
    if isinstance(reply, Events):
        return Events([warned(reply.events[0], warnings), *reply.events[1:]], reply.framing)
    listed = list(warnings[:_MOST_WARNINGS])
    if len(warnings) > len(listed):
        listed.append(f"{len(warnings) - len(listed):,} more warnings are left out")
    return {**msgspec.to_builtins(reply), "warnings": listed}


def keys_of(shape: type[msgspec.Struct], *others: str) -> frozenset[str]:
    """Return the keys that earn no warning: a shape's fields, and `others` that real clients send to no effect."""
    return frozenset([*shape.__struct_fields__, *others])


class Context(msgspec.Struct):
    registry: Registry
    limits: Limits
    sampling: Sampling
    system: str | None

    def find(self, name: object) -> Decider:
        if name is not None and not isinstance(name, str):
            raise RequestError('"model" must be a string')
        return self.registry.decider(name)

    def check_question_count(self, questions: object) -> None:
        if isinstance(questions, dict | list) and len(questions) > self.limits.max_questions:
            raise _too_many("there are", len(questions), "questions", self.limits.max_questions)

    def check_option_counts(self, questions: Sequence[Question]) -> None:
        for question in questions:
            if len(question.options) > self.limits.max_options:
                where = f"question {quote(question.id)} has"
                raise _too_many(where, len(question.options), "options", self.limits.max_options)

    def check_state_count(self, states: Sequence[object]) -> None:
        if len(states) > self.limits.max_states:
            raise _too_many("there are", len(states), "states", self.limits.max_states)


def extras(answer: Answer) -> dict[str, Any]:
    """What only some models and settings add to an answer. Every protocol passes it on under these names."""
    values = {"label_mass": answer.label_mass, "review": answer.review, "model": answer.model}
    return {name: value for name, value in values.items() if value is not None}


def as_object(body: object) -> Mapping[str, Any]:
    if not isinstance(body, dict):
        raise RequestError("the request must be a JSON object")
    return body


def convert(body: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(as_object(body), shape)
    except msgspec.ValidationError as error:
        raise RequestError(explain_mismatch(error)) from None
    except UnicodeError:
        raise RequestError("a key or a type holds a lone surrogate; remove it") from None


def _too_many(where: str, count: int, things: str, limit: int) -> RequestError:
    return RequestError(f"{where} {count:,} {things}, and --max-{things} is {limit:,}")
