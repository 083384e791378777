"""Verdict's routes for one question: `/v1/choice`, `/v1/score` and `/v1/noul`."""

from typing import Annotated, Any

from msgspec import Meta

from adjudge.decisions.keys import INSTRUCTIONS_NAMES, STATE_NAMES, refuse_misnamed, unknown_keys
from adjudge.decisions.questions import QuestionType, parse_question
from adjudge.decisions.request import Request, build_request
from adjudge.decisions.results import Answer, Result, Usage
from adjudge.errors import RequestError
from adjudge.server.protocols.call import (
    Content,
    Context,
    Controls,
    DecisionCall,
    Text,
    Warned,
    as_object,
    convert,
    extras,
    keys_of,
    single_call,
)

Texts = Annotated[list[Text], Meta(extra_json_schema={"minItems": 2})]


class Stated(Controls, kw_only=True):
    state: Content | float | bool | None = None


class ChoiceBody(Stated, kw_only=True):
    question: Text
    options: Texts


class ScoreBody(Stated, kw_only=True):
    question: Text
    levels: Texts


class NoulBody(Stated, kw_only=True):
    claim: Text


_KEYS = {"choice": keys_of(ChoiceBody), "score": keys_of(ScoreBody), "noul": keys_of(NoulBody)}
# Verdict's fields of a chat completion, then OpenAI's, and the sampling that other servers' clients add.
CHAT_KEYS = keys_of(
    Stated,
    *("options", "levels", "claim", "structured_outputs", "messages", "stream", "stream_options"),
    *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs", "max_completion_tokens"),
    *("max_tokens", "metadata", "modalities", "moderation", "n", "parallel_tool_calls", "prediction"),
    *("presence_penalty", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "reasoning_effort"),
    *("response_format", "safety_identifier", "seed", "service_tier", "stop", "store", "temperature", "tool_choice"),
    *("tools", "top_logprobs", "top_p", "user", "verbosity", "web_search_options"),
    *("top_k", "min_p", "repetition_penalty", "chat_template_kwargs"),
)


class _Reply(Warned, kw_only=True, omit_defaults=True):
    model: str
    usage: Usage
    latency_ms: int
    label_mass: float | None = None
    review: bool | None = None


class ChoiceReply(_Reply):
    """`choice` is an index into the options."""

    choice: int
    probabilities: list[float]


class ScoreReply(_Reply):
    score: float
    probabilities: list[float]


class NoulReply(_Reply):
    probability: float


def choice(content: object, context: Context) -> DecisionCall:
    refuse_misnamed(as_object(content), "question", INSTRUCTIONS_NAMES)
    body = convert(content, ChoiceBody)
    return _call(content, context, "choice", body.question, body.options, ChoiceReply)


def score(content: object, context: Context) -> DecisionCall:
    refuse_misnamed(as_object(content), "question", INSTRUCTIONS_NAMES)
    body = convert(content, ScoreBody)
    return _call(content, context, "score", body.question, body.levels, ScoreReply)


def noul(content: object, context: Context) -> DecisionCall:
    refuse_misnamed(as_object(content), "claim", INSTRUCTIONS_NAMES)
    return _call(content, context, "noul", convert(content, NoulBody).claim, None, NoulReply)


def one_question(
    content: object,
    context: Context,
    kind: QuestionType,
    text: str,
    texts: list[str] | None,
    known: frozenset[str] = CHAT_KEYS,
) -> Request:
    """The question's id is its type. `texts` are its options or levels, and `known` the keys of the route's body."""
    if not text.strip():
        raise RequestError(f"the {'claim' if kind == 'noul' else 'question'} is empty")
    if texts is not None:
        field = "options" if kind == "choice" else "levels"
        if len(texts) < 2:
            raise RequestError(f"{field} must contain at least 2 items (got {len(texts)})")
        for index, option in enumerate(texts):
            if not option.strip():
                raise RequestError(f"{field}[{index}] is empty")
    questions = (parse_question(kind, {"type": kind, "instructions": text, "criteria": texts}),)
    context.check_option_counts(questions)
    body = as_object(content)
    refuse_misnamed(body, "state", STATE_NAMES)  # the question would be asked about nothing
    state = "" if body.get("state") is None else body["state"]
    return build_request(state, questions, body, unknown_keys(body, known))


def numbers(answer: Answer) -> dict[str, Any]:
    """An answer as Verdict gives it: by position, not by label."""
    if answer.probabilities is None:
        return {"probability": answer.noul, **extras(answer)}
    value = answer.score if answer.choice is None else list(answer.probabilities).index(answer.choice)
    return {answer.type: value, "probabilities": list(answer.probabilities.values()), **extras(answer)}


def _call(
    content: object, context: Context, kind: QuestionType, text: str, texts: list[str] | None, reply: type[_Reply]
) -> DecisionCall:
    def render(result: Result, seconds: float) -> _Reply:
        latency = round(1000 * seconds)
        fields = numbers(result.answers[kind])
        fields.setdefault("model", result.model)  # with a fallback, the answer names its own
        return reply(**fields, usage=result.usage, latency_ms=latency)

    model = context.find(as_object(content).get("model"))
    return single_call(model, one_question(content, context, kind, text, texts, _KEYS[kind]), render)
