"""OpenAI's Decisions protocol. A predicate is a noul, and questions and options are known by position."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta, Struct

from adjudge.decisions.content import as_text
from adjudge.decisions.keys import INSTRUCTIONS_NAMES, refuse_misnamed, unknown_keys
from adjudge.decisions.questions import Option, Question, parse_question
from adjudge.decisions.request import build_request
from adjudge.decisions.results import Answer, Result
from adjudge.errors import RequestError, quote
from adjudge.server.protocols.call import (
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
from adjudge.server.protocols.decisions_input import (
    InputItem,
    InputPart,
    as_content,
    as_state,
    input_warnings,
    part_warnings,
)
from adjudge.server.protocols.usage import TokenUsage, decision_usage


class DecisionChoice(Struct):
    value: str | bool
    description: str | None = None


class DecisionLevel(Struct):
    label: str
    description: str | None = None


class _NamedQuestion(Struct, kw_only=True, tag_field="type"):
    instructions: Text | Annotated[list[InputPart], Meta(min_length=1)]
    name: str | None = None


class Predicate(_NamedQuestion, tag="predicate"):
    pass


class Choice(_NamedQuestion, tag="choice"):
    choices: Annotated[list[DecisionChoice], Meta(min_length=2)]


class Score(_NamedQuestion, tag="score"):
    levels: Annotated[list[DecisionLevel], Meta(min_length=2)]


class DecisionsBody(Controls, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    questions: Annotated[list[Predicate | Choice | Score], Meta(min_length=1)]


_BODY_KEYS = keys_of(DecisionsBody, "safety_identifier", "prompt_cache_key", "prompt_cache_options")
_QUESTION_KEYS = {
    "predicate": keys_of(Predicate, "type"),
    "choice": keys_of(Choice, "type"),
    "score": keys_of(Score, "type"),
}
_OPTION_KEYS = {"choice": ("choices", keys_of(DecisionChoice)), "score": ("levels", keys_of(DecisionLevel))}
_MOST_WARNINGS = 1000  # an input may have any number of parts, and each warning looks for a likely key


class Probability(Struct, omit_defaults=True):
    value: str | bool | int
    probability: float
    label: str | None = None


class _Extras(Struct, kw_only=True, omit_defaults=True):
    label_mass: float | None = None
    review: bool | None = None
    model: str | None = None


class _Answer(_Extras, tag_field="type"):
    name: str | None


class PredicateAnswer(_Answer, tag="predicate"):
    probability: float | None


class ChoiceAnswer(_Answer, tag="choice"):
    choice: str | bool
    confidence: float
    probabilities: list[Probability]


class ScoreAnswer(_Answer, tag="score"):
    score: float | None
    confidence: float
    probabilities: list[Probability]


class DecisionsReply(Warned):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: TokenUsage


def decisions(content: object, context: Context) -> DecisionCall:
    controls = as_object(content)
    context.check_question_count(controls.get("questions"))
    _refuse_misnamed_instructions(controls.get("questions"))
    body = convert(content, DecisionsBody)
    questions = tuple(_question(index, question) for index, question in enumerate(body.questions))
    context.check_option_counts(questions)

    def render(result: Result, _: float) -> DecisionsReply:
        usage = decision_usage(result.usage)
        return DecisionsReply(result.model, list(map(_answer, body.questions, result.answers.values())), usage)

    warnings = list(islice(_warnings(controls), _MOST_WARNINGS))
    return single_call(
        context.find(body.model), build_request(as_state(body.input), questions, controls, warnings), render
    )


def _refuse_misnamed_instructions(questions: object) -> None:
    for index, question in enumerate(questions if isinstance(questions, list) else []):
        if isinstance(question, dict):
            refuse_misnamed(question, "instructions", INSTRUCTIONS_NAMES, f"questions[{index}]")


def _warnings(body: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each ignored key, at any depth, of a body that has the right shape."""
    yield from unknown_keys(body, _BODY_KEYS)
    for index, question in enumerate(body["questions"]):
        where = f"questions[{index}]"
        yield from unknown_keys(question, _QUESTION_KEYS[question["type"]], where)
        yield from part_warnings(question["instructions"], f"{where}.instructions")
        if question["type"] in _OPTION_KEYS:
            field, known = _OPTION_KEYS[question["type"]]
            for number, option in enumerate(question[field]):
                yield from unknown_keys(option, known, f"{where}.{field}[{number}]")
    yield from input_warnings(body["input"])


def _question(index: int, question: Predicate | Choice | Score) -> Question:
    where = f"questions[{index}]"
    name = f"{index}: {as_text(question.name, f'{where}.name')}" if question.name else str(index)  # names may repeat
    instructions = as_content(question.instructions, where)
    if isinstance(question, Predicate):
        return parse_question(name, {"type": "noul", "instructions": instructions})
    if isinstance(question, Score):
        texts = [Option("", level.label, level.description or "").text for level in question.levels]
        return parse_question(name, {"type": "score", "instructions": instructions, "criteria": texts})
    # `true` and `"true"` are two choices here, though the model reads the same word for both.
    options = []
    for choice in question.choices:
        label = as_text(choice.value, f"{where}: a value")
        key = label if isinstance(choice.value, str) else f"the boolean {label}"
        options.append(Option(key, label, as_text(choice.description or "", f"{where}: a description")))
    keys: set[str] = set()
    for option in options:
        if option.key in keys:
            raise RequestError(f"{where}: the value {quote(option.label)} appears twice; give each choice its own")
        keys.add(option.key)
    checked = parse_question(name, {"type": "noul", "instructions": instructions})
    return Question(name, "choice", checked.instructions, tuple(options))


def _answer(question: Predicate | Choice | Score, answer: Answer) -> PredicateAnswer | ChoiceAnswer | ScoreAnswer:
    if isinstance(question, Predicate):
        return PredicateAnswer(question.name, answer.noul, **extras(answer))
    assert answer.probabilities
    shares = list(answer.probabilities.values())
    if isinstance(question, Score):
        levels = [Probability(i, shares[i], level.label) for i, level in enumerate(question.levels)]
        return ScoreAnswer(question.name, answer.score, answer.confidence, levels, **extras(answer))
    values = [choice.value for choice in question.choices]
    chosen = values[list(answer.probabilities).index(answer.choice or "")]
    options = list(map(Probability, values, shares))
    return ChoiceAnswer(question.name, chosen, answer.confidence, options, **extras(answer))
