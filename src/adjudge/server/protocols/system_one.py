"""System One, as TypeSafe's SDK, `laya.serve` and laya.cpp speak it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from adjudge.decisions.calibration import Share
from adjudge.decisions.keys import STATE_NAMES, refuse_misnamed, unknown_keys
from adjudge.decisions.questions import Question
from adjudge.decisions.request import SYSTEM_ONE_KEYS, Request, asked_questions, build_request
from adjudge.decisions.results import Answer, Result, Usage
from adjudge.errors import RequestError
from adjudge.server.dispatcher import Submission, at_index
from adjudge.server.failures import ErrorReply, Refusal, describe
from adjudge.server.protocols.call import (
    Content,
    Context,
    Controls,
    DecisionCall,
    Warned,
    as_object,
    single_call,
    warned,
)
from adjudge.tasks.decide.decider import Decider

_KEYS = SYSTEM_ONE_KEYS | {"assets", "images"}  # which are refused unless they are empty
_BATCH_KEYS = _KEYS - {"state"} | {"states", "batch_size", "sort_by_length"}  # the last two tune `laya.serve`


# The bodies' shapes are for the OpenAPI document. They are validated by the code that Python callers use too.
class _Question(Struct, kw_only=True, tag_field="type"):
    instructions: Content | None = None
    option_order: list[int] | None = None


class ChoiceQuestion(_Question, tag="choice"):
    criteria: Annotated[dict[str, Content | None], Meta(min_length=1)] | Annotated[list[str], Meta(min_length=1)]


class ScoreQuestion(_Question, tag="score"):
    criteria: Annotated[list[Content], Meta(min_length=1)]


class NoulQuestion(_Question, tag="noul"):
    criteria: dict[Literal["true", "false"], Content | None] | None = None
    labels: dict[Literal["true", "false"], str] | None = None


class _Questions(Controls, kw_only=True):
    questions: dict[str, ChoiceQuestion | ScoreQuestion | NoulQuestion] | None = None
    min_confidence: Share | dict[str, Share] | None = None


class SystemOneBody(_Questions, kw_only=True):
    state: Content


class BatchBody(_Questions, kw_only=True):
    states: Annotated[list[Content], Meta(min_length=1)]


class SystemOneAnswer(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """`x_jev_confidence` is `confidence` by TypeSafe's formula."""

    x_jev_confidence: float | None = None


class Routing(Struct):
    """`model` is the variant that answered, or the model's name where it has none."""

    model: str


class SystemOneReply(Warned):
    model: str
    answers: dict[str, SystemOneAnswer]
    usage: Usage
    routing: Routing


class BatchReply(Warned):
    """A state that failed has an error reply in its place."""

    results: list[Annotated[Any, Meta(description="A SystemOneReply or an ErrorReply.")]]
    total_usage: Usage


class PredictReply(Warned):
    results: list[Result]
    elapsed_ms: float
    backend: str
    device: str


def system_one(content: object, context: Context) -> DecisionCall:
    model, request = _item(content, context)
    return single_call(model, request, lambda result, _: _reply(result, context))


def batch(content: object, context: Context) -> DecisionCall:
    body = as_object(content)
    states = body.get("states")
    if not isinstance(states, list) or not states:
        raise RequestError('"states" must be an array of at least one state')
    context.check_state_count(states)
    warnings = unknown_keys(body, _BATCH_KEYS)
    model = _model(body, context)
    questions = _questions(body, model, context, warnings)
    build_request("", questions, body)  # a fault in what the states share is the whole call's
    items: list[Submission] = []
    for state in states:
        try:
            items.append((model, build_request(state, questions, body)))
        except RequestError as error:
            items.append(error)

    def render(results: list[Result | Exception], _: float) -> object:
        replies: list[SystemOneReply | ErrorReply] = [
            _reply(result, context) if isinstance(result, Result) else describe(result)[0] for result in results
        ]
        tokens = sum(result.usage.input_tokens for result in results if isinstance(result, Result))
        return warned(BatchReply(replies, Usage(tokens, 0)), warnings)

    return DecisionCall(items, render, partial=True)


def predict(content: object, context: Context) -> DecisionCall:
    """laya.cpp's clients index the results without looking for errors, so an array succeeds or fails as one."""
    entries = content if isinstance(content, list) else [content]
    context.check_state_count(entries)
    items: list[Submission] = []
    warnings: list[str] = []
    for index, entry in enumerate(entries):
        try:
            model, request = _item(entry, context)
        except RequestError as error:
            raise at_index(error, index, len(entries)) from None
        items.append((model, request))
        place = f"request {index + 1}: " if len(entries) > 1 else ""
        warnings += [place + warning for warning in request.warnings]
    executor = context.registry.decider(None).executor

    def render(results: list[Result], seconds: float) -> object:
        return warned(PredictReply(results, round(1000 * seconds, 3), executor.backend, executor.device), warnings)

    return DecisionCall(items, render)


def jev_confidence(kind: str, probabilities: Sequence[float]) -> float:
    """Against a uniform guess: a choice's lead, or how tightly a score gathers at its likeliest level."""
    count, total = len(probabilities), sum(probabilities)
    if count == 1:
        return 1.0
    shares = [probability / total for probability in probabilities] if total else [1 / count] * count
    if kind == "choice":
        return max(0.0, (max(shares) - 1 / count) / (1 - 1 / count))
    mode = shares.index(max(shares))
    spread = sum(share * abs(level - mode) for level, share in enumerate(shares))
    return max(0.0, 1 - spread / (count * count // 4 / count))  # the mean distance of the levels from their middle


def _item(content: object, context: Context) -> tuple[Decider, Request]:
    body = as_object(content)
    warnings = unknown_keys(body, _KEYS)
    model = _model(body, context)
    questions = _questions(body, model, context, warnings)
    refuse_misnamed(body, "state", STATE_NAMES)
    request = build_request(body.get("state"), questions, body, warnings)
    return model, request


def _questions(body: Mapping[str, Any], model: Decider, context: Context, warnings: list[str]) -> tuple[Question, ...]:
    """Validate a body's questions, and add to `warnings` those of their ignored keys."""
    if body.get("assets") or body.get("images"):
        raise Refusal(400, "this server's models read text only; leave out the images")
    context.check_question_count(body.get("questions"))
    questions = asked_questions(body, model.questions, warnings.append)
    context.check_option_counts(questions)
    return questions


def _model(body: Mapping[str, Any], context: Context) -> Decider:
    """`task` is how clients of `laya.serve` ask for a variant when `model` names none."""
    name, task = body.get("model"), body.get("task")
    model = context.find(name)
    return context.find(task) if isinstance(task, str) and not context.registry.named(name or "") else model


def system_one_answers(result: Result, context: Context) -> dict[str, SystemOneAnswer]:
    answers = {}
    for name, answer in result.answers.items():
        fields = msgspec.structs.asdict(answer)
        if answer.probabilities:
            confidence = jev_confidence(answer.type, list(answer.probabilities.values()))
            fields["x_jev_confidence"] = round(confidence, context.registry.decimals)
        answers[name] = SystemOneAnswer(**fields)
    return answers


def _reply(result: Result, context: Context) -> SystemOneReply:
    routing = Routing(context.registry.variants.get(result.model, result.model))
    return SystemOneReply(result.model, system_one_answers(result, context), result.usage, routing)
